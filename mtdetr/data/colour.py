"""Colour jitter, greyscale, blur and cutout for a whole batch at once, on its device, with each image's own draw."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from mtdetr.config import Augmentation
from mtdetr.devices import sent

RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
JITTER, HUE_JITTER = 0.4, 0.1
BLUR_SIGMA, BLUR_RADIUS = (0.1, 2.0), 6
CUTOUT_CHANCES, CUTOUT_AREA = (0.7, 0.5, 0.3), (0.02, 0.2)

Randoms = Sequence[np.random.Generator]


def _beside(images: Tensor, numbers: ArrayLike) -> Tensor:
    return sent(torch.from_numpy(np.array(numbers, np.float32)), images.device)


def _colour_change(settings: Augmentation, random: np.random.Generator) -> list[float]:
    """A 3x3 matrix, flat, and how much of the image's mean grey to add. In YIQ all five changes are linear."""
    brightness, contrast, saturation, hue = 1.0, 1.0, 1.0, 0.0
    if random.random() < settings.jitter:
        brightness, contrast, saturation = random.uniform(1 - JITTER, 1 + JITTER, 3)
        hue = 2 * math.pi * random.uniform(-HUE_JITTER, HUE_JITTER)
    if random.random() < settings.greyscale:
        saturation = 0.0
    cosine, sine = saturation * math.cos(hue), saturation * math.sin(hue)
    matrix = np.linalg.inv(RGB_TO_YIQ) @ np.array([[1, 0, 0], [0, cosine, -sine], [0, sine, cosine]]) @ RGB_TO_YIQ
    return [*(brightness * contrast * matrix).ravel(), brightness * (1 - contrast)]


def _recolour(images: Tensor, sizes: list[tuple[int, int]], settings: Augmentation, randoms: Randoms) -> Tensor:
    changes = _beside(images, [_colour_change(settings, random) for random in randoms])
    # Padding is zero, so the sum is that of the image alone.
    grey = images.sum((2, 3)) @ _beside(images, RGB_TO_YIQ[0]) / _beside(images, [w * h for w, h in sizes])
    changed = torch.baddbmm((changes[:, 9] * grey)[:, None, None], changes[:, :9].reshape(-1, 3, 3), images.flatten(2))
    return changed.clamp_(0, 255).view_as(images)


def _blur(images: Tensor, probability: float, randoms: Randoms) -> None:
    chosen = [index for index, random in enumerate(randoms) if random.random() < probability]
    if not chosen:
        return
    sigmas = _beside(images, np.repeat([randoms[index].uniform(*BLUR_SIGMA) for index in chosen], 3))
    taps = torch.arange(-BLUR_RADIUS, BLUR_RADIUS + 1, device=images.device)
    kernels = torch.softmax(-0.5 * (taps / sigmas[:, None]) ** 2, -1)
    rows = sent(torch.tensor(chosen), images.device)
    planes = F.pad(images[rows].flatten(0, 1)[None], (BLUR_RADIUS,) * 4, mode="replicate")
    planes = F.conv2d(planes, kernels[:, None, None, :], groups=len(kernels))
    planes = F.conv2d(planes, kernels[:, None, :, None], groups=len(kernels))
    images.index_copy_(0, rows, planes[0].unflatten(0, (-1, 3)))


def _cut_out(image: Tensor, size: tuple[int, int], random: np.random.Generator) -> None:
    for chance in CUTOUT_CHANCES:
        if random.random() < chance:
            share, aspect = random.uniform(*CUTOUT_AREA), 3 ** random.uniform(-1, 1)
            width, height = int(size[0] * math.sqrt(share * aspect)), int(size[1] * math.sqrt(share / aspect))
            x, y = random.integers(size[0] - width + 1), random.integers(size[1] - height + 1)
            image[:, y : y + height, x : x + width].fill_(random.uniform(0, 255))


def distort(images: Tensor, sizes: list[tuple[int, int]], settings: Augmentation, randoms: Randoms) -> Tensor:
    """uint8 [B, 3, H, W], of which `sizes` (width, height) are image and the rest zeros -> float in 0..255."""
    images = _recolour(images.contiguous().float(), sizes, settings, randoms)
    _blur(images, settings.blur, randoms)
    if settings.cutout:
        for image, size, random in zip(images, sizes, randoms, strict=True):
            _cut_out(image, size, random)
    return images
