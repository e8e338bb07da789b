"""Muon (Jordan et al., 2024): momentum, made orthogonal. It is timm's, with Nesterov momentum, on whole bundles."""

import torch
from timm.optim.muon import get_lr_scale, zeropower_via_newtonschulz
from torch import Tensor

from mtdetr.training.bundles import BundledOptimizer

MOMENTUM, MEMORY, EPSILON = 0.9, 0.95, 1e-7
NEWTON_SCHULZ = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]
"""The polynomial of each iteration: timm's "quintic" set."""
SHORTEST_SIDE, LONGEST_ASPECT = 4, 128


def _with_momentum(gradient: Tensor, mean: Tensor, taken: Tensor) -> Tensor:
    return gradient.lerp_(mean.lerp_(gradient, (1 - MOMENTUM) * taken), MOMENTUM)


def _orthogonal(gradient: Tensor, state: dict[str, Tensor], taken: Tensor) -> Tensor:
    """[N, rows, columns], scaled to the size of an AdamW step."""
    if not state:
        state["momentum_buffer"] = torch.zeros_like(gradient)
    ahead = _with_momentum(gradient, state["momentum_buffer"], taken)
    orthogonal = zeropower_via_newtonschulz(ahead, len(NEWTON_SCHULZ), NEWTON_SCHULZ, EPSILON)
    return orthogonal.float().mul_(get_lr_scale(gradient.shape))


def _nesterov_adam(gradient: Tensor, state: dict[str, Tensor], taken: Tensor) -> Tensor:
    if not state:
        state.update(
            step=torch.zeros_like(taken), exp_avg=torch.zeros_like(gradient), exp_avg_sq=torch.zeros_like(gradient)
        )
    count = state["step"].add_(taken).clamp(min=1)
    square = state["exp_avg_sq"].lerp_(gradient.square(), (1 - MEMORY) * taken)
    scale = (square / (1 - MEMORY**count)).sqrt_().add_(EPSILON).mul_(1 - MOMENTUM**count)
    return _with_momentum(gradient, state["exp_avg"], taken).div_(scale)


class Muon(BundledOptimizer):
    def takes_matrix(self, rows: int, columns: int) -> bool:
        return min(rows, columns) >= max(SHORTEST_SIDE, max(rows, columns) / LONGEST_ASPECT)

    def direction(self, gradient: Tensor, state: dict[str, Tensor], taken: Tensor) -> Tensor:
        return (_orthogonal if gradient.ndim == 3 else _nesterov_adam)(gradient, state, taken)
