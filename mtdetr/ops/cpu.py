"""Runs deformable attention's CPU kernels on torch's own thread pool."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mtdetr.ops import cpu_kernels
from mtdetr.ops.arguments import Arguments, Gradients, Variant


def forward(arguments: Arguments) -> Tensor:
    """The output, [B, Q, H*C]."""
    value = _readable(arguments.value)
    batch, queries, heads = arguments.offsets.shape[:3]
    output = value.new_empty(batch, queries, heads * value.shape[3])
    _run(cpu_kernels.forward, batch * queries, arguments, value, output)
    return output.to(arguments.value.dtype)


def backward(arguments: Arguments, grad_output: Tensor) -> Gradients:
    """The gradients of value, offsets, logits and references."""
    value, dtype = _readable(arguments.value), arguments.value.dtype
    batch, queries, heads, levels = arguments.offsets.shape[:4]
    grad_value = value.new_empty(value.shape)
    grad_offsets = arguments.references.new_empty(arguments.offsets.shape)
    grad_logits = arguments.references.new_empty(arguments.logits.shape)
    grad_references = arguments.references.new_empty(batch, queries, heads, levels, 4)
    scratch = arguments.references.new_empty(value.numel())  # each thread touches only one task's share
    results = grad_value, grad_offsets, grad_logits, grad_references, scratch
    _run(cpu_kernels.backward, batch * heads, arguments, value, _readable(grad_output), *results)
    return grad_value.to(dtype), grad_offsets.to(dtype), grad_logits.to(dtype), grad_references.sum(2)


def _readable(tensor: Tensor) -> Tensor:
    """Not every CPU has instructions for float16, so the kernels leave it to torch."""
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def _run(build: Callable[[Variant], Any], tasks: int, arguments: Arguments, value: Tensor, *others: Tensor) -> None:
    kernel = build(arguments.variant._replace(dtype=value.dtype))
    precision = arguments.references.dtype
    tensors = (
        torch.tensor(arguments.shapes, dtype=torch.int64, device="cpu"),
        value,
        arguments.offsets.to(precision),
        arguments.logits.softmax(-1, dtype=precision),
        arguments.references,
        *others,
    )
    table = (value.shape[1], arguments.offsets.shape[1], *(tensor.data_ptr() for tensor in tensors))
    if _parallel_for()(0, tasks, 1, kernel.address, (ctypes.c_int64 * len(table))(*table)):
        raise RuntimeError("torch's thread pool could not run the deformable attention kernel")


@cache
def _parallel_for() -> Callable[..., int]:
    """`torch_parallel_for(begin, end, grain, function, context)` from torch's stable C interface.

    A pool of our own, or numba's, would compete for cores with torch's workers, which spin between operators.
    """
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    bundled = Path(torch.__file__).with_name("lib") / name
    function = ctypes.CDLL(str(bundled) if bundled.exists() else name).torch_parallel_for
    function.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p]
    function.restype = ctypes.c_int32
    return function
