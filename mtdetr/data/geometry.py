"""Random views of an image, and the same transform for its boxes."""

import math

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


def render(image: Image.Image, matrix: Matrix, size: tuple[int, int]) -> Image.Image:
    to_pixels = _scale(*size) @ matrix
    # Resizing antialiases and warping doesn't, so resize first, to the scale that the warp will show.
    width, height = (max(1, round(length)) for length in np.linalg.norm(to_pixels[:2, :2], axis=0))
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    inverse = (_scale(width, height) @ np.linalg.inv(to_pixels))[:2].ravel().tolist()
    return resized.transform(size, Image.Transform.AFFINE, inverse, Image.Resampling.BILINEAR, fillcolor=FILL)


def move_boxes(boxes: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Boxes [B, N, 4] through affine `matrices` [B, 3, 3], cut to the view, and whether each is still in it [B, N]."""
    linear, shift = matrices[:, :2, :2].mT, matrices[:, None, :2, 2]
    corners = to_corners(torch.cat([boxes[..., :2] @ linear + shift, boxes[..., 2:] @ linear.abs()], -1))
    inside = corners.clamp(0, 1)
    return to_centres(inside), area(inside) > LEAST_VISIBLE * area(corners)
