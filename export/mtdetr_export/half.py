"""Rewrites an fp32 graph in mixed precision. The casts go into the graph, since TensorRT 11 has no flag for them.

Products run in fp16. Ops that only move or add numbers follow their inputs. All else stays in fp32: norms, softmax,
sums, sines, and whatever makes a coordinate or a score.
"""

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, numpy_helper

from mtdetr_export import attention

FLOAT, HALF = TensorProto.FLOAT, TensorProto.FLOAT16

PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
MOVES = {"Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
ARITHMETIC = {"Add", "Mul", "Div", "Erf", "AveragePool"}
FOLLOWERS = MOVES | ARITHMETIC | {"Relu", "MaxPool", "Shape"}
FEATURES = {"LayerNormalization", "InstanceNormalization", "ReduceMean", "GlobalAveragePool"}
"""Behind one of these lies the body of the network, not a head."""


def in_half_precision(full: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with the same input and the same fp32 outputs."""
    model = onnx.ModelProto()
    model.CopyFrom(full)
    exact = _heads(full.graph)
    values = _Values(model.graph)
    del model.graph.node[:]
    for original in full.graph.node:
        node = NodeProto()
        node.CopyFrom(original)
        floats = [index for index, name in enumerate(node.input) if name in values.types]
        attends = node.op_type == attention.NAME
        kind = HALF if attends else FLOAT if node.output[0] in exact else _precision(node, values)
        for index in floats:
            coordinates = attends and index >= len(attention.HALF_INPUTS)
            node.input[index] = values.as_type(node.input[index], FLOAT if coordinates else kind)
        values.types.update({name: kind for name in node.output if name in values.types})
        model.graph.node.append(node)
    values.finish()
    levels = sum(node.op_type == "GridSample" for node in model.functions.pop().node)
    model.functions.append(attention.attention_function(levels, half=True))
    return model


def with_every_rounding(half: onnx.ModelProto) -> onnx.ModelProto:
    """Computes on a CPU what a GPU makes of that graph.

    Having few fp16 kernels, ONNX Runtime's CPU provider runs whole chains of such ops in fp32. That hides their
    rounding and any overflow. Here each op runs in fp32 between casts of its own.
    """
    model = onnx.ModelProto()
    model.CopyFrom(half)
    halves = {value.name for value in half.graph.value_info if value.type.tensor_type.elem_type == HALF}
    del model.graph.node[:]
    for original in half.graph.node:
        node = NodeProto()
        node.CopyFrom(original)
        before, after = [], []
        if node.op_type in PRODUCTS | ARITHMETIC and node.output[0] in halves:
            for index, name in enumerate(original.input):
                node.input[index] = f"{original.output[0]}.input{index}"
                before.append(_cast(name, node.input[index], FLOAT))
            node.output[0] += ".unrounded"
            after.append(_cast(node.output[0], original.output[0], HALF))
        model.graph.node.extend([*before, node, *after])
    return model


def _cast(source: str, target: str, kind: int) -> NodeProto:
    return onnx.helper.make_node("Cast", [source], [target], f"cast.{target}", to=kind)


def _precision(node: NodeProto, values: "_Values") -> int:
    floats = [name for name in node.input if name in values.types]
    constants = [values.constants[name] for name in floats if name in values.constants]
    computed = {values.types[name] for name in floats if name not in values.constants}
    if node.op_type in PRODUCTS:
        return HALF if all(map(_fits, constants)) else FLOAT
    # A bias or a scale adapts to what it is applied to. A table, such as a position embedding, keeps its precision.
    adapting = all(_fits(array) and array.size == max(array.shape, default=1) for array in constants)
    return HALF if node.op_type in FOLLOWERS and computed == {HALF} and adapting else FLOAT


def _fits(array: np.ndarray) -> bool:
    largest, limits = float(np.abs(array).max(initial=0)), np.finfo(np.float16)
    return largest == 0 or float(limits.smallest_normal) <= largest <= float(limits.max)


def _heads(graph: onnx.GraphProto) -> set[str]:
    """The values on the way from the last product to an output, a ranking or a sampling position."""
    producers = {name: node for node in graph.node for name in node.output}
    waiting = [output.name for output in graph.output]
    waiting += [node.input[0] for node in graph.node if node.op_type == "TopK"]
    waiting += [node.input[attention.INPUTS.index("references")] for node in graph.node if node.domain]
    found: set[str] = set()
    while waiting:
        node = producers.get(waiting.pop())
        if node is not None and node.output[0] not in found and node.op_type != "Shape":
            found.add(node.output[0])
            waiting += [] if node.op_type in PRODUCTS | FEATURES else node.input
    return found


class _Values:
    """The type that each floating-point value of the graph has by now, and its copy in the other type."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._copies: set[str] = set()
        self.constants = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.data_type == FLOAT
        }
        described = [*graph.value_info, *graph.output]
        names = [value.name for value in described if value.type.tensor_type.elem_type == FLOAT]
        self.types: dict[str, int] = dict.fromkeys([*names, *self.constants], FLOAT)

    def as_type(self, name: str, kind: int) -> str:
        if self.types[name] == kind:
            return name
        copy = f"{name}.{'fp16' if kind == HALF else 'fp32'}"
        if copy not in self._copies:
            self._copies.add(copy)
            if name in self.constants:
                self._graph.initializer.append(numpy_helper.from_array(self.constants[name].astype(np.float16), copy))
            else:
                self._graph.node.append(_cast(name, copy, kind))
        return copy

    def finish(self) -> None:
        """Drops the fp32 weights that were replaced, and declares the new types."""
        used = {name for node in self._graph.node for name in node.input}
        unused = set(self.constants) - used
        for values in (self._graph.initializer, self._graph.value_info):
            for index in reversed(range(len(values))):
                if values[index].name in unused:
                    del values[index]
        for value in self._graph.value_info:
            if value.name in self.types:
                value.type.tensor_type.elem_type = self.types[value.name]
