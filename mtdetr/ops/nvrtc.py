"""Compiles CUDA source with NVRTC, keeps the result on disk, and launches it on torch's current stream."""

import hashlib
import logging
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import torch
from cuda.bindings import nvrtc as compiler
from cuda.bindings.nvrtc import nvrtcVersion
from cuda.core import Device, LaunchConfig, ObjectCode, Program, ProgramOptions, launch
from torch import Tensor

_logger = logging.getLogger(__name__)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
PTX_VERSION = b"8.0"
"""That of CUDA 12.0. NVRTC declares its own, which a driver refuses if it is older, even where torch runs on it."""


def cubin(source: str, architecture: int) -> bytes:
    """Machine code for one architecture (90 for sm_90), from the cache if it is there. Needs no GPU."""
    options: dict[str, Any] = {"arch": f"sm_{architecture}", "std": "c++17"}
    _, *version = nvrtcVersion()
    key = hashlib.sha256(repr((source, options, version)).encode()).hexdigest()
    path = platformdirs.user_cache_path("mtdetr") / "kernels" / f"sm_{architecture}-{key[:32]}.bin"
    code = _read(path)
    if code is None:
        code = bytes(Program(source, "c++", ProgramOptions(**options)).compile("cubin").code)
        _write(path, code)
    return code


def ptx(source: str, architecture: int) -> bytes:
    """Assembly text for that architecture and every later one. Needs no GPU."""
    # Not through cuda.core, which makes PTX only where there is a driver.
    _, program = compiler.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    try:
        options = [f"--gpu-architecture=compute_{architecture}".encode(), b"--std=c++17"]
        (status,) = compiler.nvrtcCompileProgram(program, len(options), options)
        if status != compiler.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC can't compile for compute_{architecture}: {status.name}")
        code = b" " * compiler.nvrtcGetPTXSize(program)[1]
        compiler.nvrtcGetPTX(program, code)
        return re.sub(rb"(?m)^\.version \S+", b".version " + PTX_VERSION, code.rstrip(b"\0"))
    finally:
        compiler.nvrtcDestroyProgram(program)


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    # The driver is not told how long a cubin is, so a damaged one could crash it.
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _write(path: Path, code: bytes) -> None:
    # Written aside and renamed, because all the ranks of a training run compile at once.
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(code).digest() + code)
        partial.replace(path)
    except OSError as error:
        _logger.warning("CUDA kernels will be compiled again in each run, because they cannot be cached: %s", error)
        with suppress(OSError):
            partial.unlink()


class Module:
    """The kernels of one cubin, on one GPU."""

    def __init__(self, code: bytes, device_index: int) -> None:
        self._code = ObjectCode.from_cubin(code)
        self._device_index = device_index
        self._kernels: dict[str, Any] = {}

    def launch(self, name: str, blocks: int, threads: int, arguments: Sequence[Tensor | int]) -> None:
        """Queue a kernel on torch's current stream for this GPU. Tensors are passed as pointers, ints as int32."""
        # cuda.core passes a Python int as a pointer.
        values = [item.data_ptr() if isinstance(item, Tensor) else np.int32(item) for item in arguments]
        with torch.cuda.device(self._device_index):  # gives the caller its own current device back afterwards
            Device(self._device_index).set_current()  # a new thread, such as autograd's, has no context yet
            if name not in self._kernels:
                self._kernels[name] = self._code.get_kernel(name)
            stream = _stream(self._device_index, torch.cuda.current_stream(self._device_index).cuda_stream)
            launch(stream, LaunchConfig(grid=blocks, block=threads), self._kernels[name], *values)


@dataclass(frozen=True)
class _TorchStream:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle  # the protocol's version comes first


@cache
def _stream(device_index: int, handle: int) -> Any:
    """The device is part of the key because every device's default stream has the handle 0."""
    return Device(device_index).create_stream(_TorchStream(handle))
