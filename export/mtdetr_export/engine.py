"""Builds a TensorRT engine from an ONNX graph."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import onnx
import platformdirs
import torch

from mtdetr.config import ImageConfig
from mtdetr.console import working
from mtdetr.data.resizing import input_size
from mtdetr.errors import UserError
from mtdetr.files import write_bytes
from mtdetr.interrupts import stop_requests
from mtdetr.ops.arguments import Variant
from mtdetr.runtimes.tensorrt_library import Library
from mtdetr.text import one_line
from mtdetr_export import attention, plugin

MAX_DEFAULT_BATCH = 8
"""An engine computes its whole batch however few images it gets. A busy server can keep one of this size full."""
PIXELS_PER_BATCH = 4 * 1344 * 1344
COMMON_PHOTO = (640, 480)

_logger = logging.getLogger(__name__)


def input_sides(image: ImageConfig) -> list[tuple[int, int]]:
    """The smallest, the commonest and the largest height and width that resizing gives."""
    shortest, longest = sorted(input_size(10**6, 1, image))
    return [(shortest, shortest), input_size(*COMMON_PHOTO, image)[::-1], (longest, longest)]


def default_batch_size(image: ImageConfig) -> int:
    height, width = input_sides(image)[-1]
    return min(max(1, PIXELS_PER_BATCH // (height * width)), MAX_DEFAULT_BATCH)


def build_engine(
    library: Library,
    graph: onnx.ModelProto,
    variant: Variant,
    image: ImageConfig,
    batch_size: int,
    device: torch.device,
) -> bytes:
    """The serialised engine. Its number formats are those of the graph, whose attention is of this `variant`."""
    api: Any = library.api
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        builder = library.builder()
        network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = api.OnnxParser(network, library.logger)  # it owns the weights, and must outlive the build
        _parse(library, parser, network, graph, variant)

        config = builder.create_builder_config()
        config.clear_flag(api.BuilderFlag.TF32)  # what the graph keeps in fp32 needs all of its bits
        images = network.get_input(0)
        images.shape = (batch_size, *tuple(images.shape)[1:])
        if image.max_size is not None:
            profile = builder.create_optimization_profile()
            profile.set_shape(images.name, *((batch_size, 3, *sides) for sides in input_sides(image)))
            config.add_optimization_profile(profile)
        # TensorRT for RTX times nothing while it builds.
        timings = timing_cache(config, _timings_path(library, device)) if library.has_plugins else nullcontext()
        with timings, stop_requests() as stop, working("Building"):
            config.progress_monitor = _monitor(api, stop)
            library.forget_errors()
            plan = builder.build_serialized_network(network, config)
    if stop.is_set():
        raise KeyboardInterrupt
    if plan is None:
        raise UserError(
            f"{library} can't build the engine: {library.reason()}\n"
            "If memory ran out, lower --batch-size. Otherwise upgrade TensorRT, or use the ONNX file."
        )
    return bytes(plan)


def _parse(library: Library, parser: Any, network: Any, graph: onnx.ModelProto, variant: Variant) -> None:
    if library.has_plugins:
        plugin.register(library.api, variant)
        graph = plugin.with_plugin_nodes(graph, variant)
    if not parser.parse(graph.SerializeToString()):
        reason = one_line(parser.get_error(0).desc()) if parser.num_errors else library.reason()
        raise UserError(f"{library} can't read the model's graph: {reason}\nUpgrade TensorRT, or use the ONNX file.")
    if library.has_plugins:
        require_plugin_layers(library, network, sum(node.domain == attention.DOMAIN for node in graph.graph.node))


def require_plugin_layers(library: Library, network: Any, expected: int) -> None:
    layers = (network.get_layer(index) for index in range(network.num_layers))
    found = sum(layer.type == library.api.LayerType.PLUGIN_V3 for layer in layers)
    if found < expected:
        raise UserError(
            f"{library} made plugin layers of only {found} of the {expected} attention nodes.\n"
            "Upgrade TensorRT, or use the ONNX file."
        )


def _timings_path(library: Library, device: torch.device) -> Path:
    name = re.sub(r"[^\w.]+", "-", f"{library.version} {torch.cuda.get_device_name(device)}")
    return platformdirs.user_cache_path("mtdetr") / "tensorrt" / f"{name}.timings"


@contextmanager
def timing_cache(config: Any, path: Path) -> Iterator[None]:
    """Spares the next build the timing of the same layers. TensorRT takes a damaged cache for an empty one."""
    cache = config.create_timing_cache(path.read_bytes() if path.is_file() else b"")
    if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):
        config.set_timing_cache(cache := config.create_timing_cache(b""), ignore_mismatch=False)
    yield
    try:
        write_bytes(path, bytes(config.get_timing_cache().serialize()))
    except OSError as error:
        _logger.warning("TensorRT will time its kernels again in each build, because that can't be cached: %s", error)


def _monitor(api: Any, stop: threading.Event) -> Any:
    class Monitor(api.IProgressMonitor):
        """Only for stopping. TensorRT's steps are too uneven to tell the time left by."""

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            pass

        def step_complete(self, name: str, step: int) -> bool:
            return not stop.is_set()

        def phase_finish(self, name: str) -> None:
            pass

    return Monitor()
