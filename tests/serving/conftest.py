from contextlib import ExitStack

import pytest

import mtdetr
from tests.serving.served import watched_model

pytest.importorskip("fastapi")


@pytest.fixture
def start(monkeypatch):
    """Starts a real server on a free loopback port, for the length of the test."""
    monkeypatch.delenv("MTDETR_TOKEN", raising=False)
    with ExitStack() as servers:
        yield lambda model=None, **options: servers.enter_context(
            mtdetr.serve(model or watched_model(), **{"port": 0, "wait": False} | options)
        )
