"""Recognises an image that was renamed, saved again or resized."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mtdetr.data.images import ImageSource, read_reduced

SIDE = 32
DECODED_SIDE = 8 * SIDE
MEAN_TOLERANCE = 2
PIXEL_TOLERANCE = 10


def thumbnail(image: Image.Image) -> NDArray[np.int16]:
    return np.asarray(image.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR), np.int16).ravel()


def read_to_compare(source: ImageSource) -> Image.Image:
    return read_reduced(source, lambda width, height: (DECODED_SIDE, DECODED_SIDE))[0]


def read_thumbnail(source: ImageSource) -> NDArray[np.int16]:
    return thumbnail(read_to_compare(source))


class Lookalikes:
    """A set of images, in which a copy counts as a member."""

    def __init__(self, thumbnails: Iterable[NDArray[np.int16]]) -> None:
        self._thumbnails = np.array(list(thumbnails), np.int16).reshape(-1, SIDE * SIDE)
        self._means = self._thumbnails.mean(1)

    def __contains__(self, image: Image.Image) -> bool:
        own = thumbnail(image)
        gaps = np.abs(self._thumbnails[np.abs(self._means - own.mean()) <= MEAN_TOLERANCE] - own)
        return bool(((gaps.max(1) <= PIXEL_TOLERANCE) & (gaps.mean(1) <= MEAN_TOLERANCE)).any())
