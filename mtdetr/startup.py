"""Importing torch and timm makes most of a million objects, which Python would search for garbage again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def starting_up() -> Iterator[None]:
    """No garbage is collected in the block, and what it made counts as old afterwards."""
    if not gc.isenabled() or gc.get_freeze_count():  # The program has its own plans for the collector.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()
        gc.enable()
