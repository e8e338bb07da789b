"""Tiny runs and their ONNX graphs. Tracing takes seconds, so each variant is traced once for all tests."""

from functools import cache

import onnx
import torch

from mtdetr.model.weights import save_detector
from mtdetr.runs import RunFolder
from mtdetr_export.graph import onnx_graph
from tests.tiny import tiny_detector

CPU = torch.device("cpu")


@cache
def graph_bytes(variant):
    return onnx_graph(tiny_detector(variant)).SerializeToString()


def graph(variant="vit"):
    return onnx.load_from_string(graph_bytes(variant))


def misaligned(model):
    """A classic fault, which moves samples by less than half a cell."""
    for node in model.functions[0].node:
        for attribute in node.attribute:
            if attribute.name == "align_corners":
                attribute.i = 1
    return model


def trained_run(folder, variant="vit"):
    run = RunFolder(folder)
    save_detector(tiny_detector(variant), run.teacher)
    run.record.write_text("{}")
    return run


def exported_run(folder, variant="vit"):
    run = trained_run(folder, variant)
    run.onnx.parent.mkdir()
    run.onnx.write_bytes(graph_bytes(variant))
    return run


def pixels(batch, height, width):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(0, 256, (batch, 3, height, width), generator=generator, dtype=torch.uint8)
