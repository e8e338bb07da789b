"""Recognises a file by its bytes, whatever its name and time."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

from mtdetr.data.prefetch import MAX_THREADS, prefetch
from mtdetr.locations import Location, Stamp

PIECE_BYTES = 4096
QUICK_DIGEST_LENGTH = 24


def file_digest(path: Location) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def quick_digest(path: Location) -> str:
    """Of the size, and of the first, middle and last bytes. Two uncompressed frames can well have the same."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as stream:
        for start in (0, size // 2, max(0, size - PIECE_BYTES)):
            stream.seek(start)
            digest.update(stream.read(PIECE_BYTES))
    return digest.hexdigest()[:QUICK_DIGEST_LENGTH]


def is_quick(digest: str | None) -> bool:
    """Datasets and label folders of release 0.3 hold such digests."""
    return len(digest or "") == QUICK_DIGEST_LENGTH


def has_digest(path: Location, digest: str | None) -> bool:
    """False too for a file that can't be read."""
    try:
        return digest is not None and digest == (quick_digest if is_quick(digest) else file_digest)(path)
    except OSError:
        return False


def originals(paths: Iterable[Location], known: Collection[Path]) -> dict[Location, Path]:
    """For each of `paths` that is one of `known`, or has the very bytes of one: that one."""
    by_size = defaultdict(list)
    for path in sorted(known):
        by_size[path.stat().st_size].append(path)
    found: dict[Location, Path] = {}
    suspects = {}
    for suspect in paths:
        if isinstance(suspect, Path) and suspect in known:
            found[suspect] = suspect
        elif (stamp := Stamp.of(suspect)) and stamp.size_bytes in by_size:
            suspects[suspect] = stamp.size_bytes
    by_digest = defaultdict(list)
    for size in set(suspects.values()):
        for path in by_size[size]:
            by_digest[quick_digest(path)].append(path)
    digest_of = cache(file_digest)

    def original(suspect: Location) -> Path | None:
        try:
            alike = by_digest.get(quick_digest(suspect), [])
            return next((path for path in alike if digest_of(path) == digest_of(suspect)), None)
        except OSError:  # Whoever reads it next names it.
            return None

    matches = zip(suspects, prefetch(original, suspects, MAX_THREADS, waits=True), strict=True)
    return found | {suspect: path for suspect, path in matches if path}
