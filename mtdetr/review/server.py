"""FiftyOne's web server, as a process that ends with its parent."""

import asyncio
import os
import re
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import fiftyone as fo
from fiftyone.core.odm import get_db_conn
from fiftyone.core.service import Service
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mtdetr.data.formats.fiftyone_schema import INFO_KEY, LABELS
from mtdetr.errors import UserError
from mtdetr.files import write_text
from mtdetr.review.ports import LOOPBACK
from mtdetr.review.previews import PREVIEWS_NAME, fetch_preview

PLUGIN = Path(__file__).with_name("plugin")
# The App's pages ask for fonts and more from other hosts, whatever its telemetry setting. This makes browsers refuse.
OWN_HOST_ONLY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"


class AppServer(Service):
    """Used without a FiftyOne `Session`, which prints on stdout and joins whatever server has its port."""

    service_name = "server"
    allow_headless = True

    def __init__(self, port: int, pool_id: str) -> None:
        self.port, self.pool_id = port, pool_id
        super().__init__()

    @property
    def command(self) -> list[str]:
        # -P keeps this folder off the import path, where its modules would hide others of the same name.
        return [sys.executable, "-P", str(Path(__file__).absolute()), str(self.port), self.pool_id]

    @property
    def env(self) -> dict[str, str]:
        return {"FIFTYONE_DO_NOT_TRACK": "true", "FIFTYONE_SERVER": "1"}

    def wait_until_listening(self) -> None:
        while self.child.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex((LOOPBACK, self.port)) == 0:
                    return
            time.sleep(0.2)
        raise UserError('The FiftyOne App did not start; its output is above. Try `pip install -U ".[review]"`.')


def install_plugin() -> None:
    """FiftyOne finds plugins in one folder only. There, the user's own App has ours too."""
    for file in (PLUGIN / "__init__.py", PLUGIN / "fiftyone.yaml"):
        target, text = Path(fo.config.plugins_dir, "mtdetr", file.name), file.read_text(encoding="utf-8")
        if not target.is_file() or target.read_text(encoding="utf-8") != text:
            write_text(target, text)


def _fetch_if_missing(file: str) -> None:
    if PREVIEWS_NAME in Path(file).parts and not Path(file).exists():
        database = get_db_conn()
        for dataset in database.datasets.find({f"info.{INFO_KEY}": {"$exists": True}}, ["sample_collection_name"]):
            if sample := database[dataset["sample_collection_name"]].find_one({"filepath": file}):
                with suppress(UserError):  # The App shows the image as missing.
                    fetch_preview(sample)


def _home(pool_id: str) -> str | None:
    """The address of the pool's dataset, which has no name yet when the server starts. Its clones are younger."""
    from mtdetr.review.workspace import address_of

    query = {"$or": [{f"info.{INFO_KEY}.{key}": pool_id} for key in ("pool_id", "earlier_pool_ids")]}
    found = get_db_conn().datasets.find_one(query, ["name"], sort=[("created_at", 1)])
    return address_of(fo.load_dataset(found["name"], reload=True)) if found else None


def _refusal(request: Request) -> str:
    """Why a request would cost someone their work, or nothing."""
    from fiftyone.server.events import get_state

    if request.url.hostname not in (LOOPBACK, "::1", "localhost"):
        return "The App answers only as localhost."  # A site whose name leads here would count as the App's own.
    if request.method != "GET" and request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        return "Requests from other sites are refused."  # Any open page could otherwise run operators.
    is_edit = request.method == "PATCH" and re.fullmatch(r"/dataset/\w+/sample/\w+", request.url.path)
    if is_edit and (view := get_state().view) is not None:
        hidden = {path.partition(".")[0] for path in view._get_filtered_fields() or ()}
        if LABELS in hidden:
            return "Not saved: this view hides some boxes, which saving would delete. Filter in the sidebar instead."
    return ""


def _around(app: ASGIApp, pool_id: str) -> ASGIApp:
    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            if reason := _refusal(request := Request(scope)):
                return await JSONResponse({"detail": reason}, 403)(scope, receive, send)
            # What people type after `ssh -L`. FiftyOne would show no dataset there.
            if scope["path"] == "/" and (home := await asyncio.to_thread(_home, pool_id)):
                return await RedirectResponse(home)(scope, receive, send)
            if scope["path"] == "/media":
                await asyncio.to_thread(_fetch_if_missing, request.query_params.get("filepath", ""))
        await app(scope, receive, send)

    return handle


def _serve(port: int, pool_id: str) -> None:
    # FiftyOne's launcher sets this for all it starts, and with it set the server would not connect to the database.
    os.environ.pop("FIFTYONE_DISABLE_SERVICES", None)
    from fiftyone.server.app import app
    from fiftyone.server.events import set_port
    from hypercorn.asyncio import serve
    from hypercorn.config import Config

    class OwnHostOnly(Config):
        def response_headers(self, protocol: str) -> list[tuple[bytes, bytes]]:
            return [*super().response_headers(protocol), (b"content-security-policy", OWN_HOST_ONLY.encode())]

    config = OwnHostOnly()
    config.bind = [f"{LOOPBACK}:{port}"]
    set_port(port)
    asyncio.run(serve(_around(app, pool_id), config))  # type: ignore[arg-type]


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2])
