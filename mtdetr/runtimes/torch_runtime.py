"""Runs a detector in torch."""

import torch
from torch import Tensor

from mtdetr.devices import autocast
from mtdetr.model.detector import Detector, Inference


class TorchRuntime:
    name = "torch"

    def __init__(self, detector: Detector, device: torch.device, dtype: torch.dtype | None = None) -> None:
        """By default a GPU computes in mixed fp16, which has three more bits than bf16, and a CPU in fp32."""
        self.card = detector.card
        self.device = device
        self._dtype = dtype or (torch.float16 if device.type == "cuda" else torch.float32)
        self._network = Inference(detector).to(device).eval()

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.no_grad(), autocast(self.device, self._dtype):
            boxes, probs, embedding = self._network(images.to(self.device))
        return boxes.float().cpu(), probs.float().cpu(), embedding.float().cpu()
