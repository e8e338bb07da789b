"""A pass of a network as one launch, in place of hundreds that each need the interpreter's lock."""

from collections.abc import Callable

import torch
from torch import Tensor

from mtdetr.data.nvjpeg import DECODING
from mtdetr.runtimes.torch_runtime import Outputs

Network = Callable[[Tensor], Outputs]


class Recorder:
    """Its recordings share their memory: a replay overwrites the outputs of any earlier one."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._memory = torch.cuda.graph_pool_handle() if self._stream else None

    def record(self, network: Network, example: Tensor) -> Network:
        """For inputs of the example's shape. A CPU has nothing to record."""
        if self._stream is None:
            return network
        batch, graph = example.clone(), torch.cuda.CUDAGraph()
        # Compiling, and each library's set-up for this thread and stream, must be over before the recording begins.
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):
                network(batch)
        finally:
            self._stream.synchronize()
        with DECODING, torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            outputs = network(batch)

        def replay(images: Tensor) -> Outputs:
            batch.copy_(images)
            graph.replay()
            return outputs

        return replay
