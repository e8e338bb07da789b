"""Halves the activations that a detector keeps for its backward pass on a GPU."""

import torch
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from mtdetr.model.detector import Detector

KEPT_LAYERS = 2
"""The other encoder layers run again in the backward pass. Each that is kept costs 0.2 GiB an image at 800x1333."""


class NarrowNorm(nn.Module):
    """A frozen batch norm that answers in the dtype of its input. torchvision's widens a whole ResNet to fp32."""

    scale: Tensor
    shift: Tensor

    def __init__(self, norm: FrozenBatchNorm2d) -> None:
        super().__init__()
        for name, buffer in norm.named_buffers():  # the stored model stays as it is
            self.register_buffer(name, buffer)
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        self.register_buffer("scale", scale[:, None, None], persistent=False)
        self.register_buffer("shift", (norm.bias - norm.running_mean * scale)[:, None, None], persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        return torch.addcmul(self.shift.to(features.dtype), features, self.scale.to(features.dtype))


def economise(detector: Detector) -> None:
    """In place. Its weights keep their names."""
    detector.recomputed_layers = max(0, len(detector.encoder) - KEPT_LAYERS)
    for name, module in list(detector.named_modules()):
        if type(module) is FrozenBatchNorm2d:
            detector.set_submodule(name, NarrowNorm(module))
