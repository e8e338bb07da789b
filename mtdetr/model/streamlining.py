"""Rewrites a detector whose weights are final, so that it computes the same function with less work."""

from typing import Any

import torch
from timm.layers import GELU, Mlp
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from mtdetr.model.detector import Detector
from mtdetr.model.fused import FusedConvolution, FusedLinear
from mtdetr.model.heads import Head
from mtdetr.model.layout import Layout
from mtdetr.model.transformer import EncoderLayer
from mtdetr.model.winograd import WinogradConvolution

TOKENS_PER_THREAD = 1024
"""What a CPU takes through an encoder layer at a time, so that the layer's intermediate results stay in its cache."""


@torch.no_grad()
def streamline(detector: Detector, device: torch.device, dtype: torch.dtype) -> Detector:
    """In place. Afterwards it can only predict, in 16 bits only under autocast, and its weights have other names."""
    detector.requires_grad_(False).to(device)
    if isinstance(detector.backbone.network, ResNet):
        _fuse_resnet(detector.backbone.network, winograd=device.type == "cpu" and dtype == torch.float32)
    in_fp32 = {head.classifier for head in detector.modules() if isinstance(head, Head)}
    for part in list(detector.modules()):
        if isinstance(part, nn.Linear | nn.Conv2d | nn.ConvTranspose2d) and part not in in_fp32:
            part.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        elif isinstance(part, EncoderLayer):
            _replace(part, expand=FusedLinear(part.expand), activation=nn.Identity())
        elif _is_plain_mlp(part) and isinstance(part.fc1, nn.Linear):
            _replace(part, fc1=FusedLinear(part.fc1, gelu=True), act=nn.Identity())
    detector.encoder = nn.ModuleList(_LeanEncoderLayer(layer, dtype) for layer in detector.encoder)
    detector.tables = {}
    return detector.eval()


def _replace(owner: nn.Module, **layers: nn.Module) -> None:
    for name, layer in layers.items():
        setattr(owner, name, layer)


def _is_plain_mlp(part: Any) -> bool:
    if type(part) is not Mlp or type(part.fc1) is not nn.Linear or part.fc1.bias is None:
        return False
    return type(part.act) in (nn.GELU, GELU) and getattr(part.act, "approximate", "none") == "none"


def _folds(convolution: nn.Module, norm: nn.Module, activation: nn.Module | None = None) -> bool:
    return (type(convolution), type(norm)) == (nn.Conv2d, FrozenBatchNorm2d) and isinstance(activation, nn.ReLU | None)


def _folded(convolution: Any, norm: Any) -> nn.Conv2d:
    """The convolution, changed to do the batch norm after it as well. Those of a ResNet have no bias of their own."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    convolution.weight.mul_(scale[:, None, None, None])
    convolution.bias = nn.Parameter(norm.bias - norm.running_mean * scale, requires_grad=False)
    return convolution


def _fuse_resnet(network: Any, winograd: bool) -> None:
    if _folds(network.conv1, network.bn1, network.act1):
        stem = FusedConvolution(_folded(network.conv1, network.bn1))
        _replace(network, conv1=stem, bn1=nn.Identity(), act1=nn.Identity())
    for stage in (network.layer1, network.layer2, network.layer3, network.layer4):
        for index, block in enumerate(stage.children()):  # Older timm makes an unused stage an Identity.
            if _ResidualBlock.can_replace(block):
                # A stage's input is a feature map that the neck may still need.
                stage[index] = _ResidualBlock(block, winograd, may_overwrite=index > 0)


class _ResidualBlock(nn.Module):
    def __init__(self, block: Any, winograd: bool, may_overwrite: bool) -> None:
        super().__init__()
        *inner, last = (_folded(layer, norm) for layer, norm, _ in self._steps(block))
        self.inner = nn.Sequential()
        for layer in inner:
            kind = WinogradConvolution if winograd and WinogradConvolution.suits(layer) else FusedConvolution
            self.inner.append(kind(layer))
        self.last, self.shortcut = FusedConvolution(last), block.downsample or nn.Identity()
        self.copies = block.downsample is None and not may_overwrite
        if block.downsample and _folds(*block.downsample[-2:]):
            self.shortcut = nn.Sequential(*block.downsample[:-2], _folded(*block.downsample[-2:]))

    @staticmethod
    def _steps(block: nn.Module) -> list[list[nn.Module]]:
        numbers = "123" if isinstance(block, Bottleneck) else "12"
        return [[getattr(block, part + number) for part in ("conv", "bn", "act")] for number in numbers]

    @classmethod
    def can_replace(cls, block: Any) -> bool:
        plain = type(block) in (BasicBlock, Bottleneck) and block.se is None and isinstance(block.aa, nn.Identity)
        return plain and all(_folds(*step) for step in cls._steps(block))

    def forward(self, maps: Tensor) -> Tensor:
        return self.last(self.inner(maps), maps.clone() if self.copies else self.shortcut(maps))


class _NarrowNorm(nn.Module):
    """Autocast would write the result in fp32, which doubles the traffic of the largest tensors. Sums stay in fp32."""

    def __init__(self, norm: nn.LayerNorm, dtype: torch.dtype) -> None:
        super().__init__()
        self.norm = norm.to(dtype)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return self.norm(features)


class _LeanEncoderLayer(nn.Module):
    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.layer, self.dtype = layer, dtype
        _replace(layer, **{name: _NarrowNorm(getattr(layer, name), dtype) for name in ("attention_norm", "final_norm")})

    def forward(self, queries: Tensor, positions: Tensor, references: Tensor, tokens: Tensor, layout: Layout) -> Tensor:
        queries, positions = queries.to(self.dtype), positions.to(self.dtype)
        value = self.layer.attention.values(tokens, layout)
        if not queries.is_cpu or torch.compiler.is_compiling():
            return self.layer.update(queries, positions, references, value, layout)
        count = max(1, TOKENS_PER_THREAD * torch.get_num_threads() // len(queries))
        updated = torch.empty_like(queries)
        pieces = (whole.split(count, 1) for whole in (updated, queries, positions, references))
        for piece, *inputs in zip(*pieces, strict=True):
            piece.copy_(self.layer.update(*inputs, value, layout))
        return updated
