"""Exact minimum-cost assignment of targets to queries, for many problems at once, as a torch custom op."""

from functools import cache
from importlib import resources

import numpy as np
import torch
from torch import Tensor

from mtdetr.ops import cuda
from mtdetr.ops.cuda_kernels import Launch
from mtdetr.ops.self_check import SelfCheckError

WORST_COST = 1e6
WARP, MOST_THREADS = 32, 1024
_CHECKED_SIZES = ((20, 70, 1), (40, 50, 3), (3, 1100, 2))
"""Targets, queries and copies: either side the longer, and more columns than threads."""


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
    if cost.is_cuda:
        return by_kernel(_launch_on(cost.device), cost, present.to(cost.device), copies)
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


def source() -> str:
    return (resources.files("mtdetr.ops") / "assignment.cu").read_text(encoding="utf-8")


def by_kernel(launch: Launch, cost: Tensor, present: Tensor, copies: int) -> Tensor:
    layers, images, targets, queries = cost.shape
    longer = max(copies * targets, queries)
    if max(targets * queries, longer + MOST_THREADS, layers * images) >= 2**31:
        raise ValueError(f"{targets} targets and {queries} queries are too many for the CUDA kernel")
    query_of = cost.new_full((layers, images, copies * targets), -1, dtype=torch.int64)
    if cost.numel():
        workspace = (
            cost.new_empty(layers, images, 7, longer, dtype=torch.int32),
            cost.new_empty(layers, images, 3, longer),
        )
        tensors = cost.contiguous(), present.contiguous(), query_of, *workspace
        threads = min(MOST_THREADS, longer + -longer % WARP)
        launch("assign", layers * images, threads, [*tensors, images, targets, queries, copies])
    return query_of


@cache
def _launch_on(device: torch.device) -> Launch:
    """As with attention, there is no fallback: any failure is raised."""
    launch = cuda.load(source(), device)
    verify(launch, device)
    return launch


def verify(launch: Launch, device: torch.device) -> None:
    """Raise `SelfCheckError` unless the kernel's assignments are valid and cost what scipy's do."""
    generator = torch.Generator().manual_seed(0)
    for targets, queries, copies in _CHECKED_SIZES:
        # Whole numbers, so that the totals are exact and there are ties.
        cost = torch.randint(-50, 50, (1, 2, targets, queries), generator=generator, dtype=torch.float32)
        present = torch.arange(2 * targets).view(2, targets) % 7 > 0
        ours = by_kernel(launch, cost.to(device), present.to(device), copies).cpu()
        if not is_as_good(ours, by_scipy(cost, present, copies), cost, present):
            raise SelfCheckError(
                f"the assignment kernel failed its self-check on {device}, with {targets} targets and {queries} queries"
            )


def is_as_good(ours: Tensor, best: Tensor, cost: Tensor, present: Tensor, tolerance: float = 0) -> bool:
    """Whether in every problem `ours` makes as many pairs as `best`, all of them allowed, and costs no more."""
    targets, queries = cost.shape[2:]
    for layer, image in np.ndindex(*cost.shape[:2]):
        rows, best_rows = ((answer[layer, image] >= 0).nonzero()[:, 0] for answer in (ours, best))
        columns, costs = ours[layer, image, rows], cost[layer, image].double()
        if not len(rows) == len(columns.unique()) == len(best_rows):
            return False
        if (columns >= queries).any() or not present[image, rows % targets].all():
            return False
        least = costs[best_rows % targets, best[layer, image, best_rows]].sum()
        if costs[rows % targets, columns].sum() > least + tolerance:
            return False
    return True
