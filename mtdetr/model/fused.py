"""Layers for weights that are final: a product with its bias, residual and activation, as one pass over memory.

oneDNN does that on a CPU, and cuDNN and cuBLAS on a GPU. Each layer keeps the device and the number format of the
layer that it replaces, and can't be trained.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# On Arm, torch's own compiler leaves oneDNN's fused operators alone, because they bypass Arm's fast kernels.
ONEDNN_FUSES = torch.backends.mkldnn.is_available() and not torch.ops.mkldnn._is_mkldnn_acl_supported()
CUDNN_CHANNEL_MULTIPLE = 8
"""On others, such as a stem's 3, cuDNN's fused convolution can be many times slower (pytorch/pytorch#68506)."""


def _channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)


class FusedConvolution(nn.Module):
    """A convolution with a bias, and then a ReLU."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.layer = layer
        self.suits_cudnn = layer.groups == max(layer.dilation) == 1 and layer.in_channels % CUDNN_CHANNEL_MULTIPLE == 0

    def forward(self, maps: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual` is added before the ReLU, and may be overwritten."""
        layer, dtype = self.layer, self.layer.weight.dtype
        operands = _channels_last(maps.to(dtype)), layer.weight, layer.bias
        residual = None if residual is None else _channels_last(residual.to(dtype))
        if not (maps.is_cpu and dtype == torch.float32 and ONEDNN_FUSES):
            convolve: Callable[..., Tensor] = _convolution_relu if self.suits_cudnn else _in_separate_steps
            return convolve(*operands, residual, layer.stride, layer.padding, layer.dilation, layer.groups)
        # The weights are not packed in advance: their best layout depends on the image's size, and from one packed
        # layout to another oneDNN copies several times slower than it convolves.
        geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        if residual is None:
            return torch.ops.mkldnn._convolution_pointwise(*operands, *geometry, "relu", [], "")
        return torch.ops.mkldnn._convolution_pointwise_.binary(residual, *operands, *geometry, "add", 1, "relu", [], "")


class FusedLinear(nn.Module):
    """A linear layer with a bias, and then a ReLU or a GELU. On a GPU, that GELU is the tanh form, within 0.0005."""

    def __init__(self, layer: nn.Linear, *, gelu: bool = False) -> None:
        super().__init__()
        self.layer, self.gelu = layer, gelu

    def forward(self, features: Tensor) -> Tensor:
        rows = features.to(self.layer.weight.dtype).flatten(0, -2)
        return _activated_product(rows, self.layer.weight, self.layer.bias, self.gelu).unflatten(0, features.shape[:-1])


# Custom ops, because torch.compile would split each into a product and a second pass over its output.
@torch.library.custom_op("mtdetr::activated_product", mutates_args=())
def _activated_product(rows: Tensor, weight: Tensor, bias: Tensor, gelu: bool) -> Tensor:
    return torch._addmm_activation(bias, rows, weight.T, use_gelu=gelu)


@_activated_product.register_fake
def _empty_product(rows: Tensor, weight: Tensor, bias: Tensor, gelu: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[0])


@torch.library.custom_op("mtdetr::convolution_relu", mutates_args=())
def _convolution_relu(
    maps: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    geometry = stride, padding, dilation, groups
    if not (maps.is_cuda and torch.backends.cudnn.enabled):
        return _in_separate_steps(maps, weight, bias, residual, *geometry)
    if residual is None:
        return _channels_last(torch.cudnn_convolution_relu(maps, weight, bias, *geometry))
    return _channels_last(torch.cudnn_convolution_add_relu(maps, weight, residual, 1, bias, *geometry))


def _in_separate_steps(maps: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, *geometry: Any) -> Tensor:
    maps = F.conv2d(maps, weight, bias, *geometry)
    return _channels_last(F.relu(maps if residual is None else maps + residual))


_convolution_relu.register_fake(_in_separate_steps)
