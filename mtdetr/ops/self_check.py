"""Compares freshly loaded kernels with the twin, so that a bad compiler, driver or GPU cannot go unnoticed."""

from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

import torch
from torch import Tensor

from mtdetr.ops import twin
from mtdetr.ops.arguments import Arguments, Variant
from mtdetr.ops.cuda_kernels import Kernels

# The largest error allowed, as a share of the largest expected number: a few roundings in each dtype.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 1.6e-2}
_SHAPES = ((5, 7), (3, 2), (1, 1), (2, 4))
_BATCH = 2
_RESULTS = ("output", "value gradient", "offsets gradient", "logits gradient", "references gradient")


class SelfCheckError(RuntimeError):
    """Compiled kernels gave a wrong answer."""


def verify(kernels: Kernels, variant: Variant, device: torch.device) -> None:
    """Raise `SelfCheckError` unless the output and every gradient match the twin's, computed in float64 on the CPU."""
    # The caller is inside a custom op, where autograd is off, and perhaps under autocast, inference mode or a dispatch
    # mode as well. A new thread has none of that state.
    with ThreadPoolExecutor(1) as executor:
        executor.submit(_verify, kernels, variant, device).result()


def _verify(kernels: Kernels, variant: Variant, device: torch.device) -> None:
    shapes = tuple(islice(cycle(_SHAPES), variant.levels))
    tokens = sum(height * width for height, width in shapes)
    for queries in (3, tokens + 1):  # a decoder's and an encoder's, whose backward kernels differ
        *inputs, grad_output = _example(variant, tokens, queries)
        exact = value, offsets, logits, references = [tensor.double().requires_grad_() for tensor in inputs]
        output = twin.deformable_attention(value, offsets, logits, references, shapes)
        expected = output.detach(), *torch.autograd.grad(output, exact, grad_output.double())

        value, offsets, logits, references = (tensor.to(device) for tensor in inputs)
        arguments = Arguments(value, offsets, logits, references, shapes)
        actual = kernels.forward(arguments), *kernels.backward(arguments, grad_output.to(device))

        for name, got, wanted in zip(_RESULTS, actual, expected, strict=True):
            error = float((got.cpu().double() - wanted).abs().max() / wanted.abs().max().clamp(min=1))
            if not error <= _TOLERANCES[variant.dtype]:  # NaN must fail too
                raise SelfCheckError(
                    f"the deformable attention kernels for {variant} failed their self-check on {device}: with "
                    f"{queries} queries, the {name} is off by {error:.2g} of its size, where "
                    f"{_TOLERANCES[variant.dtype]:g} is allowed"
                )


def _example(variant: Variant, tokens: int, queries: int) -> tuple[Tensor, ...]:
    """Value, offsets, logits, references and the output's gradient, with samples inside and outside the maps."""
    dtype, heads, channels, levels, points = variant
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(_BATCH, *shape, generator=generator, dtype=torch.float32).to(dtype)

    def sixteenths(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high + 1, (_BATCH, *shape), generator=generator, dtype=torch.float32) / 16

    # The derivative jumps at each pixel centre. These locations are exact in float32 and, shifted by an odd number of
    # 512ths, never fall on one, so rounding cannot put the kernels and the twin on different sides of a jump.
    centres, scales = sixteenths(0, 16, queries, levels, 2) + 1 / 512, sixteenths(1, 4, queries, levels, 2)
    return (
        normal(tokens, heads, channels),
        sixteenths(-48, 48, queries, heads, levels, points, 2).to(dtype),
        normal(queries, heads, levels * points),
        torch.cat([centres, scales], dim=-1),
        normal(queries, heads * channels),
    )
