"""The images that need no annotator: those that the user names, and rows for any that the pool lacks."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from mtdetr.console import progress, say
from mtdetr.data.dataset import read_dataset
from mtdetr.data.formats.yolo_description import DESCRIPTION_SUFFIXES
from mtdetr.data.listing import IMAGE_SUFFIXES, LIST_SUFFIXES, absolute, find_images
from mtdetr.database import DATASET_PREFIX
from mtdetr.errors import UserError
from mtdetr.locations import AnyPath, Stamp, is_address
from mtdetr.pool.candidates import Summaries, drawn
from mtdetr.pool.outcomes import Order
from mtdetr.pool.plans import write_whole
from mtdetr.pool.rows import Row, stamps, to_table
from mtdetr.pool.store import Pool
from mtdetr.runtimes.model import Model
from mtdetr.text import counted

LABEL_SUFFIXES = (".json", ".xml", *DESCRIPTION_SUFFIXES)
CACHE_NAME = "_known.arrow"
MOST_EMBEDDED = 4096


def named_images(sources: AnyPath | Iterable[AnyPath]) -> set[str]:
    """Each source is an image, a folder, a glob, a list file or a set of labels."""
    sources = [sources] if isinstance(sources, str | os.PathLike) else sources
    return {str(path) for source in sources for path in _images_of(os.fspath(source))}


def _images_of(source: str) -> Iterable[object]:
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if suffix in LABEL_SUFFIXES or source.startswith(DATASET_PREFIX):
        return _labelled_in(source)
    if suffix in IMAGE_SUFFIXES and "*" not in source and not path.is_dir():  # It need not be there any more.
        return [source if is_address(source) else absolute(path)]
    if path.is_file() and suffix not in LIST_SUFFIXES:
        return [absolute(path)]
    try:
        return list(find_images(source))
    except UserError:
        if path.is_dir():  # Its labels may be for images that lie elsewhere.
            return _labelled_in(source)
        raise


def _labelled_in(source: str) -> Iterator[Path]:
    return (path for labels in read_dataset(source).splits.values() for path in labels.paths())


def summaries_of(paths: Collection[str], pool: Pool, load: Callable[[], Model | None]) -> list[Summaries]:
    """For images that are not in the pool, from its model. They are kept with the pool for the next plan."""
    listed = drawn(paths, MOST_EMBEDDED)
    if len(paths) > len(listed):
        say(f"Of {len(paths):,} labelled images outside the pool, {len(listed):,} are compared with it.")
    now = {path: Stamp.of(path) for path in listed}
    batches = []
    for batch in _cached(pool):
        rows = zip(batch["path"].to_pylist(), stamps(batch), strict=True)
        # The row of an image that has gone since still shows what is covered.
        batches.append(batch.filter([path in now and now[path] in (None, stamp) for path, stamp in rows]))
    cached = {path for batch in batches for path in batch["path"].to_pylist()}
    jobs = [(path, stamp) for path, stamp in now.items() if stamp and path not in cached]
    if jobs and (model := load()) and (new := _rows(model, pool, jobs)):
        batches += to_table(new).to_batches()
        _keep(pa.Table.from_batches(batches), pool)
    if unseen := len(listed) - sum(map(len, batches)):
        say(f"Can't look at {counted(unseen, 'labelled image')} outside the pool, so copies of them may be chosen.")
    return [Summaries.of(batch, pool.manifest.thresholds) for batch in batches if len(batch)]


def _rows(model: Model, pool: Pool, jobs: list[tuple[str, Stamp]]) -> list[Row]:
    order = Order(model.source, None, pool.manifest.fingerprint, pool.manifest.keep, None)
    rows = []
    with progress("Looking at the labelled images", len(jobs), "images") as bar:
        for outcome in order.label(model, jobs):
            if isinstance(outcome, Row):
                rows.append(outcome)
                bar.advance()
    return rows


def _cached(pool: Pool) -> list[pa.RecordBatch]:
    try:
        return list(pa.ipc.open_file((pool.path / CACHE_NAME).read_bytes()).read_all().to_batches())
    except (OSError, pa.ArrowInvalid):
        return []


def _keep(table: pa.Table, pool: Pool) -> None:
    content = pa.BufferOutputStream()
    with pa.ipc.new_file(content, table.schema) as file:
        file.write_table(table)
    with suppress(OSError):  # `store_plan` mentions a pool that can't be written.
        write_whole(pool.path / CACHE_NAME, content.getvalue().to_pybytes())
