"""The decoder's first queries: learned ones, or the image's own best tokens (two-stage)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtdetr.boxes import inverse_sigmoid
from mtdetr.config import ModelConfig
from mtdetr.model.heads import Head
from mtdetr.model.layout import Layout, sine_embedding
from mtdetr.model.transformer import linear

FINEST_ANCHOR_SIDE = 0.05
ANCHOR_MARGIN = 0.01
NOWHERE = 1e4
"""A box logit whose sigmoid is exactly 1: the anchor of a token that may not propose."""


class Predictions(NamedTuple):
    logits: Tensor
    """[..., Q, C]"""
    boxes: Tensor
    """[..., Q, 4]: normalised centre and size."""


class Start(NamedTuple):
    queries: Tensor
    positions: Tensor
    anchors: Tensor
    """Points [B, Q, 2] or boxes [B, Q, 4]."""
    proposals: Predictions | None = None
    """Two-stage training only: what every token proposed."""


class LearnedQueries(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(config.queries, 2 * config.width))
        self.anchors = linear(config.width, 2)

    def forward(self, tokens: Tensor, layout: Layout, hints: None = None) -> Start:
        positions, queries = self.table.expand(tokens.shape[0], -1, -1).chunk(2, -1)
        return Start(queries, positions, self.anchors(positions).float().sigmoid())


class ProposedQueries(nn.Module):
    def __init__(self, config: ModelConfig, classes: int) -> None:
        super().__init__()
        self.count, self.width, self.from_tokens = config.queries, config.width, config.token_queries
        self.project = nn.Sequential(linear(self.width, self.width), nn.LayerNorm(self.width))
        # Deformable DETR's proposals only say "an object". Tokens that become queries learn their classes.
        self.head = Head(self.width, classes if self.from_tokens else 1)
        described = self.width if self.from_tokens else 2 * self.width
        self.describe = nn.Sequential(linear(2 * self.width, described), nn.LayerNorm(described))

    def forward(self, tokens: Tensor, layout: Layout, hints: Tensor | None = None) -> Start:
        """Each of `hints` [B, N, 4] adds a query that starts at that box, from the token under its centre."""
        sides = (FINEST_ANCHOR_SIDE * 2.0**layout.level_of)[:, None].expand_as(layout.centres)
        anchors = torch.cat([layout.centres, sides], -1)
        usable = ((anchors > ANCHOR_MARGIN) & (anchors < 1 - ANCHOR_MARGIN)).all(-1, keepdim=True)
        if layout.valid is not None:
            usable = usable & layout.valid[..., None]
        anchor_logits = inverse_sigmoid(anchors).masked_fill(~usable, NOWHERE).expand(tokens.shape[0], -1, -1)
        features = self.project(tokens.masked_fill(~usable, 0))
        logits = self.head.logits(features)

        # A small image has fewer tokens than there are queries. Blank tokens, ranked last, make up the number.
        best = F.pad(logits.detach().amax(-1), (0, self.count), value=-NOWHERE).topk(self.count).indices[..., None]
        chosen = F.pad(features, (0, 0, 0, self.count)).gather(1, best.expand(-1, -1, self.width))
        chosen_anchors = F.pad(anchor_logits, (0, 0, 0, self.count), value=NOWHERE).gather(1, best.expand(-1, -1, 4))
        proposals = Predictions(logits, self.head.boxes(features, anchor_logits)) if self.training else None
        boxes = self.head.boxes(chosen, chosen_anchors).detach()
        if hints is not None:
            under = layout.tokens_at(hints[..., :2], level=min(1, len(layout.shapes) - 1))
            chosen = torch.cat([chosen, features.take_along_dim(under[..., None], 1)], 1)
            boxes = torch.cat([boxes, hints], 1)

        described = self.describe(sine_embedding(boxes, self.width // 2))
        positions, queries = (described, chosen) if self.from_tokens else described.chunk(2, -1)
        return Start(queries, positions, boxes, proposals)
