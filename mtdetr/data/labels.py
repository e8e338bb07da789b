"""Labelled images in memory, whatever format they came from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mtdetr.console import say
from mtdetr.errors import UserError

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


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str


@dataclass(frozen=True)
class LabelSet:
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]
    examples: list[Example]
    skipped: list[Skipped] = field(default_factory=list)

    def subset(self, indices: Sequence[int]) -> Self:
        return replace(self, examples=[self.examples[index] for index in indices])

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
        unknown = sorted(self.used_classes() - set(known))
        if len(unknown) == len(self.used_classes()):
            raise UserError(
                f"The classes to score ({', '.join(unknown[:MAX_MENTIONS])}) are not those of {owner} "
                f"({', '.join(sorted(known)[:MAX_MENTIONS])}). Classes are matched by name, so rename them."
            )
        if unknown:
            say(f"Not among the classes of {owner}, so their AP will be 0: {', '.join(unknown)}.")

    def paths(self) -> set[Path]:
        return {example.path for example in self.examples}

    def mention_skipped(self) -> None:
        for item in self.skipped[:MAX_MENTIONS]:
            say(f"Skipped in {item.path}: {item.reason}.")
        if len(self.skipped) > MAX_MENTIONS:
            say(f"{len(self.skipped) - MAX_MENTIONS} more were skipped. `mtdetr check` lists them.")

    def box_counts(self, *, crowd: bool = False) -> list[int]:
        """For each class; crowd boxes only if asked."""
        labels = [example.labels[crowd | ~example.crowd] for example in self.examples]
        return np.bincount(np.concatenate([np.zeros(0, np.int64), *labels]), minlength=len(self.classes)).tolist()

    def with_classes(self, classes: Sequence[str], category_ids: Sequence[int]) -> Self:
        """The same labels, with `classes` first and in that order. Classes are matched by name; none is lost."""
        ids = dict(zip(classes, category_ids, strict=True))
        for name, own_id in zip(self.classes, self.category_ids, strict=True):
            if name not in ids:
                ids[name] = own_id if own_id not in ids.values() else max(ids.values()) + 1
        position = {name: index for index, name in enumerate(ids)}
        moved = np.array([position[name] for name in self.classes], np.int64)
        examples = [replace(example, labels=moved[example.labels]) for example in self.examples]
        return replace(self, classes=tuple(ids), category_ids=tuple(ids.values()), examples=examples)
