"""A model that users hold: one preprocessing and one postprocessing around any runtime."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sized
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from typing import Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mtdetr.data.images import ImageSource, name_of, path_of, read_file
from mtdetr.data.nvjpeg import GpuDecoder, has_jpeg_engine, ordinary_jpeg
from mtdetr.data.prefetch import MAX_THREADS, prefetch
from mtdetr.data.resizing import prepare, read_for_network
from mtdetr.devices import sent
from mtdetr.errors import ImageError, UserError
from mtdetr.model.card import ModelCard
from mtdetr.model.result import Result
from mtdetr.runtimes.lanes import in_lanes

PIXELS_PER_BATCH = {"cpu": 4 * 224 * 224, "cuda": 8 * 800 * 1344}
MAX_BATCH = 64
WAITING_BATCHES = 8
IMAGES_WORTH_GPU_DECODING = 1000
MAX_DECODED_TOGETHER = 32


class Runtime(Protocol):
    """One that several threads may call at once says how many in `lanes`. It may also have `expect`, as `Model` has."""

    name: str
    device: torch.device
    card: ModelCard

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Computes `model.detector.Inference`. The input is on the CPU or `device`, and the fp32 outputs on the CPU."""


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


Batch = dict[int, Prepared | ImageError]
"""By position."""


class Model:
    def __init__(self, runtime: Runtime, source: str = "memory") -> None:
        self.runtime = runtime
        self.source = source
        self._decodes_on_gpu = False

    def __repr__(self) -> str:
        return f"Model({self.source}, {self.runtime.name} on {self.runtime.device})"

    @property
    def card(self) -> ModelCard:
        return self.runtime.card

    @property
    def classes(self) -> tuple[str, ...]:
        return self.card.classes

    @property
    def lanes(self) -> int:
        """How many batches are best run at once."""
        return getattr(self.runtime, "lanes", 1)

    @cached_property
    def _gpu_decoder(self) -> GpuDecoder:
        return GpuDecoder(self.runtime.device, self.card.image)

    def expect(self, images: int) -> None:
        """Says how many images are about to come. On a GPU, a long job repays decoding there, and compiling."""
        self._decodes_on_gpu = images >= IMAGES_WORTH_GPU_DECODING and has_jpeg_engine(self.runtime.device)
        if expect := getattr(self.runtime, "expect", None):
            expect(images)

    def choose_batch_size(self, wanted: int | None = None) -> int:
        """By default the one that an engine was built for, or one that suits the device and the image size."""
        if wanted is None:
            fitting = min(max(1, PIXELS_PER_BATCH[self.runtime.device.type] // self.card.image.most_pixels), MAX_BATCH)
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
        if isinstance(images, Sized):
            self.expect(len(images))
        batches = _batches(self._prepare_all(images, batch_size), batch_size)
        for outcomes in in_lanes(self._outcomes, batches, self.lanes):
            yield from outcomes.items()

    def _outcomes(self, batch: Batch) -> dict[int, Result | ImageError]:
        ready = {index: image for index, image in batch.items() if isinstance(image, Prepared)}
        failed = {index: image for index, image in batch.items() if isinstance(image, ImageError)}
        return {**failed, **dict(zip(ready, self.run(ready.values()) if ready else [], strict=True))}

    def _prepare_all(self, images: Iterable[ImageSource], batch_size: int) -> Iterator[Prepared | ImageError]:
        if not self._decodes_on_gpu:
            return prefetch(self.prepare, images, ahead=max(2 * batch_size, MAX_THREADS if self.lanes > 1 else 0))
        remaining = iter(images)
        groups = iter(lambda: list(islice(remaining, min(batch_size, MAX_DECODED_TOGETHER))), [])
        # The decoder is made on this thread: the others would each make one, and on their own current GPU.
        return chain.from_iterable(prefetch(partial(self._prepare_on_gpu, self._gpu_decoder), groups, MAX_THREADS))

    def prepare(self, source: ImageSource, contents: bytes | None = None) -> Prepared | ImageError:
        """Decodes and resizes, from `contents` if the file has been read. Any number of threads may call this."""
        try:
            image, size = read_for_network(source if contents is None else contents, self.card.image)
        except ImageError as error:
            return ImageError(name_of(source), error.reason)
        return Prepared(prepare(image, self.card.image).contiguous(), *size, path_of(source))

    def _prepare_on_gpu(self, decoder: GpuDecoder, sources: list[ImageSource]) -> list[Prepared | ImageError]:
        done: dict[int, Prepared | ImageError] = {}
        jpegs = {}
        for index, source in enumerate(sources):
            try:
                contents = read_file(source) if isinstance(source, str | os.PathLike | bytes) else None
            except ImageError as error:
                done[index] = error
                continue
            if contents and (jpeg := ordinary_jpeg(contents)):
                jpegs[index] = jpeg
            else:
                done[index] = self.prepare(source, contents)
        for index, found in zip(jpegs, decoder([*jpegs.values()]), strict=True):
            if found:
                done[index] = Prepared(found.pixels, *found.size, path_of(sources[index]))
            else:
                done[index] = self.prepare(sources[index], jpegs[index].contents)
        return [done[index] for index in range(len(sources))]

    def run(self, batch: Collection[Prepared]) -> list[Result]:
        """One pass of the network, over images of one input size."""
        pixels = [image.pixels for image in batch]
        if on_gpu := [each.device for each in pixels if not each.is_cpu]:
            pixels = [sent(each, on_gpu[0]) for each in pixels]
        outputs = self.runtime(torch.stack(pixels))
        return Result.from_batch(*outputs, self.card, [(image.width, image.height, image.path) for image in batch])


def _batches(images: Iterable[Prepared | ImageError], batch_size: int) -> Iterator[Batch]:
    """Images of one input size together, and each error by itself."""
    buckets: dict[torch.Size, Batch] = defaultdict(dict)
    waiting = 0
    for index, image in enumerate(images):
        if isinstance(image, ImageError):
            yield {index: image}
            continue
        shape, waiting = image.pixels.shape, waiting + 1
        buckets[shape][index] = image
        if waiting >= WAITING_BATCHES * batch_size:
            shape = max(buckets, key=lambda shape: len(buckets[shape]))
        elif len(buckets[shape]) < batch_size:
            continue
        waiting -= len(buckets[shape])
        yield buckets.pop(shape)
    yield from buckets.values()
