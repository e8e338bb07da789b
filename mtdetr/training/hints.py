"""Denoising: extra training queries that start near a known box, so that they need no matching to learn from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtdetr.data.batches import Targets

SHIFT, LOG_SCALE = 0.3, 0.5
"""The most that a hint's centre is off, as a share of the box's size, and the most that the log of its size is."""


class Hints(NamedTuple):
    boxes: Tensor
    """[B, N, 4]: where each extra query starts."""
    targets: Targets
    """What it should find."""


def draw_hints(targets: Targets, count: int) -> Hints | None:
    """`count` for each image, spread at random over its objects."""
    if not count or not targets.present.shape[1]:
        return None
    objects = targets.objects()
    # An image with no object draws from its padding, and those hints are not present.
    chosen = torch.multinomial(objects + 1e-9, count, replacement=True)
    wanted = targets._replace(present=objects).take(chosen)
    centre, size = wanted.boxes.chunk(2, -1)
    shift, scale = (2 * torch.rand_like(wanted.boxes) - 1).chunk(2, -1)
    boxes = torch.cat([centre + SHIFT * shift * size, size * torch.exp(LOG_SCALE * scale)], -1)
    return Hints(boxes.nan_to_num().clamp(1e-3, 1 - 1e-3), wanted)
