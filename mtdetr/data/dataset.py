"""Finds the label files that DATA stands for, and which split each is."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from mtdetr.data.coco import read_coco, read_json
from mtdetr.data.labels import LabelSet, Skipped
from mtdetr.errors import UserError

SPLITS = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
UNNAMED = "all"
OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


@dataclass(frozen=True)
class Dataset:
    source: Path
    format: str
    splits: dict[str, LabelSet]
    """All share one list of classes."""

    @property
    def classes(self) -> tuple[str, ...]:
        return next(iter(self.splits.values())).classes

    @property
    def skipped(self) -> list[Skipped]:
        return [item for labels in self.splits.values() for item in labels.skipped]

    def split(self, *names: str) -> LabelSet:
        """The first of `names` that exists, or else the only split. It is never empty."""
        found = [name for name in names if name in self.splits] or list(self.splits) * (len(self.splits) == 1)
        if not found:
            raise UserError(f"{self.source} has no {names[0]} split, only {' and '.join(self.splits)}. Name one file.")
        labels = self.splits[found[0]]
        if not any(labels.box_counts()):
            first = f" {labels.skipped[0].path}: {labels.skipped[0].reason}." if labels.skipped else ""
            raise UserError(f"{self.source} has no usable boxes.{first} `mtdetr check` shows what was read.")
        return labels


def _split_of(file: Path) -> str:
    words = re.findall("[a-z]+", file.as_posix().lower())
    return next((SPLITS[word] for word in reversed(words) if word in SPLITS), UNNAMED)


def _label_files(folder: Path) -> list[Path]:
    files = sorted(file for pattern in ("*.[jJ][sS][oO][nN]", "*/*.[jJ][sS][oO][nN]") for file in folder.glob(pattern))
    visible = [file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts)]
    return [file for file in visible if not file.name.startswith(OTHER_COCO_TASKS)]


def read_dataset(source: str | os.PathLike[str]) -> Dataset:
    """A COCO file, or a folder with one for each split."""
    path = Path(source).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist. Name a COCO label file, or a folder that holds one.")
    splits: dict[str, LabelSet] = {}
    files: dict[str, Path] = {}
    for file in _label_files(path) if path.is_dir() else [path]:
        content = read_json(file)
        if file != path and not (isinstance(content, dict) and "images" in content and "annotations" in content):
            continue
        name = _split_of(Path(file.name) if file == path else file.relative_to(path))
        if files.setdefault(name, file) != file:
            raise UserError(f"Both {files[name]} and {file} look like the same split. Name the one to use.")
        splits[name] = read_coco(file, content)
    if not splits:
        raise UserError(f"There is no COCO label file in {path}. Export the labels in COCO format, as a .json file.")

    splits = {name: splits[name] for name in ("train", UNNAMED, "val", "test") if name in splits}
    shared = LabelSet((), (), [])
    for labels in splits.values():
        shared = labels.with_classes(shared.classes, shared.category_ids)
    aligned = {name: labels.with_classes(shared.classes, shared.category_ids) for name, labels in splits.items()}
    return Dataset(path, "coco", aligned)
