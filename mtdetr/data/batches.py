"""Training batches. Each view is a function of the seed and its place alone, so that a resumed run repeats exactly,
and several processes together see the batch that one would."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from torch import Tensor

from mtdetr.boxes import to_centres
from mtdetr.config import Augmentation, Config
from mtdetr.data.colour import distort
from mtdetr.data.geometry import Tile, random_flip, random_tiles, random_zoom
from mtdetr.data.images import Size
from mtdetr.data.labels import Example, LabelSet
from mtdetr.data.library import Library
from mtdetr.data.painting import Painting, View, padded_size
from mtdetr.data.resizing import input_size
from mtdetr.data.targets import Placement, Targets
from mtdetr.devices import sent

CPU = torch.device("cpu")
SIZE, WEAK_GEOMETRY, GEOMETRY, COLOUR = range(4)
"""A view's separate streams of random numbers."""


class Draw(NamedTuple):
    number: int
    """Of the batch."""
    size: int
    slots: Sequence[int]
    """The places in it that this process fills."""
    seed: tuple[int, ...]

    def image_number(self, slot: int) -> int:
        return self.number * self.size + slot

    def random(self, slot: int, stream: int) -> np.random.Generator:
        return np.random.default_rng([*self.seed, self.image_number(slot), stream])


@dataclass(frozen=True)
class Images:
    source: Painting | list[Tensor]
    """Their pixels, or what a frozen backbone has made of those."""
    sizes: list[Size]
    """The width and height of each, without padding."""
    draw: Draw
    colours: Augmentation | None = None
    """Changes that are still to be made, on the device."""

    @property
    def maps(self) -> list[Tensor] | None:
        return None if isinstance(self.source, Painting) else self.source

    @property
    def pixels(self) -> Tensor:
        """uint8 [B, 3, H, W], padded right and below."""
        assert isinstance(self.source, Painting)
        return self.source.pixels

    def shown(self, device: torch.device) -> Tensor:
        """The pixels that the network sees."""
        pixels = sent(self.pixels, device)
        if self.colours is None:
            return pixels
        return distort(pixels, self.sizes, self.colours, [self.draw.random(slot, COLOUR) for slot in self.draw.slots])

    def mask(self, device: torch.device) -> Tensor | None:
        """[B, H, W], false on padding; None if there is no padding."""
        if len(set(self.sizes)) == 1:
            return None
        widths, heights = sent(torch.tensor(self.sizes), device).T[..., None, None]
        columns, rows = (torch.arange(length, device=device) for length in padded_size(self.sizes))
        return (rows[:, None] < heights) & (columns < widths)


class LabelledBatch(NamedTuple):
    images: Images
    targets: Targets


class UnlabelledBatch(NamedTuple):
    weak: Images
    strong: Images
    weak_to_strong: Placement


def _view_size(image: Image.Image, config: Config, random: np.random.Generator) -> Size:
    shorter = round(config.image.size * random.uniform(config.views.smallest, 1))
    sizing = config.image if config.image.max_size is None else config.image.model_copy(update={"size": shorter})
    return input_size(image.width, image.height, sizing)


def _augmented(
    size_at: Callable[[int], Size], draw: Draw, settings: Augmentation, flip: float
) -> tuple[list[View], list[int]]:
    """The views, and the slots of the pictures that they show. A mosaic borrows those of the next slots."""
    views = []
    row_of: dict[int, int] = {}

    def size_after(slot: int, offset: int) -> Size:
        return size_at((slot + offset) % draw.size)

    for slot in draw.slots:
        tiles = random_tiles(settings, flip, partial(size_after, slot), draw.random(slot, GEOMETRY))
        rows = [row_of.setdefault((slot + offset) % draw.size, len(row_of)) for offset in range(len(tiles))]
        views.append(View(size_at(slot), tiles, rows))
    return views, list(row_of)


def _padded(rows: Sequence[ArrayLike], dtype: type) -> Tensor:
    """`pad_sequence` in numpy. Each torch call in a loader's thread makes the training thread wait for the GIL."""
    arrays = [np.asarray(row) for row in rows]
    padded: NDArray[Any] = np.zeros((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), dtype)
    for slot, array in zip(padded, arrays, strict=True):
        slot[: len(array)] = array
    return torch.from_numpy(padded)


def _placement(views: Sequence[View]) -> Placement:
    return Placement(
        _padded([view.shown for view in views], np.int64),
        _padded([[tile.matrix for tile in view.tiles] for view in views], np.float32),
        _padded([[tile.window for tile in view.tiles] for view in views], np.float32),
    )


def _targets(examples: Sequence[Example], classes: int) -> Targets:
    corners = _padded([example.boxes[~example.crowd] for example in examples], np.float32)
    labels = _padded([example.labels[~example.crowd] for example in examples], np.int64)
    present = _padded([np.ones((~example.crowd).sum()) for example in examples], np.bool_)
    sizes = torch.tensor([[[example.width, example.height] * 2] for example in examples])
    return Targets(to_centres(corners / sizes), F.one_hot(labels, classes + 1).float() * present[..., None], present)


def labelled_batch(
    labels: LabelSet, library: Library, draw: Draw, config: Config, device: torch.device = CPU
) -> LabelledBatch:
    drawn = cache(lambda slot: library.draw(draw.image_number(slot)))
    size_at = cache(lambda slot: _view_size(drawn(slot)[1], config, draw.random(slot, SIZE)))
    views, slots = _augmented(size_at, draw, config.views.labelled, config.views.flip)
    indices, pictures = zip(*map(drawn, slots), strict=True)
    painting = Painting(pictures, views, device)
    targets = _targets([labels.examples[index] for index in indices], len(labels.classes))
    return LabelledBatch(
        Images(painting, painting.sizes, draw, config.views.labelled), targets.placed(_placement(views)).trimmed()
    )


def unlabelled_batch(library: Library, draw: Draw, config: Config, device: torch.device = CPU) -> UnlabelledBatch:
    """Strong views are made from the weak ones, so that the student sees nothing that the teacher has not."""
    settings = config.views
    picture = cache(lambda slot: library.draw(draw.image_number(slot))[1])
    size_at = cache(lambda slot: _view_size(picture(slot), config, draw.random(slot, SIZE)))

    def weak_view(row: int, slot: int) -> View:
        random = draw.random(slot, WEAK_GEOMETRY)
        matrix = random_zoom(settings.weak_zoom, random) @ random_flip(settings.flip, random)
        return View(size_at(slot), [Tile(matrix)], [row])

    views, slots = _augmented(size_at, draw, settings.strong, settings.flip)
    weak = Painting(list(map(picture, slots)), [weak_view(row, slot) for row, slot in enumerate(slots)], device)
    strong = Painting(weak, views, device)
    return UnlabelledBatch(
        Images(weak, weak.sizes, draw._replace(slots=slots)),
        Images(strong, strong.sizes, draw, settings.strong),
        _placement(views),
    )
