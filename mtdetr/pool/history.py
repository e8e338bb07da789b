"""The run whose teacher made a pool, and what it was trained on."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from mtdetr.data.coco import CocoFile, load_coco
from mtdetr.errors import UserError
from mtdetr.locations import from_here
from mtdetr.model.weights import read_card
from mtdetr.pool.store import Pool
from mtdetr.runs import RUNS, RunFolder
from mtdetr.training.record import Record


@dataclass(frozen=True)
class History:
    """What a model was trained and validated on. Images map to the class index of each of their boxes."""

    labelled: dict[str, list[int]] = field(default_factory=dict)
    validation: dict[str, list[int]] = field(default_factory=dict)
    ap: dict[str, float | None] = field(default_factory=dict)

    @classmethod
    def of(cls, run: RunFolder) -> Self:
        kept = Record.parse(run.record.read_bytes(), run.record).kept
        return cls(_boxes_in(run.labelled), _boxes_in(run.validation), kept.per_class if kept else {})

    def images_with(self, classes: int) -> np.ndarray:
        shown = [label for labels in self.labelled.values() for label in set(labels)]
        return np.bincount(np.array(shown, int), minlength=classes)


def _boxes_in(file: Path) -> dict[str, list[int]]:
    """Not `read_coco`, which would open every image, and pass over those that have moved."""
    if not file.exists():
        return {}
    if not isinstance(coco := load_coco(file), CocoFile):
        raise UserError(f"{file} is damaged. Move it away, and name the labelled images with --exclude.")
    index_of: dict[int | None, int] = {category.id: index for index, category in enumerate(coco.categories)}
    labels: dict[object, list[int]] = {image.id: [] for image in coco.images}
    for box in coco.annotations:
        if not box.iscrowd:
            labels[box.image_id].append(index_of[box.category_id])
    return {str(image.file_name): labels[image.id] for image in coco.images}


def run_of(pool: Pool) -> RunFolder | None:
    """The run whose teacher made the pool: where the manifest says, under ./runs, or beside the pool's ./pools."""
    homes = [RUNS, pool.path.resolve().parent.parent / RUNS] if isinstance(pool.path, Path) else [RUNS]
    named = pool.manifest.model  # Messages name the run, and as people would type it.
    runs = [RunFolder.around(from_here(named))] if named else []
    runs += [RunFolder(record.parent) for home in homes for record in sorted(home.glob("*/run.json"))]
    for run in filter(None, runs):
        with suppress(UserError, OSError):  # Another run's trouble is not this pool's.
            if read_card(run.teacher).fingerprint == pool.manifest.fingerprint:
                return run
    return None
