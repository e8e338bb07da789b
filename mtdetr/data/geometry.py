"""Random views of an image, and the same transform for its boxes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from mtdetr.boxes import area, to_centres, to_corners
from mtdetr.config import Augmentation

Matrix = NDArray[np.float64]
"""[3, 3]: from an image to a view of it, both spanning 0..1."""

FILL = (124, 116, 104)
LEAST_VISIBLE = 0.25
MIRROR = np.array([[-1.0, 0, 1], [0, 1, 0], [0, 0, 1]])
MOSAIC_CROSSING, MOSAIC_ZOOM = (0.35, 0.65), (0.9, 1.3)
"""Where a mosaic's tiles meet, and a picture's size as a multiple of its tile's longer side."""


class Tile(NamedTuple):
    matrix: Matrix
    window: tuple[float, float, float, float] = (0.0, 0.0, 1.0, 1.0)
    """The corners of the part of the view that it fills."""


class Rendering(NamedTuple):
    """A tile, in pixels."""

    resized: tuple[int, int]
    inverse: list[float]
    """2x3, flat: from the window to the resized picture."""
    window: tuple[int, int, int, int]


def _shift(x: float, y: float) -> Matrix:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], np.float64)


def _scale(x: float, y: float) -> Matrix:
    return np.diag([x, y, 1.0])


def random_flip(probability: float, random: np.random.Generator) -> Matrix:
    return MIRROR if random.random() < probability else np.eye(3)


def random_zoom(limits: tuple[float, float], random: np.random.Generator) -> Matrix:
    """Crops or pads at a random place."""
    zoom = math.exp(random.uniform(math.log(min(limits)), math.log(max(limits))))
    return _shift(*(1 - zoom) * random.random(2)) @ _scale(zoom, zoom)


def random_warp(settings: Augmentation, size: tuple[int, int], random: np.random.Generator) -> Matrix:
    """Zoom, shear, rotation and translation within a view of `size` pixels."""

    def sometimes(limit: float) -> float:
        return random.uniform(-limit, limit) if random.random() < settings.warp_probability else 0.0

    zoom = random_zoom(settings.zoom, random)
    centre = [0.5 + sometimes(settings.translate) for _ in "xy"]
    angle, slant = math.radians(sometimes(settings.rotate)), math.tan(math.radians(sometimes(settings.shear)))
    rotation = np.array([[math.cos(angle), -math.sin(angle), 0], [math.sin(angle), math.cos(angle), 0], [0, 0, 1]])
    shear = np.array([[1, slant, 0], [0, 1, 0], [0, 0, 1]])
    # Angles are only true in pixels.
    turn = np.linalg.inv(_scale(*size)) @ rotation @ (shear if random.random() < 0.5 else shear.T) @ _scale(*size)
    return _shift(*centre) @ turn @ _shift(-0.5, -0.5) @ zoom


def random_tiles(
    settings: Augmentation, flip: float, size_of: Callable[[int], tuple[int, int]], random: np.random.Generator
) -> list[Tile]:
    """One warped picture or, by chance, a mosaic of four at about half their size.

    `size_of(n)` is the size at which the nth picture would be shown alone. The view has that of the first.
    """
    size = size_of(0)
    if random.random() >= settings.mosaic or min(size) < 2:
        return [Tile(random_warp(settings, size, random) @ random_flip(flip, random))]
    x, y = (random.uniform(*MOSAIC_CROSSING, 2) * size).round() / size
    tiles = []
    for index, (left, top, right, bottom) in enumerate([(0, 0, x, y), (x, 0, 1, y), (0, y, x, 1), (x, y, 1, 1)]):
        sides, shape = np.array([right - left, bottom - top]), np.divide(size_of(index), size)
        zoom = shape * sides.max() * random.uniform(*MOSAIC_ZOOM)
        matrix = _shift(*(left, top) + (sides - zoom) * random.random(2)) @ _scale(*zoom)
        tiles.append(Tile(matrix @ random_flip(flip, random), (left, top, right, bottom)))
    return tiles


def rendering(tile: Tile, size: tuple[int, int]) -> Rendering:
    """Resizing antialiases and warping doesn't, so a picture is first resized to the scale that the warp will show."""
    left, top, right, bottom = (round(corner * side) for corner, side in zip(tile.window, size * 2, strict=True))
    to_pixels = _scale(*size) @ _shift(-tile.window[0], -tile.window[1]) @ tile.matrix
    width, height = (max(1, round(length)) for length in np.linalg.norm(to_pixels[:2, :2], axis=0))
    inverse = (_scale(width, height) @ np.linalg.inv(to_pixels))[:2].ravel().tolist()
    return Rendering((width, height), inverse, (left, top, right, bottom))


def compose(pictures: Sequence[Image.Image], tiles: Sequence[Tile], size: tuple[int, int]) -> Image.Image:
    view, smooth = Image.new("RGB", size), Image.Resampling.BILINEAR
    for picture, tile in zip(pictures, tiles, strict=True):
        resized, inverse, (left, top, right, bottom) = rendering(tile, size)
        window = right - left, bottom - top
        warped = picture.resize(resized, smooth).transform(
            window, Image.Transform.AFFINE, inverse, smooth, fillcolor=FILL
        )
        view.paste(warped, (left, top))
    return view


def move_boxes(boxes: Tensor, matrices: Tensor, windows: Tensor) -> tuple[Tensor, Tensor]:
    """Boxes [..., N, 4] through affine `matrices` [..., 3, 3], cut to `windows` [..., 4]; and which still show."""
    linear, shift = matrices[..., :2, :2].mT, matrices[..., None, :2, 2]
    corners = to_corners(torch.cat([boxes[..., :2] @ linear + shift, boxes[..., 2:] @ linear.abs()], -1))
    inside = corners.clamp(windows[..., None, :2].tile(2), windows[..., None, 2:].tile(2))
    return to_centres(inside), area(inside) > LEAST_VISIBLE * area(corners)
