"""Starts and stops a server."""

import os
import re
import socket
import threading
import time
from contextlib import suppress
from typing import Any, Self

from mtdetr.errors import UserError
from mtdetr.model.sources import ModelSource, server_url
from mtdetr.runtimes.loading import load_fastest
from mtdetr.runtimes.messages import MEGABYTE, TOKEN_VARIABLE
from mtdetr.runtimes.model import Model
from mtdetr.runtimes.remote import RemoteModel

try:
    import uvicorn

    from mtdetr.serving.app import create_app
    from mtdetr.serving.guards import is_loopback
except ModuleNotFoundError as error:
    raise UserError(f'Serving needs {error.name}. In the mtdetr folder, run: pip install ".[serve]"') from None

SHUTDOWN_SECONDS = 20


class Server:
    """Answers at `url` from a thread of its own, until `stop` or the end of a `with` block."""

    def __init__(self, app: Any, listener: socket.socket, model: Model, needs_token: bool) -> None:
        self.model, self.needs_token = model, needs_token
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        config = uvicorn.Config(
            app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=SHUTDOWN_SECONDS
        )
        self._server = uvicorn.Server(config)
        self._ended = threading.Event()
        threading.Thread(target=self._run, args=(listener,), daemon=True).start()
        while not self._server.started:
            if self._ended.wait(0.01):
                raise RuntimeError("uvicorn did not start")

    def _run(self, listener: socket.socket) -> None:
        try:
            self._server.run([listener])
        finally:
            self._ended.set()

    def wait(self) -> None:
        """Until Ctrl-C, which stops the server."""
        with self, suppress(KeyboardInterrupt):
            while not self._ended.is_set():
                time.sleep(0.2)

    def stop(self) -> None:
        """Requests that are under way get their answers first."""
        self._server.should_exit = True
        self._ended.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def serve(
    model: Model | ModelSource | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    runtime: str | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    max_queue: int = 128,
    max_upload: float = 32,
    wait: bool = True,
) -> Server:
    """Serves a model over HTTP; by default the newest run. With `wait=False` this returns once it answers.

    Any `host` but loopback needs a `token`, by default $MTDETR_TOKEN. Port 0 takes a free one. `max_upload` is in MB.
    """
    token = token or os.environ.get(TOKEN_VARIABLE) or None
    if token is None and not is_loopback(host):
        raise UserError(
            f"Other machines could reach {host or 'every address'}, so it needs a token. Set one first:\n"
            f"export {TOKEN_VARIABLE}=$(python -c 'import secrets; print(secrets.token_urlsafe())')"
        )
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise UserError("The token must fit in an HTTP header: ASCII letters, digits and signs, with no spaces.")
    for name, value in (("--max-queue", max_queue), ("--max-upload", max_upload)):
        if not 0 < value < float("inf"):
            raise UserError(f"{name} must be more than 0, not {value}.")
    if isinstance(model, RemoteModel) or (isinstance(model, str | os.PathLike) and server_url(model)):
        raise UserError("That model is a server already. Name a run folder, a model file, an .onnx or an .engine.")
    if isinstance(model, Model) and (runtime or device):
        raise UserError("A loaded model keeps its runtime and device. Pass them to mtdetr.load instead.")
    listener = _listen(host, port)  # first, so that a port in use is known before a slow load
    try:
        loaded = model if isinstance(model, Model) else load_fastest(model, runtime=runtime, device=device)
        app = create_app(
            loaded,
            token=token,
            batch_size=loaded.choose_batch_size(batch_size),
            max_queue=max_queue,
            max_upload_bytes=round(max_upload * MEGABYTE),
        )
        server = Server(app, listener, loaded, token is not None)
    except BaseException:
        listener.close()
        raise
    if wait:
        server.wait()
    return server


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UserError(f"Can't listen on {host} port {port}: {reason}. Choose another --port or --host.") from None
    # Connections inherit this. Without it, each answer's body waits 40 ms for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
