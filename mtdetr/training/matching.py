"""Hungarian matching of targets to queries. Labels and pseudo-labels share one cost."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mtdetr.boxes import overlap, to_corners
from mtdetr.config import LossConfig
from mtdetr.data.targets import Targets
from mtdetr.model.queries import Predictions
from mtdetr.ops import assign

FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2


def _in_planes(boxes: Tensor) -> Tensor:
    """[..., Q, 4] as [..., 1, Q, 4], with each coordinate contiguous over Q so that the CPU can vectorise."""
    return boxes.mT.contiguous().mT.unsqueeze(-3)


def matching_cost(predictions: Predictions, targets: Targets, weights: LossConfig) -> Tensor:
    """[layers, B, T, Q]. The class term is the focal loss of saying yes less that of saying no."""
    logits, boxes = predictions
    probs = logits.sigmoid()
    yes = FOCAL_ALPHA * (1 - probs) ** FOCAL_GAMMA * F.softplus(-logits)
    no = (1 - FOCAL_ALPHA) * probs**FOCAL_GAMMA * F.softplus(logits)
    classes = targets.probs[..., :-1] @ (yes - no).mT
    wanted, offered = targets.boxes[:, :, None], _in_planes(boxes)
    distance = sum((wanted[..., axis] - offered[..., axis]).abs() for axis in range(4))
    _, giou = overlap(to_corners(wanted), _in_planes(to_corners(boxes)))
    return weights.classes * classes + weights.l1 * distance - weights.giou * giou


@torch.no_grad()
def match(predictions: Predictions, targets: Targets, weights: LossConfig, copies: int = 1) -> Tensor:
    """[layers, B, copies * T]: the query of each of `targets.repeated(copies)`, or -1."""
    return assign(matching_cost(predictions, targets, weights), targets.present, copies)
