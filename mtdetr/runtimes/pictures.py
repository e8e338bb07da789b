"""The pictures that an export is verified on."""

from pathlib import Path

import numpy as np
from PIL import Image

from mtdetr.console import say
from mtdetr.data.images import read_image
from mtdetr.data.listing import list_images
from mtdetr.errors import ImageError, UserError
from mtdetr.locations import AnyPath
from mtdetr.runs import RunFolder

MAX_PICTURES = 8
GENERATED_SIZES = ((640, 480), (375, 500), (400, 400))


def choose_pictures(images: AnyPath | None, run: RunFolder) -> list[Image.Image]:
    """Some of the user's `images`; failing that the samples that the run kept; failing that generated ones."""
    if images is not None:
        pictures = _read_some(list_images(images))
        if not pictures:
            raise UserError(f"The images taken from {images} can't be read. Name others with --images.")
        return pictures
    if pictures := _read_some(sorted(run.samples.glob("*.jpg"))):
        return pictures
    say("This model comes with no images, so generated pictures will verify the export. Name real ones with --images.")
    return _generated()


def _read_some(paths: list[Path]) -> list[Image.Image]:
    """Spread over the list, because neighbours in it tend to look alike."""
    pictures = []
    for index in np.linspace(0, len(paths) - 1, min(len(paths), MAX_PICTURES), dtype=int):
        try:
            pictures.append(read_image(paths[index]))
        except ImageError as error:
            say(f"{error} Verifying without it.")
    return pictures


def _generated() -> list[Image.Image]:
    """Blobs of colour. Unlike white noise, they keep their contrast when they are resized."""
    random = np.random.default_rng(0)
    return [
        Image.fromarray(random.integers(0, 256, (24, 24, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
        for size in GENERATED_SIZES
    ]
