"""Changes a pool in steps that are each one rename, so that it is whole at every moment."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq

from mtdetr.errors import UserError
from mtdetr.files import LOCK_NAME, replacing, sole_writer, write_text
from mtdetr.pool.manifest import MANIFEST_NAME, Manifest
from mtdetr.pool.rows import Row, Stamp, stamps, to_table
from mtdetr.pool.store import FAILURES_NAME, FINGERPRINT_KEY, Pool

BYTES_PER_PART = 64 * 2**20
SECONDS_PER_PART = 30


@dataclass
class _Unsaved:
    """Rows and their part's name are replaced as one, so a save that Ctrl-C cuts short can be repeated safely."""

    name: str = field(default_factory=lambda: f"part-{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid4().hex[:8]}.parquet")
    started: float = field(default_factory=monotonic)
    rows: list[Row] = field(default_factory=list)
    nbytes: int = 0


class PoolWriter:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._unsaved = _Unsaved()
        self._failures = pool.failures()

    def make_room(self, images: Mapping[str, Stamp | None]) -> list[str]:
        """Removes the rows of images that have changed, and returns the images that now have no row.

        Old rows go before new ones come, so no reader meets an image twice. An image that can't be reached keeps
        its row: its disk may only be unplugged.
        """
        missing = dict.fromkeys(images)
        for part in self._pool.parts():
            current: list[bool] = []
            for batch in self._pool.read_part(part, ["path", *Stamp._fields]):
                for path, stamp in zip(batch["path"].to_pylist(), stamps(batch), strict=True):
                    current.append(images.get(path) in (None, stamp))
                    if current[-1]:
                        missing.pop(path, None)
            if not any(current):
                part.unlink()
            elif not all(current):
                self._write(pa.Table.from_batches(self._pool.read_part(part)).filter(current), part)
        self._failures = {
            path: reason for path, reason in self._failures.items() if path not in images and Stamp.of(path)
        }
        return list(missing)

    def add(self, row: Row) -> None:
        unsaved = self._unsaved
        unsaved.rows.append(row)
        unsaved.nbytes += row.nbytes
        if unsaved.nbytes >= BYTES_PER_PART or monotonic() - unsaved.started >= SECONDS_PER_PART:
            self.save()

    def fail(self, path: str, reason: str) -> None:
        self._failures[path] = reason

    def save(self) -> None:
        if self._unsaved.rows:
            self._write(to_table(self._unsaved.rows), self._pool.path / self._unsaved.name)
        self._unsaved = _Unsaved()
        failures = [{"path": path, "reason": reason} for path, reason in sorted(self._failures.items())]
        write_text(self._pool.path / FAILURES_NAME, json.dumps(failures, indent=2) + "\n")

    def _write(self, table: pa.Table, part: Path) -> None:
        table = table.replace_schema_metadata({FINGERPRINT_KEY: self._pool.manifest.fingerprint})
        with replacing(part) as partial:
            pq.write_table(table, partial, compression="zstd", use_dictionary=False)


def _continued(folder: Path, wanted: Manifest) -> Manifest:
    """The manifest that `folder` should have, if rows like those of `wanted` may go into it."""
    if not (folder / MANIFEST_NAME).exists():
        left_by_a_kill = {LOCK_NAME, f".{MANIFEST_NAME}.partial"}
        if folder.is_file() or any(entry.name not in left_by_a_kill for entry in folder.glob("*")):
            raise UserError(f"{folder} is neither a pool nor an empty folder. Choose another --out.")
        return wanted
    found = Manifest.read(folder)
    if found.fingerprint != wanted.fingerprint:
        raise UserError(
            f"The pool {folder} was labelled by another model. Choose another --out, or leave it out for a new pool."
        )
    if found.keep != wanted.keep:
        setting = "no --keep" if found.keep is None else f"--keep {found.keep}"
        raise UserError(f"The pool {folder} was labelled with {setting}. Use the same, or choose another --out.")
    return found.model_copy(update={"thresholds": wanted.thresholds})


@contextmanager
def writing(folder: Path, wanted: Manifest) -> Iterator[PoolWriter]:
    """Creates or continues a pool. What was added is saved however the block ends."""
    _continued(folder, wanted)  # Taking the lock writes a file, which a folder that isn't ours must not get.
    with sole_writer(folder):
        manifest = _continued(folder, wanted)
        for partial in folder.glob(".*.partial"):
            partial.unlink()
        manifest.write(folder)
        writer = PoolWriter(Pool(folder, manifest))
        try:
            yield writer
        finally:
            writer.save()
