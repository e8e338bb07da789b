"""Multi-scale deformable attention as a torch custom op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mtdetr.ops import twin


def deformable_attention(
    value: Tensor, offsets: Tensor, logits: Tensor, references: Tensor, shapes: Sequence[tuple[int, int]]
) -> Tensor:
    """For each query and head, a weighted sum of bilinear samples from every level."""
    precision = torch.promote_types(value.dtype, torch.float32)
    offsets, logits = _cast(offsets, value.dtype), _cast(logits, value.dtype)
    output: Tensor = _forward(value, offsets, logits, _cast(references, precision), [n for s in shapes for n in s])
    return output


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


@torch.library.custom_op("mtdetr::deformable_attention", mutates_args=())
def _forward(value: Tensor, offsets: Tensor, logits: Tensor, references: Tensor, shapes: Sequence[int]) -> Tensor:
    return twin.deformable_attention(value, offsets, logits, references, list(zip(shapes[::2], shapes[1::2])))


@torch.library.custom_op("mtdetr::deformable_attention_backward", mutates_args=())
def _backward(
    grad_output: Tensor, value: Tensor, offsets: Tensor, logits: Tensor, references: Tensor, shapes: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    pairs = list(zip(shapes[::2], shapes[1::2]))
    _, pull = torch.func.vjp(lambda *x: twin.deformable_attention(*x, pairs), value, offsets, logits, references)
    return tuple(g.contiguous() for g in pull(grad_output))


@_forward.register_fake
def _forward_fake(value: Tensor, offsets: Tensor, logits: Tensor, references: Tensor, shapes: Sequence[int]) -> Tensor:
    return value.new_empty(value.shape[0], offsets.shape[1], value.shape[2] * value.shape[3])


@_backward.register_fake
def _backward_fake(
    grad_output: Tensor, value: Tensor, offsets: Tensor, logits: Tensor, references: Tensor, shapes: Sequence[int]
) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (value, offsets, logits, references))


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.shapes = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad_output, *ctx.saved_tensors, ctx.shapes), None


_forward.register_autograd(_differentiate, setup_context=_save_inputs)
