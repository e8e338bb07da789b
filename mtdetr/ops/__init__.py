"""Custom operators: compiled kernels for CPU and CUDA, held to a plain-torch twin."""

from mtdetr.ops.assignment import assign
from mtdetr.ops.attention import deformable_attention

__all__ = ["assign", "deformable_attention"]
