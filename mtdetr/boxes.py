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


def overlap(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalised IoU of corner boxes [..., 4] that broadcast. Empty boxes give finite values."""
    inner = torch.cat(
        [torch.maximum(first[..., :2], second[..., :2]), torch.minimum(first[..., 2:], second[..., 2:])], -1
    )
    outer = torch.cat(
        [torch.minimum(first[..., :2], second[..., :2]), torch.maximum(first[..., 2:], second[..., 2:])], -1
    )
    shared, hull = area(inner), area(outer)
    union = area(first) + area(second) - shared
    iou = shared / union.clamp(min=TINY_AREA)
    return iou, iou - (hull - union) / hull.clamp(min=TINY_AREA)


def inverse_sigmoid(values: Tensor) -> Tensor:
    """Finite at 0 and 1, with Deformable DETR's bound, on which its published weights depend."""
    return torch.log(values.clamp(min=1e-5) / (1 - values).clamp(min=1e-5))
