import os
import shutil
import subprocess
from importlib.util import find_spec

import pytest

from mtdetr.pool.store import open_pool
from mtdetr.review.ports import free_port
from tests.pool.pools import made_up_row, write_images, write_pool
from tests.pool.s3_server import bucket, s3_server  # noqa: F401


@pytest.fixture(scope="session")
def installed():
    missing = "FiftyOne" if not find_spec("fiftyone") else "mongod on PATH" if not shutil.which("mongod") else None
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {missing}")


def private_environment(home):
    """FiftyOne keeps its database and settings under the home folder."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("FIFTYONE_")}
    return kept | {"HOME": str(home), "XDG_CACHE_HOME": str(home / "cache"), "USERPROFILE": str(home)}


@pytest.fixture
def environment(installed, tmp_path):
    return private_environment(tmp_path / "home")


@pytest.fixture(scope="session")
def fiftyone(installed, tmp_path_factory):
    """FiftyOne in this process, on a MongoDB of its own that FIFTYONE_DATABASE_URI names."""
    home, port = tmp_path_factory.mktemp("mongodb"), free_port(0)
    command = ["mongod", "--dbpath", home, "--port", str(port), "--bind_ip", "127.0.0.1", "--nounixsocket"]
    variables = private_environment(home) | {"FIFTYONE_DATABASE_URI": f"mongodb://127.0.0.1:{port}"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as mongod:
        try:
            with pytest.MonkeyPatch.context() as patch:
                for name in os.environ.keys() - variables.keys():
                    patch.delenv(name)
                for name, value in variables.items():
                    patch.setenv(name, value)
                import fiftyone

                from mtdetr.database import connect

                assert fiftyone.config.database_uri == variables["FIFTYONE_DATABASE_URI"], "imported too early"
                connect()
            yield fiftyone
            fiftyone.core.odm.database._disconnect()
        finally:
            mongod.terminate()


@pytest.fixture
def fo(fiftyone, tmp_path, monkeypatch):
    """With no datasets, since work is carried from one to the next."""
    monkeypatch.setenv("FIFTYONE_DATABASE_URI", fiftyone.config.database_uri)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield fiftyone
    fiftyone.delete_datasets("*")


@pytest.fixture
def load(fo, monkeypatch):
    """Brings a pool's dataset up to date, without the plot, which takes the longest."""
    from mtdetr.review import plot
    from mtdetr.review.preparing import prepare

    monkeypatch.setattr(plot, "show_embeddings", lambda *_: None)
    return lambda folder, classes=(): prepare(open_pool(folder), classes)


@pytest.fixture
def images(tmp_path):
    return sorted(write_images(tmp_path / "images", 5).iterdir())


@pytest.fixture
def pool(images, tmp_path):
    return write_pool(tmp_path / "pool", [made_up_row(path, index / 8) for index, path in enumerate(images)])
