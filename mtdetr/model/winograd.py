"""A 3x3 convolution with a quarter of the multiplications, by Winograd's F(4x4, 3x3). For fp32 on a CPU.

Convolving is multiplying polynomials. Each 6x6 tile and each filter is evaluated at 6x6 points, the values are
multiplied, and 4x4 outputs are interpolated from the products.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

POINTS = (0, 1, -1, 2, -0.5)
"""And infinity. With these, the result differs from a direct convolution's by about 0.00001."""
TILE, OUTPUTS = 6, 4
LEAST_CHANNELS = 128
"""With fewer, moving the tiles takes longer than the multiplications that it saves."""


def _evaluation(coefficients: int) -> Tensor:
    """[TILE, coefficients]: from a polynomial to its values. That at infinity is its last coefficient."""
    powers = torch.tensor(POINTS, dtype=torch.float64)[:, None] ** torch.arange(coefficients)
    return torch.cat([powers, torch.eye(coefficients)[-1:]])


def _along_both_axes(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


class WinogradConvolution(nn.Module):
    """The layer, which has a bias, and then a ReLU."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        filters = layer.weight.detach().permute(2, 3, 1, 0)
        self.filters = (_along_both_axes(_evaluation(3)) @ filters.reshape(9, -1)).unflatten(1, filters.shape[2:])
        self.to_points = _along_both_axes(torch.linalg.inv(_evaluation(TILE)).T)
        self.to_outputs = _along_both_axes(_evaluation(OUTPUTS).T)
        self.bias = layer.bias

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups
        return geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and layer.in_channels >= LEAST_CHANNELS

    def forward(self, maps: Tensor) -> Tensor:
        batch, channels, height, width = maps.shape
        rows, columns = math.ceil(height / OUTPUTS), math.ceil(width / OUTPUTS)
        padded = F.pad(
            maps.permute(0, 2, 3, 1), (0, 0, 1, columns * OUTPUTS - width + 1, 1, rows * OUTPUTS - height + 1)
        )
        tiles = padded.unfold(1, TILE, OUTPUTS).unfold(2, TILE, OUTPUTS).permute(4, 5, 0, 1, 2, 3).reshape(TILE**2, -1)
        products = (self.to_points @ tiles).view(TILE**2, -1, channels) @ self.filters
        outputs = (self.to_outputs @ products.flatten(1)).view(OUTPUTS, OUTPUTS, batch, rows, columns, -1)
        whole = outputs.permute(2, 3, 0, 4, 1, 5).reshape(batch, rows * OUTPUTS, columns * OUTPUTS, -1)
        return (whole[:, :height, :width] + self.bias).relu_().permute(0, 3, 1, 2)
