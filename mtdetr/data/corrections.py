"""What people did to the model's boxes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Self

from mtdetr.text import counted

Boxes = Mapping[str, tuple[str, Sequence[float]]]
"""By id: the class, and the corners in pixels."""

UNMOVED = 0.51
"""Pixels. Some tools round every corner."""


@dataclass(frozen=True)
class Corrections:
    images: int = 0
    kept: int = 0
    moved: int = 0
    relabelled: int = 0
    """Whether or not they were moved too."""
    added: int = 0
    deleted: int = 0

    @classmethod
    def between(cls, proposed: Boxes, final: Boxes) -> Self:
        """In one image."""
        counts = Counter(added=len(final.keys() - proposed.keys()), deleted=len(proposed.keys() - final.keys()))
        for key in proposed.keys() & final.keys():
            (old_name, old_corners), (name, corners) = proposed[key], final[key]
            shift = max(abs(new - old) for new, old in zip(corners, old_corners, strict=True))
            counts["relabelled" if name != old_name else "moved" if shift > UNMOVED else "kept"] += 1
        return cls(images=1, **counts)

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: count + getattr(other, name) for name, count in asdict(self).items()})

    def __str__(self) -> str:
        return (
            f"Boxes in {counted(self.images, 'reviewed image')}: {self.kept:,} kept, {self.moved:,} moved, "
            f"{self.relabelled:,} relabelled, {self.added:,} added, {self.deleted:,} deleted"
        )
