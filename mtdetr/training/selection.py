"""Decides which images are labelled, unlabelled and validation in a run."""

import hashlib
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mtdetr.config import Config
from mtdetr.console import say
from mtdetr.data.coco import read_coco, write_coco
from mtdetr.data.dataset import UNNAMED, read_dataset
from mtdetr.data.labels import LabelSet
from mtdetr.data.listing import find_images
from mtdetr.errors import UserError
from mtdetr.locations import Location
from mtdetr.runs import RunFolder

FEWEST_FOR_HOLDOUT = 20
LARGEST_HOLDOUT = 200


@dataclass(frozen=True)
class TrainingData:
    labelled: LabelSet
    unlabelled: list[Location]
    validation: LabelSet | None

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.labelled.classes, self.labelled.category_ids)).encode())
        for labels in (self.labelled, self.validation):
            digest.update(b"split")
            for example in labels.examples if labels else []:
                digest.update(_identity(example.path))
                digest.update(example.boxes.tobytes() + example.labels.tobytes() + example.crowd.tobytes())
        for path in self.unlabelled:
            digest.update(_identity(path))
        return digest.hexdigest()


def _identity(path: Location) -> bytes:
    return bytes(path) + str(path.stat().st_size).encode()


def hold_out(labels: LabelSet, count: int, random: np.random.Generator) -> tuple[LabelSet, LabelSet]:
    """Sets about `count` images aside, first one of each class. Training keeps over half of each class's photos."""
    # Roboflow writes augmented copies of a photo as NAME.rf.HASH.jpg. They must all be on one side.
    copies = defaultdict(list)
    for index, example in enumerate(labels.examples):
        copies[example.path.parent, example.path.name.partition(".rf.")[0]].append(index)
    photos = list(copies.values())
    count = math.ceil(count * len(photos) / len(labels.examples))
    found_in = [example.labels[~example.crowd].tolist() for example in labels.examples]
    classes_of = [{label for index in photo for label in found_in[index]} for photo in photos]
    images_with = np.bincount([label for found in classes_of for label in found], minlength=len(labels.classes))
    spare = (images_with - 1) // 2
    order = random.permutation(len(classes_of)).tolist()
    aside: set[int] = set()
    covered: set[int] = set()

    def take(index: int) -> None:
        found = list(classes_of[index])
        if len(aside) < count and index not in aside and (spare[found] > 0).all():
            aside.add(index)
            covered.update(found)
            spare[found] -= 1

    for label in np.argsort(images_with, kind="stable"):
        for index in order:
            if label in classes_of[index] and label not in covered:
                take(index)
    for index in order:
        take(index)
    held = {index for photo in aside for index in photos[photo]}
    return labels.subset([i for i in range(len(found_in)) if i not in held]), labels.subset(sorted(held))


def _read_labels(config: Config) -> tuple[LabelSet, LabelSet | None, set[Path]]:
    """Training labels, validation labels with the same classes, and the images of any test split."""
    assert config.data is not None
    dataset = read_dataset(config.data)
    labelled = dataset.split("train", UNNAMED)
    others = {name: labels for name, labels in dataset.splits.items() if labels is not labelled}
    validation: LabelSet | None
    if config.val is not None:
        validation = read_dataset(config.val).split("val", "test")
    else:
        validation = dataset.split("val") if "val" in others else None
    labelled.mention_skipped()
    if validation is not None:
        validation.mention_skipped()
        validation.check_classes(labelled.used_classes(), "the training labels")
        validation = validation.with_classes(labelled.classes, labelled.category_ids)
    if UNNAMED in others and others[UNNAMED].paths() != (validation.paths() if validation else set()):
        raise UserError(
            f"{config.data} has a train file and another whose name has no split in it. Merge them, name one as DATA, "
            "or put val or test in the other's name."
        )
    return labelled, validation, others["test"].paths() if "test" in others else set()


def _existing_images(source: str) -> set[Location]:
    """A list file can name images that are not there. That should show now, not after the first stage."""
    listed = set(find_images(source))
    missing = {path for path in listed if not path.is_file()}
    if missing:
        problem = (
            f"{len(missing)} of the {len(listed)} images in {source} don't exist, such as {min(map(str, missing))}."
        )
        if len(missing) == len(listed):
            raise UserError(f"{problem} A list's relative paths start at its own folder.")
        say(f"{problem} They are left out.")
    return listed - missing


def select_data(config: Config) -> TrainingData:
    labelled, validation, test_images = _read_labels(config)
    if validation is not None and (shared := labelled.paths() & validation.paths()):
        labelled = replace(labelled, examples=[e for e in labelled.examples if e.path not in shared])
        if not labelled.examples:
            raise UserError("Every labelled image is also a validation image. Leave out --val to hold some out.")
        say(f"{len(shared)} labelled images are also validation images, and are not trained on.")

    random = np.random.default_rng(config.seed)
    pool = {path for source in config.unlabeled for path in _existing_images(source)}
    if config.label_count is not None:
        if config.label_count > len(labelled.examples):
            raise UserError(
                f"--label-count is {config.label_count}, but only {len(labelled.examples)} images are labelled."
            )
        pool |= labelled.paths()
        labelled = labelled.subset(sorted(random.permutation(len(labelled.examples))[: config.label_count]))

    if validation is None and config.holdout and len(labelled.examples) >= FEWEST_FOR_HOLDOUT:
        rest, aside = hold_out(labelled, min(round(config.holdout * len(labelled.examples)), LARGEST_HOLDOUT), random)
        if any(aside.box_counts()):
            labelled, validation = rest, aside
            say(f"There is no validation set, so {len(aside.examples)} labelled images are held out as one.")
    if validation is None:
        say("There is no validation set, so there will be no AP and no fitted thresholds. Name one with --val.")
    if not any(labelled.box_counts()):
        raise UserError("The images chosen for training have no boxes. Raise --label-count, or choose another --seed.")

    pool -= labelled.paths() | test_images | (validation.paths() if validation else set())
    unlabelled = sorted(pool, key=lambda path: (not isinstance(path, Path), path))
    return TrainingData(labelled, [] if config.supervised_only else unlabelled, validation)


def store_selection(data: TrainingData, run: RunFolder) -> None:
    write_coco(data.labelled, run.labelled)
    if data.validation is not None:
        write_coco(data.validation, run.validation)


def stored_labels(file: Path) -> LabelSet | None:
    return read_coco(file) if file.exists() else None
