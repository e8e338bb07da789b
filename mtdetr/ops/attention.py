"""Multi-scale deformable attention as a torch custom op."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from mtdetr.ops import cuda, twin
from mtdetr.ops.arguments import Arguments, Gradients, checked, coordinate_dtype, dense, expect
from mtdetr.startup import starting_up


def deformable_attention(
    value: Tensor, offsets: Tensor, logits: Tensor, references: Tensor, shapes: Sequence[tuple[int, int]]
) -> Tensor:
    """For each query and head, a weighted sum of bilinear samples from every level.

        location = references[..., :2] + offsets * references[..., 2:]
        output = sum over levels and points of softmax(logits) * sample(value, location)

    A location is (x, y), with 0 and 1 at the outer edges of the map; everything outside the map is zero.

    Args:
        value: [B, S, H, C], the levels' pixels one after another, row by row.
        offsets: [B, Q, H, L, P, 2], cast to the dtype of `value`.
        logits: [B, Q, H, L*P], cast to the dtype of `value`.
        references: [B, Q, L, 4], cast to float32 (float64 if `value` is).
        shapes: each level's (height, width).

    Returns:
        [B, Q, H*C] in the dtype of `value`.
    """
    offsets, logits = _cast(offsets, value.dtype), _cast(logits, value.dtype)
    references = _cast(references, coordinate_dtype(value.dtype))
    if value.device.type not in ("cpu", "cuda"):
        return twin.deformable_attention(value, offsets, logits, references, shapes)
    output: Tensor = _forward(value, offsets, logits, references, [size for shape in shapes for size in shape])
    return output


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # Even a cast that changes nothing leaves nodes in an exported graph.
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


class _Kernels(Protocol):
    def forward(self, arguments: Arguments) -> Tensor: ...

    def backward(self, arguments: Arguments, grad_output: Tensor) -> Gradients: ...


def _kernels(arguments: Arguments) -> _Kernels:
    if arguments.value.is_cuda:
        return cuda.kernels_for(arguments.variant, arguments.value.device)
    return _cpu_kernels()


@cache
@starting_up()
def _cpu_kernels() -> _Kernels:
    from mtdetr.ops import cpu  # on demand, because numba is slow to import

    return cpu


@torch.library.custom_op("mtdetr::deformable_attention", mutates_args=(), device_types=("cpu", "cuda"))
def _forward(value: Tensor, offsets: Tensor, logits: Tensor, references: Tensor, shapes: Sequence[int]) -> Tensor:
    arguments = checked(value, offsets, logits, references, shapes)
    if offsets.numel() == 0:
        return value.new_empty(_output_shape(value, offsets))
    return _kernels(arguments).forward(arguments)


@torch.library.custom_op("mtdetr::deformable_attention_backward", mutates_args=(), device_types=("cpu", "cuda"))
def _backward(
    grad_output: Tensor, value: Tensor, offsets: Tensor, logits: Tensor, references: Tensor, shapes: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    arguments = checked(value, offsets, logits, references, shapes)
    expect("grad_output", grad_output, _output_shape(value, offsets), value.dtype, value.device)
    if offsets.numel() == 0:
        return _zero_gradients(grad_output, value, offsets, logits, references, shapes)
    if value.is_cuda:
        cuda.refuse_if_determinism_is_required()
    return _kernels(arguments).backward(arguments, dense(grad_output))


def _output_shape(value: Tensor, offsets: Tensor) -> tuple[int, int, int]:
    return value.shape[0], offsets.shape[1], value.shape[2] * value.shape[3]


# The fakes check nothing: comparing symbolic sizes would add guards to an exported graph.
@_forward.register_fake
def _empty_output(value: Tensor, offsets: Tensor, logits: Tensor, references: Tensor, shapes: Sequence[int]) -> Tensor:
    return value.new_empty(_output_shape(value, offsets))


@_backward.register_fake
def _zero_gradients(
    grad_output: Tensor, value: Tensor, offsets: Tensor, logits: Tensor, references: Tensor, shapes: Sequence[int]
) -> Gradients:
    return (
        value.new_zeros(value.shape),
        offsets.new_zeros(offsets.shape),
        logits.new_zeros(logits.shape),
        references.new_zeros(references.shape),
    )


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.shapes = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad_output, *ctx.saved_tensors, ctx.shapes), None


_forward.register_autograd(_differentiate, setup_context=_save_inputs)
