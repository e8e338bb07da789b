"""Finds the labels that DATA stands for, whatever their format."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from mtdetr.data.coco import load_coco, read_coco
from mtdetr.data.corrections import Corrections
from mtdetr.data.formats import per_image, voc, yolo
from mtdetr.data.formats.coco_folder import read_coco_files, top_files, unlisted_images
from mtdetr.data.formats.fiftyone_samples import read_fiftyone
from mtdetr.data.formats.naming import SPLIT_ORDER, UNNAMED, folded, split_of
from mtdetr.data.formats.per_image import Found
from mtdetr.data.formats.tree import Tree, normal
from mtdetr.data.formats.yolo_description import DESCRIPTION_SUFFIXES, read_description
from mtdetr.data.formats.yolo_names import NAMES_FILE
from mtdetr.data.labels import Fault, LabelSet, Note, Skipped
from mtdetr.data.listing import IMAGE_SUFFIXES
from mtdetr.data.receipt import Receipt
from mtdetr.database import DATASET_PREFIX
from mtdetr.errors import UserError
from mtdetr.locations import AnyPath, is_address

__all__ = ["UNNAMED", "Dataset", "read_dataset"]

ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
NO_IMAGES = "None of the images were found. If the export left them out, put them in images/ beside the labels"
EXPORT_AGAIN = "Export the labels as COCO, Pascal VOC or YOLO."


@dataclass(frozen=True)
class Dataset:
    source: Path
    format: str
    """coco, voc, yolo or fiftyone."""
    splits: dict[str, LabelSet]
    """All share one list of classes."""
    corrections: Corrections | None = None
    """What people did to the model's boxes, if these labels come from `mtdetr review`."""

    @property
    def classes(self) -> tuple[str, ...]:
        return next(iter(self.splits.values())).classes

    @property
    def skipped(self) -> list[Skipped]:
        return [item for labels in self.splits.values() for item in labels.skipped]

    @property
    def notes(self) -> list[Note]:
        """Each once, with the files of all splits."""
        paths: dict[str, list[Path]] = {}
        for note in (note for labels in self.splits.values() for note in labels.notes):
            paths.setdefault(note.text, []).extend(note.paths)
        return [Note(text, concerned) for text, concerned in paths.items()]

    def split(self, *names: str) -> LabelSet:
        """The first of `names` that exists, or else the only split. It is never empty."""
        found = [name for name in names if name in self.splits] or list(self.splits) * (len(self.splits) == 1)
        if not found:
            raise UserError(
                f"{self.source} has no {names[0]} split, only {' and '.join(self.splits)}. "
                "Name the file, list or folder of one."
            )
        labels = self.splits[found[0]]
        if not any(labels.box_counts()):
            where = f" in its {found[0]} split" if len(self.splits) > 1 else ""
            first = f" {labels.skipped[0].path}: {labels.skipped[0].reason}." if labels.skipped else ""
            raise UserError(f"{self.source} has no usable boxes{where}.{first} `mtdetr check` shows what was read.")
        return labels


def _read_file(file: Path) -> Found:
    suffix = file.suffix.lower()
    if suffix in DESCRIPTION_SUFFIXES:
        return per_image.read_described(read_description(normal(file), stay=False), Tree())
    if NAMES_FILE.fullmatch(file.name) and (found := per_image.read_folder(normal(file.parent), Tree(), wanted="yolo")):
        return found
    if suffix == ".xml":
        if problem := voc.problem_with(file):
            raise UserError(f"{file} can't be read: {problem}. {EXPORT_AGAIN}")
        return per_image.read_label(normal(file), "voc")
    if suffix == ".txt":
        return per_image.read_label(normal(file), "yolo") if yolo.has_rows(file) else per_image.read_list(normal(file))
    if suffix in ARCHIVES:
        raise UserError(f"{file} is an archive. Unpack it, and name the folder.")
    try:
        content = load_coco(file)
    except UserError:
        if suffix == ".json":
            raise
        raise UserError(f"{file} is not a COCO, Pascal VOC or YOLO label file. Name one, or its folder.") from None
    return "coco", {split_of(file.name): read_coco(file, content)}


def _advice(tree: Tree, folder: Path) -> str:
    """For a folder in which no labels were found."""
    for file in tree.find(".json", ".xml", *ARCHIVES, within=folder):
        if file.name.startswith("person_keypoints_"):
            return f"Name {file} to use the boxes in it."
        if file.suffix.lower() in ARCHIVES:
            return f"Unpack {file.name}, if they are in there."
        if file.suffix.lower() == ".xml" and (problem := voc.problem_with(file)):
            return f"As for {file.name}, {problem}. {EXPORT_AGAIN}"
    if any(tree.find(*IMAGE_SUFFIXES, within=folder)):
        return f"{EXPORT_AGAIN} To train on images with no labels, put them after --unlabeled."
    return EXPORT_AGAIN


def _read_folder(path: Path, notes: list[Note]) -> Found:
    """COCO comes first, then a YOLO description, then whatever label files there are."""
    folder, tree = normal(path), Tree()
    tree.add(folder)
    broken: list[UserError] = []
    found: Found | None
    if splits := read_coco_files(path, top_files(path), broken):
        found = "coco", splits
    elif not (found := per_image.read_descriptions_in(folder, tree) or per_image.read_folder(folder, tree)):
        splits = read_coco_files(folder, tree.find(".json", within=folder), broken)
        found = ("coco", splits) if splits else None
    # Among COCO files, a broken one may well be a split.
    if broken and (found is None or found[0] == "coco"):
        raise broken[0]
    if found is None:
        raise UserError(f"There are no labels that can be read in {path}. {_advice(tree, folder)}")
    for other in (name for name in per_image.formats_in(tree, folder) if name != found[0]):
        notes.append(
            Note(f"There are {other.upper()} labels too, which are read only if you name their file or folder")
        )
    return found


def _without_repeats(splits: dict[str, LabelSet], notes: list[Note]) -> dict[str, LabelSet]:
    """YOLO insists on a `val`, so people give it their training images again."""
    kept: dict[str, LabelSet] = {}
    for name, labels in splits.items():
        twins = [other for other in kept if labels.examples and len(kept[other].examples) == len(labels.examples)]
        if twin := next((other for other in twins if kept[other].paths() == labels.paths()), None):
            notes.append(Note(f"The {name} split is left out, since it has the very images of the {twin} split"))
        else:
            kept[name] = labels
    return kept


def _shared_with_train(splits: dict[str, LabelSet], other: str) -> list[Path]:
    return sorted(splits["train"].paths() & splits[other].paths()) if {"train", other} <= splits.keys() else []


def _without_test_images(splits: dict[str, LabelSet], notes: list[Note]) -> dict[str, LabelSet]:
    """As `train: images` beside `test: images/test` would bring them in. A test split of all images is no test."""
    shared = set(_shared_with_train(splits, "test"))
    if not shared or shared == splits["train"].paths():
        return splits
    notes.append(Note("Images that are also in the test split are left out of the train split", sorted(shared)))
    return splits | {"train": splits["train"].without(shared)}


def _lookalike_classes(classes: tuple[str, ...]) -> list[Note]:
    spellings: dict[str, list[str]] = {}
    for name in classes:
        spellings.setdefault(folded(name).strip(), []).append(repr(name))
    return [Note(f"{' and '.join(names)} are separate classes") for names in spellings.values() if len(names) > 1]


def _read_path(path: Path, notes: list[Note]) -> tuple[Found, Corrections | None]:
    if not path.exists():
        raise UserError(
            f"{path} does not exist. Name a folder of COCO, Pascal VOC or YOLO labels, a label file, "
            f"or {DATASET_PREFIX}DATASET."
        )
    receipt = Receipt.read(path if path.is_dir() else path.parent)
    if receipt and receipt.digest is None:
        raise UserError(f"`mtdetr labels` has not finished writing {path}. Run it again.")
    name, splits = _read_folder(path, notes) if path.is_dir() else _read_file(path)
    if receipt is None:
        return (name, splits), None
    return (name, {split: receipt.restored(labels) for split, labels in splits.items()}), receipt.corrections


def read_dataset(source: AnyPath) -> Dataset:
    """COCO, Pascal VOC or YOLO labels, from their folder or one of their files; or those of fiftyone:DATASET."""
    path = Path(source).expanduser()
    notes: list[Note] = []
    if os.fspath(source).startswith(DATASET_PREFIX):
        name, (splits, corrections) = "fiftyone", read_fiftyone(os.fspath(source))
    elif is_address(source):
        raise UserError(f"Labels and their images must be on this machine. Copy {source} here, or mount it.")
    else:
        (name, splits), corrections = _read_path(path, notes)
    if corrections:
        notes.append(Note(str(corrections)))
    splits = {split: splits[split] for split in SPLIT_ORDER if split in splits}
    if name == "coco":
        # The images that one file doesn't list are mostly those of the next.
        notes += [replace(note, only_for_check=not path.is_dir()) for note in unlisted_images(splits.values())]
    else:
        splits = _without_repeats(splits, notes)
    splits = _without_test_images(splits, notes)
    if twice := _shared_with_train(splits, "val"):
        text = "Images that are in both the train and the val split are used for validation only"
        notes.append(Note(text, twice, only_for_check=True))
    faults = {item.fault for labels in splits.values() for item in labels.skipped}
    if Fault.MISSING_IMAGE in faults and not any(labels.examples for labels in splits.values()):
        notes.append(Note(NO_IMAGES))
    shared = LabelSet((), (), [])
    for labels in splits.values():
        shared = labels.with_classes(shared.classes, shared.category_ids)
    aligned = {split: labels.with_classes(shared.classes, shared.category_ids) for split, labels in splits.items()}
    first, labels = next(iter(aligned.items()))
    aligned[first] = replace(labels, notes=[*notes, *_lookalike_classes(shared.classes), *labels.notes])
    return Dataset(path, name, aligned, corrections)
