"""Deformable attention alone. The peers get their sampling locations ready-made, and mtdetr works them out."""

from functools import partial
from statistics import median
from time import perf_counter

import torch
from peer import HAS_DEFORMOPS
from rows import Row
from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

from mtdetr.config import ModelConfig
from mtdetr.model.layout import Layout
from mtdetr.model.transformer import DeformableAttention
from mtdetr.ops import deformable_attention

LEVELS, TINY_LEVELS = [(100, 167), (50, 84), (25, 42), (13, 21)], [(12, 20), (6, 10), (3, 5), (2, 3)]
HEADS, CHANNELS, POINTS, QUERIES, NOISE_IN_CELLS = 8, 32, 4, 300, 2
TOLERANCES = {torch.float16: 0.03, torch.float32: 0.01}
"""Of a norm. Rounding moves a few samples across a pixel's centre, where the offsets' gradient jumps."""
QUEUEING_CYCLES = 5_000_000


def microseconds(work, device, tiny):
    """The median. A GPU is kept busy while the work is queued, so that Python's share is not counted."""
    times = []
    for _ in range(1 + (1 if tiny else 30 if device.type == "cuda" else 3)):
        if device.type == "cuda":
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(QUEUEING_CYCLES)
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(1e3 * start.elapsed_time(end))
        else:
            started = perf_counter()
            work()
            times.append(1e6 * (perf_counter() - started))
    return median(times[1:])


def contenders(shapes, batch, encoder, dtype, device):
    """For each name, the function and its inputs; and the factor from our offsets to their locations."""
    torch.manual_seed(0)
    layout = Layout.of([torch.empty(1, 1, *shape) for shape in shapes], None)
    centres = layout.centres if encoder else torch.rand(1, QUERIES, 2)
    references = layout.references(centres + 1e-3 * torch.randn(batch, *centres.shape[1:]), POINTS).to(device)
    queries = references.shape[1]
    rays = DeformableAttention(ModelConfig()).offsets.bias.detach().view(HEADS, len(shapes), POINTS, 2)
    offsets = (rays + NOISE_IN_CELLS * torch.randn(batch, queries, *rays.shape)).to(device, dtype)
    value = torch.randn(batch, len(layout.level_of), HEADS, CHANNELS).to(device, dtype)
    logits = torch.randn(batch, queries, HEADS, len(shapes) * POINTS).to(device, dtype)
    origins, scales = references[:, :, None, :, None].split(2, -1)
    locations = origins + offsets * scales
    sizes = torch.tensor(shapes, device=device)
    starts = sizes.prod(1).cumsum(0) - sizes.prod(1)

    def grid_sample(value, locations, logits):
        weights = logits.softmax(-1).unflatten(-1, (len(shapes), POINTS))
        return MultiScaleDeformableAttention()(value, sizes, shapes, starts, locations, weights, 64)

    found = {
        "mtdetr": (partial(deformable_attention, references=references, shapes=shapes), (value, offsets, logits)),
        "transformers as shipped, fp32": (grid_sample, (value.float(), locations, logits.float())),
    }
    if HAS_DEFORMOPS:
        from deformops.registry import msda

        def with_deformops(value, locations, logits):
            return msda(value, sizes, starts, locations, logits, method="softmax")

        narrow = torch.bfloat16 if device.type == "cuda" else torch.float32
        found["deformops"] = with_deformops, tuple(tensor.to(narrow) for tensor in (value, locations, logits))
    return found, scales


def measure(encoder, device, tiny):
    """Forward and backward times by name, and how far our output and gradients are from `transformers`'."""
    gpu_like = device.type == "cuda" or tiny
    dtype = torch.float16 if gpu_like else torch.float32
    found, scales = contenders(TINY_LEVELS if tiny else LEVELS, 4 if gpu_like else 1, encoder, dtype, device)
    forward, backward, results = {}, {}, []
    for name, (function, tensors) in found.items():
        with torch.no_grad():
            forward[name] = microseconds(partial(function, *tensors), device, tiny)
        inputs = [tensor.detach().requires_grad_() for tensor in tensors]
        output = function(*inputs)
        gradient = torch.arange(output.numel(), device=device).sin().view_as(output).to(output.dtype)
        differentiate = partial(torch.autograd.grad, output, inputs, gradient, retain_graph=True)
        backward[name] = microseconds(differentiate, device, tiny)
        results.append([tensor.detach().float() for tensor in (output, *differentiate())])
    ours, theirs = results[:2]
    theirs[2] *= scales
    difference = torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, theirs, strict=True)]).max().item()
    if not difference <= TOLERANCES[dtype]:
        raise AssertionError(f"deformable attention differs from transformers' by {difference:.2g} of its norm")
    return forward, backward, difference


def rows(device, tiny, scratch):
    def row(work, times, difference, must, goal, recorded):
        ours = times.pop("mtdetr")
        if device.type == "cpu" or tiny:
            return Row(work, "us", ours, times, False, None, None, difference)
        # The best peers here need a CUDA toolkit to install.
        times |= recorded if "H100" in torch.cuda.get_device_name(device) else {}
        return Row(work, "us", ours, times, False, must, goal, difference)

    forward, backward, difference = measure(True, device, tiny)
    yield row("Op forward, encoder shape", forward, difference, 1.6, 2, {"FlashDeformAttn, from another run": 342})
    yield row("Op backward, encoder shape", backward, difference, 2, 3, {})
    forward, backward, difference = measure(False, device, tiny)
    both = {name: forward[name] + backward[name] for name in forward}
    recorded = {"Deformable DETR's kernel, from another run": 167}
    yield row("Op forward and backward, decoder shape", both, difference, 1, 2, recorded)
