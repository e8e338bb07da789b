"""Denoising: extra training queries that start near a known box, so that they need no matching to learn from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtdetr.data.targets import Targets

SHIFT, LOG_SCALE = 0.3, 0.5
"""The most that a hint's centre is off, as a share of the box's size, and the most that the log of its size is."""


class Hints(NamedTuple):
    boxes: Tensor
    """[B, N, 4]: where each extra query starts."""
    targets: Targets
    """What it should find."""


def draw_hints(targets: Targets, noise: Tensor) -> Hints | None:
    """N for each image, spread over its objects. `noise` [B, N, 5] is uniform in 0..1."""
    if not noise.shape[1] or not targets.present.shape[1]:
        return None
    objects = targets.objects()
    ranks = objects.cumsum(1)
    # An image with no object draws its last target, and those hints are not present.
    chosen = torch.searchsorted(ranks, (noise[..., 0] * ranks[:, -1:]).long(), right=True).clamp(max=ranks.shape[1] - 1)
    wanted = targets._replace(present=objects).take(chosen)
    centre, size = wanted.boxes.chunk(2, -1)
    shift, scale = (2 * noise[..., 1:] - 1).chunk(2, -1)
    boxes = torch.cat([centre + SHIFT * shift * size, size * torch.exp(LOG_SCALE * scale)], -1)
    return Hints(boxes.nan_to_num().clamp(1e-3, 1 - 1e-3), wanted)
