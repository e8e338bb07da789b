"""The supervised and the unsupervised loss, each summed over decoder layers, images and targets."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from mtdetr.boxes import overlap, to_corners
from mtdetr.config import LossConfig
from mtdetr.data.batches import Targets
from mtdetr.model.detector import Output
from mtdetr.model.heads import with_no_object
from mtdetr.model.queries import Predictions
from mtdetr.training.matching import FOCAL_ALPHA, FOCAL_GAMMA, match


class Pairs(NamedTuple):
    """The outcome of matching."""

    probs: Tensor
    """[layers, B, Q, C]: each query's target distribution without no-object, so zeros for an unmatched one."""
    iou: Tensor
    """[layers, B, Q]: each query's IoU with its target."""
    box_loss: Tensor


def is_object(probs: Tensor) -> Tensor:
    return probs[..., :-1].amax(-1) > probs[..., -1]


def pair_up(predictions: Predictions, targets: Targets, weights: LossConfig) -> Pairs:
    """Boxes are taught only where the target's best class is not no-object."""
    logits, boxes = predictions
    queries = match(predictions, targets, weights)
    matched, index = queries >= 0, queries.clamp(min=0)
    taken = boxes.gather(2, index[..., None].expand(-1, -1, -1, 4))
    iou, giou = overlap(to_corners(taken), to_corners(targets.boxes))
    per_box = weights.l1 * (taken - targets.boxes).abs().sum(-1) + weights.giou * (1 - giou)
    probs = targets.probs[..., :-1] * matched[..., None]
    return Pairs(
        torch.zeros_like(logits).scatter_add(2, index[..., None].expand_as(probs), probs),
        torch.zeros_like(logits[..., 0]).scatter_add(2, index, iou.detach() * matched),
        (per_box * (matched & is_object(targets.probs))).sum(),
    )


def iou_aware_loss(logits: Tensor, pairs: Pairs) -> Tensor:
    """Cross-entropy towards a blend of each match's score and IoU, with focal weights on the negatives."""
    scores = logits.sigmoid()
    quality = (scores.detach() ** 0.25 * pairs.iou[..., None] ** 0.75).clamp(min=0.01)
    positives = F.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    return torch.lerp(scores**FOCAL_GAMMA * F.softplus(logits), positives, pairs.probs).sum()


def hard_label_loss(predictions: Predictions, targets: Targets, weights: LossConfig) -> Tensor:
    """Deformable DETR's loss: sigmoid focal on every query, L1 and GIoU on the matched ones."""
    pairs = pair_up(predictions, targets, weights)
    if weights.iou_aware:
        return weights.classes * iou_aware_loss(predictions.logits, pairs) + pairs.box_loss
    focal = sigmoid_focal_loss(predictions.logits, pairs.probs, FOCAL_ALPHA, FOCAL_GAMMA, "sum")
    return weights.classes * focal + pairs.box_loss


def soft_label_loss(predictions: Predictions, targets: Targets, weights: LossConfig) -> Tensor:
    """Eq. 4: the cross-entropy from the teacher's distribution over C + 1 classes to the student's, and the box loss."""
    pairs = pair_up(predictions, targets, weights)
    teacher = torch.cat([pairs.probs, 1 - pairs.probs.sum(-1, keepdim=True)], -1)
    cross_entropy = -(teacher * with_no_object(predictions.logits).log_softmax(-1)).sum()
    return weights.classes * cross_entropy + pairs.box_loss


def proposal_loss(proposals: Predictions, targets: Targets, weights: LossConfig) -> Tensor:
    """The hard-label loss on what every image token proposed. With one logit, all classes are one."""
    if proposals.logits.shape[-1] == 1:
        objects = targets.probs[..., :-1].sum(-1, keepdim=True)
        targets = targets._replace(probs=torch.cat([objects, targets.probs[..., -1:]], -1))
    return hard_label_loss(Predictions(proposals.logits[None], proposals.boxes[None]), targets, weights)


def supervised_loss(output: Output, targets: Targets, weights: LossConfig) -> Tensor:
    """L_s of Eq. 1."""
    loss = hard_label_loss(output.layers, targets, weights)
    return loss if output.proposals is None else loss + proposal_loss(output.proposals, targets, weights)
