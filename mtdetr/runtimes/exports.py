"""Where a model's export is kept, and whether it still is that model."""

import shlex
from pathlib import Path

import torch

from mtdetr.errors import UserError
from mtdetr.model.sources import read_detector
from mtdetr.model.weights import read_card
from mtdetr.runs import RunFolder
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


def open_current_export(source: Path, device: torch.device) -> OnnxRuntime:
    """Whole cards are compared: the fingerprint covers the weights, but thresholds can change without it."""
    teacher = RunFolder(source).teacher
    card = read_card(teacher) if teacher.is_file() else read_detector(source).card
    path = onnx_path(source)
    fix = f"Run `mtdetr export --model {shlex.quote(str(source))}`."
    if not path.is_file():
        raise UserError(f"{source} has no ONNX export. {fix}")
    runtime = OnnxRuntime(path, device)
    if runtime.card != card:
        raise UserError(f"{path} is out of date: the model has changed since. {fix}")
    return runtime
