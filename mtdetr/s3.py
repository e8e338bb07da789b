"""Objects on S3, behind as much of `Path` as images and pools use."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, Literal, NamedTuple

from mtdetr.errors import UserError
from mtdetr.text import one_line

SCHEME = "s3://"
TIMEOUTS = {"connect_timeout": 10, "request_timeout": 60}
# pyarrow raises a bare OSError for nearly everything, so only its text tells one object's fault from an outage.
MISSING = "NO_SUCH_KEY"
FORBIDDEN = ("ACCESS_DENIED", "InvalidObjectState")


class Status(NamedTuple):
    st_size: int
    st_mtime_ns: int

    @classmethod
    def of(cls, info: Any) -> "Status":
        """In whole seconds: some servers give fractions in a listing, but none does for a single object."""
        return cls(info.size, info.mtime_ns // 10**9 * 10**9)


@cache
def _filesystem(bucket: str, endpoint: str | None) -> Any:
    from pyarrow import fs

    if endpoint:
        return fs.S3FileSystem(endpoint_override=endpoint, **TIMEOUTS)
    return fs.S3FileSystem(region=fs.resolve_s3_region(bucket), **TIMEOUTS)


@dataclass(frozen=True, order=True, slots=True)
class S3Path:
    key: str
    """With the bucket in front, and no slash at the end."""
    status: Status | None = field(default=None, compare=False, repr=False)
    """Known from a listing, which saves `stat` a request."""

    @classmethod
    def parse(cls, address: str) -> "S3Path":
        key = address.removeprefix(SCHEME).rstrip("/")
        if re.match(r"[^/]*:.*@", key):  # As a bucket's name, the secret would be sent out and printed.
            raise UserError("An s3:// address can't hold credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
        return cls(key)

    def __str__(self) -> str:
        return SCHEME + self.key

    def __fspath__(self) -> str:
        return str(self)

    def __bytes__(self) -> bytes:
        return os.fsencode(self)

    def __truediv__(self, name: str) -> "S3Path":
        return S3Path(f"{self.key}/{name}")

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "S3Path":
        return S3Path(self.key.rpartition("/")[0] or self.key)

    @contextmanager
    def _requests(self) -> Iterator[Any]:
        """A missing or forbidden object is an `OSError`, as a file is. An outage is not, as it must stop the work."""
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        try:
            yield _filesystem(self.key.partition("/")[0], endpoint)
        except (OSError, ValueError) as error:
            # A ValueError is for a name that no object can have.
            if isinstance(error, FileNotFoundError | ValueError) or MISSING in str(error):
                raise self._missing() from None
            if any(sign in str(error) for sign in FORBIDDEN):
                raise PermissionError(errno.EACCES, "S3 denies access", str(self)) from None
            raise UserError(
                f"Can't reach {self}: {one_line(str(error).rpartition('AWS Error ')[2])}\n"
                "Check the bucket's name, your AWS credentials and AWS_ENDPOINT_URL, then run the same command again."
            ) from None

    def _missing(self) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, "No such object", str(self))

    def _info(self) -> Any:
        with self._requests() as filesystem:
            return filesystem.get_file_info(self.key)

    def exists(self) -> bool:
        return bool(self._info().type.name != "NotFound")

    def is_file(self) -> bool:
        return self.status is not None or self._info().is_file

    def stat(self) -> Status:
        if self.status is not None:
            return self.status
        if not (info := self._info()).is_file:
            raise self._missing()
        return Status.of(info)

    def _listing(self, recursive: bool) -> list[Any]:
        from pyarrow import fs

        with self._requests() as filesystem:
            return list(filesystem.get_file_info(fs.FileSelector(self.key, allow_not_found=True, recursive=recursive)))

    def glob(self, pattern: str) -> Iterator["S3Path"]:
        """What lies directly in this folder and has a name like `pattern`."""
        for info in self._listing(recursive=False):
            if fnmatchcase(info.base_name, pattern):
                yield S3Path(info.path, Status.of(info) if info.is_file else None)

    def objects(self) -> Iterator["S3Path"]:
        """At any depth under this folder."""
        return (S3Path(info.path, Status.of(info)) for info in self._listing(recursive=True) if info.is_file)

    def open(self, mode: Literal["rb"]) -> Any:
        """A seekable stream, on which each read is a request."""
        with self._requests() as filesystem:
            return filesystem.open_input_file(self.key)

    def read_bytes(self, limit: int | None = None) -> bytes:
        """An object of more than `limit` bytes is not fetched, and gives `OSError(EFBIG)`."""
        with self.open("rb") as stream, self._requests():
            if limit is None or stream.size() <= limit:
                return bytes(stream.read())
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), str(self))

    def write_bytes(self, content: bytes) -> None:
        with self._requests() as filesystem, filesystem.open_output_stream(self.key, compression=None) as stream:
            stream.write(content)

    def replace(self, target: "S3Path") -> None:
        """The target changes in one step. This object goes in a second."""
        with self._requests() as filesystem:
            filesystem.move(self.key, target.key)

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(*[FileNotFoundError] * missing_ok), self._requests() as filesystem:
            filesystem.delete_file(self.key)
