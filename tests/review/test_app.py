import json
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from urllib.error import HTTPError
from urllib.parse import quote, urljoin
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from mtdetr import database
from mtdetr.errors import UserError
from mtdetr.review import app
from tests.pool.processes import has_ended, wait_for

REVIEW_UNTIL_CTRL_C = """
import signal, sys
from mtdetr.review.app import review

assert "fiftyone" not in sys.modules
signal.signal(signal.SIGINT, signal.default_int_handler)
review(sys.argv[1], port=0, open_browser=False)
"""


def test_the_app_serves_on_loopback_and_stops_on_ctrl_c(environment, pool, images, tmp_path):
    import psutil

    fetch = build_opener(ProxyHandler({})).open
    command = [sys.executable, "-c", REVIEW_UNTIL_CTRL_C, pool]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        try:
            said = ""
            for line in run.stderr:
                said += line
                if line.startswith("Edits are saved"):
                    break
            assert "5 images are open at " in said
            url = said.split("open at ")[1].split()[0]
            children = psutil.Process(run.pid).children(recursive=True)
            listening = [
                (child.name(), connection.laddr.ip)
                for child in children
                for connection in child.net_connections()
                if connection.status == psutil.CONN_LISTEN
            ]
            assert "mongod" in dict(listening)
            assert {address for _, address in listening} == {"127.0.0.1"}
            assert list((tmp_path / "home").rglob("WiredTiger"))

            assert fetch(urljoin(url, "/")).url == url
            assert fetch(url).headers["content-security-policy"].startswith("default-src 'self'")
            assert fetch(urljoin(url, f"/media?filepath={quote(str(images[0]))}")).read() == images[0].read_bytes()
            query = json.dumps({"query": "{ doNotTrack estimatedDatasetCount }"}).encode()
            answer = fetch(Request(urljoin(url, "/graphql"), query, {"Content-Type": "application/json"}))
            assert json.load(answer)["data"] == {"doNotTrack": True, "estimatedDatasetCount": 1}
            for headers in ({"Sec-Fetch-Site": "cross-site"}, {"Host": "elsewhere.invalid"}):
                with pytest.raises(HTTPError, match="403"):
                    fetch(Request(urljoin(url, "/graphql"), query, headers))

            run.send_signal(signal.SIGINT)
            # The pipes close only when the App's and the database's keepers have ended too.
            assert run.communicate(timeout=120) == ("", "")
            assert run.returncode == 0
            wait_for(lambda: all(map(has_ended, children)))
        finally:
            run.kill()


CONNECT_WHEN_TOLD = """
from fiftyone.core.odm import get_db_conn
from mtdetr.database import connect

print(flush=True)
input()
connect()
print(get_db_conn().command("serverStatus")["pid"], flush=True)
input()
"""


def test_two_commands_that_start_at_once_share_one_database(environment):
    command, pipes = [sys.executable, "-c", CONNECT_WHEN_TOLD], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        both = [stack.enter_context(subprocess.Popen(command, env=environment, bufsize=0, **pipes)) for _ in range(2)]
        for process in both:
            process.stdout.readline()
        for process in both:
            process.stdin.write(b"\n")
        first, second = (int(process.stdout.readline()) for process in both)
        for process in both:
            process.stdin.write(b"\n")
    assert (first, [process.returncode for process in both]) == (second, [0, 0])


def test_a_missing_fiftyone_names_the_install(pool, monkeypatch):
    monkeypatch.setattr(database, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r'pip install "\.\[review\]"'):
        app.review(pool)


def test_a_port_in_use_is_refused(installed, pool):
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(UserError, match="--port"):
        app.review(pool, port=other.getsockname()[1])


def test_a_missing_mongod_names_the_command_that_gets_it(fo, tmp_path, monkeypatch):
    from mtdetr.database import connect

    monkeypatch.setattr(fo.config, "database_uri", None)
    monkeypatch.setattr(fo.constants, "FIFTYONE_DB_BIN_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="micromamba create"):
        connect()


def test_only_a_database_in_the_same_folder_is_joined(fo, tmp_path):
    from mtdetr.database import _service_name

    ours, theirs = str(tmp_path / "ours"), str(tmp_path / "theirs")
    command = [sys.executable, "-c", "print(flush=True); input()", "--51-service", "db", "--dbpath", theirs]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        keeper.stdout.readline()
        names = _service_name(theirs), _service_name(ours)
        keeper.communicate(b"\n")
    assert names[0] == "db" != names[1]
