"""Runs a model over images and into a pool."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

from mtdetr.console import progress
from mtdetr.data.listing import absolute, find_images
from mtdetr.errors import UserError
from mtdetr.interrupts import sigterm_as_ctrl_c
from mtdetr.locations import AnyPath, Location, locate
from mtdetr.model.sources import ModelSource
from mtdetr.pool.manifest import Manifest
from mtdetr.pool.outcomes import Failure, Order, Outcome, Started
from mtdetr.pool.ray_session import ray_session, require_ray
from mtdetr.pool.store import FAILURES_NAME, PoolSource, default_folder
from mtdetr.pool.workers import default_devices, label_on, named_devices
from mtdetr.pool.worklist import Worklist, worklist
from mtdetr.pool.writer import PoolWriter, writing
from mtdetr.runtimes.loading import load, load_fastest
from mtdetr.runtimes.model import Model

SECONDS_BETWEEN_COUNTS = 0.05
"""Moving the bar for each image would take as long as making its row."""


@dataclass(frozen=True)
class Labelled:
    """What one call of `pseudolabel` did. It can be passed wherever a pool is named."""

    pool: Location
    labelled: int
    unchanged: int
    """Images that had their row already."""
    failed: int
    runtime: str
    device: str
    """Several are joined by commas."""
    images_per_second: float

    @property
    def failures_file(self) -> Location:
        return self.pool / FAILURES_NAME

    def __fspath__(self) -> str:
        return str(self.pool)


def pseudolabel(
    images: AnyPath,
    model: Model | ModelSource | None = None,
    out: PoolSource | None = None,
    *,
    keep: int | None = None,
    runtime: str | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    ray: bool = False,
) -> Labelled:
    """Soft-labels a folder, glob or list file of images. Calling it again labels only what is new or has changed.

    `images` and `out` may be on S3. With `keep`, a row holds only that many queries: those most likely to be objects.
    A model that is named, not loaded, runs on every GPU, on the devices in a list such as "cuda:0,cuda:2", or with
    `ray` on a Ray cluster.
    """
    for name, value in (("--keep", keep), ("--batch-size", batch_size)):
        if value is not None and value < 1:
            raise UserError(f"{name} must be 1 or more, not {value}.")
    # Workers are ended last, so that the rows are saved even if that is slow.
    with sigterm_as_ctrl_c(), worklist(find_images(images)) as todo, ExitStack() as workers:
        loaded = _load(model, runtime, device, ray)
        if not loaded.card.fingerprint:
            raise UserError("This model has no fingerprint to tell its rows from another's. Save it and load the file.")
        order = Order(loaded.source, runtime, loaded.card.fingerprint, keep, batch_size)
        folder = default_folder(images, order.fingerprint, keep) if out is None else locate(out)
        source = str(absolute(loaded.source)) if Path(loaded.source).exists() else None

        with writing(folder, Manifest.for_model(loaded.card, keep, source)) as writer:
            listed = len(todo)
            writer.make_room(todo)
            count, started = len(todo), monotonic()
            shared = count > 0 and loaded is not model
            if shared and ray:
                outcomes = _on_ray(order, todo, device, workers)
            elif shared and (devices := named_devices(device) or default_devices(loaded, device, count)):
                order = replace(order, share=count // len(devices))
                outcomes = workers.enter_context(closing(label_on(devices, order, todo.jobs())))
            else:
                loaded.expect(count)
                outcomes = order.label(loaded, todo.jobs())
            labelled, used = _store(outcomes, writer, listed, listed - count)
    return Labelled(
        pool=folder,
        labelled=labelled,
        unchanged=listed - count,
        failed=count - labelled,
        runtime=",".join(sorted({each.runtime for each in used})),
        device=",".join(sorted({each.device for each in used})),
        images_per_second=labelled / max(monotonic() - started, 1e-9),
    )


def _load(model: Model | ModelSource | None, runtime: str | None, device: str | None, ray: bool) -> Model:
    """Also where other processes will do the work: a mistake shows once, and before there is a pool."""
    if isinstance(model, Model):
        if ray:
            raise UserError("Ray's workers load the model themselves. Pass its run folder or file, not a loaded model.")
        if runtime or device:
            raise UserError("A loaded model keeps its runtime and device. Pass them to mtdetr.load instead.")
        return model
    if not ray:
        return load_fastest(model, runtime=runtime, device=next(iter(named_devices(device)), device))
    require_ray()
    if device not in (None, "cpu", "cuda"):
        raise UserError(f"Ray assigns the devices, so --device can be cpu or cuda, and not {device}.")
    return load(model, device="cpu")  # The machine that drives a cluster often has no GPU.


def _on_ray(order: Order, todo: Worklist, device: str | None, workers: ExitStack) -> Iterable[Outcome]:
    workers.enter_context(ray_session())
    from mtdetr.pool.cluster import label_on_ray

    return workers.enter_context(closing(label_on_ray(order, todo.jobs(), len(todo), device)))


def _store(outcomes: Iterable[Outcome], writer: PoolWriter, total: int, done: int) -> tuple[int, set[Started]]:
    """How many rows there were, and what computed them."""
    rows, used = 0, set()
    uncounted, counted_at = 0, monotonic()
    with progress("Labelling", total, "images", completed=done) as bar:
        for outcome in outcomes:
            if isinstance(outcome, Started):
                used.add(outcome)
                continue
            if isinstance(outcome, Failure):
                writer.fail(outcome.path, outcome.reason)
            else:
                writer.add(outcome)
                rows += 1
            uncounted += 1
            if monotonic() - counted_at > SECONDS_BETWEEN_COUNTS:
                bar.advance(uncounted)
                uncounted, counted_at = 0, monotonic()
    return rows, used
