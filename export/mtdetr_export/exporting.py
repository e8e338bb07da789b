"""Writes a model as ONNX and as a TensorRT engine, and keeps a file only if it computes what torch does."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch
from PIL import Image

from mtdetr.console import say, working
from mtdetr.devices import choose_device
from mtdetr.errors import UserError
from mtdetr.files import sole_writer, write_bytes
from mtdetr.locations import AnyPath
from mtdetr.model.detector import Detector
from mtdetr.model.sources import ModelSource, named_or_newest, read_detector
from mtdetr.runs import RunFolder, half_precision_name
from mtdetr.runtimes.engine_record import EngineRecord, digest, seen_from
from mtdetr.runtimes.exports import onnx_path
from mtdetr.runtimes.model import Runtime
from mtdetr.runtimes.onnx_runtime import OnnxRuntime
from mtdetr.runtimes.parity import TOLERANCES, Difference, MismatchError, Precision, verify
from mtdetr.runtimes.pictures import choose_pictures
from mtdetr.runtimes.tensorrt_library import FULL, Library, install_command, library_to_build_with
from mtdetr.runtimes.tensorrt_runtime import EngineError, TensorRTRuntime
from mtdetr.runtimes.torch_runtime import TorchRuntime
from mtdetr.text import counted
from mtdetr_export.engine import build_engine, default_batch_size
from mtdetr_export.graph import onnx_graph
from mtdetr_export.half import in_half_precision, with_every_rounding
from mtdetr_export.plugin import attention_variant

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Exported:
    path: Path
    """The engine if one was built, otherwise the ONNX file."""
    max_box_error: float
    """The largest difference from torch in any box coordinate, as a share of the image's side."""
    max_score_error: float
    """The largest difference from torch in any class probability."""
    images: int
    """How many images were compared."""
    stray_queries: float
    """In fp16, the largest share of an image's queries that a tie changed. The two errors leave those out."""
    precision: Precision
    onnx: Path
    verified: bool = True
    """False for an engine that can't run here. The errors are then those of the graph that it was built from."""

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def export(
    model: ModelSource | None = None,
    *,
    out: AnyPath | None = None,
    images: AnyPath | None = None,
    precision: Precision | None = None,
    trt: bool = False,
    batch_size: int | None = None,
    device: str | None = None,
) -> Exported:
    """Exports a run folder, a model file, or a transformers folder or hub name; by default the newest run.

    With `trt`, an engine for `batch_size` images at a time is built as well, for `device`. Unless `precision` is
    given, the ONNX file is fp32 and the engine fp16. `images` is a folder, glob or list file to verify on. A file
    that fails is not kept, and whatever was in its place stays.
    """
    if precision not in (None, *TOLERANCES):
        raise UserError(f"Unknown precision {precision!r}. Use fp32 or fp16.")
    if not trt and (batch_size is not None or device is not None):
        raise UserError("--batch-size and --device are for engines; the ONNX file takes any. Add --trt, or drop them.")
    if batch_size is not None and batch_size < 1:
        raise UserError(f"--batch-size must be 1 or more, not {batch_size}.")
    source, target = named_or_newest(model), choose_device(device)
    library = library_to_build_with(target) if trt else None
    detector = read_detector(source)
    onnx_file, engine_file = _destinations(onnx_path(source), out, precision, trt)
    job = _Job(source, detector, choose_pictures(images, RunFolder(source)))
    with sole_writer(onnx_file.parent):
        say("Tracing the model for ONNX. This can take a minute.")
        with working("Tracing"):
            graph = onnx_graph(detector)
        path, kind = onnx_file, precision or "fp32"
        found = job.write_onnx(graph, path, kind)
        if library is not None:
            path, kind = engine_file, precision or "fp16"
            size = batch_size or default_batch_size(detector.card.image)
            if target.type == "cpu" and precision is None:
                found = job.check_half_precision(graph, path)
            found = job.write_engine(graph, path, kind, library, size, target) or found
    verified = not trt or target.type == "cuda"
    return Exported(path, found.box, found.score, len(job.pictures), found.strays, kind, onnx_file, verified)


@dataclass(frozen=True)
class _Job:
    source: Path
    detector: Detector
    pictures: Sequence[Image.Image]

    def write_onnx(self, graph: onnx.ModelProto, path: Path, precision: Precision) -> Difference:
        with working("Opening the graph"):
            contents = _in(precision, graph).SerializeToString()
            runtime = OnnxRuntime(path, CPU, contents)
        found = self._verify(runtime, precision, "The ONNX file")
        if precision == "fp16":
            found = Difference(*map(max, found, self.check_half_precision(graph, path)))
        write_bytes(path, contents)
        say(f"{path} matches torch on {counted(len(self.pictures), 'image')}.")
        return found

    def check_half_precision(self, graph: onnx.ModelProto, path: Path) -> Difference:
        say("Checking the fp16 graph with each step rounded to 16 bits, as on a GPU.")
        with working("Opening the graph"):
            runtime = OnnxRuntime(path, CPU, with_every_rounding(in_half_precision(graph)).SerializeToString())
        return self._verify(runtime, "fp16", "The fp16 graph")

    def write_engine(
        self,
        graph: onnx.ModelProto,
        path: Path,
        precision: Precision,
        library: Library,
        batch_size: int,
        device: torch.device,
    ) -> Difference | None:
        """None if there is no GPU to run it on."""
        card = self.detector.card
        variant = attention_variant(card.model, precision)
        say(f"Building an {precision} engine for batches of {batch_size} with {library}. This can take minutes.")
        if not library.has_plugins:
            say(f"{library.name} has no plugins, so attention is built from standard ops and not from mtdetr's kernel.")
        plan = build_engine(library, _in(precision, graph), variant, card.image, batch_size, device)
        found = gpu = None
        if device.type == "cuda":
            gpu = torch.cuda.get_device_name(device)
            try:
                found = self._verify(TensorRTRuntime(library, plan, card, device), precision, "The engine")
            except EngineError as error:
                fix = f"Lower --batch-size if memory ran out. Otherwise run: {install_command(FULL)}"
                raise UserError(f"The engine was not kept. {error}\n{fix}") from None
        record = EngineRecord(
            card=card,
            precision=precision,
            batch_size=batch_size,
            library=library.name,
            version=library.version,
            gpu=gpu if library.has_plugins else None,
            verified_on=(gpu,) if gpu else (),
            weights=seen_from(path, self.source),
            sha256=digest(plan),
        )
        record.write_with(path, plan)
        if found is None:
            say(f"{path} is unverified, since there is no GPU to run it on. mtdetr verifies it before its first use.")
        else:
            say(f"{path} matches torch on {counted(len(self.pictures), 'image')}.")
        return found

    def _verify(self, candidate: Runtime, precision: Precision, name: str) -> Difference:
        try:
            return verify(candidate, TorchRuntime(self.detector, CPU), self.pictures, precision)
        except MismatchError as error:
            fix = "Try --precision fp32" if precision == "fp16" else "Upgrade torch and the runtime, and retry"
            raise UserError(f"{name} was not kept. {error}\n{fix}, or use the model with --runtime torch.") from None


def _in(precision: Precision, graph: onnx.ModelProto) -> onnx.ModelProto:
    return graph if precision == "fp32" else in_half_precision(graph)


def _destinations(usual: Path, out: AnyPath | None, precision: Precision | None, trt: bool) -> tuple[Path, Path]:
    """Of the ONNX file and of the engine."""
    path = usual.parent if out is None else Path(out).expanduser()
    if out is None or path.is_dir() or os.fspath(out).endswith(("/", os.sep)):
        path /= usual.name
    elif path.suffix == ".onnx":
        return path, path.with_suffix(".engine")
    elif path.suffix != ".engine" or not trt:
        raise UserError(
            f"--out {out} is neither a folder nor a name that ends in .onnx or, with --trt, in .engine. "
            f"Try --out {usual.name}."
        )
    full = path.with_suffix(".onnx")
    return half_precision_name(full) if precision == "fp16" else full, path.with_suffix(".engine")
