"""Reads a run's label sources, and joins them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mtdetr.console import progress, say
from mtdetr.data.copies import Lookalikes, read_thumbnail, read_to_compare
from mtdetr.data.corrections import Corrections
from mtdetr.data.dataset import UNNAMED, read_dataset
from mtdetr.data.formats.naming import folded
from mtdetr.data.identity import originals
from mtdetr.data.labels import LabelSet
from mtdetr.data.prefetch import MAX_THREADS, Done, prefetch
from mtdetr.errors import ImageError, UserError
from mtdetr.text import counted, printable


@dataclass(frozen=True)
class Source:
    name: str
    classes: tuple[str, ...]
    training: LabelSet | None
    validation: LabelSet | None
    test: set[Path]
    corrections: Corrections | None
    """If people reviewed these labels."""


def read_source(name: str, *, first: bool, validation: LabelSet | None) -> Source:
    """`validation` is what --val named, which replaces the source's own.

    The first source must have something to train on, which a lone split is whatever it is called.
    """
    dataset = read_dataset(name)
    splits = dataset.splits
    training = dataset.split("train", UNNAMED) if first else splits.get("train") or splits.get(UNNAMED)
    others = {split: labels for split, labels in splits.items() if labels is not training}
    if UNNAMED in others and others[UNNAMED].paths() != (validation.paths() if validation else set()):
        raise UserError(
            f"{name} has a train file and another whose name has no split in it. Name each as a DATA, "
            "or put val or test in the other's name."
        )
    own = None if validation or "val" not in others else dataset.split("val") if first else others["val"]
    for labels in filter(None, (training, own)):
        labels.mention_skipped()
    if not any(labels.examples for labels in splits.values()):
        raise UserError(f"{name} has no usable images. `mtdetr check` shows what was read.")
    test = others["test"].paths() if "test" in others else set()
    return Source(name, dataset.classes, training, own, test, dataset.corrections)


def _respelled(source: Source, known: Collection[str]) -> Source:
    """With the letter case of `known`. Where either list tells classes apart by case alone, they stay apart."""
    classes = []
    for name in source.classes:
        earlier, own = ([other for other in each if folded(other) == folded(name)] for each in (known, source.classes))
        classes.append(earlier[0] if len(earlier) == len(own) == 1 else name)
        if classes[-1] != name:
            say(printable(f"The class {name} of {source.name} is taken for {classes[-1]}."))
    training, validation = (
        each and replace(each, classes=tuple(classes)) for each in (source.training, source.validation)
    )
    return replace(source, classes=tuple(classes), training=training, validation=validation)


def with_matched_classes(sources: Sequence[Source]) -> list[Source]:
    """A class that was renamed in one source would become two, each of them background in the other's images."""
    matched: list[Source] = []
    known: dict[str, None] = {}
    for source in sources:
        matched.append(_respelled(source, known))
        known |= dict.fromkeys(matched[-1].classes)
    for source in matched:
        if source.training and (lacking := ", ".join(name for name in known if name not in source.classes)):
            say(printable(f"Not among the classes of {source.name}, so background in its images: {lacking}."))
    return matched


def joined(first: LabelSet, later: Sequence[LabelSet]) -> LabelSet:
    """An image that is in two has the boxes of the later. Classes keep the ids that they have in the earlier."""
    for labels in later:
        labels = labels.with_classes(first.classes, first.category_ids)
        examples = {example.path: example for example in first.examples}
        known = originals(labels.paths(), examples)
        for example in labels.examples:
            path = known.get(example.path, example.path)
            examples[path] = replace(example, path=path)
        if known:
            say(f"{counted(len(known), 'image is', 'images are')} in two sources. The boxes of the later one count.")
        first = LabelSet(labels.classes, labels.category_ids, list(examples.values()))
    return first


def _read_all(read: Callable[[Path], Done], paths: Collection[Path]) -> Iterator[Done | None]:
    """None for an image that can't be read. Training and evaluation name it."""

    def attempt(path: Path) -> Done | None:
        with suppress(ImageError):
            return read(path)
        return None

    return prefetch(attempt, paths, MAX_THREADS)


def lookalikes_of(validation: Collection[Path]) -> Lookalikes:
    return Lookalikes(found for found in _read_all(read_thumbnail, validation) if found is not None)


def copies_among(paths: Collection[Path], validation: Collection[Path]) -> set[Path]:
    """Those that look the same as a validation image, even if they were resized or saved again."""
    if not paths or not validation:
        return set()
    found = set()
    with progress("Looking for validation images", len(paths), "images") as bar:
        lookalikes = lookalikes_of(validation)
        for path, picture in zip(paths, _read_all(read_to_compare, paths), strict=True):
            if picture and picture in lookalikes:
                found.add(path)
            bar.advance()
    return found
