"""Deformable attention's arguments, checked so that a kernel can index them blindly."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Shapes = tuple[tuple[int, int], ...]
Gradients = tuple[Tensor, Tensor, Tensor, Tensor]

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ALIGNMENT = 16  # bytes in the widest load that a CUDA kernel makes


class Variant(NamedTuple):
    """What a kernel is compiled for. The batch size, the number of queries and the levels' shapes stay free."""

    dtype: torch.dtype
    heads: int
    channels: int
    levels: int
    points: int


class Arguments(NamedTuple):
    """Contiguous tensors on one device, whose shapes and dtypes agree."""

    value: Tensor
    offsets: Tensor
    logits: Tensor
    references: Tensor
    shapes: Shapes

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.value, self.offsets, self.logits, self.references

    @property
    def variant(self) -> Variant:
        _, _, heads, levels, points, _ = self.offsets.shape
        return Variant(self.value.dtype, heads, self.value.shape[3], levels, points)


def checked(value: Tensor, offsets: Tensor, logits: Tensor, references: Tensor, shapes: Sequence[int]) -> Arguments:
    """Check the op's arguments, whose `shapes` are flat: [h0, w0, h1, w1, ...]."""
    if value.dim() != 4 or 0 in value.shape[2:]:
        raise ValueError(f"value must be [B, S, H, C] with H and C at least 1, not {list(value.shape)}")
    if offsets.dim() != 6 or 0 in offsets.shape[3:5]:
        raise ValueError(f"offsets must be [B, Q, H, L, P, 2] with L and P at least 1, not {list(offsets.shape)}")
    if value.dtype not in _DTYPES:
        raise ValueError(f"value must be float16, bfloat16, float32 or float64, not {value.dtype}")
    batch, tokens, heads, _ = value.shape
    _, queries, _, levels, points, _ = offsets.shape
    expect("offsets", offsets, (batch, queries, heads, levels, points, 2), value.dtype, value.device)
    expect("logits", logits, (batch, queries, heads, levels * points), value.dtype, value.device)
    expect("references", references, (batch, queries, levels, 4), coordinate_dtype(value.dtype), value.device)

    if len(shapes) != 2 * levels or min(shapes) < 1:
        raise ValueError(f"shapes must give a positive height and width for each of {levels} levels, not {shapes}")
    pairs = tuple(zip(shapes[::2], shapes[1::2], strict=True))
    pixels = sum(height * width for height, width in pairs)
    if pixels != tokens:
        raise ValueError(f"shapes {pairs} hold {pixels} pixels, but value has {tokens}")
    return Arguments(dense(value), dense(offsets), dense(logits), dense(references), pairs)


def expect(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    """Raise unless the tensor has this shape, dtype and device."""
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
        raise ValueError(
            f"{name} must be {list(shape)} {dtype} on {device}, "
            f"not {list(tensor.shape)} {tensor.dtype} on {tensor.device}"
        )


def coordinate_dtype(dtype: torch.dtype) -> torch.dtype:
    """16 bits cannot tell neighbouring pixels of a large map apart, so coordinates are at least float32."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def dense(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it if it is strided or starts at an address that vector loads cannot use."""
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
