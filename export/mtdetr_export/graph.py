"""Traces a detector into one self-contained ONNX model."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import torch

from mtdetr.errors import UserError
from mtdetr.model.detector import Detector, Inference
from mtdetr.runtimes.onnx_runtime import INPUT, OUTPUTS
from mtdetr.text import first_line
from mtdetr_export.attention import attention_function, attention_node

OPSET = 18
"""The first that has all we need, with LayerNorm as one op; later ones have fewer CUDA kernels in ONNX Runtime."""

# Tracing takes a size of 1 for a constant, so the example has none: not in the batch, nor on the coarsest level.
TRACED_BATCH = 2
TRACED_HEIGHT, TRACED_WIDTH = 1152, 1408


def onnx_graph(detector: Detector) -> onnx.ModelProto:
    """`Inference`, with the card as metadata. The batch is dynamic, and so are the sides of non-square images."""
    card = detector.card
    if sum(tensor.nbytes for tensor in detector.state_dict().values()) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise UserError("One ONNX file holds 2 GB of weights, and this model has more. Use it with --runtime torch.")
    axes, height, width = {0: "batch", 2: "height", 3: "width"}, TRACED_HEIGHT, TRACED_WIDTH
    if card.image.max_size is None:
        axes, height, width = {0: "batch"}, card.image.size, card.image.size
    try:
        with _quietly(), torch.no_grad():
            program = torch.onnx.export(
                Inference(detector).eval(),
                (torch.zeros(TRACED_BATCH, 3, height, width, dtype=torch.uint8),),
                input_names=[INPUT],
                output_names=OUTPUTS,
                dynamic_shapes=(axes,),
                opset_version=OPSET,
                custom_translation_table={torch.ops.mtdetr.deformable_attention.default: attention_node},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = first_line(error.__cause__ or error)
        raise UserError(
            f"torch can't write this {card.model.backbone} model as ONNX: {reason}\n"
            "Use it with --runtime torch, or train with another model.backbone."
        ) from error
    assert program is not None
    model = program.model_proto
    _drop_tracing_notes(model.graph)
    _cast_first(model.graph)
    # Added last, because the exporter would inline it.
    model.functions.append(attention_function(card.model.levels))
    onnx.helper.set_model_props(model, card.to_metadata())
    return model


def _drop_tracing_notes(graph: onnx.GraphProto) -> None:
    """They hold stack traces, and with those the paths of this machine."""
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")


def _cast_first(graph: onnx.GraphProto) -> None:
    """TensorRT lets nothing but a cast read a uint8 input, so sizes are taken from the cast's result."""
    readers = [node for node in graph.node if INPUT in node.input]
    cast = next(node for node in readers if node.op_type == "Cast")
    for node in readers:
        if node.op_type == "Shape":
            node.input[0] = cast.output[0]
    graph.node.sort(key=lambda node: INPUT not in node.input)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns about its own internals, which a user can do nothing about. Verification judges the result."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
