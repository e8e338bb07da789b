"""Deformable attention in ONNX: one node, which a runtime can replace, defined by a function of standard ops."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx.defs import OpSchema
from onnxscript import opset18 as op
from onnxscript.values import Op, Opset

DOMAIN = "mtdetr"
DOMAIN_VERSION = 1
NAME = "DeformableAttention"
INPUTS = ("value", "offsets", "logits", "references", "shapes")
"""Those of `mtdetr.ops.deformable_attention`. `shapes` is int64 [2 * L]: each level's height and width."""
HALF_INPUTS = INPUTS[:3]

_NODE = Op(
    Opset(DOMAIN, DOMAIN_VERSION),
    NAME,
    OpSchema(
        NAME,
        DOMAIN,
        DOMAIN_VERSION,
        inputs=[
            OpSchema.FormalParameter(name, "tensor(int64)" if name == "shapes" else "tensor(float)") for name in INPUTS
        ],
        outputs=[OpSchema.FormalParameter("output", "tensor(float)")],
    ),
)


def attention_node(value: Any, offsets: Any, logits: Any, references: Any, shapes: Sequence[int]) -> Any:
    """The exporter's translation of the torch op. A size that depends on the image arrives as a scalar of the graph."""
    sizes: list[Any] = [
        op.Constant(value_ints=[size]) if isinstance(size, int) else op.Reshape(size, op.Constant(value_ints=[1]))
        for size in shapes
    ]
    return _NODE(value, offsets, logits, references, op.Concat(*sizes, axis=0))


def attention_function(levels: int, *, half: bool = False) -> onnx.FunctionProto:
    """The node's definition for any batch and map sizes.

    Queries are the innermost axis of the samples, so that weighting and summing them runs along long rows. One level
    is sampled at a time, which bounds the memory.

    With `half`, value, offsets, logits and the output are float16. The work is still done in float32: 16 bits can't
    tell the pixels of a large map apart, and GridSample takes one type for the map and the coordinates.
    """
    value, offsets, logits, output = (f"{name}32" if half else name for name in (*HALF_INPUTS, "output"))
    widening = "\n".join(f"{name}32 = Cast <to = {onnx.TensorProto.FLOAT}> ({name})" for name in HALF_INPUTS)
    narrowing = f"output = Cast <to = {onnx.TensorProto.FLOAT16}> (output32)"

    def per_level(name: str) -> str:
        return ", ".join(f"{name}{level}" for level in range(levels))

    sampling = "".join(
        f"""
        map_shape{level} = Concat <axis = 0> (keep_two, size{level})
        map{level} = Reshape (pixels{level}, map_shape{level})
        samples{level} = GridSample <mode = "bilinear", padding_mode = "zeros", align_corners = 0> (
            map{level}, grid{level})                                         # [B*H, C, P, Q]
        weighted{level} = Mul (samples{level}, weights{level})
        taken{level} = ReduceSum <keepdims = 0> (weighted{level}, axis_two)  # [B*H, C, Q]
        """
        for level in range(levels)
    )
    return onnx.parser.parse_function(
        f"""
        <domain: "{DOMAIN}", opset_import: ["": {op.version}]>
        {NAME} ({", ".join(INPUTS)}) => (output) {{
        {widening if half else ""}
        one = Constant <value_float = 1.0> ()
        two = Constant <value_float = 2.0> ()
        rest = Constant <value_ints = [-1]> ()
        axis_one = Constant <value_ints = [1]> ()
        axis_two = Constant <value_ints = [2]> ()
        keep_two = Constant <value_ints = [0, 0]> ()
        pairs = Constant <value_ints = [-1, 2]> ()
        head_and_point_axes = Constant <value_ints = [1, 3]> ()
        batch = Shape <end = 1> (value)
        channels = Shape <start = 3> (value)
        tokens = Shape <start = 1, end = 2> (value)
        queries = Shape <start = 1, end = 2> (offsets)
        samples = Shape <start = 3> (logits)

        {per_level("size")} = Split <num_outputs = {levels}> (shapes)
        sizes = Reshape (shapes, pairs)
        areas = ReduceProd <keepdims = 0> (sizes, axis_one)
        value_by_head = Transpose <perm = [0, 2, 3, 1]> ({value})
        pixels_shape = Concat <axis = 0> (rest, channels, tokens)
        pixels = Reshape (value_by_head, pixels_shape)                       # [B*H, C, S]
        {per_level("pixels")} = Split <axis = 2> (pixels, areas)

        references_by_level = Transpose <perm = [0, 2, 1, 3]> (references)
        frames = Unsqueeze (references_by_level, head_and_point_axes)        # [B, 1, L, 1, Q, 4]
        doubled = Mul (frames, two)                                          # GridSample spans a map with -1 to 1
        origins, units = Split <axis = 5, num_outputs = 2> (doubled)
        centred = Sub (origins, one)
        offsets_by_head = Transpose <perm = [0, 2, 3, 4, 1, 5]> ({offsets})  # [B, H, L, P, Q, 2]
        steps = Mul (offsets_by_head, units)
        locations = Add (centred, steps)
        grid_shape = Concat <axis = 0> (rest, samples, queries, axis_two)
        grid = Reshape (locations, grid_shape)                               # [B*H, L*P, Q, 2]
        {per_level("grid")} = Split <axis = 1, num_outputs = {levels}> (grid)

        shares = Softmax <axis = 3> ({logits})
        shares_by_head = Transpose <perm = [0, 2, 3, 1]> (shares)
        weights_shape = Concat <axis = 0> (rest, axis_one, samples, queries)
        weights = Reshape (shares_by_head, weights_shape)                    # [B*H, 1, L*P, Q]
        {per_level("weights")} = Split <axis = 2, num_outputs = {levels}> (weights)
        {sampling}
        taken = Sum ({per_level("taken")})
        joined_shape = Concat <axis = 0> (batch, rest, queries)
        joined = Reshape (taken, joined_shape)                               # [B, H*C, Q]
        {output} = Transpose <perm = [0, 2, 1]> (joined)
        {narrowing if half else ""}
        }}
        """
    )
