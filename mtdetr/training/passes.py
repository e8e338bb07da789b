"""Takes a batch through a detector, in as many passes as memory demands, compiled, replayed or neither."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mtdetr.config import Config
from mtdetr.console import say
from mtdetr.data.batches import Images
from mtdetr.devices import autocast
from mtdetr.model.detector import Detector, Output
from mtdetr.text import first_line
from mtdetr.training.class_means import box_features
from mtdetr.training.compiling import Compiler
from mtdetr.training.replays import Replays
from mtdetr.training.team import StepError

Done = TypeVar("Done")
Nested = TypeVar("Nested")

CPU_MEMORY = 8 << 30
BYTES_PER_PIXEL = 3000
"""The most that the paper's model needs to train in 16 bits. It is only the first guess at how many images fit."""


class Shown(NamedTuple):
    """What a detector is given: pixels, or the maps that its frozen backbone has made of them."""

    pixels: Tensor | None
    maps: list[Tensor] | None
    mask: Tensor | None


class Pass(NamedTuple):
    output: Output
    features_in: Callable[[Tensor], Tensor]
    """The backbone's last features in each of some boxes."""


def _rows(nested: Nested, part: slice) -> Nested:
    return tree_map_only(Tensor, lambda tensor: tensor[part], nested)


class Passes:
    def __init__(self, config: Config, device: torch.device, dtype: torch.dtype, compiler: Compiler) -> None:
        self.device, self.dtype, self.compiler = device, dtype, compiler
        self._sizes_vary = config.image.max_size is not None and config.views.smallest < 1
        # Only square images always have one size. An encoder keeps a GPU busy as it is. After a recording that failed,
        # torch 2.11 draws no more random numbers on the GPU.
        light = config.image.max_size is None and not config.model.encoder_layers and not config.model.dropout
        self.replays = Replays(device, active=light and device.type == "cuda")
        memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else CPU_MEMORY
        self.images_per_pass = max(1, 2 * memory // (dtype.itemsize * BYTES_PER_PIXEL * config.image.most_pixels))

    @torch.no_grad()
    def encoded(self, detector: Detector, images: Images) -> Images:
        """With the frozen backbone's features, in half the memory."""
        whole = images.shown(self.device), images.mask(self.device)

        def encode() -> list[Tensor]:
            with autocast(self.device, self.dtype):
                parts = [detector.features(*_rows(whole, part)) for part in self._parts(images)]
            return [torch.cat(level).bfloat16() for level in zip(*parts, strict=True)]

        return replace(images, source=self.persevering(encode, images))

    def each(
        self, work: Callable[..., Done], images: Images, beside: object = None, *constants: object
    ) -> Iterator[Done]:
        """`work(shown, beside, *constants)` for each part of the batch. `beside` has a row for each image."""
        shown = Shown(None if images.maps else images.shown(self.device), images.maps, images.mask(self.device))
        for part in self._parts(images):
            yield self.replays.run(work, *_rows((shown, beside), part), *constants)

    def detect(
        self, detector: Detector, shown: Shown, hints: Tensor | None = None, gains: Tensor | None = None
    ) -> Pass:
        pixels, maps, mask = shown
        with autocast(self.device, self.dtype):
            if pixels is None:
                maps = [features.float() for features in maps or ()]
            else:
                maps = self._features(detector, pixels.float(), mask)
            if gains is not None:
                split = gains[:, :, None, None].split(detector.backbone.channels, 1)
                maps = [features * gain for features, gain in zip(maps, split, strict=True)]
            self._allow_for_scaling([*maps, mask])
            output = self.compiler.run(Detector.detect, detector, maps, mask, hints)
        return Pass(output, partial(box_features, maps[-1], mask=mask))

    def start_compiling(self) -> None:
        if self.compiler.start():
            self.replays.forget()

    def _features(self, detector: Detector, pixels: Tensor, mask: Tensor | None) -> list[Tensor]:
        if pixels.is_cuda:  # cuDNN's fast layout, which each convolution then passes on to the next
            pixels = pixels.contiguous(memory_format=torch.channels_last)
        self._allow_for_scaling([pixels, mask])
        return self.compiler.run(Detector.features, detector, pixels, mask)

    def _allow_for_scaling(self, tensors: list[Tensor | None]) -> None:
        if self._sizes_vary:
            self.compiler.expect_any_size(tensors)

    def _parts(self, images: Images) -> list[slice]:
        """As equal as can be, which lowers the peak of memory and makes for fewer shapes."""
        count = len(images.sizes)
        size = math.ceil(count / math.ceil(count / self.images_per_pass))
        return [slice(start, start + size) for start in range(0, count, size)]

    def persevering(self, work: Callable[[], Done], images: Images) -> Done:
        """After an error, tries `work` again without CUDA graphs, and then in smaller passes or uncompiled."""
        while True:
            try:
                return work()
            except Exception as error:  # the compiler raises its own errors, Triton's and the C compiler's
                out_of_memory = isinstance(error, torch.OutOfMemoryError)
                in_compiler = self.compiler.active and isinstance(error, torch._dynamo.exc.TorchDynamoException)
                if self.replays.in_use and not in_compiler:
                    self.replays.abandon()
                    # Ending a spoilt recording raises an error of its own, over the cause.
                    say(f"Going on without CUDA graphs. {first_line(error.__context__ or error)}")
                elif out_of_memory and self.images_per_pass > 1:
                    self.images_per_pass = max(1, min(self.images_per_pass, len(images.sizes)) // 2)
                    say(f"Out of GPU memory: going on with the same batch in passes of {self.images_per_pass} images.")
                elif out_of_memory:
                    raise StepError("One image doesn't fit in the GPU's memory. Lower image.size.") from None
                elif self.compiler.active:
                    self.compiler.abandon(error)
                    self.replays.forget()
                else:
                    raise
