"""Runs a detector whose weights are final."""

import torch

from mtdetr.model.detector import Detector
from mtdetr.runtimes.lanes import lane_count
from mtdetr.runtimes.torch_runtime import TorchRuntime, default_dtype


class StreamlinedRuntime(TorchRuntime):
    """It rewrites `detector`, which is of no other use afterwards."""

    def __init__(self, detector: Detector, device: torch.device, dtype: torch.dtype | None = None) -> None:
        from mtdetr.model.streamlining import streamline  # on demand, because it imports timm

        dtype = dtype or default_dtype(device)
        super().__init__(streamline(detector, device, dtype), device, dtype)

    @property
    def lanes(self) -> int:
        return lane_count(self.device)
