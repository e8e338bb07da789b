"""From a query or token to its class logits and its box."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtdetr.devices import autocast
from mtdetr.model.transformer import linear

OBJECT_PRIOR = 0.01


class Head(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(width, classes)
        nn.init.constant_(self.classifier.bias, math.log(OBJECT_PRIOR / (1 - OBJECT_PRIOR)))
        self.regressor = nn.ModuleList([nn.Linear(width, width), nn.Linear(width, width), linear(width, 4, zero=True)])

    def logits(self, features: Tensor) -> Tensor:
        """In fp32: in 16 bits, queries that must be ranked would tie."""
        with autocast(features.device, torch.float32):
            return self.classifier(features.float())

    def boxes(self, features: Tensor, anchor_logits: Tensor) -> Tensor:
        """Moves anchors (points or boxes, before the sigmoid) to boxes [..., 4]. In fp32: bf16 would lose pixels."""
        for layer in self.regressor[:-1]:
            features = F.relu(layer(features))
        if anchor_logits.shape[-1] == 2:
            anchor_logits = F.pad(anchor_logits, (0, 2))
        return (self.regressor[-1](features).float() + anchor_logits).sigmoid()


def with_no_object(logits: Tensor) -> Tensor:
    """[..., C] -> [..., C + 1]. A sigmoid head has no no-object logit; a fixed zero keeps its meaning."""
    return F.pad(logits, (0, 1))


def class_distribution(logits: Tensor) -> Tensor:
    """The softmax over C + 1 classes of Eq. 4, which is also what pools store. With one class it is the sigmoid."""
    return torch.softmax(with_no_object(logits), -1)
