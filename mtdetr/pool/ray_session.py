"""Joins the user's Ray cluster, or starts one that only this machine can reach."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib.util import find_spec
from unittest.mock import patch

from mtdetr.console import say
from mtdetr.errors import UserError
from mtdetr.interrupts import sigterm_as_ctrl_c
from mtdetr.text import one_line

# Despite its name, the second is Ray's one switch for listening on loopback only, on every system.
PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def require_ray() -> None:
    if find_spec("ray") is None:
        raise UserError('--ray needs Ray. In the mtdetr folder, run: pip install ".[ray]"')


@contextmanager
def ray_session() -> Iterator[None]:
    """The session that the caller has open, or else the cluster that RAY_ADDRESS names, or else one of its own."""
    import ray

    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS") or "local"
    # Ray reports a dead worker on stdout, which is for results.
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        if address == "local":
            say("Starting Ray on this machine. Set RAY_ADDRESS to use a cluster.")
            stack.enter_context(patch.dict(os.environ, PRIVATE))
            stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            # Even with the dashboard and usage statistics off, Ray starts this server, whose only work is then to ask
            # three clouds' metadata services where it is running. No setting prevents that.
            stack.enter_context(patch("ray._private.node.Node.start_api_server"))
        stack.callback(ray.shutdown)
        try:
            with sigterm_as_ctrl_c():  # For its end, which takes away the handler that Ray installs.
                ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            reason = one_line(error)
            raise UserError(f"Can't start or reach Ray ({address}): {reason}\nCheck RAY_ADDRESS.") from None
        yield
