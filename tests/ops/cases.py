"""Inputs, and an answer for them that shares no code with the product."""

from typing import NamedTuple

import torch

from mtdetr.ops import deformable_attention
from mtdetr.ops.arguments import Variant

RESULTS = ("output", "value gradient", "offsets gradient", "logits gradient", "references gradient")
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 6e-3}
GPU_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
SHAPES = ((6, 9), (5, 2), (1, 3), (1, 1))


class Case(NamedTuple):
    tensors: list
    shapes: tuple
    grad_output: torch.Tensor

    @property
    def flat_shapes(self):
        return [size for shape in self.shapes for size in shape]

    def to(self, device):
        return Case([tensor.to(device) for tensor in self.tensors], self.shapes, self.grad_output.to(device))


def usual(dtype):
    return Variant(dtype, heads=8, channels=32, levels=4, points=4)


def unusual(dtype):
    """More levels than a team has lanes, and an odd number of everything."""
    return Variant(dtype, heads=3, channels=5, levels=5, points=3)


def tiny(dtype):
    return Variant(dtype, heads=2, channels=8, levels=1, points=2)


def make_case(variant, batch=2, queries=7, shapes=None):
    """About half of the samples fall outside their map or across its edge."""
    dtype, heads, channels, levels, points = variant
    shapes = shapes or (SHAPES * 2)[:levels]
    generator = torch.Generator().manual_seed(1)

    def normal(*shape):
        return torch.randn(batch, *shape, generator=generator, dtype=torch.float64).to(dtype)

    def integers(low, high, *shape):
        return torch.randint(low, high, (batch, queries, *shape), generator=generator)

    # Locations are odd multiples of 1/2048: exact in float32, and never on a pixel centre, where the derivative jumps.
    centres, scales = (2 * integers(0, 1024, levels, 2) + 1) / 2048, integers(1, 9, levels, 2) / 32
    tensors = [
        normal(sum(height * width for height, width in shapes), heads, channels),
        (integers(-96, 97, heads, levels, points, 2) / 32).to(dtype),
        normal(queries, heads, levels * points),
        torch.cat([centres, scales], -1).to(torch.promote_types(dtype, torch.float32)),
    ]
    return Case(tensors, shapes, normal(queries, heads * channels))


def with_wild_offsets(case):
    """The case with non-finite and huge offsets, and the same case with those samples merely far outside the map."""
    value, offsets, logits, references = case.tensors
    largest = torch.finfo(offsets.dtype).max
    wild, tame = offsets.clone(), offsets.clone()
    for index, number in enumerate((torch.nan, torch.inf, -torch.inf, largest, -largest)):
        wild.view(-1)[index::15] = number
        tame.view(-1)[index::15] = 1000
    return [case._replace(tensors=[value, changed, logits, references]) for changed in (wild, tame)]


def dense_attention(value, offsets, logits, references, shapes):
    """Every pixel takes part in every sample, weighted by a tent function of its distance: no indexing at all."""
    weights = (logits.exp() / logits.exp().sum(-1, keepdim=True)).reshape(offsets.shape[:-1])
    output, start = 0, 0
    for level, (height, width) in enumerate(shapes):
        reference = references[:, :, None, level, None]
        x, y = (reference[..., :2] + offsets[:, :, :, level] * reference[..., 2:]).unbind(-1)
        across = (1 - (x[..., None] * width - (torch.arange(width) + 0.5)).abs()).relu()
        down = (1 - (y[..., None] * height - (torch.arange(height) + 0.5)).abs()).relu()
        attention = torch.einsum("bqhp,bqhpy,bqhpx->bqhyx", weights[:, :, :, level], down, across).flatten(3)
        output = output + torch.einsum("bqhs,bshc->bqhc", attention, value[:, start : start + height * width])
        start += height * width
    return output.flatten(2)


def results(case, function=deformable_attention):
    inputs = [tensor.detach().requires_grad_() for tensor in case.tensors]
    output = function(*inputs, case.shapes)
    return output.detach(), *torch.autograd.grad(output, inputs, case.grad_output)


def assert_correct(actual, case, count=5):
    """The first `count` results have the right dtype and shape, and are close to the float64 answer."""
    case = case.to("cpu")
    exact = Case([tensor.double() for tensor in case.tensors], case.shapes, case.grad_output.double())
    expected, alike = results(exact, dense_attention), (case.grad_output, *case.tensors)
    for index in range(count):
        name, got, wanted = RESULTS[index], actual[index].cpu(), expected[index]
        assert got.dtype == alike[index].dtype, name
        tolerance = TOLERANCES[got.dtype] * wanted.abs().max().item()
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=tolerance, msg=lambda m, n=name: f"{n}: {m}")
