"""The supervised and the unsupervised loss, each summed over decoder layers, images and targets."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from mtdetr.boxes import overlap, to_corners
from mtdetr.config import LossConfig
from mtdetr.data.targets import Targets
from mtdetr.model.detector import Output
from mtdetr.model.heads import with_no_object
from mtdetr.model.queries import Predictions
from mtdetr.training.matching import FOCAL_ALPHA, FOCAL_GAMMA, match


class Pairs(NamedTuple):
    probs: Tensor
    """[layers, B, Q, C]: each query's target distribution without no-object, so zeros for an unmatched one."""
    iou: Tensor
    """[layers, B, Q]: each query's IoU with its target."""
    box_loss: Tensor


def pair_up(predictions: Predictions, targets: Targets, queries: Tensor, weights: LossConfig) -> Pairs:
    """`queries` [layers, B, T] is each target's query, or -1. Only the boxes of objects are taught."""
    logits, boxes = predictions
    matched, index = queries >= 0, queries.clamp(min=0)
    taken = boxes.gather(2, index[..., None].expand(-1, -1, -1, 4))
    iou, giou = overlap(to_corners(taken), to_corners(targets.boxes))
    per_box = weights.l1 * (taken - targets.boxes).abs().sum(-1) + weights.giou * (1 - giou)
    probs = targets.probs[..., :-1] * matched[..., None]
    return Pairs(
        torch.zeros_like(logits).scatter_add(2, index[..., None].expand_as(probs), probs),
        torch.zeros_like(logits[..., 0]).scatter_add(2, index, iou.detach() * matched),
        (per_box * (matched & targets.objects())).sum(),
    )


def sigmoid_class_loss(logits: Tensor, pairs: Pairs, weights: LossConfig) -> Tensor:
    """[layers, B, Q, C]. Focal loss; or with `iou_aware`, a match learns a blend of its own score and its IoU.

    Under a soft label, a query is a match by the label's probability, and background by the rest. Where the teacher
    is in doubt, its guess would only hold the student back, so the loss fades towards a probability of one half.
    """
    certainty = (2 * pairs.probs - 1).abs() ** weights.doubt
    if not weights.iou_aware:
        return certainty * sigmoid_focal_loss(logits, pairs.probs, FOCAL_ALPHA, FOCAL_GAMMA)
    scores = logits.sigmoid()
    quality = (scores.detach() ** 0.25 * pairs.iou[..., None] ** 0.75).clamp(min=0.01)
    positives = F.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    return certainty * torch.lerp(scores**FOCAL_GAMMA * F.softplus(logits), positives, pairs.probs)


def detection_loss(predictions: Predictions, targets: Targets, weights: LossConfig, copies: int = 1) -> Tensor:
    """Deformable DETR's loss: the class loss on every query, L1 and GIoU on the `copies` matched to each target."""
    pairs = pair_up(predictions, targets.repeated(copies), match(predictions, targets, weights, copies), weights)
    return weights.classes * sigmoid_class_loss(predictions.logits, pairs, weights).sum() + pairs.box_loss


def soft_label_loss(predictions: Predictions, targets: Targets, weights: LossConfig) -> Tensor:
    """Eq. 4: the cross-entropy from the teacher's distribution over C + 1 classes to the student's, and box loss."""
    pairs = pair_up(predictions, targets, match(predictions, targets, weights), weights)
    teacher = torch.cat([pairs.probs, 1 - pairs.probs.sum(-1, keepdim=True)], -1)
    cross_entropy = -(teacher * with_no_object(predictions.logits).log_softmax(-1)).sum()
    return weights.classes * cross_entropy + pairs.box_loss


def hint_loss(hinted: Predictions, targets: Targets, weights: LossConfig) -> Tensor:
    """The detection loss for queries that each know their target."""
    own = torch.arange(targets.present.shape[1], device=targets.present.device)
    pairs = pair_up(hinted, targets, torch.where(targets.present, own, -1).expand(hinted.boxes.shape[:3]), weights)
    classes = sigmoid_class_loss(hinted.logits, pairs, weights) * targets.present[..., None]
    return weights.classes * classes.sum() + pairs.box_loss


def as_layer(predictions: Predictions) -> Predictions:
    return Predictions(predictions.logits[None], predictions.boxes[None])


def supervised_loss(output: Output, targets: Targets, weights: LossConfig) -> Tensor:
    """L_s of Eq. 1. Before the rivalry layer, each target may teach several queries."""
    matches = 1 if output.contested is None else weights.matches
    loss = detection_loss(output.layers, targets, weights, matches)
    if output.proposals is not None:
        proposed = targets.classless() if output.proposals.logits.shape[-1] == 1 else targets
        loss = loss + detection_loss(as_layer(output.proposals), proposed, weights, matches)
    loss = loss / matches
    return loss if output.contested is None else loss + detection_loss(as_layer(output.contested), targets, weights)


def unsupervised_loss(output: Output, targets: Targets, weights: LossConfig) -> Tensor:
    """L_u of Eq. 1, on every layer that gives each object one query."""
    return soft_label_loss(output.layers if output.contested is None else as_layer(output.contested), targets, weights)
