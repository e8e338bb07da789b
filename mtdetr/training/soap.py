"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight matrix's gradient covariance.

Like Muon it gains far more in a step than Adam. Its bases change slowly and are kept, so in fp32 it costs less.
"""

import torch
from torch import Tensor

from mtdetr.training.bundles import BundledOptimizer

MOMENTUM, MEMORY = 0.9, 0.98
STEPS_BETWEEN_BASES = 10
LONGEST_SIDE = 512
"""A longer side of a matrix keeps its own axes: its basis would cost more than the rest of the step."""


def _sides(matrices: Tensor) -> list[int]:
    """Of [N, rows, columns], those that have a basis: 0 for the rows, 1 for the columns."""
    return [side for side, length in enumerate(matrices.shape[1:]) if length <= LONGEST_SIDE]


def _rotated(matrices: Tensor, state: dict[str, Tensor], back: bool = False) -> Tensor:
    if (rows := state.get("basis0")) is not None:
        matrices = (rows if back else rows.mT) @ matrices
    if (columns := state.get("basis1")) is not None:
        matrices = matrices @ (columns.mT if back else columns)
    return matrices


def _update_basis(state: dict[str, Tensor], side: int) -> None:
    """The eigenvectors at first, and then one step of power iteration from the last ones."""
    covariance = state[f"covariance{side}"]
    trace = covariance.diagonal(0, 1, 2).sum(1)[:, None, None]
    covariance = covariance / (trace + 1e-30) + 1e-8 * torch.eye(covariance.shape[1], device=covariance.device)
    if (basis := state.get(f"basis{side}")) is None:
        # One gradient gives a covariance of low rank, on which cuSOLVER can fail to converge in fp32.
        basis = torch.linalg.eigh(covariance.double() if covariance.is_cuda else covariance).eigenvectors.flip(2)
        basis = basis.to(covariance.dtype)
    else:
        pushed = covariance @ basis
        order = (basis * pushed).sum(1, keepdim=True).argsort(descending=True)
        state["square"] = state["square"].take_along_dim(order if side else order.mT, 1 + side)
        basis = torch.linalg.qr(pushed.take_along_dim(order, 2)).Q
    # In the layout that it has after being saved, or a resumed run would round differently.
    state[f"basis{side}"] = basis.contiguous()


def _update_bases(state: dict[str, Tensor]) -> None:
    mean = _rotated(state["mean"], state, back=True)
    for side in _sides(mean):
        _update_basis(state, side)
    state["mean"] = _rotated(mean, state)


class Soap(BundledOptimizer):
    """Groups with `use_fallback` are not rotated, which makes it AdamW for them."""

    _steps_to_bases = 0
    """At least this many. Only the device knows how many steps were skipped, and it is asked no sooner."""

    def direction(self, gradient: Tensor, state: dict[str, Tensor], taken: Tensor) -> Tensor:
        sides = _sides(gradient)
        if not state:
            state.update(
                count=torch.full_like(taken, -1), mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient)
            )
            for side in sides:
                state[f"covariance{side}"] = gradient.new_zeros(len(gradient), *[gradient.shape[1 + side]] * 2)
        for side in sides:
            vectors = gradient.mT if side else gradient
            state[f"covariance{side}"].lerp_(vectors @ vectors.mT, (1 - MEMORY) * taken)
        learning = taken * (state["count"].add_(taken) > 0)  # the first gradient only gives the bases
        turned, count = _rotated(gradient, state), state["count"].clamp(min=1)
        mean = state["mean"].lerp_(turned, (1 - MOMENTUM) * learning)
        square = state["square"].lerp_(turned.square_(), (1 - MEMORY) * learning)
        scale = (square / (1 - MEMORY**count)).sqrt_().add_(1e-10).mul_(1 - MOMENTUM**count)
        return _rotated(mean / scale, state, back=True)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        super().step()
        self._steps_to_bases -= 1
        if self._steps_to_bases > 0 or self.found_inf:
            return
        since = int(self.bundles[0].state["count"]) % STEPS_BETWEEN_BASES
        self._steps_to_bases = STEPS_BETWEEN_BASES - since
        if not since:
            for bundle in self.bundles:
                _update_bases(bundle.state)
