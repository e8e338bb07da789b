"""Tries each part that depends on the machine, by using it."""

import importlib
import os
import platform
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import torch

from mtdetr.console import progress
from mtdetr.database import MONGODB_COMMAND, connect
from mtdetr.devices import choose_device
from mtdetr.errors import UserError
from mtdetr.ops import deformable_attention
from mtdetr.runtimes import tensorrt_library
from mtdetr.runtimes.onnx_runtime import import_onnxruntime, open_session
from mtdetr.text import first_line

SQUARING = """
    <ir_version: 10, opset_import: ["": 18]>
    squaring (float[1,1,1,1] x) => (float[1,1,1,1] y) { y = Conv (x, x) }
"""


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    detail: str
    fix: str | None
    required: bool
    """Whether training and prediction on a CPU need it."""


@dataclass(frozen=True)
class _Check:
    name: str
    trial: Callable[[], str]
    """Says what works, or raises."""
    fix: str
    required: bool = False

    def run(self) -> Finding:
        try:
            with redirect_stdout(sys.stderr):
                return Finding(self.name, True, self.trial(), None, self.required)
        except Exception as error:  # a broken library can raise anything, and the others must still be tried
            return Finding(self.name, False, first_line(error) or type(error).__name__, self.fix, self.required)


def examine() -> list[Finding]:
    checks, findings = list(_checks()), []
    with progress("Checking", len(checks), "parts") as bar:
        for check in checks:
            findings.append(check.run())
            bar.advance()
    return findings


def _checks() -> Iterator[_Check]:
    cpu, gpus = torch.device("cpu"), [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    cuda = (torch.version.cuda or "13").partition(".")[0]
    yield _Check("cpu", partial(_attend, cpu), "pip install -U numba llvmlite", required=True)
    for gpu in gpus:
        yield _Check(str(gpu), partial(_attend, gpu), f'pip install -U "cuda-core[cu{cuda}]"')
    if not gpus:
        driver = f"install an NVIDIA driver for CUDA {cuda}; in a container, pass `--gpus all`"
        has_driver = shutil.which("nvidia-smi") is not None
        fix = "install a CUDA build of torch, as pytorch.org shows" if has_driver and not torch.version.cuda else driver
        yield _Check("cuda", _no_gpu, fix)
    reinstall = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime"
    yield _Check("onnx on cpu", partial(_run_onnx, cpu), reinstall + "-gpu" * bool(gpus), required=True)
    for gpu in gpus[:1]:
        yield _Check("onnx on cuda", partial(_run_onnx, gpu), f"{reinstall}-gpu  # a release for CUDA {cuda}")
    wanted = tensorrt_library.FULL if gpus else tensorrt_library.RTX
    yield _Check("tensorrt", _start_tensorrt, tensorrt_library.install_command(wanted))
    yield _Check(
        "serve", partial(_load, "fastapi", "uvicorn", "prometheus_client", "python_multipart"), _extra("serve")
    )
    yield _Check("ray", partial(_load, "ray"), _extra("ray"))
    yield _Check("review", partial(_load, "fiftyone"), _extra("review"))
    elsewhere = "FIFTYONE_DATABASE_URI" in os.environ
    fix = "start that MongoDB, or unset FIFTYONE_DATABASE_URI" if elsewhere else MONGODB_COMMAND
    yield _Check("database", _connect, fix)


def _extra(name: str) -> str:
    return f'pip install ".[{name}]"  # in the mtdetr folder'


def _attend(device: torch.device) -> str:
    """Of a map of ones, a sample inside is one. On a GPU, the kernels also check themselves as they load."""
    value, references = torch.ones(1, 16, 8, 32, device=device), torch.full((1, 1, 4, 4), 0.5, device=device)
    offsets, logits = value.new_zeros(1, 1, 8, 4, 4, 2), value.new_zeros(1, 1, 8, 16)
    if not deformable_attention(value, offsets, logits, references, [(2, 2)] * 4).sub(1).abs().max() < 1e-5:
        raise RuntimeError("Deformable attention gives wrong answers.")
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return f"Python {platform.python_version()}, torch {torch.__version__}, {threads} thread{'s' * (threads > 1)}"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"


def _no_gpu() -> str:
    raise UserError("torch sees no NVIDIA GPU." if torch.version.cuda else "This torch was built without CUDA.")


def _run_onnx(device: torch.device) -> str:
    session = open_session(Path("a trial model"), device, onnx.parser.parse_model(SQUARING).SerializeToString())
    (square,) = session.run(None, {"x": np.full((1, 1, 1, 1), 3, np.float32)})
    if square.item() != 9:
        raise RuntimeError("ONNX Runtime gives wrong answers.")
    return f"ONNX Runtime {import_onnxruntime().__version__}"


def _start_tensorrt() -> str:
    device = choose_device()
    library = tensorrt_library.library_to_build_with(device)
    library.builder()
    if library.has_plugins:
        tensorrt_library.import_plugins(library.api)
    limits = ["builds engines without mtdetr's kernel"] * (not library.has_plugins)
    return "; ".join([str(library), *limits, *["they need a GPU to run"] * (device.type == "cpu")])


def _load(*packages: str) -> str:
    os.environ["FIFTYONE_DO_NOT_TRACK"] = "true"
    for package in packages:
        importlib.import_module(package)
    return f"{packages[0]} {metadata.version(packages[0])}"


def _connect() -> str:
    try:
        _load("fiftyone")
    except ImportError:
        if shutil.which("mongod") is None:
            raise UserError("There is no mongod on PATH.") from None
        return "mongod is on PATH; it can be tried once FiftyOne is installed"
    from fiftyone.core.odm import get_db_client

    connect()
    return f"MongoDB {get_db_client().server_info()['version']}"
