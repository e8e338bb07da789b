"""A pass of a network as one launch, in place of hundreds that each need the interpreter's lock."""

from collections.abc import Callable

import torch
from torch import Tensor

from mtdetr.data.nvjpeg import DECODING
from mtdetr.runtimes.torch_runtime import Outputs

Network = Callable[[Tensor], Outputs]


class Recorder:
    """Its recordings share their memory: a replay overwrites the outputs of any earlier one. So use one stream."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._memory = torch.cuda.graph_pool_handle() if self._stream else None
        # Dropping one frees the cuBLAS workspace that the others use too (pytorch/pytorch#193402).
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def record(self, network: Network, example: Tensor) -> Network:
        """For inputs of the example's shape. A CPU has nothing to record."""
        if self._stream is None:
            return network
        with torch.inference_mode(False):  # or only a caller in that mode could write to it
            batch = example.clone()
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        self._stream.wait_stream(torch.cuda.current_stream())
        # Around the recording as well, because one that fails leaves its stream as the thread's current one.
        with torch.cuda.stream(self._stream):
            try:
                network(batch)  # Compiling, and each library's set-up for this thread and stream, can't be recorded.
            finally:
                self._stream.synchronize()
            with DECODING, torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
                outputs = network(batch)

        def replay(images: Tensor) -> Outputs:
            batch.copy_(images)
            graph.replay()
            return outputs

        return replay
