"""Box arithmetic. The detector works in normalised (centre x, centre y, width, height); files and users in corners."""

import torch
from torch import Tensor

TINY_AREA = 1e-9


def to_corners(boxes: Tensor) -> Tensor:
    centre, size = boxes[..., :2], boxes[..., 2:]
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def to_centres(corners: Tensor) -> Tensor:
    low, high = corners[..., :2], corners[..., 2:]
    return torch.cat([(low + high) / 2, high - low], -1)


def area(corners: Tensor) -> Tensor:
    size = (corners[..., 2:] - corners[..., :2]).clamp(min=0)
    return size[..., 0] * size[..., 1]


def _spans(low: Tensor, high: Tensor, other_low: Tensor, other_high: Tensor) -> tuple[Tensor, Tensor]:
    """The length that two intervals share, and that of the shortest one around both."""
    shared = torch.minimum(high, other_high) - torch.maximum(low, other_low)
    hull = torch.maximum(high, other_high) - torch.minimum(low, other_low)
    return shared.clamp(min=0), hull.clamp(min=0)


def overlap(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalised IoU of corner boxes [..., 4] that broadcast. Empty boxes give finite values."""
    # One axis at a time: torch is several times slower along a last dimension of two.
    (shared_x, hull_x), (shared_y, hull_y) = (
        _spans(first[..., axis], first[..., axis + 2], second[..., axis], second[..., axis + 2]) for axis in (0, 1)
    )
    shared, hull = shared_x * shared_y, hull_x * hull_y
    union = area(first) + area(second) - shared
    iou = shared / union.clamp(min=TINY_AREA)
    return iou, iou - (hull - union) / hull.clamp(min=TINY_AREA)


def inverse_sigmoid(values: Tensor) -> Tensor:
    """Finite at 0 and 1, with Deformable DETR's bound, on which its published weights depend."""
    return torch.log(values.clamp(min=1e-5) / (1 - values).clamp(min=1e-5))
