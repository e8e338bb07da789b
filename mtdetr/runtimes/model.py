"""A model that users hold: one preprocessing and one postprocessing around any runtime."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mtdetr.data.images import ImageSource, path_of
from mtdetr.data.prefetch import prefetch
from mtdetr.data.resizing import prepare, read_for_network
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


def fixed_batch_size(runtime: Runtime) -> int | None:
    """For a runtime that pads every batch to one size."""
    return getattr(runtime, "batch_size", None)


@dataclass(frozen=True)
class Prepared:
    """An image as the network takes it, and what its result needs to know of the original."""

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

    def choose_batch_size(self, wanted: int | None = None) -> int:
        """By default the one that an engine was built for, or one that suits the device and the image size."""
        if wanted is None:
            pixels = self.card.image.size * (self.card.image.max_size or self.card.image.size)
            fitting = min(max(1, PIXELS_PER_BATCH[self.runtime.device.type] // pixels), MAX_BATCH)
            return fixed_batch_size(self.runtime) or fitting
        if wanted < 1:
            raise UserError(f"The batch size must be 1 or more, not {wanted}.")
        return wanted

    def predict(self, images: ImageSource | Iterable[ImageSource], batch_size: int | None = None) -> list[Result]:
        """One result for each path, file's bytes, PIL image or uint8 RGB array, in order.

        An unreadable image raises `ImageError`.
        """
        if isinstance(images, str | os.PathLike | bytes | Image.Image) or (
            isinstance(images, np.ndarray) and images.ndim < 4
        ):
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
        batch_size = self.choose_batch_size(batch_size)
        buckets: dict[torch.Size, dict[int, Prepared]] = defaultdict(dict)
        for index, image in enumerate(prefetch(self.prepare, images, ahead=2 * batch_size)):
            if isinstance(image, ImageError):
                yield index, image
                continue
            buckets[image.pixels.shape][index] = image
            fullest = max(buckets, key=lambda shape: len(buckets[shape]))
            if len(buckets[fullest]) == batch_size or sum(map(len, buckets.values())) >= WAITING_BATCHES * batch_size:
                batch = buckets.pop(fullest)
                yield from zip(batch, self.run(batch.values()), strict=True)
        for batch in buckets.values():
            yield from zip(batch, self.run(batch.values()), strict=True)

    def prepare(self, source: ImageSource) -> Prepared | ImageError:
        """Decodes and resizes. Any number of threads may call this at once."""
        try:
            image, size = read_for_network(source, self.card.image)
        except ImageError as error:
            return error
        return Prepared(prepare(image, self.card.image), *size, path_of(source))

    def run(self, batch: Collection[Prepared]) -> list[Result]:
        """One pass of the network, over images of one input size."""
        outputs = self.runtime(torch.stack([image.pixels for image in batch]))
        return [
            Result.from_network(boxes, probs, embedding, self.card, image.width, image.height, image.path)
            for image, boxes, probs, embedding in zip(batch, *outputs, strict=True)
        ]
