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
SHRINKAGE = 0.5
"""Few boxes give a poor covariance, so this share of it is replaced by a sphere."""
SHARPNESS = 10
"""The log-odds that a class loses for a squared distance of 1 in every channel."""
TINY = 1e-20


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


def class_moments(features: Tensor, targets: Targets) -> Tensor:
    """[D + C, D + C]: products of the boxes' `features` [B, T, D] and classes, which hold all counts and sums."""
    rows = (torch.cat([features, targets.probs[..., :-1]], -1) * targets.present[..., None]).flatten(0, 1)
    return rows.T @ rows


class ClassMeans:
    """Linear discriminant analysis with equal priors, on a moving average of `class_moments`."""

    def __init__(self, classes: int, channels: int, device: torch.device) -> None:
        self.moments = torch.zeros(channels + classes, channels + classes, device=device)
        self._channels = channels

    def add(self, moments: Tensor) -> None:
        self.moments.lerp_(torch.where(moments.isfinite().all(), moments, self.moments), 1 - KEEP_RATE)

    def corrected(self, logits: Tensor, features: Tensor, weight: float) -> Tensor:
        """`logits` [B, Q, C] with the same odds of an object, shared out as a weighted geometric mean of both opinions.

        On a class of which no box has been seen yet, the head's opinion stands alone.
        """
        channels = self._channels
        sums, counts = self.moments[:channels, channels:], self.moments.diagonal()[channels:]
        means = sums / counts.clamp(min=TINY)
        covariance = (self.moments[:channels, :channels] - sums @ means.T) / counts.sum().clamp(min=TINY)
        sphere = torch.eye(channels, device=means.device) * covariance.diagonal().mean().clamp(min=1e-4)
        # Unlike `solve`, these two don't wait for a GPU.
        root = torch.linalg.cholesky_ex(torch.lerp(covariance, sphere, SHRINKAGE)).L
        directions = torch.linalg.solve_triangular(root, means, upper=False)
        directions = torch.linalg.solve_triangular(root.T, directions, upper=True)
        # Minus the squared distance, but for the box's own length, which the softmax ignores.
        nearness = (2 * features @ directions - (means * directions).sum(0)) * SHARPNESS / channels
        own, second = logits.log_softmax(-1), nearness.masked_fill(counts < TINY, -torch.inf).log_softmax(-1)
        blend = torch.lerp(own, torch.where(second.isfinite(), second, own), weight)
        return logits.logsumexp(-1, keepdim=True) + blend.log_softmax(-1)
