"""A second opinion on the class of each of the teacher's boxes: the nearest class mean of the backbone's features.

A head that has seen few boxes of a class gives the rest of them to a common one, and a student that learns those labels
loses the class altogether. A mean doesn't know how common its class is, and one box is enough to place it.
"""

import torch
from torch import Tensor

from mtdetr.data.targets import Targets

MIDDLE = 0.7
"""The share of a box's width and height that is read. Its corners are mostly background."""
KEEP_RATE = 0.998
"""The means follow a backbone that is being trained."""
SHARPNESS = 10
"""The log-odds that a class loses for each mean squared distance of a box from its own class."""


def _cell_weights(centres: Tensor, sides: Tensor, cells: int) -> Tensor:
    """[B, N, cells]: how much of each cell of one axis a box covers. It is taken to be at least one cell long."""
    middle, half = cells * centres[..., None], (cells * MIDDLE / 2 * sides[..., None]).clamp(min=0.5)
    edges = torch.arange(cells, device=centres.device)
    covered = (torch.minimum(middle + half, edges + 1) - torch.maximum(middle - half, edges)).clamp(min=0)
    return covered / covered.sum(-1, keepdim=True).clamp(min=1e-6)


def box_features(features: Tensor, boxes: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of `features` [B, D, H, W] in each of `boxes` [B, N, 4], as [B, N, D]. `mask` is false on padding."""
    if mask is not None:
        filled = torch.stack([mask[:, 0].float().mean(1), mask[:, :, 0].float().mean(1)], -1)
        boxes = boxes * filled.tile(2)[:, None]
    x, y, width, height = boxes.unbind(-1)
    rows, columns = _cell_weights(y, height, features.shape[2]), _cell_weights(x, width, features.shape[3])
    return (rows[..., None] * columns[..., None, :]).flatten(2) @ features.detach().float().flatten(2).mT


def class_sums(features: Tensor, targets: Targets) -> Tensor:
    """[C, D + 2]: for each class, the sum of its boxes' `features` [B, T, D], of their squared lengths, and of ones."""
    lengths = features.square().sum(-1, keepdim=True)
    members = targets.probs[..., :-1] * targets.present[..., None]
    return members.flatten(0, 1).T @ torch.cat([features, lengths, torch.ones_like(lengths)], -1).flatten(0, 1)


class ClassMeans:
    def __init__(self, classes: int, channels: int, device: torch.device) -> None:
        self.sums = torch.zeros(classes, channels + 2, device=device)
        """A moving average of `class_sums`."""

    def add(self, sums: Tensor) -> None:
        self.sums.lerp_(torch.where(sums.isfinite().all(), sums, self.sums), 1 - KEEP_RATE)

    def corrected(self, logits: Tensor, features: Tensor, weight: float) -> Tensor:
        """`logits` [B, Q, C] with the same odds of an object, shared out as a weighted geometric mean of both opinions.

        On a class of which no box has been seen yet, the head's opinion stands alone.
        """
        lengths, counts = self.sums[:, -2], self.sums[:, -1]
        known = counts > 1e-20
        means = self.sums[:, :-2] / counts.clamp(min=1e-20)[:, None]
        mean_lengths = means.square().sum(1)
        spread = (lengths.sum() - counts @ mean_lengths) / counts.sum().clamp(min=1e-20)
        # Minus the squared distance, but for the box's own length, which the softmax ignores.
        nearness = (2 * features @ means.T - mean_lengths) * SHARPNESS / spread.clamp(min=1e-6)
        own = logits.log_softmax(-1)
        second = torch.where(known, nearness.masked_fill(~known, -torch.inf).log_softmax(-1), own)
        return logits.logsumexp(-1, keepdim=True) + torch.lerp(own, second, weight).log_softmax(-1)
