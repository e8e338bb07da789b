"""The images that training draws from: a seeded order, and a cache of them decoded."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from PIL import Image

from mtdetr.config import ImageConfig
from mtdetr.console import say
from mtdetr.data.copies import Lookalikes
from mtdetr.data.resizing import input_size, read_for_network
from mtdetr.errors import ImageError, UserError
from mtdetr.locations import Location

CACHE_BYTES = 1 << 30
DETAIL = 2
"""Images are kept at up to this many times the input size, for zooming in."""
MAX_MESSAGES = 10
MAX_TRIES = 1000


class NoUsableImageError(UserError):
    pass


class Library:
    def __init__(
        self, paths: Sequence[Location], image: ImageConfig, seed: Sequence[int], banned: Lookalikes | None = None
    ) -> None:
        self._paths, self._image, self._seed, self._banned = paths, image, seed, banned
        self.unusable: dict[int, str] = {}
        image_bytes = 4 * DETAIL**2 * image.most_pixels
        self._decode = lru_cache(CACHE_BYTES // image_bytes)(self._decode_now)
        self._order = lru_cache(4)(lambda epoch: np.random.default_rng([*seed, epoch]).permutation(len(paths)))

    def draw(self, number: int) -> tuple[int, Image.Image]:
        """The `number`th image of an endless shuffle, and its index. An unusable one gives way to the next."""
        for attempt in range(min(2 * len(self._paths), MAX_TRIES)):
            epoch, place = divmod(number + attempt, len(self._paths))
            index = int(self._order(epoch)[place])
            if index not in self.unusable:
                try:
                    return index, self._decode(index)
                except ImageError as error:
                    self.unusable[index] = error.reason
                    if len(self.unusable) <= MAX_MESSAGES:
                        say(f"Leaving out {error.source}: {error.reason}.")
        raise NoUsableImageError(f"No usable image is left to train on ({self._paths[index]}: {self.unusable[index]}).")

    def _decode_now(self, index: int) -> Image.Image:
        image, _ = read_for_network(self._paths[index], self._image)
        if self._banned is not None and image in self._banned:
            raise ImageError(str(self._paths[index]), "it is a copy of a validation image")
        width, height = input_size(image.width, image.height, self._image)
        scale = DETAIL * max(width / image.width, height / image.height)
        if scale < 1:
            size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
            return image.resize(size, Image.Resampling.BILINEAR)
        return image
