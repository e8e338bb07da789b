"""`pseudolabel` on a GPU, from JPEG files to Parquet, once it has compiled. The peers run their model alone."""

from functools import partial
from itertools import cycle, islice
from time import perf_counter
from unittest.mock import patch

import torch
from peer import HAS_DEFORMOPS, save_random_model, use_deformops
from PIL import Image
from rows import Row
from workloads import disagreement, label, load_peer, save_preset, write_photos

from mtdetr.model.sources import read_detector
from mtdetr.runtimes import model as models
from mtdetr.runtimes.gpu_runtime import PASSES_BEFORE_COMPILING, GpuRuntime
from mtdetr.runtimes.torch_runtime import TorchRuntime

PEER_BATCH = 8
TINY_VIT = {"model.backbone": "test_vit", "model.features": (1, 2), "model.decoder_layers": 1, "image.size": 96}


def in_steady_state(source, paths, device):
    """What `mtdetr.load` gives on a GPU, as it is some minutes into a long job."""
    model = models.Model(GpuRuntime(read_detector(source), device, torch.float16))
    started = perf_counter()
    model.expect(10**9)
    for _ in model.stream(islice(cycle(paths), (PASSES_BEFORE_COMPILING + 2) * model.choose_batch_size())):
        pass
    note = f"{perf_counter() - started:.0f} s to warm up and compile; compiled: {model.runtime.compiled_shapes}"
    return *label(model, paths), note


@torch.no_grad()
def alone(model, pixels, passes):
    """Images a second, and each image's output."""
    backend = torch.get_device_module(pixels.device)
    for count in (2, passes):  # The first round warms up.
        backend.synchronize()
        started = perf_counter()
        for _ in range(count):
            output = model(pixel_values=pixels)
        backend.synchronize()
    rate = passes * len(pixels) / (perf_counter() - started)
    return rate, list(zip(output.pred_boxes.float(), output.logits.float(), strict=True))


def paper_row(device, tiny, scratch):
    folder = save_random_model(scratch / "model", tiny)
    paths = write_photos(scratch / "wide", 16 if tiny else 6000, (120, 72) if tiny else (1000, 600))
    ours, results, note = in_steady_state(folder, paths, device)

    model, processor = load_peer(folder)
    pixels = processor([Image.open(path) for path in paths[:PEER_BATCH]], return_tensors="pt").pixel_values.to(device)
    peers = {}
    peers["transformers as shipped"], outputs = alone(model.to(device), pixels, 1 if tiny else 5)
    narrow = {"dtype": torch.float16, "memory_format": torch.channels_last}
    best = torch.compile((use_deformops(model) if HAS_DEFORMOPS else model).to(**narrow))
    name = f"transformers in fp16, channels-last, {'deformops, ' * HAS_DEFORMOPS}compiled"
    peers[name], _ = alone(best, pixels.to(**narrow), 1 if tiny else 40)
    targets = (None, None) if tiny else (1.3, 2)
    return Row(
        "pseudolabel, paper model", "img/s", ours, peers, True, *targets, disagreement(results, outputs, 0.02), note
    )


def default_row(device, tiny, scratch):
    file = save_preset("default", scratch / "default.safetensors", TINY_VIT if tiny else None)
    paths = write_photos(scratch / "vga", 16 if tiny else 30_000, (640, 480))
    ours, results, note = in_steady_state(file, paths, device)
    # An untrained two-stage model's queries are all near ties, so only the embeddings can be compared.
    expected = models.Model(TorchRuntime(read_detector(file), device, torch.float32)).predict(paths[: len(results)])
    difference = max(abs(a.embedding - b.embedding).max() for a, b in zip(results, expected, strict=True))
    if not difference <= 0.01:
        raise AssertionError(f"the embeddings are {difference:.2g} from those in fp32")
    targets = (None, None) if tiny else (2000, 4000)
    return Row("pseudolabel, default preset, 640x480", "img/s", ours, {}, True, *targets, difference, note)


def rows(device, tiny, scratch):
    for row in (paper_row, default_row):
        if tiny:
            stand_ins = {"IMAGES_WORTH_GPU_DECODING": 1, "MAX_BATCH": 4, "has_jpeg_engine": lambda device: True}
            tracing_only = partial(torch.compile, backend="aot_eager")  # Making machine code would take minutes.
            with patch.multiple(models, **stand_ins), patch.object(torch, "compile", tracing_only):
                found = row(device, tiny, scratch)
        else:
            found = row(device, tiny, scratch)
        yield found
