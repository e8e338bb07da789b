"""A model that users hold: one preprocessing and one postprocessing around any runtime."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mtdetr.data.images import ImageSource, path_of, read_image
from mtdetr.data.prefetch import prefetch
from mtdetr.data.resizing import prepare
from mtdetr.errors import ImageError, UserError
from mtdetr.model.card import ModelCard
from mtdetr.model.result import Result

PIXELS_PER_BATCH = {"cpu": 8 * 224 * 224, "cuda": 8 * 800 * 1344}
MAX_BATCH = 64
WAITING_BATCHES = 8


class Runtime(Protocol):
    name: str
    device: torch.device
    card: ModelCard

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Computes `mtdetr.model.detector.Inference`. The input and the fp32 outputs are on the CPU."""


@dataclass(frozen=True)
class Prepared:
    index: int
    pixels: Tensor
    width: int
    height: int
    path: str | None


class Model:
    def __init__(self, runtime: Runtime, source: str = "memory") -> None:
        self.runtime = runtime
        self.source = source

    def __repr__(self) -> str:
        return f"Model({self.source}, {self.runtime.name} on {self.runtime.device})"

    @property
    def card(self) -> ModelCard:
        return self.runtime.card

    @property
    def classes(self) -> tuple[str, ...]:
        return self.card.classes

    def predict(self, images: ImageSource | Iterable[ImageSource], batch_size: int | None = None) -> list[Result]:
        """One result for each path, PIL image or uint8 RGB array, in order. An unreadable image raises `ImageError`."""
        if isinstance(images, str | os.PathLike | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4):
            images = [images]
        results: dict[int, Result] = {}
        for index, outcome in self.stream(images, batch_size):
            if isinstance(outcome, ImageError):
                raise outcome
            results[index] = outcome
        return [results[index] for index in range(len(results))]

    def stream(
        self, images: Iterable[ImageSource], batch_size: int | None = None
    ) -> Iterator[tuple[int, Result | ImageError]]:
        """Each image's position with its result or its error, in bounded memory.

        Images of one input size share a batch, so results can overtake each other.
        """
        if batch_size is None:
            pixels = self.card.image.size * (self.card.image.max_size or self.card.image.size)
            batch_size = min(max(1, PIXELS_PER_BATCH[self.runtime.device.type] // pixels), MAX_BATCH)
        if batch_size < 1:
            raise UserError(f"The batch size must be 1 or more, not {batch_size}.")
        buckets: dict[torch.Size, list[Prepared]] = defaultdict(list)
        for index, image in prefetch(self._prepare, enumerate(images), ahead=2 * batch_size):
            if isinstance(image, ImageError):
                yield index, image
                continue
            buckets[image.pixels.shape].append(image)
            fullest = max(buckets, key=lambda shape: len(buckets[shape]))
            if len(buckets[fullest]) == batch_size or sum(map(len, buckets.values())) >= WAITING_BATCHES * batch_size:
                yield from self._run(buckets.pop(fullest))
        for batch in buckets.values():
            yield from self._run(batch)

    def _prepare(self, numbered: tuple[int, ImageSource]) -> tuple[int, Prepared | ImageError]:
        index, source = numbered
        try:
            image = read_image(source)
        except ImageError as error:
            return index, error
        return index, Prepared(index, prepare(image, self.card.image), image.width, image.height, path_of(source))

    def _run(self, batch: list[Prepared]) -> Iterator[tuple[int, Result]]:
        outputs = self.runtime(torch.stack([image.pixels for image in batch]))
        for image, boxes, probs, embedding in zip(batch, *outputs, strict=True):
            result = Result.from_network(boxes, probs, embedding, self.card, image.width, image.height, image.path)
            yield image.index, result
