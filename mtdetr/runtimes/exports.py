"""Where a model's exports are kept, and whether they still are that model."""

import shlex
from pathlib import Path

import torch

from mtdetr.errors import UserError
from mtdetr.model.card import ModelCard
from mtdetr.model.sources import read_detector
from mtdetr.model.weights import read_card
from mtdetr.runs import RunFolder, half_precision_name
from mtdetr.runtimes.engine_record import EngineRecord
from mtdetr.runtimes.engines import open_engine
from mtdetr.runtimes.model import Model
from mtdetr.runtimes.onnx_runtime import OnnxRuntime


def onnx_path(source: Path) -> Path:
    """In a run's exports, beside the weights, or for a hub name in the current folder."""
    run = RunFolder(source)
    if run.teacher.is_file():
        return run.onnx
    if source.is_file():
        return source.with_suffix(".onnx")
    if source.is_dir():
        return source / f"{source.resolve().name}.onnx"
    return Path(f"{source.name}.onnx")


def engine_path(source: Path) -> Path:
    return onnx_path(source).with_suffix(".engine")


def current_onnx(source: Path, device: torch.device) -> Model:
    """Of two precisions the one that is faster on this device, unless only the other is up to date."""
    card, full = _card(source), onnx_path(source)
    order = [half_precision_name(full), full] if device.type == "cuda" else [full, half_precision_name(full)]
    present = [path for path in order if path.is_file()]
    for path in present:
        if (runtime := OnnxRuntime(path, device)).card == card:
            return Model(runtime, str(path))
    problem = f"{present[0]} is out of date: the model has changed since" if present else f"{source} has no ONNX export"
    raise UserError(f"{problem}. Run `mtdetr export --model {shlex.quote(str(source))}`.")


def current_engine(source: Path, device: torch.device) -> Model:
    card, path = _card(source), engine_path(source)
    if not path.is_file():
        raise UserError(f"{source} has no engine. Run `mtdetr export --trt --model {shlex.quote(str(source))}`.")
    if (record := EngineRecord.read(path)).card != card:
        raise UserError(f"{path} is out of date: the model has changed since. Run `{record.rebuild_command(path)}`.")
    return Model(open_engine(path, device), str(path))


def _card(source: Path) -> ModelCard:
    """Whole cards are compared: the fingerprint covers the weights, but thresholds can change without it."""
    teacher = RunFolder(source).teacher
    return read_card(teacher) if teacher.is_file() else read_detector(source).card
