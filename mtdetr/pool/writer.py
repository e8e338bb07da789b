"""Changes a pool in steps that are each one rename or removal, so that it is whole at every moment."""

import json
from collections.abc import Iterator, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from time import monotonic
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq

from mtdetr.errors import UserError
from mtdetr.interrupts import uninterrupted
from mtdetr.locations import Location, Stamp
from mtdetr.pool.folders import HeldFolder, holding, is_vacant
from mtdetr.pool.manifest import MANIFEST_NAME, Manifest
from mtdetr.pool.rows import Row, stamps, to_table
from mtdetr.pool.store import FAILURES_NAME, FINGERPRINT_KEY, Pool

BYTES_PER_PART = 64 * 2**20
SECONDS_PER_PART = 30


@dataclass
class _Unsaved:
    """Rows keep their part's name, so a save that is cut short can be repeated safely."""

    name: str = field(default_factory=lambda: f"part-{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid4().hex[:8]}.parquet")
    started: float = field(default_factory=monotonic)
    rows: list[Row] = field(default_factory=list)
    nbytes: int = 0


class PoolWriter:
    def __init__(self, folder: HeldFolder, manifest: Manifest) -> None:
        self._folder = folder
        self._pool = Pool(folder.path, manifest)
        self._previous, self._unsaved = _Unsaved(), _Unsaved()
        self._saver = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._failures = self._pool.failures()

    def make_room(self, images: MutableMapping[str, Stamp | None]) -> None:
        """Removes the rows of images that have changed, and leaves in `images` those that now have no row.

        Old rows go before new ones come, so no reader meets an image twice. An image that can't be reached keeps
        its row: its disk may only be unplugged.
        """
        self._failures = {
            path: reason for path, reason in self._failures.items() if path not in images and Stamp.of(path)
        }
        for part in self._pool.parts():
            current: list[bool] = []
            for batch in self._pool.read_part(part, ["path", *Stamp._fields]):
                for path, stamp in zip(batch["path"].to_pylist(), stamps(batch), strict=True):
                    current.append(images.get(path) in (None, stamp))
                    if current[-1]:
                        images.pop(path, None)
            if not any(current):
                self._folder.remove(part.name)
            elif not all(current):
                self._write(pa.Table.from_batches(self._pool.read_part(part)).filter(current), part.name)

    def add(self, row: Row) -> None:
        """A full part is saved on another thread, while the next one fills."""
        unsaved = self._unsaved
        unsaved.rows.append(row)
        unsaved.nbytes += row.nbytes
        full = unsaved.nbytes >= BYTES_PER_PART or monotonic() - unsaved.started >= SECONDS_PER_PART
        if self._saving and (full or self._saving.done()):
            self._saving.result()
            self._saving = None
        if full:
            self._previous, self._unsaved = unsaved, _Unsaved()
            self._saving = self._saver.submit(self._save, [unsaved], self._failures.copy())

    def fail(self, path: str, reason: str) -> None:
        self._failures[path] = reason

    def close(self) -> None:
        """Saves the rest, and the part before it if that has failed or was interrupted."""
        self._saver.shutdown()
        self._save([self._previous, self._unsaved], self._failures)

    def _save(self, parts: list[_Unsaved], reasons: dict[str, str]) -> None:
        for part in parts:
            if part.rows:
                self._write(to_table(part.rows), part.name)
                part.rows = []
        failures = [{"path": path, "reason": reason} for path, reason in sorted(reasons.items())]
        self._folder.write(FAILURES_NAME, f"{json.dumps(failures, indent=2)}\n".encode())

    def _write(self, table: pa.Table, name: str) -> None:
        table = table.replace_schema_metadata({FINGERPRINT_KEY: self._pool.manifest.fingerprint})
        content = pa.BufferOutputStream()
        # No reader filters by the numbers inside an array, and their statistics would take a third of the time.
        scalars = [column.name for column in table.schema if not pa.types.is_nested(column.type)]
        pq.write_table(table, content, compression="zstd", use_dictionary=False, write_statistics=scalars)
        self._folder.write(name, content.getvalue())


def _continued(folder: Location, wanted: Manifest) -> Manifest:
    """The manifest that `folder` should have, if rows like those of `wanted` may go into it."""
    if not (folder / MANIFEST_NAME).exists():
        if not is_vacant(folder):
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
    return found.model_copy(update={"thresholds": wanted.thresholds, "model": wanted.model or found.model})


@contextmanager
def writing(folder: Location, wanted: Manifest) -> Iterator[PoolWriter]:
    """Creates or continues a pool. What was added is saved however the block ends."""
    _continued(folder, wanted)  # Taking the lock writes a file, which a folder that isn't ours must not get.
    with holding(folder) as held:
        manifest = _continued(folder, wanted)
        held.write(MANIFEST_NAME, f"{manifest.model_dump_json(indent=2)}\n".encode())
        writer = PoolWriter(held, manifest)
        try:
            yield writer
        finally:
            with uninterrupted():
                writer.close()
