"""A last layer that lowers a query's logits when a stronger query has found the same object.

A DETR's self-attention learns to do this by itself, but only over tens of thousands of steps. Given the overlap
directly, a short run can spend its steps on finding objects. No query is removed, and the penalty is learned.
"""

import math

import torch
from torch import Tensor, nn

from mtdetr.boxes import overlap, to_corners
from mtdetr.devices import autocast
from mtdetr.model.queries import Predictions


def rival_overlap(logits: Tensor, boxes: Tensor) -> Tensor:
    """[B, Q, 1]: each query's largest IoU with a higher-scoring one, times how far they agree on the class."""
    corners, scores, roots = to_corners(boxes), logits.amax(-1), logits.softmax(-1).sqrt()
    iou, _ = overlap(corners[:, :, None], corners[:, None])
    return (iou * (roots @ roots.transpose(1, 2)) * (scores[:, None] > scores[:, :, None])).amax(-1, keepdim=True)


class Rivalry(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.log_penalty = nn.Parameter(torch.tensor([math.log(4.5)]))
        self.midpoint = nn.Parameter(torch.tensor([0.45]))
        self.log_slope = nn.Parameter(torch.tensor([math.log(11.0)]))

    def forward(self, predictions: Predictions) -> Predictions:
        logits, boxes = predictions
        with autocast(logits.device, torch.float32):
            rival = rival_overlap(logits.detach(), boxes.detach())
        penalty = self.log_penalty.exp() * torch.sigmoid((rival - self.midpoint) * self.log_slope.exp())
        return Predictions(logits - penalty, boxes)
