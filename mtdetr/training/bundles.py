"""What Muon and SOAP share: they update many weights as one tensor, and can skip a step without asking the GPU."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class Bundle:
    """Matrices of one shape as [N, rows, columns], or all the other weights as one vector."""

    weights: list[Tensor]
    matrices: bool
    state: dict[str, Tensor] = field(default_factory=dict)
    """Each entry is joined like the weights, or is one number for them all."""

    def join(self, parts: Iterable[Tensor]) -> Tensor:
        if self.matrices:
            return torch.stack([part.flatten(1) for part in parts])
        return torch.cat([part.flatten() for part in parts])

    def split(self, joined: Tensor) -> tuple[Tensor, ...]:
        return joined.unbind() if self.matrices else joined.split([weight.numel() for weight in self.weights])


class BundledOptimizer(torch.optim.Optimizer):
    """The weights of groups with `use_fallback` are not treated as matrices. Weight decay is AdamW's.

    `state_dict` has an entry for each weight, as in torch's optimisers.
    """

    found_inf: Tensor
    """As for torch's fused AdamW: if this is 1, `step` changes nothing. The gradient must be finite even so."""

    def __init__(self, groups: list[dict[str, Any]], weight_decay: float) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})
        self._weights: list[Tensor] = [weight for group in self.param_groups for weight in group["params"]]
        self.found_inf = self._weights[0].new_zeros(())
        by_shape = defaultdict(list)
        for group in self.param_groups:
            for weight in group["params"]:
                shape = len(weight), math.prod(weight.shape[1:])
                by_shape[shape if not group["use_fallback"] and self.takes_matrix(*shape) else None].append(weight)
        self.bundles = [Bundle(weights, shape is not None) for shape, weights in by_shape.items()]

    def takes_matrix(self, rows: int, columns: int) -> bool:
        return True

    def direction(self, gradient: Tensor, state: dict[str, Tensor], taken: Tensor) -> Tensor:
        """What the learning rate multiplies. If `taken` is 0 and not 1, `state` must stay as it is."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        taken = 1 - self.found_inf
        directions: dict[Tensor, Tensor] = {}
        for bundle in self.bundles:
            gradient = bundle.join(weight.grad for weight in bundle.weights if weight.grad is not None)
            direction = self.direction(gradient, bundle.state, taken).contiguous().mul_(taken)
            directions.update(zip(bundle.weights, bundle.split(direction), strict=True))
        for group in self.param_groups:
            weights, rate = group["params"], group["lr"]
            torch._foreach_mul_(weights, 1 - rate * group["weight_decay"] * taken)
            torch._foreach_add_(weights, [directions[weight].view_as(weight) for weight in weights], alpha=-rate)

    def state_dict(self) -> dict[str, Any]:
        entries: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)
        for bundle in self.bundles:
            for name, joined in bundle.state.items():
                parts = bundle.split(joined) if joined.ndim else [joined] * len(bundle.weights)
                for weight, part in zip(bundle.weights, parts, strict=True):
                    entries[weight][name] = part.to("cpu", copy=True)
        return {"state": {index: entries[weight] for index, weight in enumerate(self._weights) if weight in entries}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        entries = {self._weights[index]: saved for index, saved in state_dict["state"].items()}
        for bundle in self.bundles:
            bundle.state.clear()
            for name in entries.get(bundle.weights[0], {}).keys() - {"use_muon"}:  # a flag in the first release's runs
                parts = [torch.as_tensor(entries[weight][name], dtype=torch.float32) for weight in bundle.weights]
                joined = bundle.join(parts) if parts[0].ndim else parts[0].clone()
                bundle.state[name] = joined.to(self.found_inf.device)
