"""Takes a batch through a detector, in as many passes as memory demands, compiled or not."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from mtdetr.config import Config
from mtdetr.console import say
from mtdetr.data.batches import Images
from mtdetr.devices import autocast
from mtdetr.model.detector import Detector, Output
from mtdetr.training.class_means import box_features
from mtdetr.training.compiling import Compiler
from mtdetr.training.team import StepError

Done = TypeVar("Done")

CPU_MEMORY = 8 << 30
BYTES_PER_PIXEL = 3000
"""The most that the paper's model needs to train in 16 bits. It is only the first guess at how many images fit."""


class Pass(NamedTuple):
    """The part of a batch that fits in memory, after the detector."""

    part: slice
    output: Output
    features_in: Callable[[Tensor], Tensor]
    """The backbone's last features in each of some boxes."""


def _rows(tensor: Tensor | None, part: slice) -> Tensor | None:
    return None if tensor is None else tensor[part]


class Passes:
    def __init__(self, config: Config, device: torch.device, dtype: torch.dtype, compiler: Compiler) -> None:
        self.device, self.dtype, self.compiler = device, dtype, compiler
        self._sizes_vary = config.image.max_size is not None and config.views.smallest < 1
        memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else CPU_MEMORY
        self.images_per_pass = max(1, 2 * memory // (dtype.itemsize * BYTES_PER_PIXEL * config.image.most_pixels))

    @torch.no_grad()
    def encoded(self, detector: Detector, images: Images) -> Images:
        """With the frozen backbone's features, in half the memory."""
        pixels, mask = images.shown(self.device), images.mask(self.device)

        def encode() -> list[Tensor]:
            with autocast(self.device, self.dtype):
                parts = [detector.features(pixels[part], _rows(mask, part)) for part in self._parts(images)]
            return [torch.cat(level).bfloat16() for level in zip(*parts, strict=True)]

        return replace(images, source=self.persevering(encode, images))

    def run(
        self, detector: Detector, images: Images, hints: Tensor | None = None, gains: Tensor | None = None
    ) -> Iterator[Pass]:
        inputs, whole_mask = images.maps or [images.shown(self.device)], images.mask(self.device)
        for part in self._parts(images):
            tensors, mask = [tensor[part].float() for tensor in inputs], _rows(whole_mask, part)
            with autocast(self.device, self.dtype):
                maps = tensors if images.maps else self._features(detector, tensors[0], mask)
                if gains is not None:
                    split = gains[part, :, None, None].split(detector.backbone.channels, 1)
                    maps = [features * gain for features, gain in zip(maps, split, strict=True)]
                self._allow_for_scaling([*maps, mask])
                output = self.compiler.run(Detector.detect, detector, maps, mask, _rows(hints, part))
            yield Pass(part, output, partial(box_features, maps[-1], mask=mask))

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
        """Tries `work` again in smaller passes after running out of memory, or uncompiled after any other error."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self.images_per_pass == 1:
                    raise StepError("One image doesn't fit in the GPU's memory. Lower image.size.") from None
                self.images_per_pass = max(1, min(self.images_per_pass, len(images.sizes)) // 2)
                say(f"Out of GPU memory: going on with the same batch in passes of {self.images_per_pass} images.")
            except Exception as error:  # the compiler raises its own errors, Triton's and the C compiler's
                if not self.compiler.active:
                    raise
                self.compiler.abandon(error)
