"""A timm backbone, and the neck that turns its feature maps into the transformer's levels.

timm is imported on demand: it takes as long as torch, and an export runs without it.
"""

from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mtdetr.config import NORM_GROUPS, ImageConfig, ModelConfig
from mtdetr.console import say
from mtdetr.errors import UserError
from mtdetr.text import first_line


def backbone_facts(name: str) -> Any:
    """timm's record of an architecture. Only its built-in names pass, so that a model file can't ask for a download."""
    import timm

    try:
        facts = timm.get_pretrained_cfg(name, allow_unregistered=False) if ":" not in name else None
    except RuntimeError:
        facts = None
    if facts is None:
        raise UserError(
            f"timm has no backbone named {name!r}. Set model.backbone to a name from timm.list_pretrained()."
        )
    return facts


class Backbone(nn.Module):
    """`weights` is "random", "pretrained" (from the Hugging Face hub) or the path of a timm checkpoint."""

    def __init__(self, model: ModelConfig, image: ImageConfig, weights: str) -> None:
        from timm.layers import freeze_batch_norm_2d

        super().__init__()
        fixed_size = backbone_facts(model.backbone).fixed_input_size
        if fixed_size and image.max_size is not None:
            raise UserError(f"{model.backbone} takes square images only. Add --set image.max_size=null.")
        options: dict[str, Any] = {"img_size": image.size} if fixed_size else {}
        if model.dilation:
            options["output_stride"] = 16
        network = _create_network(model.backbone, weights, options)
        stages = network.feature_info
        if not all(0 <= index < len(stages) for index in model.features):
            raise UserError(f"{model.backbone} has stages 0 to {len(stages) - 1}. Set model.features to some of them.")
        self.indices = sorted(set(model.features))
        self.channels: list[int] = [stages[index]["num_chs"] for index in self.indices]
        stride = stages[0]["reduction"]
        self.single_resolution = stride == stages[-1]["reduction"]
        if fixed_size and image.size % stride:
            raise UserError(f"image.size must be a multiple of {stride} for {model.backbone}, and {image.size} is not.")
        network.prune_intermediate_layers(self.indices)
        self.network = freeze_batch_norm_2d(network)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        # A ViT's blocks differ widely in scale until its final norm is applied.
        return self.network.forward_intermediates(pixels, indices=self.indices, norm=True, intermediates_only=True)


def _create_network(name: str, weights: str, options: dict[str, Any]) -> Any:
    import timm
    from huggingface_hub import try_to_load_from_cache

    repository = backbone_facts(name).hf_hub_id
    if weights == "pretrained" and repository:
        # timm would ask the hub for a newer file every time, and behind a firewall wait minutes for the answer.
        if isinstance(cached := try_to_load_from_cache(repository, "model.safetensors"), str):
            weights = cached
        else:
            say(f"Downloading the backbone's weights from huggingface.co/{repository}, this once.")
    if weights not in ("random", "pretrained"):
        if not Path(weights).is_file():
            raise UserError(f"backbone_weights must be pretrained, random or a file, and {weights} is none of them.")
        options = options | {"pretrained_cfg_overlay": {"file": weights, "custom_load": weights.endswith(".npz")}}
    try:
        network = timm.create_model(name, pretrained=weights != "random", num_classes=0, **options)
    except Exception as error:  # the hub client raises its own, its HTTP library's and the system's errors
        if weights == "pretrained" and repository:
            cause = first_line(error).partition(". ")[0].removesuffix(".")
            raise UserError(
                f"Can't get the backbone's weights: {cause}.\n"
                f"Offline, copy model.safetensors from huggingface.co/{repository} and add --set backbone_weights=FILE."
            ) from None
        raise UserError(f"Can't build {name} with {weights} weights: {first_line(error)}") from None
    if not hasattr(network, "forward_intermediates"):
        raise UserError(f"timm gives no feature maps for {name}. Set model.backbone to another model.")
    return network


def _level(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    nn.init.xavier_uniform_(layer.weight)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return nn.Sequential(layer, nn.GroupNorm(NORM_GROUPS, layer.out_channels))


def _halving(channels: int, width: int) -> nn.Sequential:
    return _level(nn.Conv2d(channels, width, 3, stride=2, padding=1))


class _Mixing(nn.Module):
    """Adds to each token what its neighbours show. It starts as the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gather = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(NORM_GROUPS, width), nn.GELU())
        self.output = nn.Conv2d(width, width, 1)
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.output(self.gather(features))


class StageNeck(nn.Module):
    """One level from each stage of a hierarchical backbone, and coarser ones from the last stage."""

    def __init__(self, channels: list[int], width: int, levels: int) -> None:
        super().__init__()
        if levels < len(channels):
            raise UserError(f"model.levels is {levels}, fewer than the {len(channels)} stages in model.features.")
        coarser = [channels[-1]] + [width] * (levels - len(channels))
        self.levels = nn.ModuleList(
            [_level(nn.Conv2d(count, width, 1)) for count in channels] + [_halving(*pair) for pair in pairwise(coarser)]
        )

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        levels = [project(features) for project, features in zip(self.levels, maps, strict=False)]
        source = maps[-1]
        for halve in self.levels[len(maps) :]:
            source = halve(source)
            levels.append(source)
        return levels


class PyramidNeck(nn.Module):
    """Levels at 2, 1, 1/2, ... times the single resolution of a ViT's blocks."""

    def __init__(self, channels: list[int], width: int, levels: int, mixing: int) -> None:
        super().__init__()
        if levels < 2:
            raise UserError("model.levels must be at least 2 with a ViT backbone.")
        self.fuse = _level(nn.Conv2d(sum(channels), width, 1))
        self.mixing = nn.Sequential(*(_Mixing(width) for _ in range(mixing)))
        self.doubling = _level(nn.ConvTranspose2d(width, width, 2, stride=2))
        self.halvings = nn.ModuleList(_halving(width, width) for _ in range(levels - 2))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        fused = self.mixing(self.fuse(torch.cat(maps, 1)))
        levels = [self.doubling(fused), fused]
        for halve in self.halvings:
            levels.append(halve(levels[-1]))
        return levels
