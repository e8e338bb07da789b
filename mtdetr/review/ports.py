"""Where the App listens."""

import socket

from mtdetr.errors import UserError

LOOPBACK = "127.0.0.1"


def free_port(port: int) -> int:
    """`port` if it is free, or any free one for 0."""
    try:
        with socket.create_server((LOOPBACK, port)) as probe:
            return probe.getsockname()[1]
    except (OSError, OverflowError):
        raise UserError(f"Port {port} is in use or not allowed. Choose another with --port.") from None
