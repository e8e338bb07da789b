"""A pass of a network as one launch, in place of hundreds that each need the interpreter's lock."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from mtdetr.data.nvjpeg import DECODING

Returned = TypeVar("Returned")


class Recording(NamedTuple, Generic[Returned]):
    first: Returned
    """What the function gave for the examples."""
    replay: Callable[..., Returned]
    """For arguments that differ from the examples only in what their tensors hold."""


class Recorder:
    """Its recordings share their memory: a replay overwrites the outputs of any earlier one. So use one stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._memory = torch.cuda.graph_pool_handle() if self._stream else None
        # Dropping one frees the cuBLAS workspace that the others use too (pytorch/pytorch#193402).
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def record(self, function: Callable[..., Returned], *examples: Any) -> Recording[Returned]:
        """The GPU does the work of one call. Tensors may be nested in tuples and lists. A CPU has nothing to record."""
        if self._stream is None:
            return Recording(function(*examples), function)
        with torch.inference_mode(False):  # or only a caller in that mode could write to them
            inputs = tree_map_only(Tensor, Tensor.clone, examples)
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        # Around the recording as well, because one that fails leaves its stream as the thread's current one.
        with torch.cuda.stream(self._stream):
            try:
                # Compiling, and each library's set-up for this thread and stream, can't be recorded.
                first = function(*inputs)
            finally:
                self._stream.synchronize()
            with DECODING, torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
                outputs = function(*inputs)

        def replay(*arguments: Any) -> Returned:
            for kept, given in zip(tree_leaves(inputs), tree_leaves(arguments), strict=True):
                if isinstance(kept, Tensor):
                    kept.copy_(given)
            graph.replay()
            return outputs

        return Recording(first, replay)
