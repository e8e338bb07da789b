"""Runs a model over images and into a pool."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import numpy as np

from mtdetr.console import progress
from mtdetr.data.listing import absolute, list_images
from mtdetr.errors import ImageError, UserError
from mtdetr.model.result import Result
from mtdetr.model.sources import ModelSource
from mtdetr.pool.manifest import Manifest
from mtdetr.pool.rows import Row, Stamp
from mtdetr.pool.store import FAILURES_NAME, POOLS, PoolSource
from mtdetr.pool.writer import writing
from mtdetr.runtimes.loading import load_fastest
from mtdetr.runtimes.model import Model


@dataclass(frozen=True)
class Labelled:
    """What one call of `pseudolabel` did. It can be passed wherever a pool is named."""

    pool: Path
    labelled: int
    unchanged: int
    """Images that had their row already."""
    failed: int
    runtime: str
    device: str
    images_per_second: float

    @property
    def failures_file(self) -> Path:
        return self.pool / FAILURES_NAME

    def __fspath__(self) -> str:
        return str(self.pool)


def pseudolabel(
    images: str | os.PathLike[str],
    model: Model | ModelSource | None = None,
    out: PoolSource | None = None,
    *,
    keep: int | None = None,
    runtime: str | None = None,
    device: str | None = None,
    batch_size: int | None = None,
) -> Labelled:
    """Soft-labels a folder, glob or list file of images. Calling it again labels only what is new or has changed.

    With `keep`, a row holds only that many queries: those most likely to be objects.
    """
    for name, value in (("--keep", keep), ("--batch-size", batch_size)):
        if value is not None and value < 1:
            raise UserError(f"{name} must be 1 or more, not {value}.")
    # Stamped before they are read, so that a file which changes in between is labelled again next time.
    stamps = {path: Stamp.of(path) for path in map(str, list_images(images))}
    if not isinstance(model, Model):
        model = load_fastest(model, runtime=runtime, device=device)
    elif runtime or device:
        raise UserError("A loaded model keeps its runtime and device. Pass them to mtdetr.load instead.")
    if not model.card.fingerprint:
        raise UserError("This model has no fingerprint to tell its rows from another's. Save it and load the file.")
    folder = _default_folder(images, model.card.fingerprint, keep) if out is None else Path(out).expanduser()

    labelled = 0
    with writing(folder, Manifest.for_model(model.card, keep)) as writer:
        paths = writer.make_room(stamps)
        started = monotonic()
        with progress("Labelling", len(stamps), "images", completed=len(stamps) - len(paths)) as bar:
            for path, outcome in _outcomes(model, paths, batch_size):
                if isinstance(outcome, str):
                    writer.fail(path, outcome)
                elif (stamp := stamps[path]) is None:
                    writer.fail(path, "it appeared only after labelling had started")
                else:
                    writer.add(Row.from_result(path, stamp, outcome, keep))
                    labelled += 1
                bar.advance()
    return Labelled(
        pool=folder,
        labelled=labelled,
        unchanged=len(stamps) - len(paths),
        failed=len(paths) - labelled,
        runtime=model.runtime.name,
        device=str(model.runtime.device),
        images_per_second=labelled / max(monotonic() - started, 1e-9),
    )


def _default_folder(images: str | os.PathLike[str], fingerprint: str, keep: int | None) -> Path:
    source = Path(images).expanduser()
    source = source.resolve() if source.is_dir() else absolute(source)
    name = re.sub(r"\W+", "-", source.name).strip("-")[:40] or "images"
    place = hashlib.sha256(os.fsencode(source)).hexdigest()[:6]
    return POOLS / f"{name}-{place}-{fingerprint[:8]}{f'-keep{keep}' if keep else ''}"


def _outcomes(model: Model, paths: list[str], batch_size: int | None) -> Iterator[tuple[str, Result | str]]:
    """Each path with its result, or with the reason why it has none."""
    for index, outcome in model.stream(paths, batch_size):
        path = paths[index]
        if isinstance(outcome, ImageError):
            yield path, outcome.reason
        elif path.encode(errors="replace").decode() != path:
            yield path, "its path is not UTF-8, which Parquet needs; rename it"
        elif not all(np.isfinite(array).all() for array in (outcome.boxes, outcome.probs, outcome.embedding)):
            yield path, "the model's output is not finite"
        else:
            yield path, outcome
