"""Hungarian matching of targets to queries. Labels and pseudo-labels share one cost."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from mtdetr.boxes import overlap, to_corners
from mtdetr.config import LossConfig
from mtdetr.data.targets import Targets
from mtdetr.model.queries import Predictions

FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2
WORST_COST = 1e6


def matching_cost(predictions: Predictions, targets: Targets, weights: LossConfig) -> Tensor:
    """[layers, B, T, Q]. The class term is the focal loss of saying yes less that of saying no."""
    logits, boxes = predictions
    probs = logits.sigmoid()
    yes = FOCAL_ALPHA * (1 - probs) ** FOCAL_GAMMA * F.softplus(-logits)
    no = (1 - FOCAL_ALPHA) * probs**FOCAL_GAMMA * F.softplus(logits)
    classes = targets.probs[..., :-1] @ (yes - no).mT
    wanted, offered = targets.boxes[:, :, None], boxes[:, :, None]
    _, giou = overlap(to_corners(wanted), to_corners(offered))
    return weights.classes * classes + weights.l1 * (wanted - offered).abs().sum(-1) - weights.giou * giou


def assign(cost: Tensor, present: Tensor) -> Tensor:
    """cost [layers, B, T, Q], present [B, T] -> the query of each target [layers, B, T], or -1.

    A target has none if it is padding, or if there are more targets than queries.
    """
    costs = cost.nan_to_num(WORST_COST, WORST_COST, WORST_COST).cpu().numpy()
    queries = np.full(costs.shape[:3], -1)
    for image, rows in enumerate(map(np.flatnonzero, present.cpu().numpy())):
        for layer in range(len(costs)):
            chosen_rows, columns = linear_sum_assignment(costs[layer, image, rows])
            queries[layer, image, rows[chosen_rows]] = columns
    return torch.from_numpy(queries).to(cost.device)


@torch.no_grad()
def match(predictions: Predictions, targets: Targets, weights: LossConfig) -> Tensor:
    return assign(matching_cost(predictions, targets, weights), targets.present)
