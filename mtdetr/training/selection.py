"""Decides which images are labelled, unlabelled and validation in a run."""

import hashlib
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mtdetr.config import Config
from mtdetr.console import say
from mtdetr.data.coco import read_coco, write_coco
from mtdetr.data.corrections import Corrections
from mtdetr.data.dataset import read_dataset
from mtdetr.data.identity import originals
from mtdetr.data.labels import LabelSet
from mtdetr.data.listing import find_images
from mtdetr.errors import UserError
from mtdetr.locations import Location
from mtdetr.runs import RunFolder
from mtdetr.training.sources import Source, copies_among, joined, read_source, with_matched_classes

FEWEST_FOR_HOLDOUT = 20
LARGEST_HOLDOUT = 200


@dataclass(frozen=True)
class TrainingData:
    labelled: LabelSet
    unlabelled: list[Location]
    validation: LabelSet | None
    corrections: Corrections | None = None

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


def _read_sources(config: Config) -> tuple[list[Source], LabelSet | None]:
    """With the validation labels of them all."""
    validation = None if config.val is None else read_dataset(config.val).split("val", "test")
    sources = [read_source(name, first=not place, validation=validation) for place, name in enumerate(config.data)]
    sources = with_matched_classes(sources)
    if validation is not None:
        validation.mention_skipped()
    elif own := [source.validation for source in sources if source.validation]:
        validation = joined(own[0], own[1:])
    if validation is not None:
        taught = {name for source in sources if source.training for name in source.training.used_classes()}
        validation.check_classes(taught, "the training labels")
    return sources, validation


def _holdout(labelled: LabelSet, config: Config, random: np.random.Generator) -> LabelSet | None:
    if not config.holdout or len(labelled.examples) < FEWEST_FOR_HOLDOUT:
        return None
    _, aside = hold_out(labelled, min(round(config.holdout * len(labelled.examples)), LARGEST_HOLDOUT), random)
    run = RunFolder.around(Path(config.init).expanduser()) if config.init else None
    if run and run.validation.exists() and (seen := stored_labels(run.labelled)):
        # With more labels the draw differs, and takes images that the starting model has learned.
        learned = originals(labelled.paths(), seen.paths())
        if aside.paths() & learned.keys():
            unseen = labelled.without(learned)
            count = min(len(aside.examples), len(unseen.examples))
            earlier = originals(unseen.paths(), read_coco(run.validation).paths())
            again = unseen.without(unseen.paths() - earlier.keys())
            aside = again if again.examples or not count else hold_out(unseen, count, random)[1]
    if not any(aside.box_counts()):
        return None
    say(f"There is no validation set, so {len(aside.examples)} labelled images are held out as one.")
    return aside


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
    sources, validation = _read_sources(config)
    labelled, later = sources[0].training, [source.training for source in sources[1:] if source.training]
    assert labelled is not None
    if validation is not None and (shared := labelled.paths() & validation.paths()):
        labelled = labelled.without(shared)
        if not labelled.examples and not later:
            raise UserError("Every labelled image is also a validation image. Leave out --val to hold some out.")
        say(f"{len(shared)} labelled images are also validation images, and are not trained on.")

    random = np.random.default_rng(config.seed)
    pool = {path for source in config.unlabeled for path in _existing_images(source)}
    named = len(pool)
    if config.label_count is not None:
        if config.label_count > len(labelled.examples):
            raise UserError(
                f"--label-count is {config.label_count}, but only {len(labelled.examples)} images are labelled."
            )
        pool |= labelled.paths()
        labelled = labelled.subset(sorted(random.permutation(len(labelled.examples))[: config.label_count]))

    original = set() if sources[0].corrections else labelled.paths()
    if validation is None:
        # From the first source if it is large enough, so that round after round is scored on the same images.
        if len(labelled.examples) < FEWEST_FOR_HOLDOUT:
            labelled, later = joined(labelled, later), []
        if validation := _holdout(labelled, config, random):
            labelled = labelled.without(validation.paths())
    if validation is None:
        say("There is no validation set, so there will be no AP and no fitted thresholds. Name one with --val.")
    labelled = joined(labelled, later)

    test = {path for source in sources for path in source.test}
    held = validation.paths() if validation else set()
    if len(sources) > 1 or sources[0].corrections:
        # These labels come with copies of their images, or are of images that nobody has kept apart from validation.
        pool -= originals(pool, labelled.paths() | held | test).keys()
        leaks = {*originals(labelled.paths(), held | test), *copies_among(labelled.paths() - original, held)}
        if leaks:
            labelled = labelled.without(leaks)
            say(f"{len(leaks)} labelled images are validation or test images, or copies, and are not trained on.")
    if not any(labelled.box_counts()):
        raise UserError("The images chosen for training have no boxes. Raise --label-count, or choose another --seed.")

    pool -= labelled.paths() | test | held
    if named and not pool and not config.supervised_only:
        say(f"Every image of --unlabeled ({named:,}) is a labelled, validation or test image already.")
    unlabelled = sorted(pool, key=lambda path: (not isinstance(path, Path), path))
    reviews = [source.corrections for source in sources if source.corrections]
    return TrainingData(
        labelled,
        [] if config.supervised_only else unlabelled,
        validation and validation.with_classes(labelled.classes, labelled.category_ids),
        sum(reviews, Corrections()) if reviews else None,
    )


def store_selection(data: TrainingData, run: RunFolder) -> None:
    write_coco(data.labelled, run.labelled)
    if data.validation is not None:
        write_coco(data.validation, run.validation)


def stored_labels(file: Path) -> LabelSet | None:
    return read_coco(file) if file.exists() else None
