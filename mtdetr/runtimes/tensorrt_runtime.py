"""Runs a TensorRT engine on torch's buffers and one of its streams."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mtdetr.errors import UserError
from mtdetr.model.card import ModelCard
from mtdetr.runtimes.lanes import GPU_LANES
from mtdetr.runtimes.memory import Outputs
from mtdetr.runtimes.onnx_runtime import INPUT, OUTPUTS
from mtdetr.runtimes.tensorrt_library import Library

MAX_CONTEXTS = 128
"""More than the input sizes of the `paper` preset."""
TOO_LITTLE_MEMORY = "The GPU has too little free memory for the engine. Free some, or export with a lower --batch-size."


class EngineError(UserError):
    """TensorRT can't load or run an engine."""


class TensorRTRuntime:
    """An engine with a plugin loses GPU memory whenever a context's input shape changes (NVIDIA/TensorRT#4849).

    So every batch is padded to one size, and each image size has a context of its own. They share their scratch memory.
    """

    name = "tensorrt"
    lanes = GPU_LANES

    def __init__(self, library: Library, plan: bytes, card: ModelCard, device: torch.device) -> None:
        self.card, self._library = card, library
        self._lock = threading.Lock()
        self._contexts: dict[torch.Size | None, Any] = {}
        # On the default stream, TensorRT adds synchronisations of its own.
        self._stream = torch.cuda.Stream(device)
        self.device = self._stream.device  # with its index, since another thread has another current GPU
        with torch.cuda.device(device), torch.cuda.stream(self._stream):
            library.forget_errors()
            self._runtime = library.api.Runtime(library.logger)
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            self._check(self._engine is not None, "load the engine")
            self.batch_size: int = self._engine.get_tensor_shape(INPUT)[0]
            self._scratch: Tensor | None = None
            if library.has_plugins and card.image.max_size is not None:
                try:
                    self._scratch = torch.empty(self._engine.device_memory_size_v2, dtype=torch.uint8, device=device)
                except torch.OutOfMemoryError:
                    raise EngineError(TOO_LITTLE_MEMORY) from None
            else:
                self._contexts[None] = self._new_context()

    def __call__(self, images: Tensor) -> Outputs:
        self._stream.wait_stream(torch.cuda.current_stream(self.device))  # which may still be stacking the images
        with self._lock, torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            try:
                return in_whole_batches(self._execute, images, self.batch_size, self.device)
            except torch.OutOfMemoryError:  # Fewer images would take as much.
                raise EngineError(TOO_LITTLE_MEMORY) from None

    def _execute(self, images: Tensor) -> list[Tensor]:
        self._library.forget_errors()
        context = self._context(images.shape)
        outputs = [images.new_empty(tuple(context.get_tensor_shape(name)), dtype=torch.float32) for name in OUTPUTS]
        for name, tensor in zip((INPUT, *OUTPUTS), (images, *outputs), strict=True):
            self._check(context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
        self._check(context.execute_async_v3(self._stream.cuda_stream), "run the engine")
        return [output.cpu() for output in outputs]  # these copies wait for the stream

    def _context(self, shape: torch.Size) -> Any:
        own = self._scratch is not None and (shape in self._contexts or len(self._contexts) < MAX_CONTEXTS)
        key = shape if own else None
        if key not in self._contexts:
            self._contexts[key] = self._new_context()
        context = self._contexts[key]
        if tuple(context.get_tensor_shape(INPUT)) != shape:
            self._check(context.set_input_shape(INPUT, tuple(shape)), f"take input {list(shape)}")
        return context

    def _new_context(self) -> Any:
        api = self._library.api
        if self._scratch is None:
            context = self._engine.create_execution_context(api.ExecutionContextAllocationStrategy.STATIC)
        elif context := self._engine.create_execution_context(api.ExecutionContextAllocationStrategy.USER_MANAGED):
            context.set_device_memory(self._scratch.data_ptr(), self._scratch.numel())
        self._check(context is not None, "start the engine")
        return context

    def _check(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise EngineError(f"{self._library} can't {action}: {self._library.reason()}")


def in_whole_batches(
    execute: Callable[[Tensor], list[Tensor]], images: Tensor, batch_size: int, device: torch.device
) -> Outputs:
    """Gives `execute` exactly `batch_size` contiguous images at a time. Black ones fill up the last batch."""
    outputs = []
    for part in images.split(batch_size):
        # Even a full part is copied, because it may not start at an address that TensorRT accepts.
        batch = torch.zeros(batch_size, *part.shape[1:], dtype=torch.uint8, device=device)
        batch[: len(part)] = part
        outputs.append(execute(batch))
    boxes, probs, embedding = (torch.cat(parts)[: len(images)] for parts in zip(*outputs, strict=True))
    return boxes, probs, embedding
