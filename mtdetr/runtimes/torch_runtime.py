"""Runs a detector in torch."""

import torch
from torch import Tensor

from mtdetr.devices import autocast
from mtdetr.errors import UserError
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
        try:
            with torch.no_grad(), autocast(self.device, self._dtype):
                boxes, probs, embedding = self._network(images.to(self.device))
            return boxes.float().cpu(), probs.float().cpu(), embedding.float().cpu()
        except torch.OutOfMemoryError:
            if len(images) == 1:
                raise UserError(
                    "One image doesn't fit in the GPU's free memory. Free some, or use --device cpu."
                ) from None
        # Outside the handler, whose traceback holds on to the failed pass's tensors.
        boxes, probs, embedding = map(torch.cat, zip(*map(self, images.chunk(2)), strict=True))
        return boxes, probs, embedding
