"""Opens whatever `--model` names, on the runtime and device that suit it."""

from pathlib import Path

from mtdetr.console import say
from mtdetr.devices import choose_device
from mtdetr.errors import UserError
from mtdetr.model.sources import ModelSource, named_or_newest, read_detector
from mtdetr.runs import RunFolder
from mtdetr.runtimes.exports import onnx_path, open_current_export
from mtdetr.runtimes.model import Model
from mtdetr.runtimes.onnx_runtime import OnnxRuntime
from mtdetr.runtimes.torch_runtime import TorchRuntime


def load(source: ModelSource | None = None, *, runtime: str | None = None, device: str | None = None) -> Model:
    """Opens a run folder, a model file, a transformers folder or hub name, or an `.onnx`; by default the newest run.

    Weights run in torch, unless `runtime="onnx"` asks for their export. `device` is cpu, cuda or cuda:N; by default
    a GPU if there is one. A choice that can't be had is a `UserError`.
    """
    path = named_or_newest(source)
    if runtime == "tensorrt" or path.suffix == ".engine":
        raise UserError("This version of mtdetr has no TensorRT runtime. Use the run with --runtime torch or onnx.")
    if runtime not in (None, "torch", "onnx"):
        raise UserError(f"Unknown runtime {runtime!r}. Use torch or onnx.")
    chosen = choose_device(device)
    if path.suffix == ".onnx" and not path.is_dir() and runtime != "torch":
        return Model(OnnxRuntime(path, chosen), str(path))
    if runtime == "onnx":
        return Model(open_current_export(path, chosen), str(onnx_path(path)))
    return Model(TorchRuntime(read_detector(path), chosen), str(path))


def load_fastest(source: ModelSource | None = None, *, runtime: str | None = None, device: str | None = None) -> Model:
    """As `load`, but a run gives its fastest artefact that is up to date and works here. Says which it took."""
    path = named_or_newest(source)
    model = _faster_export(path, device) if runtime is None else None
    model = model or load(path, runtime=runtime, device=device)
    say(f"Running {model.source} in {model.runtime.name} on {model.runtime.device}.")
    return model


def _faster_export(path: Path, device: str | None) -> Model | None:
    """On a CPU, ONNX Runtime is faster than torch. On a GPU, torch has fp16 and our kernel, and the export neither."""
    if choose_device(device).type != "cpu" or not RunFolder(path).onnx.is_file():
        return None
    try:
        return load(path, runtime="onnx", device=device)
    except UserError as error:
        say(f"Not using the export. {error}")
        return None
