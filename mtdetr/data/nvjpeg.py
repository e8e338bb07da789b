"""Decodes ordinary JPEG files on a GPU's own decoder, and resizes them there. Every other file is left to Pillow."""

import threading
import warnings
from collections import defaultdict
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mtdetr.config import ImageConfig
from mtdetr.console import say
from mtdetr.data.images import Size, opened, read_image
from mtdetr.data.orientation import correction, turned
from mtdetr.data.resizing import prepare, resize
from mtdetr.devices import own_stream
from mtdetr.errors import ImageError
from mtdetr.text import first_line

PIXELS_AT_ONCE = 64_000_000
"""Until they are resized, they take about 20 bytes each of the GPU's memory."""
MAX_FILE_BYTES = 16_000_000
"""Some hundreds of files wait for the decoder in memory."""
MAX_MEAN_DIFFERENCE = 3
"""From Pillow, in grey levels. The two interpolate colour differently."""
START_OF_IMAGE, START_OF_SCAN, END_OF_IMAGE = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"

DECODING = threading.Lock()
"""nvJPEG may wait for the whole GPU, which would spoil a CUDA graph that another thread is recording."""


class Decoded(NamedTuple):
    pixels: Tensor
    """As `prepare` gives them, on the device."""
    size: Size


class Jpeg(NamedTuple):
    contents: bytes
    turn: Image.Transpose | None
    pixel_count: int


def has_jpeg_engine(device: torch.device) -> bool:
    """The A100, H100 and B200 families. Without one, nvJPEG is slower than Pillow on a few threads."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) in ((8, 0), (9, 0), (10, 0), (10, 3))


def ordinary_jpeg(contents: bytes) -> Jpeg | None:
    """Baseline, in YCbCr or grey, and whole: nvJPEG would fill in the end of a file that is cut short."""
    if not contents.startswith(START_OF_IMAGE) or len(contents) > MAX_FILE_BYTES:
        return None
    if contents.find(START_OF_SCAN, contents.rfind(END_OF_IMAGE) + 1) >= 0:
        return None
    try:
        with opened(contents) as image:
            channels, count = [channel[0] for channel in getattr(image, "layer", ())], image.width * image.height
            plain_colours = len(channels) == 1 or (channels == [1, 2, 3] and image.info.get("adobe_transform", 1) == 1)
            suits = plain_colours and "progressive" not in image.info and count <= PIXELS_AT_ONCE
            return Jpeg(contents, correction(image), count) if suits else None
    except ImageError:
        return None


class GpuDecoder:
    """On a CPU it takes the same steps with torchvision's decoder, which is how the tests run it."""

    def __init__(self, device: torch.device, config: ImageConfig) -> None:
        self._config, self._backend = config, torch.get_device_module(device)
        self._device = torch.empty(0, device=device).device  # with its index
        self._stream = own_stream(self._device)
        self._trusted: bool | None = None
        # torchvision 0.29 deprecates its decoders. If they go, `_passes_check` leaves the work to Pillow.
        warnings.filterwarnings("ignore", "The image decoding and encoding capabilities", DeprecationWarning)

    def __call__(self, jpegs: list[Jpeg]) -> list[Decoded | None]:
        """None for each file that it can't decode. The pixels are complete, and any stream may read them."""
        if not jpegs:
            return []
        step = PIXELS_AT_ONCE // max(jpeg.pixel_count for jpeg in jpegs)
        with DECODING, self._backend.stream(self._stream):
            if self._trusted is None:
                self._trusted = self._passes_check(jpegs[0])
            if not self._trusted:
                return [None] * len(jpegs)
            decoded = [self._decode_what_works(jpegs[start : start + step]) for start in range(0, len(jpegs), step)]
            self._wait()
        return list(chain.from_iterable(decoded))

    def _passes_check(self, jpeg: Jpeg) -> bool | None:
        """None if this file can't tell."""
        try:
            expected = prepare(read_image(jpeg.contents), self._config)
            error = (self._decode([jpeg])[0].pixels.cpu().float() - expected).abs().mean()
        except ImageError:
            return None
        except (RuntimeError, ImportError) as problem:
            say(f"Decoding on the CPU, because nvJPEG failed: {first_line(problem)}")
            return False
        if error > MAX_MEAN_DIFFERENCE:
            say(f"Decoding on the CPU, because nvJPEG's pixels are off by {error:.1f} grey levels.")
        return bool(error <= MAX_MEAN_DIFFERENCE)

    def _decode_what_works(self, jpegs: list[Jpeg]) -> list[Decoded | None]:
        try:
            return [*self._decode(jpegs)]
        except RuntimeError:  # One bad file fails them all.
            if len(jpegs) == 1:
                return [None]
        return [decoded for jpeg in jpegs for decoded in self._decode_what_works([jpeg])]

    def _decode(self, jpegs: list[Jpeg]) -> list[Decoded]:
        from torchvision.io import decode_jpeg

        streams = [torch.from_numpy(np.frombuffer(jpeg.contents, np.uint8).copy()) for jpeg in jpegs]
        # The engine writes out of turn, into memory that this stream has freed and may still be reading
        # (pytorch/vision#9606). It is given no other stream's memory.
        self._wait()
        pictures = decode_jpeg(streams, "RGB", self._device)
        alike: dict[Size, dict[int, Tensor]] = defaultdict(dict)
        for index, (jpeg, stored) in enumerate(zip(jpegs, pictures, strict=True)):
            upright = turned(stored, jpeg.turn)
            alike[upright.shape[2], upright.shape[1]][index] = upright
        decoded = {
            index: Decoded(pixels, size)
            for size, group in alike.items()
            for index, pixels in zip(group, resize(torch.stack([*group.values()]), self._config), strict=True)
        }
        return [decoded[index] for index in range(len(jpegs))]

    def _wait(self) -> None:
        done = self._backend.Event()
        done.record(self._stream)
        done.synchronize()
