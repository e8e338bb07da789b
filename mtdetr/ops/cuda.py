"""Loads kernels on a GPU, compiled or read from the cache. Deformable attention's are also checked and kept here."""

import threading
import warnings
from functools import cache
from types import ModuleType

import torch

from mtdetr.errors import UserError
from mtdetr.ops import cuda_kernels, self_check
from mtdetr.ops.arguments import Variant

OLDEST_ARCHITECTURE = 75
_loading = threading.Lock()


def kernels_for(variant: Variant, device: torch.device) -> cuda_kernels.Kernels:
    """Kernels that have passed their self-check on this device. There is no fallback: any failure is raised."""
    with _loading:
        return _load(variant, device)


def refuse_if_determinism_is_required() -> None:
    """Do as torch's own operators do when their atomic additions meet `torch.use_deterministic_algorithms`."""
    if not torch.are_deterministic_algorithms_enabled():
        return
    message = "deformable attention's backward pass is not deterministic on CUDA, but determinism was asked for"
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)


def import_nvrtc() -> ModuleType:
    try:
        from mtdetr.ops import nvrtc
    except ImportError as error:
        raise UserError(
            f"Running on a GPU needs cuda-core, and a cuda-bindings that it accepts, for the CUDA version of torch "
            f"({torch.version.cuda}): {error}"
        ) from error
    return nvrtc


@cache
def _load(variant: Variant, device: torch.device) -> cuda_kernels.Kernels:
    if variant.dtype not in cuda_kernels.DTYPES.values():
        raise UserError(f"On a GPU, deformable attention takes float32, float16 or bfloat16, not {variant.dtype}.")
    kernels = cuda_kernels.Kernels(load(cuda_kernels.source(variant), device))
    self_check.verify(kernels, variant, device)
    return kernels


def load(source: str, device: torch.device) -> cuda_kernels.Launch:
    """What launches the kernels of any `source` on `device`, which must have an index."""
    major, minor = torch.cuda.get_device_capability(device)
    architecture = 10 * major + minor
    if architecture < OLDEST_ARCHITECTURE:
        raise UserError(
            f"{device} has compute capability {major}.{minor}, and mtdetr's kernels need 7.5 or newer. "
            "Use a newer GPU, or the CPU."
        )
    nvrtc = import_nvrtc()
    launch: cuda_kernels.Launch = nvrtc.Module(nvrtc.cubin(source, architecture), device.index).launch
    return launch
