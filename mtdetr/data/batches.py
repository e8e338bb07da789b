"""Training batches. Each is a function of the seed, the stage and the step alone, so a resumed run repeats exactly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mtdetr.boxes import to_centres
from mtdetr.config import Augmentation, Config
from mtdetr.data.colour import distort
from mtdetr.data.geometry import Matrix, move_boxes, random_flip, random_warp, random_zoom, render
from mtdetr.data.labels import LabelSet
from mtdetr.data.library import Library
from mtdetr.data.resizing import input_size


class Targets(NamedTuple):
    """Labels and pseudo-labels alike, padded to T for each image."""

    boxes: Tensor
    """[B, T, 4]: normalised centre and size."""
    probs: Tensor
    """[B, T, C + 1]: one-hot for a label. The last class is no-object."""
    present: Tensor
    """[B, T]: false on padding."""

    def to(self, device: torch.device) -> "Targets":
        return Targets(*(tensor.to(device) for tensor in self))

    def rows(self, part: slice) -> "Targets":
        return Targets(*(tensor[part] for tensor in self))

    def take(self, index: Tensor) -> "Targets":
        """The targets at `index` [B, N] of each image."""
        images = torch.arange(len(index), device=index.device)[:, None]
        return Targets(*(tensor[images, index] for tensor in self))

    def repeated(self, times: int) -> "Targets":
        return Targets(*(torch.cat([tensor] * times, 1) for tensor in self))

    def classless(self) -> "Targets":
        """With all classes as one."""
        return self._replace(probs=torch.stack([self.probs[..., :-1].sum(-1), self.probs[..., -1]], -1))

    def objects(self) -> Tensor:
        """[B, T]: the targets whose best class is not no-object."""
        return self.present & (self.probs[..., :-1].amax(-1) > self.probs[..., -1])


@dataclass(frozen=True)
class Images:
    pixels: Tensor
    """[B, 3, H, W] in 0..255, padded right and below."""
    sizes: list[tuple[int, int]]
    """The width and height of each, without padding."""

    @classmethod
    def of(cls, views: Sequence[Image.Image]) -> Self:
        sizes = [view.size for view in views]
        width, height = np.max(sizes, 0)
        pixels = torch.zeros(len(views), 3, height, width, dtype=torch.uint8)
        for slot, view, (width, height) in zip(pixels, views, sizes, strict=True):
            slot[:, :height, :width] = torch.from_numpy(np.array(view)).permute(2, 0, 1)
        return cls(pixels, sizes)

    def distorted(self, settings: Augmentation, random: np.random.Generator, device: torch.device) -> "Images":
        return Images(distort(self.pixels.to(device), self.sizes, settings, random), self.sizes)

    def mask(self, device: torch.device) -> Tensor | None:
        """[B, H, W], false on padding; None if there is no padding."""
        if len(set(self.sizes)) == 1:
            return None
        widths, heights = torch.tensor(self.sizes, device=device).T[..., None, None]
        rows, columns = (torch.arange(length, device=device) for length in self.pixels.shape[2:])
        return (rows[:, None] < heights) & (columns < widths)


@dataclass(frozen=True)
class LabelledBatch:
    images: Images
    targets: Targets


@dataclass(frozen=True)
class UnlabelledBatch:
    weak: Images
    strong: Images
    weak_to_strong: Tensor
    """[B, 3, 3]"""


def _matrices(matrices: Sequence[Matrix]) -> Tensor:
    return torch.from_numpy(np.stack(matrices)).float()


def _view_size(image: Image.Image, config: Config, random: np.random.Generator) -> tuple[int, int]:
    shorter = round(config.image.size * random.uniform(config.views.smallest, 1))
    sizing = config.image if config.image.max_size is None else config.image.model_copy(update={"size": shorter})
    return input_size(image.width, image.height, sizing)


def labelled_batch(
    labels: LabelSet, library: Library, numbers: range, config: Config, random: np.random.Generator
) -> LabelledBatch:
    views, boxes, probs = [], [], []
    for number in numbers:
        index, image = library.draw(number)
        example = labels.examples[index]
        size = _view_size(image, config, random)
        matrix = random_warp(config.views.labelled, size, random) @ random_flip(config.views.flip, random)
        views.append(render(image, matrix, size))
        corners = torch.from_numpy(example.boxes) / torch.tensor([example.width, example.height] * 2)
        [moved], [visible] = move_boxes(to_centres(corners)[None], _matrices([matrix]))
        kept = visible & ~torch.from_numpy(example.crowd)
        boxes.append(moved[kept])
        probs.append(
            torch.nn.functional.one_hot(torch.from_numpy(example.labels), len(labels.classes) + 1)[kept].float()
        )
    padded = pad_sequence(probs, batch_first=True)
    return LabelledBatch(Images.of(views), Targets(pad_sequence(boxes, batch_first=True), padded, padded.any(-1)))


def unlabelled_batch(library: Library, numbers: range, config: Config, random: np.random.Generator) -> UnlabelledBatch:
    """The strong view is made from the weak one, so that the student sees nothing that the teacher has not."""
    views = config.views
    weak, strong, matrices = [], [], []
    for number in numbers:
        _, image = library.draw(number)
        size = _view_size(image, config, random)
        weak.append(render(image, random_zoom(views.weak_zoom, random) @ random_flip(views.flip, random), size))
        matrices.append(random_warp(views.strong, size, random) @ random_flip(views.flip, random))
        strong.append(render(weak[-1], matrices[-1], size))
    return UnlabelledBatch(Images.of(weak), Images.of(strong), _matrices(matrices))
