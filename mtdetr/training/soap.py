"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight matrix's gradient covariance.

Like Muon it gains far more in a step than Adam. Its bases change slowly and are kept, so in fp32 it costs less.
"""

from typing import Any

import torch
from torch import Tensor

MOMENTUM, MEMORY = 0.9, 0.98
STEPS_BETWEEN_BASES = 10
LONGEST_SIDE = 512
"""A longer side of a matrix keeps its own axes: its basis would cost more than the rest of the step."""


def _rotated(matrix: Tensor, state: dict[str, Any], back: bool = False) -> Tensor:
    if (rows := state.get("basis0")) is not None:
        matrix = (rows if back else rows.T) @ matrix
    if (columns := state.get("basis1")) is not None:
        matrix = matrix @ (columns.T if back else columns)
    return matrix


def _update_basis(state: dict[str, Any], side: int) -> None:
    """The eigenvectors at first, and then one step of power iteration from the last ones."""
    covariance = state[f"covariance{side}"]
    covariance = covariance / (covariance.trace() + 1e-30) + 1e-8 * torch.eye(len(covariance), device=covariance.device)
    if (basis := state.get(f"basis{side}")) is None:
        basis = torch.linalg.eigh(covariance).eigenvectors.flip(1)
    else:
        pushed = covariance @ basis
        order = (basis * pushed).sum(0).argsort(descending=True)
        state["square"] = state["square"].index_select(side, order)
        basis = torch.linalg.qr(pushed[:, order]).Q
    # In the layout that it has after being saved, or a resumed run would round differently.
    state[f"basis{side}"] = basis.contiguous()


class Soap(torch.optim.Optimizer):
    """Groups with `use_fallback` are not rotated, which makes it AdamW for them."""

    def __init__(self, groups: list[dict[str, Any]], weight_decay: float) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                gradient = weight.grad.reshape(len(weight), -1)
                sides = [side for side in (0, 1) if not group["use_fallback"] and gradient.shape[side] <= LONGEST_SIDE]
                direction = self._direction(gradient, self.state[weight], sides)
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction.view_as(weight), alpha=group["lr"])

    @staticmethod
    def _direction(gradient: Tensor, state: dict[str, Any], sides: list[int]) -> Tensor:
        if not state:
            state.update(count=-1, mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
            state.update({f"covariance{side}": gradient.new_zeros((gradient.shape[side],) * 2) for side in sides})
        count = state["count"] = state["count"] + 1
        for side in sides:
            vectors = gradient.T if side else gradient
            state[f"covariance{side}"].addmm_(vectors, vectors.T, beta=MEMORY, alpha=1 - MEMORY)
        direction = torch.zeros_like(gradient)
        if count:  # the first gradient only gives the bases
            turned = _rotated(gradient, state)
            mean, square = state["mean"].lerp_(turned, 1 - MOMENTUM), state["square"].lerp_(turned**2, 1 - MEMORY)
            scale = (square / (1 - MEMORY**count)).sqrt_().add_(1e-10).mul_(1 - MOMENTUM**count)
            direction = _rotated(mean / scale, state, back=True)
        if sides and count % STEPS_BETWEEN_BASES == 0:
            mean = _rotated(state["mean"], state, back=True)
            for side in sides:
                _update_basis(state, side)
            state["mean"] = _rotated(mean, state)
        return direction
