"""Deformable attention in plain torch: the definition that the compiled kernels are held to."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional


def deformable_attention(
    value: Tensor, offsets: Tensor, logits: Tensor, references: Tensor, shapes: Sequence[tuple[int, int]]
) -> Tensor:
    """The function of `mtdetr.ops.deformable_attention`, computed in the dtype of `references`."""
    batch, queries, heads, levels, points, _ = offsets.shape
    channels = value.shape[3]
    precision = references.dtype

    references = references[:, :, None, :, None]
    locations = references[..., :2] + offsets.to(precision) * references[..., 2:]
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)  # [B*H, Q, L, P, 2]
    weights = logits.to(precision).softmax(-1).transpose(1, 2).reshape(batch * heads, 1, queries, levels, points)
    maps = value.to(precision).permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in shapes], dim=2)

    output = references.new_zeros(batch * heads, channels, queries)
    for level, (features, shape) in enumerate(zip(maps, shapes, strict=True)):
        samples = functional.grid_sample(features.unflatten(2, shape), grids[:, :, level], align_corners=False)
        output = output + (samples * weights[:, :, :, level]).sum(-1)
    return output.reshape(batch, heads * channels, queries).transpose(1, 2).to(value.dtype).contiguous()
