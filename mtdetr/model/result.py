"""What a model says about one image, in that image's own pixels."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mtdetr.boxes import to_corners
from mtdetr.model.card import ModelCard

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Detections:
    """The queries that pass their class's threshold, best first."""

    boxes: Floats
    """[N, 4]: x0, y0, x1, y1 in pixels."""
    labels: NDArray[np.int64]
    """[N]: indices into the model's classes."""
    scores: Floats
    names: list[str]
    """The class name of each label."""
    queries: NDArray[np.int64]
    """[N]: the rows of `Result.boxes` and `Result.probs` that these came from."""

    def __len__(self) -> int:
        return len(self.boxes)


@dataclass(frozen=True)
class Result:
    """Every query, raw: no NMS and no threshold."""

    boxes: Floats = field(repr=False)
    """[queries, 4]: x0, y0, x1, y1 in pixels of the upright image."""
    probs: Floats = field(repr=False)
    """[queries, classes + 1]: each row sums to 1, and its last entry is "no object"."""
    embedding: Floats = field(repr=False)
    """The backbone's last feature map, averaged, of length 1."""
    classes: tuple[str, ...]
    thresholds: tuple[float, ...] = field(repr=False)
    width: int
    height: int
    path: str | None = None

    @classmethod
    def from_network(
        cls, boxes: Tensor, probs: Tensor, embedding: Tensor, card: ModelCard, width: int, height: int, path: str | None
    ) -> Self:
        return cls.from_batch(boxes[None], probs[None], embedding[None], card, [(width, height, path)])[0]

    @classmethod
    def from_batch(
        cls, boxes: Tensor, probs: Tensor, embedding: Tensor, card: ModelCard, images: list[tuple[int, int, str | None]]
    ) -> list[Self]:
        """`images` gives the width, height and path of each."""
        sides = torch.tensor([[[width, height, width, height]] for width, height, _ in images])
        arrays = (to_corners(boxes).clamp(0, 1) * sides).numpy(), probs.numpy(), embedding.numpy()
        return [
            cls(corners, distribution, vector, card.classes, card.thresholds, *image)
            for corners, distribution, vector, image in zip(*arrays, images, strict=True)
        ]

    def is_finite(self) -> bool:
        return bool(np.isfinite(np.concatenate([self.boxes, self.probs, self.embedding], axis=None)).all())

    def detections(self, threshold: float | None = None) -> Detections:
        """Each query as its best class, kept from `threshold` up; by default from the model's own for that class."""
        labels = self.probs[:, :-1].argmax(1)
        scores = self.probs[:, :-1].max(1)
        limits = np.asarray(self.thresholds, np.float32)[labels] if threshold is None else threshold
        kept = np.flatnonzero(scores >= limits)
        kept = kept[np.argsort(-scores[kept], kind="stable")]
        return Detections(self.boxes[kept], labels[kept], scores[kept], [self.classes[i] for i in labels[kept]], kept)
