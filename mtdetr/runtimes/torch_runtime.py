"""Runs a detector in torch as it is, so its weights may go on changing. Other runtimes are held to this one."""

from collections.abc import Callable

import torch
from torch import Tensor

from mtdetr.devices import autocast
from mtdetr.model.detector import Detector, Inference
from mtdetr.runtimes.memory import Outputs, within_memory

Network = Callable[[Tensor], Outputs]


def default_dtype(device: torch.device) -> torch.dtype:
    """A GPU computes in mixed fp16, which has three more bits than bf16, and a CPU in fp32."""
    return torch.float16 if device.type == "cuda" else torch.float32


class TorchRuntime:
    name = "torch"

    def __init__(self, detector: Detector, device: torch.device, dtype: torch.dtype | None = None) -> None:
        self.card = detector.card
        self.device = device
        self._dtype = dtype or default_dtype(device)
        self._network = Inference(detector).to(device).eval()

    def __call__(self, images: Tensor) -> Outputs:
        return within_memory(self._predict, images)

    def _predict(self, images: Tensor) -> Outputs:
        boxes, probs, embedding = self._forward(images.to(self.device))
        return boxes.cpu(), probs.cpu(), embedding.cpu()

    def _forward(self, images: Tensor, network: Network | None = None) -> Outputs:
        with torch.no_grad(), autocast(self.device, self._dtype):
            boxes, probs, embedding = (self._network if network is None else network)(images)
        return boxes.float(), probs.float(), embedding.float()
