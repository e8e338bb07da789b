"""Detectors small enough to build, run and export in a test, with no download."""

import torch

from mtdetr.config import ImageConfig, ModelConfig
from mtdetr.model.card import ModelCard
from mtdetr.model.detector import Detector
from mtdetr.model.weights import stamp

TRANSFORMER = {"width": 64, "feedforward": 64, "heads": 2, "decoder_layers": 2, "queries": 20, "dropout": 0.0}
CONVOLUTIONAL = TRANSFORMER | {"backbone": "test_resnet", "features": (2, 3, 4), "encoder_layers": 1}
VIT = TRANSFORMER | {"backbone": "test_vit", "features": (1, 2), "mixing": 1, "encoder_layers": 0}
VARIANTS = {
    "plain": CONVOLUTIONAL,
    "refined": CONVOLUTIONAL | {"refine_boxes": True},
    "two_stage": CONVOLUTIONAL | {"refine_boxes": True, "two_stage": True},
    "vit": VIT | {"refine_boxes": True, "two_stage": True, "token_queries": True, "rivalry": True},
}

TINY_TRAINING = {
    "preset": "small",
    "device": "cpu",
    "backbone_weights": "random",
    "model": VARIANTS["vit"],
    "loss.hints": 8,
    "image.size": 96,
    "schedule.evaluations": 1,
}
"""Settings for `train` that take a few milliseconds a step."""


def tiny_detector(variant="vit", classes=("cat", "dog", "bird"), seed=0, **model):
    """Every weight is disturbed, so that no layer is the zero that training starts it at."""
    card = ModelCard(
        classes=classes,
        category_ids=tuple(range(10, 10 + len(classes))),
        thresholds=(0.03,) * len(classes),
        model=ModelConfig(**VARIANTS[variant] | model),
        image=ImageConfig(size=96, max_size=None if variant == "vit" else 160),
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
    )
    torch.manual_seed(seed)
    detector = Detector(card).eval()
    with torch.no_grad():
        for parameter in detector.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    stamp(detector)
    return detector
