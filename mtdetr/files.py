"""Writing that a kill or a second writer can't leave half done."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mtdetr.errors import UserError

LOCK_NAME = ".mtdetr.lock"
PARTIAL_SUFFIX = ".partial"
OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class BusyError(UserError):
    def __init__(self, folder: os.PathLike[str]) -> None:
        super().__init__(f"Another mtdetr command is writing to {folder}. Wait for it, or choose another --out.")


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Holds a lock that the system frees if the process dies, and removes its file afterwards."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path, blocking=wait):
        try:
            yield
        finally:
            # While it is held, so that whoever has opened the old file sees that it is gone and starts again.
            # Windows refuses, and there filelock removes it.
            with suppress(OSError):
                path.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write. It becomes `path` if the block ends well, and is removed if not.

    Writers of one path take turns. They share the hidden name, so the next one clears what a kill has left.
    """
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        with locked(partial.with_name(f"{partial.name}.lock")):
            try:
                partial.unlink(missing_ok=True)
                yield partial
                with partial.open("rb+") as written:
                    os.fsync(written.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        if partial.name in str(error.filename):  # People know only the name that they asked for.
            error.filename = str(path)
        raise


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def _concerns(folder: Path, error: OSError) -> bool:
    """Whether the disk is full, or the error names something in `folder` or on the way to it."""
    if not isinstance(error.filename, str | os.PathLike):
        return error.errno in OUT_OF_SPACE
    named, folder = Path(error.filename).absolute(), folder.absolute()
    return named.is_relative_to(folder) or folder.is_relative_to(named)


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Creates `folder` and holds its lock. A failure to write there, in the block too, is a `UserError`."""
    try:
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(folder / LOCK_NAME, wait=False))
            except Timeout:
                raise BusyError(folder) from None
            yield
    except OSError as error:
        if not _concerns(folder, error):
            raise
        raise UserError(
            f"Can't write to {folder}: {error.strerror}.\n"
            "Put that right and the same command goes on, or choose another --out."
        ) from None
