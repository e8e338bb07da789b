"""The Python half of attention.cu: its macros, launch geometry, buffers and argument order.

Nothing here touches CUDA, so the same code drives the kernels on a GPU and, in the tests, compiled for the host.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtdetr.ops.arguments import Arguments, Gradients, Variant

# launch(kernel name, blocks, threads per block, arguments), where an int argument is a 32-bit one.
Launch = Callable[[str, int, int, Sequence[Tensor | int]], None]

DTYPES = {"FLOAT32": torch.float32, "FLOAT16": torch.float16, "BFLOAT16": torch.bfloat16}
PLUGIN_KERNEL = "plugin_forward"

THREADS = 256
_LANES = 4
_TEAMS = THREADS // _LANES
_SAMPLES_PER_LIST = 16


class _Level(NamedTuple):
    """`Level` in attention.cu."""

    height: int
    width: int
    first_token: int
    first_list: int
    lists_per_cell: int


def source(variant: Variant, *, plugin: bool = False) -> str:
    """attention.cu, specialised to one dtype and one count of heads, channels, levels and points."""
    names = [[f"{field}_{level}" for field in _Level._fields] for level in range(variant.levels)]
    macros = {
        **{name: int(dtype == variant.dtype) for name, dtype in DTYPES.items()},
        "HEADS": variant.heads,
        "CHANNELS": variant.channels,
        "LEVELS": variant.levels,
        "POINTS": variant.points,
        "PLUGIN": int(plugin),
        "LANES": _LANES,
        "THREADS": THREADS,
        "HEADS_PER_BLOCK": _heads_per_block(variant.heads),
        # As parameters, the levels need no table on the device, and so no copy whenever the image size changes.
        "LEVEL_PARAMETERS": ", ".join(f"int {name}" for level in names for name in level),
        "LEVEL_TABLE": "{" + ", ".join("{" + ", ".join(level) + "}" for level in names) + "}",
    }
    definitions = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    return f"{definitions}#line 1\n" + (resources.files("mtdetr.ops") / "attention.cu").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Kernels:
    """Forward and backward through one compiled `source`. There must be at least one image and one query."""

    launch: Launch

    def forward(self, arguments: Arguments) -> Tensor:
        """The output, [B, Q, H*C]."""
        plan = _plan(arguments)
        batch, queries, heads = arguments.offsets.shape[:3]
        output = arguments.value.new_empty(batch, queries, heads * arguments.value.shape[3])
        self.launch("forward", plan.query_blocks, THREADS, [*arguments.tensors, output, *plan.sizes])
        return output

    def backward(self, arguments: Arguments, grad_output: Tensor) -> Gradients:
        """The gradients of value, offsets, logits and references."""
        value, offsets, logits, references = arguments.tensors
        batch, queries, heads, levels, points, _ = offsets.shape
        plan = _plan(arguments)
        grad_value = references.new_zeros(value.shape)  # summed in float32
        grad_offsets, grad_logits = offsets.new_empty(offsets.shape), logits.new_empty(logits.shape)
        grad_references = references.new_empty(batch, queries, heads, levels, 4)
        common = [*arguments.tensors, grad_output, grad_offsets, grad_logits, grad_references]

        if queries < value.shape[1]:  # a decoder: most lists would be empty, and visiting them costs more than it saves
            self.launch("backward_scatter", plan.query_blocks, THREADS, [*common, grad_value, *plan.sizes])
        else:
            firsts = value.new_full((batch, heads, plan.lists), -1, dtype=torch.int32)
            links = references.new_empty(batch, heads, queries, levels, points, 4)
            sizes = [plan.lists, *plan.sizes]
            self.launch("backward_link", plan.query_blocks, THREADS, [*common, firsts, links, *sizes])
            self.launch("backward_gather", plan.list_blocks, THREADS, [grad_output, firsts, links, grad_value, *sizes])
        return grad_value.to(value.dtype), grad_offsets, grad_logits, grad_references.sum(2, dtype=references.dtype)


class _Plan(NamedTuple):
    query_blocks: int
    list_blocks: int
    lists: int  # for each head of each image
    sizes: list[int]  # the parameters that every kernel ends with


def _plan(arguments: Arguments) -> _Plan:
    batch, tokens, heads, channels = arguments.value.shape
    _, queries, _, levels, points, _ = arguments.offsets.shape
    sizes, first_token, lists = [tokens, queries], 0, 0
    for height, width in arguments.shapes:
        # A coarse level's cells get several lists each, or a few teams would walk very long ones.
        lists_per_cell = max(1, queries * points // (height * width * _SAMPLES_PER_LIST))
        sizes += _Level(height, width, first_token, lists, lists_per_cell)
        first_token += height * width
        lists += (height + 1) * (width + 1) * lists_per_cell

    query_blocks = blocks_for(batch, queries, heads)
    list_blocks = batch * heads * _divide_up(lists, _TEAMS)
    # Within one image the kernels count in 32 bits, and they keep two flags beside a token's index.
    counts = tokens * max(heads * channels, 4), queries * levels * points, lists, query_blocks, list_blocks
    if max(counts) >= 2**31 - _TEAMS:
        raise ValueError(f"{batch} images of {tokens} pixels and {queries} queries are too many for the CUDA kernels")
    return _Plan(query_blocks, list_blocks, lists, sizes)


def blocks_for(batch: Any, queries: Any, heads: int) -> Any:
    """The grid that gives each (query, head) a team. The sizes are ints, or TensorRT's symbols for them."""
    heads_per_block = _heads_per_block(heads)
    return batch * _divide_up(queries, _TEAMS // heads_per_block) * (heads // heads_per_block)


def _heads_per_block(heads: int) -> int:
    return 2 if heads % 2 == 0 else 1


def _divide_up(total: Any, size: int) -> Any:
    return (total + (size - 1)) // size
