"""Writing that a kill or a second writer can't leave half done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mtdetr.errors import UserError

LOCK_NAME = ".lock"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write. It becomes `path` if the block ends well, and is removed if not."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Creates `folder` and holds its lock, which the system frees if the process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK_NAME)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"Another mtdetr command is writing to {folder}. Wait for it, or choose another --out."
        ) from None
    try:
        yield
    finally:
        lock.release()
