"""Opens an engine only where it belongs, and only once it has given what torch gives on this kind of GPU."""

from contextlib import suppress
from pathlib import Path

import torch

from mtdetr.console import say
from mtdetr.errors import UserError
from mtdetr.files import sole_writer
from mtdetr.model.sources import read_detector
from mtdetr.runs import RunFolder
from mtdetr.runtimes.engine_record import EngineRecord, digest, record_path
from mtdetr.runtimes.model import Runtime
from mtdetr.runtimes.parity import MismatchError, verify
from mtdetr.runtimes.pictures import choose_pictures
from mtdetr.runtimes.tensorrt_library import find_library, install_command
from mtdetr.runtimes.tensorrt_runtime import EngineError, TensorRTRuntime
from mtdetr.runtimes.torch_runtime import TorchRuntime


def open_engine(path: Path, device: torch.device) -> Runtime:
    record = EngineRecord.read(path)
    rebuild = f"Rebuild it here: {record.rebuild_command(path)}"
    if device.type != "cuda":
        raise UserError(
            f"{path} runs only on an NVIDIA GPU of this machine: not on the CPU, and not with --ray.\n"
            "Name its run instead, which uses the engine wherever that can run, or the .onnx file."
        )
    plan, gpu = path.read_bytes(), torch.cuda.get_device_name(device)
    if digest(plan) != record.sha256:
        raise UserError(f"{path} is damaged, or is not the engine that {record_path(path).name} describes.\n{rebuild}")
    if record.gpu not in (None, gpu):
        raise UserError(f"{path} was built for the {record.gpu}, and this GPU is an {gpu}.\n{rebuild}")
    library = find_library(record.library)
    if library is None or library.version != record.version:
        found = (
            f"this is {library.version}" if library else f"that is not installed ({install_command(record.library)})"
        )
        raise UserError(f"{path} was built with {record.library} {record.version}, and {found}.\n{rebuild}")
    try:
        runtime = TensorRTRuntime(library, plan, record.card, device)
        if gpu not in record.verified_on:
            _verify_first(runtime, record, path, gpu)
    except (EngineError, MismatchError) as error:
        raise UserError(f"{path} can't be used. {error}\n{rebuild}") from None
    return runtime


def _verify_first(runtime: Runtime, record: EngineRecord, path: Path, gpu: str) -> None:
    source = record.source(path)
    try:
        detector = read_detector(source)
    except UserError:
        detector = None
    if detector is None or detector.card.fingerprint != record.card.fingerprint:
        raise UserError(
            f"{path} must be verified on this GPU, and the weights that it was built from are no longer at {source}.\n"
            "Copy the whole run folder, or build the engine here with `mtdetr export --trt`."
        )
    say(f"{path} has not run on this kind of GPU yet. Checking that it predicts what torch does.")
    pictures = choose_pictures(None, RunFolder(source))
    verify(runtime, TorchRuntime(detector, torch.device("cpu")), pictures, record.precision)
    # If the folder is read-only or being written to, the next process verifies again.
    with suppress(OSError, UserError), sole_writer(path.parent):
        if (latest := EngineRecord.read(path)).sha256 == record.sha256:
            latest.model_copy(update={"verified_on": tuple(sorted({*latest.verified_on, gpu}))}).write(path)
