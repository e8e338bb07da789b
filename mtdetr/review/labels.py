"""`mtdetr.labels`: a pool's predictions, or what people confirmed, as ordinary label files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mtdetr.console import progress, say
from mtdetr.data.corrections import Corrections
from mtdetr.data.formats.fiftyone_samples import read_samples, unmarked_work
from mtdetr.data.formats.fiftyone_schema import LABELS, declared_classes
from mtdetr.data.label_folder import write_label_folder
from mtdetr.data.labels import Example, Fault, LabelSet, Skipped
from mtdetr.data.receipt import Receipt
from mtdetr.data.writers import FORMATS, Splits
from mtdetr.database import connected, id_of, may_exist
from mtdetr.errors import UserError
from mtdetr.locations import AnyPath, Location, Stamp, is_address, located
from mtdetr.pool.store import Pool, PoolSource, open_filled_pool
from mtdetr.review.lookup import datasets_of, model_classes, reviewed_samples

if TYPE_CHECKING:
    import fiftyone as fo

HOW_TO_MARK = "In `mtdetr review`, use Mark reviewed on each image whose boxes are right."


@dataclass(frozen=True)
class Labels:
    """A written folder. It stands for that wherever a path is asked for."""

    path: Path
    format: str
    images: int
    boxes: int
    corrections: Corrections | None
    """What people did to the model's boxes; None for predictions."""
    skipped: list[Skipped] = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)


def labels(
    pool: PoolSource | None = None,
    *,
    out: AnyPath,
    format: str = "coco",
    reviewed: bool = False,
    threshold: float | None = None,
) -> Labels:
    """Writes the predictions from `threshold` up, by default from the model's own for each class.

    With `reviewed`, writes the images that people marked so, in this round and in earlier ones.
    """
    if format not in FORMATS:
        raise UserError(f"There is no format {format!r}. Choose from {', '.join(FORMATS)}.")
    if is_address(out):
        raise UserError("Labels are written on this machine. Name a folder for --out, and upload it afterwards.")
    if threshold is not None and reviewed:
        raise UserError("Reviewed boxes have no scores to hold against --threshold. Leave one of the two out.")
    if threshold is not None and not 0 <= threshold <= 1:
        raise UserError(f"--threshold is a score from 0 to 1, not {threshold}.")
    opened = open_filled_pool(pool)
    if not reviewed:
        predicted, remote = _predicted(opened, threshold)
        return _write({"train": predicted}, format, Path(out), remote=remote)
    if may_exist():
        with connected():
            if datasets := datasets_of(opened):
                return write_reviewed(datasets, format, Path(out))
    raise UserError(
        f"The images of {opened.path} have not been opened in FiftyOne on this machine, with its classes. {HOW_TO_MARK}"
    )


def _predicted(pool: Pool, threshold: float | None) -> tuple[LabelSet, dict[Path, Location]]:
    if not model_classes(pool):
        raise UserError(f"{pool.path} was planned with no model, so it has no predictions. Add --reviewed.")
    examples, skipped, remote = [], [], {}
    with progress("Reading", pool.count(), "images") as bar:
        for row in pool.rows():
            bar.advance()
            if Stamp.of(row.path) != row.stamp:
                reason = "it is gone or has changed since `mtdetr pseudolabel`"
                skipped.append(Skipped(row.path, reason, Fault.MISSING_IMAGE))
                continue
            if is_address(row.path):
                remote[Path(row.path)] = located(row.path)
            found = row.result.detections(threshold)
            kept = (found.boxes[:, 2:] > found.boxes[:, :2]).all(1)
            size, crowd = (row.result.width, row.result.height), np.zeros(kept.sum(), bool)
            examples.append(Example(Path(row.path), *size, found.boxes[kept], found.labels[kept], crowd))
    examples.sort(key=lambda example: str(example.path))
    return LabelSet(pool.manifest.classes, pool.manifest.category_ids, examples, skipped), remote


def write_reviewed(datasets: Sequence["fo.Dataset"], format: str, out: Path) -> Labels:
    home = datasets[0]
    samples = reviewed_samples(datasets)
    unmarked = unmarked_work(home)
    if not samples:
        raise UserError(f"No image of the dataset {home.name} is marked reviewed.\n{unmarked}{HOW_TO_MARK}")
    if unmarked:
        say(f"{unmarked}Only marked images are written.")
    splits, corrections = read_samples(samples, LABELS, declared_classes(home, LABELS))
    return _write(splits, format, out, dataset=home, corrections=corrections)


def _write(
    splits: Splits,
    format: str,
    out: Path,
    *,
    dataset: "fo.Dataset | None" = None,
    corrections: Corrections | None = None,
    remote: dict[Path, Location] | None = None,
) -> Labels:
    for each in splits.values():
        each.mention_skipped("--json")
    filled = {split: each for split, each in splits.items() if each.examples}
    if not filled:
        raise UserError("Every image was skipped, so there is nothing to write.")
    first = next(iter(filled.values()))
    if not first.classes:
        raise UserError("The reviewed images have no boxes and no classes. Name some with `mtdetr review --classes`.")
    receipt = Receipt(classes=first.classes, category_ids=first.category_ids, corrections=corrections)
    if dataset is not None:
        receipt.dataset, receipt.dataset_id = dataset.name, str(id_of(dataset))
    write_label_folder(filled, out.expanduser(), format, receipt, remote)
    examples = [example for each in filled.values() for example in each.examples]
    skipped = [item for each in splits.values() for item in each.skipped]
    return Labels(out.expanduser(), format, len(examples), sum(len(e.boxes) for e in examples), corrections, skipped)
