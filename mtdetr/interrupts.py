"""Lets long work finish its step and save when it is told to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


@contextmanager
def _handling(handler: Callable[..., object], *signals: signal.Signals) -> Iterator[None]:
    # Only the main thread may handle signals.
    allowed = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in signals if allowed}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """In the block, Ctrl-C or SIGTERM sets the event. Ctrl-C after that interrupts at once.

    SIGTERM does not: a scheduler and torchrun may each send one.
    """
    requested = threading.Event()

    def handle(number: int, _: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    with _handling(handle, signal.SIGINT, signal.SIGTERM):
        yield requested


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A first Ctrl-C or SIGTERM takes effect only after the block."""
    with stop_requests() as requested:
        yield
    if requested.is_set():
        raise KeyboardInterrupt


def sigterm_as_ctrl_c() -> AbstractContextManager[None]:
    """By default SIGTERM ends Python without running a `finally`. Afterwards it does what it did before."""
    return _handling(signal.default_int_handler, signal.SIGTERM)
