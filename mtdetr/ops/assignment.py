"""Exact minimum-cost assignment of targets to queries, for many problems at once, as a torch custom op."""

import numpy as np
import torch
from torch import Tensor

WORST_COST = 1e6


def assign(cost: Tensor, present: Tensor, copies: int = 1) -> Tensor:
    """Gives each target `copies` queries of its own, at the least total cost.

    Args:
        cost: [L, B, T, Q], for L problems in each of B images. NaN and infinities count as `WORST_COST`, and no cost
            counts as further from zero than that.
        present: bool [B, T], false for the targets that are padding.

    Returns:
        int64 [L, B, copies * T]: at `copy * T + target` its query, or -1 if it is padding or the queries ran out.
    """
    if cost.ndim != 4 or present.shape != cost.shape[1:3] or present.dtype != torch.bool or copies < 1:
        raise ValueError(
            f"assign takes cost [L, B, T, Q], bool present [B, T] and at least one copy, not {list(cost.shape)}, "
            f"{present.dtype} {list(present.shape)} and {copies}"
        )
    queries: Tensor = _assign(cost.detach(), present, copies)
    return queries


@torch.library.custom_op("mtdetr::assign", mutates_args=())
def _assign(cost: Tensor, present: Tensor, copies: int) -> Tensor:
    cost = cost.float().nan_to_num(WORST_COST, WORST_COST, WORST_COST).clamp_(-WORST_COST, WORST_COST)
    return by_scipy(cost.cpu(), present.cpu(), copies).to(cost.device)


@_assign.register_fake
def _empty_queries(cost: Tensor, present: Tensor, copies: int) -> Tensor:
    return cost.new_empty(*cost.shape[:2], copies * cost.shape[2], dtype=torch.int64)


def by_scipy(cost: Tensor, present: Tensor, copies: int) -> Tensor:
    from scipy.optimize import linear_sum_assignment  # on demand, because only training needs it

    costs, targets = cost.numpy(), cost.shape[2]
    queries = np.full((*cost.shape[:2], copies * targets), -1, np.int64)
    for image, rows in enumerate(map(np.flatnonzero, np.tile(present.numpy(), copies))):
        for layer in range(len(costs)):
            chosen_rows, columns = linear_sum_assignment(costs[layer, image, rows % targets])
            queries[layer, image, rows[chosen_rows]] = columns
    return torch.from_numpy(queries)
