"""Where an image or a pool is: on a disk, or on S3."""

import os
import re
from pathlib import Path
from typing import NamedTuple, Self

from mtdetr.errors import UserError
from mtdetr.s3 import SCHEME, S3Path

AnyPath = str | os.PathLike[str]
Location = Path | S3Path


def is_address(source: AnyPath) -> bool:
    """Such as s3://bucket or http://host, which `Path` would spoil."""
    return re.match(r"[A-Za-z][A-Za-z0-9+]+://", os.fspath(source)) is not None


def located(path: AnyPath) -> Location:
    """A path as it stands in a listing or a pool."""
    if isinstance(path, Path | S3Path):
        return path
    return S3Path.parse(os.fspath(path)) if os.fspath(path).startswith(SCHEME) else Path(path)


def locate(source: AnyPath) -> Location:
    """A path as a user typed it."""
    location = located(source)
    if isinstance(location, S3Path) and location.key:
        return location
    if is_address(source):
        raise UserError(f"{os.fspath(source)} can't be opened. Name a path on this machine, or s3://BUCKET/FOLDER.")
    return Path(source).expanduser()


def from_here(path: str) -> str:
    """As people would type it: relative, if it is under the current folder."""
    return path.removeprefix(f"{Path.cwd()}{os.sep}")


class Stamp(NamedTuple):
    """Tells a file from another under the same name without reading it."""

    size_bytes: int
    modified_ns: int

    @classmethod
    def of(cls, path: AnyPath) -> Self | None:
        """None if the file can't be reached."""
        try:
            status = located(path).stat()
        except (OSError, ValueError):
            return None
        return cls(status.st_size, status.st_mtime_ns)
