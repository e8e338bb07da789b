"""Keeps a GPU busy. A shape of batch that recurs becomes a CUDA graph, and is compiled if the job will repay that."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

import torch
from torch import Tensor

from mtdetr.console import say
from mtdetr.devices import own_stream, sent
from mtdetr.model.detector import Detector
from mtdetr.runtimes.cuda_graphs import Recorder
from mtdetr.runtimes.memory import Outputs
from mtdetr.runtimes.parity import TOLERANCES, MismatchError, difference
from mtdetr.runtimes.streamlined_runtime import StreamlinedRuntime
from mtdetr.runtimes.torch_runtime import Network
from mtdetr.text import first_line

PASSES_BEFORE_RECORDING, PASSES_BEFORE_COMPILING = 3, 8
MAX_RECORDED_SHAPES = 32
# Estimates, which decide only when to compile.
COMPILING_SECONDS = 60
SHARE_SAVED_BY_COMPILING = 0.35


@dataclass
class _Shape:
    """What is known of the batches of one shape."""

    passes: int = 0
    seconds: float = math.inf
    """Of the quickest pass."""
    replay: Network | None = None
    compiled: bool = False


class GpuRuntime(StreamlinedRuntime):
    """Any number of threads may call it. Only `Recorder` needs a GPU, so the tests run the rest on a CPU."""

    def __init__(self, detector: Detector, device: torch.device, dtype: torch.dtype | None = None) -> None:
        super().__init__(detector, device, dtype)
        self._place = detector.mean.device  # with its index, since another thread has another current GPU
        self._queueing = threading.Lock()
        # Passes share buffers, so they take turns on one stream. The next batch is copied on its caller's meanwhile.
        self._stream = own_stream(self._place)
        self._recorder = Recorder(self._place)
        self._shapes: defaultdict[torch.Size, _Shape] = defaultdict(_Shape)
        self._images_seen = self._images_ahead = 0
        self._may_record = self._may_compile = True

    def expect(self, images: int) -> None:
        self._images_ahead = images

    @property
    def compiled_shapes(self) -> list[torch.Size]:
        return [size for size, shape in self._shapes.items() if shape.compiled]

    def _predict(self, images: Tensor) -> Outputs:
        started, backend = monotonic(), torch.get_device_module(self._place)
        with torch.cuda.device(self._place.index if self._place.type == "cuda" else -1):
            images = sent(images, self._place).contiguous()
            callers_stream = backend.current_stream()
            with self._queueing, backend.stream(self._stream):
                self._stream.wait_stream(callers_stream)
                shape = self._shapes[images.shape]
                self._speed_up(shape, images)
                # Into pinned memory, and queued before another replay can overwrite them.
                copies = [output.to("cpu", non_blocking=True) for output in (shape.replay or self._forward)(images)]
                (copied := backend.Event()).record()
                shape.passes += 1
                self._images_seen += len(images)
                self._images_ahead -= len(images)
            copied.synchronize()
        shape.seconds = min(shape.seconds, monotonic() - started)
        boxes, probs, embedding = (copy.clone() for copy in copies)  # A result may live long, and must not stay pinned.
        return boxes, probs, embedding

    def _speed_up(self, shape: _Shape, images: Tensor) -> None:
        if shape.replay is None:
            has_room = sum(other.replay is not None for other in self._shapes.values()) < MAX_RECORDED_SHAPES
            if self._may_record and has_room and shape.passes >= PASSES_BEFORE_RECORDING:
                shape.replay = _attempt("CUDA graphs", lambda: self._recorder.record(self._forward, images).replay)
                if shape.replay is None:  # Plain passes may need the memory that the recordings hold.
                    self._may_record, self._recorder = False, Recorder(self._place)
                    self._shapes.clear()
        elif self._may_compile and not shape.compiled and self._repays_compiling(shape):
            say(f"Compiling the model for batches of {list(images.shape)}. A job this long repays the wait.")
            replay = _attempt("torch.compile", lambda: self._compile(images))
            self._may_compile = shape.compiled = replay is not None
            shape.replay = replay or shape.replay

    def _repays_compiling(self, shape: _Shape) -> bool:
        """If this shape stays as common as it has been."""
        seconds_ahead = self._images_ahead / self._images_seen * shape.passes * shape.seconds
        return shape.passes >= PASSES_BEFORE_COMPILING and seconds_ahead * SHARE_SAVED_BY_COMPILING > COMPILING_SECONDS

    def _compile(self, images: Tensor) -> Network:
        network = torch.compile(self._network, fullgraph=True, dynamic=False)
        with torch._dynamo.config.patch(recompile_limit=MAX_RECORDED_SHAPES):
            replay = self._recorder.record(lambda batch: self._forward(batch, network), images).replay
        found, expected = ([output.cpu().split(1) for output in way(images)] for way in (replay, self._forward))
        # A near tie can move one image's queries, and a fault moves every image's.
        pairs = zip(zip(*found, strict=True), zip(*expected, strict=True), strict=True)
        if 2 * sum(difference(*pair, "fp16").within(TOLERANCES["fp16"]) for pair in pairs) < len(images):
            raise MismatchError("The compiled model's predictions differ.")
        return replay


def _attempt(name: str, make: Callable[[], Network]) -> Network | None:
    """A job must not fail for want of memory or of a C compiler, when only its speed depends on them."""
    try:
        return make()
    except Exception as error:  # the compiler's errors have no narrower base
        say(f"Going on without {name}. {first_line(error)}")
        return None
