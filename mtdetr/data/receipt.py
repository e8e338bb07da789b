"""The hidden file in a folder that `mtdetr labels` wrote. It holds what the label formats have no place for."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from mtdetr.data.corrections import Corrections
from mtdetr.data.labels import LabelSet
from mtdetr.files import write_text
from mtdetr.stored import parse_stored

FORMAT_VERSION = 2
"""Version 1 has no `names`, and knows images by their `quick_digest`."""
RECEIPT_NAME = ".mtdetr-labels.json"


class Receipt(BaseModel):
    format_version: int = FORMAT_VERSION
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]
    dataset: str | None = None
    """The FiftyOne dataset, if these are reviewed labels."""
    dataset_id: str | None = None
    """A dataset that is made anew after its database was lost has the old name, and none of the work."""
    originals: dict[str, str] = {}
    """By its digest, where each reviewed image was copied from."""
    names: dict[str, str] = {}
    """Every name that an image has had here, with its digest or, if it was not reviewed, its path."""
    corrections: Corrections | None = None
    digest: str | None = None
    """Of the files as they were written. None until all are in place."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / RECEIPT_NAME
        if not path.exists():
            return None
        fix = "Delete it; the labels beside it are whole without it."
        return parse_stored(path.read_bytes(), cls.model_validate, FORMAT_VERSION, path, fix)

    def write(self, folder: Path) -> None:
        write_text(folder / RECEIPT_NAME, json.dumps(self.model_dump(), indent=2))  # It takes any file name.

    def restored(self, labels: LabelSet) -> LabelSet:
        """With the ids and the unused classes that VOC can't state, and without the names that fill YOLO's gaps."""
        labels = labels.with_classes(self.classes, self.category_ids)
        used = [index + 1 for index, count in enumerate(labels.box_counts(crowd=True)) if count]
        end = max([len(self.classes), *used])
        return replace(labels, classes=labels.classes[:end], category_ids=labels.category_ids[:end])
