from pathlib import Path

import onnx
import pytest
import torch

import mtdetr
from mtdetr.model.card import ModelCard
from mtdetr.ops import twin
from mtdetr.runtimes.onnx_runtime import OnnxRuntime, import_onnxruntime
from mtdetr.runtimes.parity import compare
from mtdetr.runtimes.torch_runtime import TorchRuntime
from mtdetr_export import attention
from mtdetr_export.graph import OPSET
from tests.export.exported import CPU, exported_run, graph, graph_bytes, pixels
from tests.tiny import VARIANTS, tiny_detector

SQUARES = [(1, 96, 96), (3, 96, 96), (9, 96, 96)]
ANY_SHAPE = [(1, 96, 128), (3, 160, 96), (1, 32, 1344), (2, 1344, 32), (5, 75, 131), (1, 32, 64)]


@pytest.mark.parametrize("variant", VARIANTS)
def test_any_batch_and_shape_gives_what_torch_gives(variant, tmp_path):
    exported = OnnxRuntime(exported_run(tmp_path, variant).onnx, CPU)
    reference = TorchRuntime(tiny_detector(variant), CPU)
    for shape in SQUARES if variant == "vit" else ANY_SHAPE:
        assert max(compare(exported, reference, pixels(*shape))) < 1e-4, shape


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_attention_is_one_node_and_the_rest_is_standard(variant):
    model, config = graph(variant), tiny_detector(variant).card.model
    onnx.checker.check_model(model, full_check=True)
    custom = [(node.domain, node.op_type) for node in model.graph.node if node.domain]
    assert custom == [("mtdetr", "DeformableAttention")] * (config.encoder_layers + config.decoder_layers)
    assert [node.op_type for node in model.graph.node if "images" in node.input] == ["Cast"]  # TensorRT's rule
    (function,) = model.functions
    assert {node.domain for node in function.node} == {""}


@pytest.mark.parametrize(("variant", "sides"), [("vit", [96, 96]), ("plain", ["height", "width"])])
def test_the_file_describes_itself(variant, sides):
    model = graph(variant)
    (images,) = model.graph.input
    assert (images.name, images.type.tensor_type.elem_type) == ("images", onnx.TensorProto.UINT8)
    assert [axis.dim_param or axis.dim_value for axis in images.type.tensor_type.shape.dim] == ["batch", 3, *sides]
    assert [output.name for output in model.graph.output] == ["boxes", "probs", "embedding"]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert ModelCard.from_metadata(metadata, Path("model.onnx")) == tiny_detector(variant).card


@pytest.mark.parametrize("variant", VARIANTS)
def test_nothing_of_this_machine_is_left_in_the_file(variant):
    for trace in (str(Path(mtdetr.__file__).parent), "site-packages", "stack_trace"):
        assert graph_bytes(variant).count(trace.encode()) == 0


@pytest.mark.parametrize("shapes", [[(3, 5)], [(7, 4), (1, 6), (2, 1), (1, 1)]])
def test_the_function_is_the_twin_inside_and_outside_the_maps(shapes):
    torch.manual_seed(0)
    batch, queries, heads, levels, points = 2, 11, 3, len(shapes), 5
    tensors = [
        torch.randn(batch, sum(height * width for height, width in shapes), heads, 6),
        torch.randn(batch, queries, heads, levels, points, 2),
        torch.randn(batch, queries, heads, levels * points),
        torch.rand(batch, queries, levels, 4),
    ]
    model = onnx.parser.parse_model(
        f"""
        <ir_version: 10, opset_import: ["": {OPSET}, "mtdetr": 1]>
        alone (float[?,?,?,?] value, float[?,?,?,?,?,?] offsets, float[?,?,?,?] logits, float[?,?,?,?] references,
               int64[?] shapes) => (float[?,?,?] output) {{
            output = mtdetr.DeformableAttention (value, offsets, logits, references, shapes)
        }}
        """
    )
    model.functions.append(attention.attention_function(levels))
    session = import_onnxruntime().InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    inputs = [tensor.numpy() for tensor in (*tensors, torch.tensor(shapes).flatten())]
    (output,) = session.run(None, dict(zip(attention.INPUTS, inputs, strict=True)))
    torch.testing.assert_close(torch.from_numpy(output), twin.deformable_attention(*tensors, shapes))
