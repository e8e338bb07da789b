"""What every runtime does with a batch that is too large for the GPU."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mtdetr.errors import UserError

Outputs = tuple[Tensor, Tensor, Tensor]


def within_memory(predict: Callable[[Tensor], Outputs], images: Tensor) -> Outputs:
    """Halves the batch for as long as `predict` raises `torch.OutOfMemoryError`."""
    try:
        return predict(images)
    except torch.OutOfMemoryError:
        if len(images) == 1:
            raise UserError("One image doesn't fit in the GPU's free memory. Free some, or use --device cpu.") from None
    # Outside the handler, whose traceback holds on to the failed pass's tensors.
    halves = map(partial(within_memory, predict), images.chunk(2))
    boxes, probs, embedding = map(torch.cat, zip(*halves, strict=True))
    return boxes, probs, embedding
