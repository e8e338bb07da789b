"""An S3 server on loopback, and an environment in which no client looks for any other."""

import logging
import os
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import pytest


@dataclass
class Bucket:
    """Filled and read with boto3, which shares no code with the client under test."""

    name: str
    client: Any

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder).as_posix()}", path.read_bytes())
        return self / prefix

    def contents(self, prefix):
        listing = self.client.list_objects_v2(Bucket=self.name, Prefix=f"{prefix}/").get("Contents", [])
        return {
            entry["Key"][len(prefix) + 1 :]: self.client.get_object(Bucket=self.name, Key=entry["Key"])["Body"].read()
            for entry in listing
            if not entry["Key"].endswith("/")
        }

    def download(self, prefix, folder):
        folder.mkdir()
        for name, content in self.contents(prefix).items():
            (folder / name).write_bytes(content)
        return folder


@pytest.fixture(scope="session")
def s3_server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def bucket(s3_server, monkeypatch, tmp_path):
    import boto3

    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": s3_server,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }.items():
        monkeypatch.setenv(name, value)
    made = Bucket(uuid4().hex, boto3.client("s3", endpoint_url=s3_server))
    made.client.create_bucket(Bucket=made.name)
    return made
