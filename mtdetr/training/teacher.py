"""The teacher: a moving average of the student, and the pseudo-labels that it gives."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import batched_nms

from mtdetr.boxes import to_corners
from mtdetr.config import TeacherConfig
from mtdetr.data.batches import Targets
from mtdetr.data.geometry import move_boxes
from mtdetr.model.heads import class_distribution
from mtdetr.model.queries import Predictions

LOWEST_KEEP_RATE = 0.9
BACKGROUND = 0.9


def starting_keep_rate(config: TeacherConfig, steps: float) -> float:
    return max(LOWEST_KEEP_RATE, 1 - config.turnovers / steps) if config.keep_rate is None else config.keep_rate


def cosine_keep_rate(start: float, progress: float, end: float = 1.0) -> float:
    """Eq. 8, with `progress` as k / K."""
    return end - (end - start) * (math.cos(math.pi * progress) + 1) / 2


@torch.no_grad()
def update_teacher(teacher: list[Tensor], student: list[Tensor], keep_rate: float) -> None:
    """Eq. 7. The weights are fp32: so small a step would vanish in bf16."""
    torch._foreach_lerp_(teacher, student, 1 - keep_rate)


def sharpen(logits: Tensor, config: TeacherConfig) -> Tensor:
    """Moves a score of `pivot` to 0.5, and pushes the others away from it. By default it changes nothing."""
    return (logits - math.log(config.pivot / (1 - config.pivot))) / config.temperature


def pseudo_labels(predictions: Predictions, weak_to_strong: Tensor, config: TeacherConfig) -> Targets:
    """Every query of the teacher ([B, Q, C] and [B, Q, 4]) as a target in the student's view.

    A box that leaves that view is dropped, so a student query left without a target learns no-object.
    """
    probs = class_distribution(sharpen(predictions.logits, config))
    scores, labels = probs[..., :-1].max(-1)
    boxes, present = move_boxes(predictions.boxes, weak_to_strong)
    if config.nms is not None:
        for image, corners in enumerate(to_corners(predictions.boxes)):
            survivors = batched_nms(corners, scores[image], labels[image], config.nms)
            present[image] &= torch.zeros_like(present[image]).index_fill(0, survivors, True)
    if config.threshold is not None:
        present &= scores >= config.threshold
        probs = F.one_hot(labels, probs.shape[-1]).float()
    return Targets(boxes, probs, present & probs.isfinite().all(-1))


def without_background(targets: Targets) -> Targets:
    """Drops the targets that are all but no-object. Unmatched queries learn the same, and matching is far cheaper."""
    present = targets.present & (targets.probs[..., -1] < BACKGROUND)
    order = present.int().argsort(dim=1, descending=True, stable=True)
    return targets._replace(present=present).take(order[:, : int(present.sum(1).max())])
