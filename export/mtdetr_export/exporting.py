"""Writes a model as ONNX, and keeps the file only if it computes what torch does."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from mtdetr.console import say
from mtdetr.errors import UserError
from mtdetr.files import replacing, sole_writer
from mtdetr.model.sources import ModelSource, named_or_newest, read_detector
from mtdetr.runs import RunFolder
from mtdetr.runtimes.exports import onnx_path
from mtdetr.runtimes.onnx_runtime import OnnxRuntime
from mtdetr.runtimes.torch_runtime import TorchRuntime
from mtdetr_export.graph import onnx_graph
from mtdetr_export.parity import verify
from mtdetr_export.pictures import choose_pictures


@dataclass(frozen=True)
class Exported:
    path: Path
    max_box_error: float
    """The largest difference from torch in any box coordinate, as a share of the image's side."""
    max_score_error: float
    """The largest difference from torch in any class probability."""
    images: int
    """How many images were compared."""

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def export(
    model: ModelSource | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    images: str | os.PathLike[str] | None = None,
) -> Exported:
    """Exports a run folder, a model file, or a transformers folder or hub name; by default the newest run.

    `images` is a folder, glob or list file to verify the export on. If that fails, whatever was at `out` stays.
    """
    source = named_or_newest(model)
    detector = read_detector(source)
    path = _destination(onnx_path(source), out)
    pictures = choose_pictures(images, RunFolder(source))
    cpu = torch.device("cpu")
    try:
        with sole_writer(path.parent), replacing(path) as partial:
            say("Tracing the model for ONNX. This can take a minute.")
            partial.write_bytes(onnx_graph(detector).SerializeToString())
            say("Checking that the export predicts what torch does.")
            difference = verify(OnnxRuntime(partial, cpu), TorchRuntime(detector, cpu), pictures)
    except OSError as error:
        raise UserError(f"Can't write {path}: {error.strerror or error}. Choose another --out.") from None
    return Exported(path, difference.box, difference.score, len(pictures))


def _destination(usual: Path, out: str | os.PathLike[str] | None) -> Path:
    if out is None:
        return usual
    path = Path(out).expanduser()
    if path.is_dir():
        return path / usual.name
    if path.suffix != ".onnx":
        raise UserError(f"--out {out} is neither a folder nor a name that ends in .onnx. Try --out {usual.name}.")
    return path
