"""Labelled images in memory, whatever format they came from."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mtdetr.console import say
from mtdetr.errors import UserError
from mtdetr.text import printable

MAX_MENTIONS = 5


@dataclass(frozen=True)
class Example:
    path: Path
    width: int
    height: int
    boxes: NDArray[np.float32]
    """[N, 4]: x0, y0, x1, y1 in pixels of the upright image."""
    labels: NDArray[np.int64]
    """[N]: class indices, never category ids."""
    crowd: NDArray[np.bool_]
    """[N]: crowd and difficult boxes, which are not trained on and don't count in AP."""


class Fault(StrEnum):
    """The headings under which what was skipped is counted."""

    NO_AREA = "boxes with no area"
    OUTSIDE = "boxes outside the image"
    UNKNOWN_CLASS = "boxes of an unknown class"
    MALFORMED = "malformed boxes"
    MISSING_IMAGE = "missing images"
    BROKEN_IMAGE = "unreadable images"
    CHANGED_IMAGE = "images that changed after their review"
    OTHER_SIZE = "images of another shape than their labels say"
    UNLABELLED = "images with no label file"
    UNLISTED = "label files in no split"
    UNUSABLE_FILE = "unusable files"


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str
    fault: Fault = Fault.UNUSABLE_FILE


@dataclass(frozen=True)
class Note:
    """A convention that was applied or a choice that was made, and the files that it concerns."""

    text: str
    paths: Sequence[Path] = ()
    only_for_check: bool = False
    """For one that training doesn't depend on, or that would mislead beside another file or `--val`."""

    def __str__(self) -> str:
        if not self.paths:
            return f"{self.text}."
        more = f" and {len(self.paths) - 1:,} more" if len(self.paths) > 1 else ""
        return f"{self.text}: {self.paths[0]}{more}."


def tally(skipped: Sequence[Skipped]) -> str:
    return ", ".join(f"{fault} ({count:,})" for fault, count in Counter(item.fault for item in skipped).items())


def first_few(skipped: Sequence[Skipped], count: int) -> list[Skipped]:
    """The first of each fault, so that a common one doesn't hide a rare one, and others up to `count` in all."""
    chosen = set({item.fault: index for index, item in reversed(list(enumerate(skipped)))}.values())
    others = [index for index in range(min(count, len(skipped))) if index not in chosen]
    return [skipped[index] for index in sorted([*chosen, *others[: max(0, count - len(chosen))]])]


@dataclass(frozen=True)
class LabelSet:
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]
    examples: list[Example]
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def subset(self, indices: Sequence[int]) -> Self:
        return replace(self, examples=[self.examples[index] for index in indices])

    def without(self, paths: Collection[object]) -> Self:
        return replace(self, examples=[example for example in self.examples if example.path not in paths])

    def most_crowded(self, count: int) -> Self:
        return replace(self, examples=sorted(self.examples, key=lambda example: -(~example.crowd).sum())[:count])

    def sample(self, count: int | None) -> Self:
        """Always the same `count` images at random, among them one with a box if there is any. None takes all."""
        order = np.random.default_rng(0).permutation(len(self.examples)).tolist()
        order.insert(0, order.pop(next((n for n, i in enumerate(order) if not self.examples[i].crowd.all()), 0)))
        return self.subset(sorted(order[:count]))

    def used_classes(self) -> set[str]:
        return {name for name, count in zip(self.classes, self.box_counts(), strict=True) if count}

    def check_classes(self, known: Collection[str], owner: str) -> None:
        """Names the classes of these labels that `owner` lacks, and refuses if that is all of them."""
        used = self.used_classes()
        unknown = sorted(used - set(known))
        if len(unknown) == len(used):
            raise UserError(
                f"The classes to score ({', '.join(unknown[:MAX_MENTIONS])}) are not those of {owner} "
                f"({', '.join(sorted(known)[:MAX_MENTIONS])}). Classes are matched by name, so rename them."
            )
        if unknown:
            say(printable(f"Not among the classes of {owner}, so their AP will be 0: {', '.join(unknown)}."))

    def paths(self) -> set[Path]:
        return {example.path for example in self.examples}

    def mention_skipped(self, lister: str = "`mtdetr check`") -> None:
        """Says which conventions were applied, and counts and names what was skipped."""
        shown = first_few(self.skipped, MAX_MENTIONS)
        lines = [str(note) for note in self.notes if not note.only_for_check]
        lines += [f"Skipped in {item.path}: {item.reason}." for item in shown]
        if len(shown) < len(self.skipped):
            lines.append(f"Skipped in all: {tally(self.skipped)}. {lister} lists them.")
        for line in lines:
            say(printable(line))

    def box_counts(self, *, crowd: bool = False) -> list[int]:
        """For each class; crowd boxes only if asked."""
        labels = np.concatenate([np.zeros(0, np.int64), *(example.labels for example in self.examples)])
        crowds = np.concatenate([np.zeros(0, bool), *(example.crowd for example in self.examples)])
        return np.bincount(labels[crowd | ~crowds], minlength=len(self.classes)).tolist()

    def with_classes(self, classes: Sequence[str], category_ids: Sequence[int]) -> Self:
        """The same labels, with `classes` first and in that order. Classes are matched by name; none is lost."""
        ids = dict(zip(classes, category_ids, strict=True))
        for name, own_id in zip(self.classes, self.category_ids, strict=True):
            if name not in ids:
                ids[name] = own_id if own_id not in ids.values() else max(ids.values()) + 1
        position = {name: index for index, name in enumerate(ids)}
        moved = np.array([position[name] for name in self.classes], np.int64)
        examples = self.examples
        if (moved != np.arange(len(moved))).any():
            examples = [replace(example, labels=moved[example.labels]) for example in examples]
        return replace(self, classes=tuple(ids), category_ids=tuple(ids.values()), examples=examples)
