"""Training batches. Each view is a function of the seed and its place alone, so that a resumed run repeats exactly,
and several processes together see the batch that one would."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mtdetr.boxes import to_centres
from mtdetr.config import Augmentation, Config
from mtdetr.data.colour import distort
from mtdetr.data.geometry import compose, random_flip, random_tiles, random_zoom, render
from mtdetr.data.images import Size
from mtdetr.data.labels import Example, LabelSet
from mtdetr.data.library import Library
from mtdetr.data.resizing import input_size
from mtdetr.data.targets import Placement, Targets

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
    pixels: Tensor
    """uint8 [B, 3, H, W], padded right and below."""
    sizes: list[Size]
    """The width and height of each, without padding."""
    draw: Draw
    colours: Augmentation | None = None
    """Changes that are still to be made, on the device."""
    maps: list[Tensor] | None = None
    """What a frozen backbone makes of them, if that is known."""

    @classmethod
    def of(cls, views: Sequence[Image.Image], draw: Draw, colours: Augmentation | None = None) -> Self:
        sizes = [view.size for view in views]
        width, height = np.max(sizes, 0)
        pixels = torch.zeros(len(views), 3, height, width, dtype=torch.uint8)
        for slot, view, (width, height) in zip(pixels, views, sizes, strict=True):
            slot[:, :height, :width] = torch.from_numpy(np.array(view)).permute(2, 0, 1)
        return cls(pixels, sizes, draw, colours)

    def shown(self, device: torch.device) -> Tensor:
        """The pixels that the network sees."""
        pixels = self.pixels.to(device)
        if self.colours is None:
            return pixels
        return distort(pixels, self.sizes, self.colours, [self.draw.random(slot, COLOUR) for slot in self.draw.slots])

    def mask(self, device: torch.device) -> Tensor | None:
        """[B, H, W], false on padding; None if there is no padding."""
        if len(set(self.sizes)) == 1:
            return None
        widths, heights = torch.tensor(self.sizes, device=device).T[..., None, None]
        rows, columns = (torch.arange(length, device=device) for length in self.pixels.shape[2:])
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
    picture: Callable[[int], tuple[Image.Image, Size]], draw: Draw, settings: Augmentation, flip: float
) -> tuple[Images, Placement, list[int]]:
    """The views, and the slots of the pictures that they show. A mosaic borrows those of the next slots."""
    views, placed = [], []
    row_of: dict[int, int] = {}

    def size_after(slot: int, offset: int) -> Size:
        return picture((slot + offset) % draw.size)[1]

    for slot in draw.slots:
        tiles = random_tiles(settings, flip, partial(size_after, slot), draw.random(slot, GEOMETRY))
        shown = [(slot + offset) % draw.size for offset in range(len(tiles))]
        views.append(compose([picture(source)[0] for source in shown], tiles, size_after(slot, 0)))
        rows = [row_of.setdefault(source, len(row_of)) for source in shown]
        placed.append([torch.tensor(np.array(column)) for column in (rows, *zip(*tiles, strict=True))])
    sources, matrices, windows = (pad_sequence(list(column), batch_first=True) for column in zip(*placed, strict=True))
    return Images.of(views, draw, settings), Placement(sources, matrices.float(), windows.float()), list(row_of)


def _targets(examples: Sequence[Example], classes: int) -> Targets:
    boxes, probs = [], []
    for example in examples:
        corners = torch.from_numpy(example.boxes[~example.crowd]) / torch.tensor([example.width, example.height] * 2)
        boxes.append(to_centres(corners))
        probs.append(F.one_hot(torch.from_numpy(example.labels[~example.crowd]), classes + 1).float())
    padded = pad_sequence(probs, batch_first=True)
    return Targets(pad_sequence(boxes, batch_first=True), padded, padded.any(-1))


def labelled_batch(labels: LabelSet, library: Library, draw: Draw, config: Config) -> LabelledBatch:
    examples = {}

    @cache
    def picture(slot: int) -> tuple[Image.Image, Size]:
        index, image = library.draw(draw.image_number(slot))
        examples[slot] = labels.examples[index]
        return image, _view_size(image, config, draw.random(slot, SIZE))

    images, placement, slots = _augmented(picture, draw, config.views.labelled, config.views.flip)
    targets = _targets([examples[slot] for slot in slots], len(labels.classes))
    return LabelledBatch(images, targets.placed(placement).trimmed())


def unlabelled_batch(library: Library, draw: Draw, config: Config) -> UnlabelledBatch:
    """Strong views are made from the weak ones, so that the student sees nothing that the teacher has not."""
    views = config.views

    @cache
    def weak(slot: int) -> tuple[Image.Image, Size]:
        _, image = library.draw(draw.image_number(slot))
        size, random = _view_size(image, config, draw.random(slot, SIZE)), draw.random(slot, WEAK_GEOMETRY)
        return render(image, random_zoom(views.weak_zoom, random) @ random_flip(views.flip, random), size), size

    strong, placement, slots = _augmented(weak, draw, views.strong, views.flip)
    return UnlabelledBatch(Images.of([weak(slot)[0] for slot in slots], draw._replace(slots=slots)), strong, placement)
