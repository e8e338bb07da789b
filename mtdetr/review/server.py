"""FiftyOne's web server, as a process that ends with its parent."""

import asyncio
import os
import socket
import sys
import time
from pathlib import Path

from fiftyone.core.service import Service

from mtdetr.errors import UserError
from mtdetr.review.ports import LOOPBACK

# The App's pages ask for fonts and more from other hosts, whatever its telemetry setting. This makes browsers refuse.
OWN_HOST_ONLY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"


class AppServer(Service):
    """Used without a FiftyOne `Session`, which prints on stdout and joins whatever server has its port."""

    service_name = "server"
    allow_headless = True

    def __init__(self, port: int) -> None:
        self.port = port
        super().__init__()

    @property
    def command(self) -> list[str]:
        # -P keeps this folder off the import path, where its modules would hide others of the same name.
        return [sys.executable, "-P", str(Path(__file__).absolute()), str(self.port)]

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


def _serve(port: int) -> None:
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
    asyncio.run(serve(app, config))


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
