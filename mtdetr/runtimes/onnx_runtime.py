"""Runs an exported detector in ONNX Runtime, on the device asked for or not at all."""

import os
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mtdetr.errors import UserError
from mtdetr.model.card import METADATA_KEY, ModelCard
from mtdetr.runtimes.memory import Outputs, within_memory
from mtdetr.text import one_line

INPUT = "images"
OUTPUTS = ("boxes", "probs", "embedding")

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
HEAVY_OPS = frozenset({"Conv", "ConvTranspose", "FusedConv", "FusedMatMul", "Gemm", "GridSample", "MatMul"})
"""Those that must be on the GPU. Arithmetic on shapes belongs on the CPU, so that can't be ruled out as a whole."""
FATAL_ONLY = 4
OUT_OF_MEMORY = re.compile(r"Failed to allocate memory|smaller than requested bytes|out of memory|ALLOC(ATION)?_FAILED")
"""It has no error class. These are the words of ONNX Runtime's arena, of CUDA, and of cuBLAS and cuDNN."""
CUDA_ADVICE = "Install onnxruntime-gpu for torch's CUDA version, or use --runtime torch or --device cpu."


class OnnxRuntime:
    name = "onnx"

    def __init__(self, path: Path, device: torch.device, contents: bytes | None = None) -> None:
        """With `contents`, the model need not be on disk, and `path` only names it in messages."""
        self.device = device
        self._place = torch.device(device.type, device.index or 0)  # the session's, whichever is the current GPU
        self._path = path
        self._session = open_session(path, device, contents)
        metadata = self._session.get_modelmeta().custom_metadata_map
        if METADATA_KEY not in metadata:
            raise UserError(f"{path} was not written by mtdetr. Name a file made by `mtdetr export`.")
        self.card = ModelCard.from_metadata(metadata, path)
        inputs = [value.name for value in self._session.get_inputs()]
        if inputs != [INPUT] or not {value.name for value in self._session.get_outputs()} >= set(OUTPUTS):
            raise UserError(f"The inputs or outputs of {path} have been changed. Run `mtdetr export` again.")

    def __call__(self, images: Tensor) -> Outputs:
        return within_memory(self._predict, images)

    def _predict(self, images: Tensor) -> Outputs:
        pixels = images.to(self._place, torch.uint8).contiguous()
        if pixels.is_cuda:  # ONNX Runtime reads on a stream of its own
            torch.cuda.current_stream(self._place).synchronize()
        place = pixels.device.type, pixels.device.index or 0
        binding = self._session.io_binding()
        try:
            binding.bind_input(INPUT, *place, np.uint8, list(pixels.shape), pixels.data_ptr())
            for name in OUTPUTS:
                binding.bind_output(name, *place)
            self._session.run_with_iobinding(binding)
            boxes, probs, embedding = binding.copy_outputs_to_cpu()
        except Exception as error:  # ONNX Runtime's errors have no narrower base
            if OUT_OF_MEMORY.search(str(error)):
                raise torch.OutOfMemoryError from error
            raise UserError(
                f"ONNX Runtime can't run {self._path} on input {list(images.shape)}: {_reason(error)}\n"
                "Use the run with --runtime torch."
            ) from error
        return torch.from_numpy(boxes), torch.from_numpy(probs), torch.from_numpy(embedding)


def import_onnxruntime() -> ModuleType:
    # The call alone comes too late: the library starts its uploader as it loads, unless this variable is set.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def open_session(path: Path, device: torch.device, contents: bytes | None = None) -> Any:
    if contents is None and not path.is_file():
        raise UserError(f"{path} does not exist. Run `mtdetr export` to write an ONNX file.")
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_ONLY  # errors arrive as exceptions too
    options.intra_op_num_threads = torch.get_num_threads()
    # Between batches, the cores are needed to decode images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    provider: tuple[str, dict[str, Any]] = (CPU_PROVIDER, {})
    if device.type == "cuda":
        if CUDA_PROVIDER not in onnxruntime.get_available_providers():
            raise UserError(f"This ONNX Runtime was built without CUDA. {CUDA_ADVICE}")
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        # The file was verified in fp32, not TF32. A full search for convolutions would recur with every image shape.
        settings = {"device_id": device.index or 0, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
        provider = (CUDA_PROVIDER, settings)
    try:
        session = onnxruntime.InferenceSession(contents or path, options, [provider], enable_fallback=0)
    except Exception as error:  # ONNX Runtime's errors have no narrower base
        advice = "If the file is damaged, run `mtdetr export` again."
        if device.type == "cuda":
            advice = f"{CUDA_ADVICE} {advice}"
        raise UserError(f"ONNX Runtime can't open {path} on {device}: {_reason(error)}\n{advice}") from None
    if device.type == "cuda":
        _refuse_cpu_fallback(session, path)
    return session


def _refuse_cpu_fallback(session: Any, path: Path) -> None:
    """ONNX Runtime only warns when CUDA's libraries don't load, and says nothing when a node has no CUDA kernel."""
    if CUDA_PROVIDER not in session.get_providers():
        raise UserError(f"ONNX Runtime could not start CUDA. {CUDA_ADVICE}")
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != CUDA_PROVIDER]
    if stranded := HEAVY_OPS & {node.op_type for part in parts for node in part.get_nodes()}:
        raise UserError(
            f"ONNX Runtime would run {', '.join(sorted(stranded))} in {path} on the CPU. "
            "Upgrade onnxruntime-gpu, or use --runtime torch."
        )


def _reason(error: Exception) -> str:
    """The end of the message: its start is a status code and a place in ONNX Runtime's source."""
    return one_line(str(error).rpartition(" : ")[2], end=True)
