"""AdamW, Muon or SOAP, with a learning rate for each part of the detector, and its schedule."""

import re
from collections import defaultdict
from typing import Any

import torch
from timm.models import group_parameters

from mtdetr.config import OptimizerConfig
from mtdetr.model.detector import Detector
from mtdetr.training.muon import Muon
from mtdetr.training.soap import Soap

RESNET_STEM = re.compile(r"(conv1|layer1)\.")
NOT_HIDDEN = re.compile(r"\.(classifier|regressor\.2|weights|table)\b|level_embedding")
"""Tables and output layers, whose rows are separate things. Muon and SOAP are for the hidden matrices."""


def _backbone_shares(network: Any, config: OptimizerConfig) -> dict[str, float]:
    depth_of = group_parameters(network, network.group_matcher(coarse=True), reverse=True)
    deepest = max(depth_of.values())
    return {
        # Deformable DETR leaves a ResNet's first stage as ImageNet made it.
        name: 0.0 if RESNET_STEM.match(name) else config.backbone_rate * config.layer_decay ** (deepest - depth)
        for name, depth in depth_of.items()
    }


def freeze_and_group(detector: Detector, config: OptimizerConfig) -> list[dict[str, Any]]:
    """Parameter groups, each with its `share` of the learning rate. Parameters whose share is 0 are frozen."""
    backbone = _backbone_shares(detector.backbone.network, config)
    matrix_rate = config.muon_rate or config.soap_rate
    groups = defaultdict(list)
    for name, parameter in detector.named_parameters():
        hidden = False
        if name.startswith("backbone."):
            share = backbone[name.removeprefix("backbone.network.")]
        elif ".offsets." in name or ".anchors." in name:
            share = config.offset_rate
        else:
            hidden = matrix_rate > 0 and parameter.ndim > 1 and not NOT_HIDDEN.search(name)
            share = matrix_rate if hidden else 1.0
        parameter.requires_grad_(share > 0)
        if share > 0:
            groups[share, not hidden].append(parameter)
    return [{"params": members, "share": share, "use_fallback": plain} for (share, plain), members in groups.items()]


def create_optimizer(detector: Detector, config: OptimizerConfig) -> torch.optim.Optimizer:
    groups = freeze_and_group(detector, config)
    if config.muon_rate:
        return Muon(groups, config.weight_decay)
    if config.soap_rate:
        return Soap(groups, config.weight_decay)
    return torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=True)


def learning_rate(config: OptimizerConfig, step: int, progress: float, last_stage: bool) -> float:
    rate = config.learning_rate * min(1, (step + 1) / (config.warmup_steps + 1))
    if not last_stage or progress < config.decay_from:
        return rate
    return rate * (0.1 if config.decay == "drop" else (1 - progress) / (1 - config.decay_from))
