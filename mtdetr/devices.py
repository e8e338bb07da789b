"""Which device and number format to compute with."""

import ctypes
import platform
from typing import Any

import torch
from torch import Tensor

from mtdetr.errors import UserError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def choose_device(name: str | None = None) -> torch.device:
    """The device asked for, or with no name a CUDA GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (name == kind or index.isdecimal())):
        raise UserError(f"Unknown device {name!r}. Use cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"Device {name} is not available: torch sees {torch.cuda.device_count()} GPUs. Use --device cpu."
        )
    return torch.device(name)


def fastest_dtype(device: torch.device) -> torch.dtype:
    """16 bits where the hardware computes in them; emulated, they are slower than fp32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype=dtype if mixed else None, enabled=mixed)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without waiting for the work that a GPU has queued."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


def own_stream(device: torch.device) -> Any:
    """A new CUDA stream. A CPU's has the same methods, which do nothing."""
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


def keep_freed_memory() -> None:
    """For the rest of this process, glibc keeps up to 1 GiB that tensors have freed.

    By default it hands that back to the system after each pass of a network, and the next pass faults it in again.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that it accepts
        mallopt(M_TRIM_THRESHOLD, 1 << 30)
