"""Deformable DETR's encoder and decoder layers."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtdetr.config import ModelConfig
from mtdetr.model.layout import Layout
from mtdetr.ops import deformable_attention


def linear(inputs: int, outputs: int, *, zero: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    (nn.init.zeros_ if zero else nn.init.xavier_uniform_)(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class DeformableAttention(nn.Module):
    """Each head of a query reads a few points on every level, at offsets that the query chooses."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads, self.levels, self.points = config.heads, config.levels, config.points
        samples = config.heads * config.levels * config.points
        self.offsets = linear(config.width, samples * 2, zero=True)
        self.weights = linear(config.width, samples, zero=True)
        self.value = linear(config.width, config.width)
        self.output = linear(config.width, config.width)

        # Heads start by looking in different directions, and their points at distances 1, 2, 3, ...
        angles = torch.arange(self.heads) * (2 * math.pi / self.heads)
        directions = F.normalize(torch.stack([angles.cos(), angles.sin()], -1), p=math.inf, dim=-1)
        rays = directions[:, None, None] * torch.arange(1, self.points + 1)[:, None]
        with torch.no_grad():
            self.offsets.bias.copy_(rays.expand(-1, self.levels, -1, -1).flatten())

    def values(self, tokens: Tensor, layout: Layout) -> Tensor:
        """What there is to read at each token, [B, S, width]."""
        value = self.value(tokens)
        return value if layout.valid is None else value.masked_fill(~layout.valid[..., None], 0)

    def forward(self, queries: Tensor, references: Tensor, value: Tensor, layout: Layout) -> Tensor:
        """queries [B, Q, width], references [B or 1, Q, L, 4], value [B, S, width] -> [B, Q, width]"""
        taken = deformable_attention(
            value.unflatten(-1, (self.heads, -1)),
            self.offsets(queries).unflatten(-1, (self.heads, self.levels, self.points, 2)),
            self.weights(queries).unflatten(-1, (self.heads, -1)),
            references.expand(queries.shape[0], -1, -1, -1),
            layout.shapes,
        )
        return self.output(taken)


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.query, self.key, self.value, self.output = (linear(config.width, config.width) for _ in range(4))

    def forward(self, queries: Tensor, positions: Tensor) -> Tensor:
        placed = queries + positions
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(placed), self.key(placed), self.value(queries))
        )
        if query.is_cpu and query.dtype == torch.bfloat16:  # here torch's fused kernel is several times slower
            mixed = (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value
        else:
            mixed = F.scaled_dot_product_attention(query, key, value)
        return self.output(mixed.transpose(1, 2).flatten(2))


class EncoderLayer(nn.Module):
    """Deformable attention into the image tokens, then a feed-forward pass."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attention = DeformableAttention(config)
        self.attention_norm = nn.LayerNorm(config.width)
        self.expand = linear(config.width, config.feedforward)
        self.activation = nn.ReLU()
        self.reduce = linear(config.feedforward, config.width)
        self.final_norm = nn.LayerNorm(config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, queries: Tensor, positions: Tensor, references: Tensor, tokens: Tensor, layout: Layout) -> Tensor:
        return self.update(queries, positions, references, self.attention.values(tokens, layout), layout)

    def update(self, queries: Tensor, positions: Tensor, references: Tensor, value: Tensor, layout: Layout) -> Tensor:
        """Here no query depends on another."""
        taken = self.attention(queries + positions, references, value, layout)
        queries = self.attention_norm(queries + self.dropout(taken))
        hidden = self.dropout(self.activation(self.expand(queries)))
        return self.final_norm(queries + self.dropout(self.reduce(hidden)))


class DecoderLayer(EncoderLayer):
    """The same, after the queries have attended to each other."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.count = config.queries
        self.self_attention = SelfAttention(config)
        self.self_attention_norm = nn.LayerNorm(config.width)

    def forward(self, queries: Tensor, positions: Tensor, references: Tensor, tokens: Tensor, layout: Layout) -> Tensor:
        mixed = self.self_attention(queries[:, : self.count], positions[:, : self.count])
        if queries.shape[1] > self.count:  # the rest are hints, which would give the answer away
            mixed = F.pad(mixed, (0, 0, 0, queries.shape[1] - self.count))
        queries = self.self_attention_norm(queries + self.dropout(mixed))
        return super().forward(queries, positions, references, tokens, layout)
