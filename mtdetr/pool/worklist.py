"""The images to label, in a temporary database: as Python objects, ten million would take gigabytes."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import closing, contextmanager

from mtdetr.errors import UserError
from mtdetr.locations import Location, Stamp

Job = tuple[str, Stamp | None]
"""An image, and its stamp if it was there when it was listed."""


def _stamp(size: int | None, modified: int) -> Stamp | None:
    return None if size is None else Stamp(size, modified)


class Worklist(MutableMapping[str, Stamp | None]):
    """In the order of the paths, which are kept as bytes because a file's name need not be text."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._run = database.execute
        self._run("CREATE TABLE images (path BLOB PRIMARY KEY, size, modified) WITHOUT ROWID")

    def __setitem__(self, path: str, stamp: Stamp | None) -> None:
        self._run("REPLACE INTO images VALUES (?, ?, ?)", (os.fsencode(path), *(stamp or (None, None))))

    def __getitem__(self, path: str) -> Stamp | None:
        found = self._run("SELECT size, modified FROM images WHERE path = ?", [os.fsencode(path)]).fetchone()
        if found is None:
            raise KeyError(path)
        return _stamp(*found)

    def __delitem__(self, path: str) -> None:
        if not self._run("DELETE FROM images WHERE path = ?", [os.fsencode(path)]).rowcount:
            raise KeyError(path)

    def __iter__(self) -> Iterator[str]:
        return (os.fsdecode(path) for (path,) in self._run("SELECT path FROM images ORDER BY path"))

    def jobs(self) -> Iterator[Job]:
        """`items`, with one query in all."""
        rows = self._run("SELECT path, size, modified FROM images ORDER BY path")
        return ((os.fsdecode(path), _stamp(size, modified)) for path, size, modified in rows)

    def __len__(self) -> int:
        return int(self._run("SELECT count(*) FROM images").fetchone()[0])


@contextmanager
def worklist(images: Iterable[Location]) -> Iterator[Worklist]:
    """Images are stamped before they are read, so that one which changes in between is labelled again next time."""
    try:
        # With no name, SQLite makes a file only when its cache is full, and one that not even a kill leaves behind.
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            stamps = Worklist(database)
            stamps.update((str(path), Stamp.of(path)) for path in images)
            yield stamps
    except sqlite3.OperationalError as error:
        raise UserError(f"Can't keep the list of images: {error}. Set TMPDIR to a folder with room.") from None
