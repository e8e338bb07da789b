"""Where each token of the flattened levels lies in its image."""

import math
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor


def sine_embedding(values: Tensor, channels: int) -> Tensor:
    """Values in 0..1 [..., N] as alternating sines and cosines [..., N * channels]."""
    periods = 10000 ** (torch.arange(0, channels, 2, device=values.device, dtype=values.dtype) / channels)
    angles = values[..., None] * (2 * math.pi) / periods
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-3)


def shrink_mask(mask: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(mask[:, None].float(), size=(height, width))[:, 0].bool()


@dataclass(frozen=True)
class Layout:
    """S tokens on L levels. With no padding the batch dimension is 1, and broadcasts."""

    shapes: list[tuple[int, int]]
    valid: Tensor | None
    """[B, S], false on padding."""
    filled: Tensor
    """[B, L, 2]: the share of each level's width and height that is image."""
    centres: Tensor
    """[B, S, 2]: x and y of each token, where 0..1 spans the image without its padding."""
    level_of: Tensor
    """[S]"""
    cell_sizes: Tensor
    """[L, 2]: one cell of each level, where 1 spans the padded map."""

    @classmethod
    def of(cls, levels: list[Tensor], mask: Tensor | None) -> Self:
        device = levels[0].device
        shapes = [(level.shape[2], level.shape[3]) for level in levels]
        masks, filled, centres, level_of, cell_sizes = [], [], [], [], []
        for index, (height, width) in enumerate(shapes):
            x = torch.arange(width, device=device) + 0.5
            y = torch.arange(height, device=device) + 0.5
            extent = size = torch.stack([x[-1], y[-1]])[None] + 0.5
            if mask is not None:
                masks.append(shrink_mask(mask, height, width))
                extent = torch.stack([masks[-1][:, 0].sum(1), masks[-1][:, :, 0].sum(1)], -1)
            grid = torch.stack([x[None].expand(height, width), y[:, None].expand(height, width)], -1).flatten(0, 1)
            centres.append(grid / extent[:, None])
            filled.append(extent / size)
            cell_sizes.append(1 / size)
            level_of.append(torch.full((height * width,), index, device=device))
        valid = torch.cat([level.flatten(1) for level in masks], 1) if masks else None
        return cls(
            shapes, valid, torch.stack(filled, 1), torch.cat(centres, 1), torch.cat(level_of), torch.cat(cell_sizes)
        )

    def tokens_at(self, points: Tensor, level: int) -> Tensor:
        """[B, N]: the index of the token of `level` under each of `points` [B, N, 2]."""
        height, width = self.shapes[level]
        x, y = (points * self.filled[:, None, level] / self.cell_sizes[level]).long().unbind(-1)
        return sum(h * w for h, w in self.shapes[:level]) + y.clamp(max=height - 1) * width + x.clamp(max=width - 1)

    def references(self, anchors: Tensor, points: int) -> Tensor:
        """Points [B, Q, 2] or boxes [B, Q, 4] as an origin and an offset unit on each level, [B, Q, L, 4].

        Around a point, offsets count cells. Around a box, `points` of them reach its edge.
        """
        origins = anchors[:, :, None, :2] * self.filled[:, None]
        if anchors.shape[-1] == 2:
            return torch.cat([origins, self.cell_sizes.expand_as(origins)], -1)
        return torch.cat([origins, anchors[:, :, None, 2:] * self.filled[:, None] / (2 * points)], -1)
