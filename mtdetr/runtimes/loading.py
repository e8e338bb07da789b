"""Opens whatever `--model` names, on the runtime and device that suit it."""

from pathlib import Path

import torch

from mtdetr.console import say
from mtdetr.devices import choose_device
from mtdetr.errors import UserError
from mtdetr.model.sources import ModelSource, named_or_newest, read_detector, server_url
from mtdetr.model.weights import read_card
from mtdetr.runs import RunFolder
from mtdetr.runtimes.engines import open_engine
from mtdetr.runtimes.exports import current_engine, current_onnx
from mtdetr.runtimes.gpu_runtime import GpuRuntime
from mtdetr.runtimes.model import Model, Runtime
from mtdetr.runtimes.onnx_runtime import OnnxRuntime
from mtdetr.runtimes.remote import RemoteModel
from mtdetr.runtimes.streamlined_runtime import StreamlinedRuntime
from mtdetr.startup import starting_up


@starting_up()
def load(source: ModelSource | None = None, *, runtime: str | None = None, device: str | None = None) -> Model:
    """Opens a run, a model file, a transformers model, an export or a server's address; by default the newest run.

    Weights run in torch, unless `runtime` is "onnx" or "tensorrt" and so asks for their export. `device` is cpu, cuda
    or cuda:N; by default a GPU if there is one. A choice that can't be had is a `UserError`.
    """
    path = named_or_newest(source)
    if url := server_url(path):
        # Sending images takes only this machine's CPU.
        if runtime not in (None, "http") or device not in (None, "cpu"):
            raise UserError("A server keeps its runtime and device. Pass them to `mtdetr serve` instead.")
        return RemoteModel(url)
    if runtime not in (None, "torch", "onnx", "tensorrt"):
        raise UserError(f"Unknown runtime {runtime!r}. Use torch, onnx or tensorrt.")
    chosen, suffix = choose_device(device), "" if path.is_dir() else path.suffix
    if suffix == ".onnx" and runtime in (None, "onnx"):
        return Model(OnnxRuntime(path, chosen), str(path))
    if suffix == ".engine" and runtime in (None, "tensorrt"):
        return Model(open_engine(path, chosen), str(path))
    if runtime == "onnx":
        return current_onnx(path, chosen)
    if runtime == "tensorrt":
        return current_engine(path, chosen)
    return Model(_in_torch(path, chosen), str(path))


def _in_torch(path: Path, device: torch.device) -> Runtime:
    return (GpuRuntime if device.type == "cuda" else StreamlinedRuntime)(read_detector(path), device)


def load_fastest(source: ModelSource | None = None, *, runtime: str | None = None, device: str | None = None) -> Model:
    """As `load`, but a run gives its fastest artefact that is up to date and works here. Says which it took."""
    path = named_or_newest(source)
    model = _faster_export(path, device) if runtime is None and not server_url(path) else None
    model = model or load(path, runtime=runtime, device=device)
    if isinstance(model, RemoteModel):
        say(f"Sending the images to {model.source}, which runs its model on {model.runtime.device}.")
    else:
        say(f"Running {model.source} in {model.runtime.name} on {model.runtime.device}.")
    return model


def _faster_export(path: Path, device: str | None) -> Model | None:
    """On a GPU, an engine. On a CPU, fp32 ONNX, unless the model has an encoder: only torch has our kernel for that."""
    run = RunFolder(path)
    runtime, export = ("onnx", run.onnx) if choose_device(device).type == "cpu" else ("tensorrt", run.engine)
    if not export.is_file() or (runtime == "onnx" and run.teacher.is_file() and _has_encoder(run)):
        return None
    try:
        model = load(path, runtime=runtime, device=device)
    except UserError as error:
        say(f"Not using the export. {error}")
        return None
    return model if model.source == str(export) else None


def _has_encoder(run: RunFolder) -> bool:
    return read_card(run.teacher).model.encoder_layers > 0
