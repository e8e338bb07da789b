"""The one preprocessing that every runtime shares."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from mtdetr.config import ImageConfig
from mtdetr.data.images import ImageSource, Size, read_reduced

OVERSAMPLING = 2
"""A photo is decoded at no less than this many times the input size, so that resizing still decides the pixels."""


def input_size(width: int, height: int, config: ImageConfig) -> tuple[int, int]:
    """The width and height at which the network sees an image. It never depends on the rest of the batch."""
    if config.max_size is None:
        return config.size, config.size
    scale = min(config.size / min(width, height), config.max_size / max(width, height))
    return (
        max(1, round(width * scale / config.multiple)) * config.multiple,
        max(1, round(height * scale / config.multiple)) * config.multiple,
    )


def read_for_network(source: ImageSource, config: ImageConfig) -> tuple[Image.Image, Size]:
    """The upright picture with all the detail that the network can use, and the full size, to which boxes refer."""

    def needed(width: int, height: int) -> Size:
        width, height = input_size(width, height, config)
        return OVERSAMPLING * width, OVERSAMPLING * height

    return read_reduced(source, needed)


def prepare(image: Image.Image, config: ImageConfig) -> Tensor:
    """uint8 [3, height, width], resized with antialiasing."""
    return resize(torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2), config)[0]


def resize(images: Tensor, config: ImageConfig) -> Tensor:
    """uint8 [B, 3, height, width] on any device. A GPU rounds once and a CPU twice, so they can differ by a level."""
    size = input_size(images.shape[3], images.shape[2], config)[::-1]
    if images.shape[2:] == size:
        return images
    resized = F.interpolate(images if images.is_cpu else images.float(), size, mode="bilinear", antialias=True)
    return resized.round().to(torch.uint8) if resized.is_floating_point() else resized
