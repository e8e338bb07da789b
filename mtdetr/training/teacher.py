"""The teacher: a moving average of the student, and the pseudo-labels that it gives."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import batched_nms

from mtdetr.boxes import to_corners
from mtdetr.config import TeacherConfig
from mtdetr.data.targets import Targets
from mtdetr.model.heads import class_distribution
from mtdetr.model.queries import Predictions

LOWEST_KEEP_RATE = 0.9
BACKGROUND = 0.95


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


def pseudo_labels(predictions: Predictions, config: TeacherConfig) -> Targets:
    """Every query of the teacher ([B, Q, C] and [B, Q, 4]) as a target."""
    probs = class_distribution(sharpen(predictions.logits, config))
    scores, labels = probs[..., :-1].max(-1)
    present = probs.isfinite().all(-1)
    if config.nms is not None:
        for image, corners in enumerate(to_corners(predictions.boxes)):
            survivors = batched_nms(corners, scores[image], labels[image], config.nms)
            present[image] &= torch.zeros_like(present[image]).index_fill(0, survivors, True)
    if config.threshold is not None:
        present &= scores >= config.threshold
        probs = F.one_hot(labels, probs.shape[-1]).float()
    return Targets(predictions.boxes, probs, present)


def without_background(targets: Targets) -> Targets:
    """Drops the targets that are all but no-object. Unmatched queries learn the same, and matching is far cheaper."""
    return targets._replace(present=targets.present & (targets.probs[..., -1] < BACKGROUND))
