"""Deformable DETR. This one definition serves training, torch inference and export."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mtdetr.boxes import inverse_sigmoid
from mtdetr.model.backbone import Backbone, PyramidNeck, StageNeck
from mtdetr.model.card import ModelCard
from mtdetr.model.heads import Head, class_distribution
from mtdetr.model.layout import Layout, sine_embedding
from mtdetr.model.queries import LearnedQueries, Predictions, ProposedQueries
from mtdetr.model.rivalry import Rivalry
from mtdetr.model.transformer import DecoderLayer, EncoderLayer

REMEMBERED_SIZES = 8


class Tables(NamedTuple):
    """All that follows from the size of the images alone."""

    layout: Layout
    positions: Tensor | None = None
    """Of each token, for the encoder."""
    references: Tensor | None = None


class Output(NamedTuple):
    layers: Predictions
    """logits [layers, B, Q, C] and boxes [layers, B, Q, 4]"""
    proposals: Predictions | None = None
    """Two-stage training only: what every image token proposed."""
    contested: Predictions | None = None
    """The last layer after the rivalry layer, if there is one."""
    hinted: Predictions | None = None
    """What each layer made of the hints."""

    @property
    def answer(self) -> Predictions:
        return self.contested or Predictions(self.layers.logits[-1], self.layers.boxes[-1])


class Detector(nn.Module):
    mean: Tensor
    std: Tensor
    recomputed_layers = 0
    """This many encoder layers keep only their inputs for the backward pass, and run again in it."""
    tables: dict[tuple[int, ...], Tables] | None = None
    """Kept only once the weights are final, and then for good: a CUDA graph may hold their addresses."""

    def __init__(self, card: ModelCard, backbone_weights: str = "random") -> None:
        super().__init__()
        self.card = card
        config, classes = card.model, len(card.classes)
        self.register_buffer("mean", 255 * torch.tensor(card.mean)[:, None, None], persistent=False)
        self.register_buffer("std", 255 * torch.tensor(card.std)[:, None, None], persistent=False)
        self.backbone = Backbone(config, card.image, backbone_weights)
        shape = self.backbone.channels, config.width, config.levels
        self.neck = PyramidNeck(*shape, config.mixing) if self.backbone.single_resolution else StageNeck(*shape)
        self.level_embedding = nn.Parameter(torch.randn(config.levels, config.width)) if config.encoder_layers else None
        self.encoder = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.start = ProposedQueries(config, classes) if config.two_stage else LearnedQueries(config)
        self.decoder = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layers))
        heads = [Head(config.width, classes) for _ in range(config.decoder_layers if config.refine_boxes else 1)]
        if not config.two_stage:
            # A point has no size to correct, so boxes start small: sigmoid(-2) of the image.
            nn.init.constant_(heads[0].regressor[-1].get_parameter("bias")[2:], -2.0)
        self.heads = nn.ModuleList(heads)
        self.rivalry = Rivalry() if config.rivalry else None

    def forward(self, images: Tensor, mask: Tensor | None = None, hints: Tensor | None = None) -> Output:
        """RGB images [B, 3, H, W] in 0..255. `mask` [B, H, W] is false where they are padded, right and below."""
        return self.detect(self.features(images, mask), mask, hints)

    def features(self, images: Tensor, mask: Tensor | None = None) -> list[Tensor]:
        pixels = (images.to(self.mean.dtype) - self.mean) / self.std
        return self.backbone(pixels if mask is None else pixels * mask[:, None])

    def detect(self, maps: list[Tensor], mask: Tensor | None = None, hints: Tensor | None = None) -> Output:
        config = self.card.model
        levels = self.neck(maps)
        tables = self._tables_for(levels, mask)
        layout = tables.layout
        tokens = self._encode(torch.cat([level.flatten(2).transpose(1, 2) for level in levels], 1), tables)
        queries, positions, anchors, proposals = self.start(tokens, layout, hints)
        logits, boxes = [], []
        for index, layer in enumerate(self.decoder):
            queries = layer(queries, positions, layout.references(anchors, config.points), tokens, layout)
            head = self.heads[index if config.refine_boxes else 0]
            assert isinstance(head, Head)
            logits.append(head.logits(queries))
            boxes.append(head.boxes(queries, inverse_sigmoid(anchors)))
            if config.refine_boxes:
                anchors = boxes[-1].detach()
        stacks = torch.stack(logits), torch.stack(boxes)
        layers = Predictions(*(stack[:, :, : config.queries] for stack in stacks))
        hinted = None if hints is None else Predictions(*(stack[:, :, config.queries :] for stack in stacks))
        contested = None if self.rivalry is None else self.rivalry(Output(layers).answer)
        return Output(layers, proposals, contested, hinted)

    def _tables_for(self, levels: list[Tensor], mask: Tensor | None) -> Tables:
        if self.tables is None or mask is not None:
            return self._new_tables(Layout.of(levels, mask))
        sizes = tuple(side for level in levels for side in level.shape[2:])
        tables = self.tables.get(sizes) or self._new_tables(Layout.of(levels, None))
        if not torch.compiler.is_compiling() and len(self.tables) < REMEMBERED_SIZES:
            self.tables.setdefault(sizes, tables)
        return tables

    def _new_tables(self, layout: Layout) -> Tables:
        if self.level_embedding is None:
            return Tables(layout)
        config = self.card.model
        # Not by an index, whose backward pass on a GPU adds up the tokens of a level one at a time.
        levels = [self.level_embedding[level].expand(h * w, -1) for level, (h, w) in enumerate(layout.shapes)]
        positions = sine_embedding(layout.centres.flip(-1), config.width // 2) + torch.cat(levels)
        return Tables(layout, positions, layout.references(layout.centres, config.points))

    def _encode(self, tokens: Tensor, tables: Tables) -> Tensor:
        for index, layer in enumerate(self.encoder):
            inputs = tokens, tables.positions, tables.references, tokens, tables.layout
            recompute = index < self.recomputed_layers
            tokens = checkpoint(layer, *inputs, use_reentrant=False) if recompute else layer(*inputs)
        return tokens


class Inference(nn.Module):
    """The function that every runtime computes, and that is exported."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """uint8 RGB [B, 3, H, W] -> boxes [B, Q, 4] as normalised centres, probs [B, Q, C + 1], embedding [B, E]."""
        maps = self.detector.features(images)
        logits, boxes = self.detector.detect(maps).answer
        return boxes, class_distribution(logits), F.normalize(maps[-1].float().mean((2, 3)), dim=-1)
