import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from mtdetr.runtimes.onnx_runtime import OnnxRuntime
from mtdetr.runtimes.parity import TOLERANCES, compare
from mtdetr.runtimes.torch_runtime import TorchRuntime
from mtdetr_export.half import PRODUCTS, in_half_precision, with_every_rounding
from tests.export.exported import CPU, graph, pixels
from tests.tiny import VARIANTS, tiny_detector


def opened(model, folder):
    onnx.save(model, folder / "model.onnx")
    return OnnxRuntime(folder / "model.onnx", CPU)


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_is_close_to_torch_also_with_every_rounding(variant, tmp_path):
    half, reference = in_half_precision(graph(variant)), TorchRuntime(tiny_detector(variant), CPU)
    onnx.checker.check_model(half, full_check=True)
    for model in (half, with_every_rounding(half)):
        runtime = opened(model, tmp_path)
        for shape in [(3, 96, 96)] if variant == "vit" else [(3, 96, 128), (1, 160, 64)]:
            found = compare(runtime, reference, pixels(*shape), "fp16")
            assert found.within(TOLERANCES["fp16"]) and found.embedding > 1e-6


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_body_is_fp16_and_coordinates_softmax_and_norms_are_not(variant):
    full = graph(variant)
    half = in_half_precision(full)
    values = onnx.shape_inference.infer_shapes(half, strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*values.value_info, *values.output)}
    types |= {tensor.name: tensor.data_type for tensor in values.initializer}
    halved = {node.op_type for node in values.node if types[node.output[0]] == TensorProto.FLOAT16}
    assert halved >= {"Conv", "MatMul", "DeformableAttention"}
    delicate = {"Softmax", "LayerNormalization", "InstanceNormalization", "Sigmoid", "Log", "Sin", "Cos", "TopK"}
    assert not halved & (delicate | {"ReduceMean", "ReduceL2", "ReduceMax", "Clip"})
    assert {types[node.input[3]] for node in values.node if node.domain} == {TensorProto.FLOAT}
    assert {types[output.name] for output in values.output} == {TensorProto.FLOAT}
    # The heads' last layers: 3 classes, and 4 numbers of a box.
    widths = {tensor.name: tensor.dims[-1] for tensor in values.initializer if len(tensor.dims) == 2}
    heads = [node for node in values.node if node.op_type in PRODUCTS and widths.get(node.input[1]) in (3, 4)]
    assert heads and {types[node.output[0]] for node in heads} == {TensorProto.FLOAT}
    assert weight_bytes(half) < 0.55 * weight_bytes(full)


def weight_bytes(model):
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer)


def with_first_weight_times(factor):
    model = graph()
    name = next(node.input[1] for node in model.graph.node if node.op_type == "Conv")
    (weight,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(factor), name))
    return model


def test_an_overflow_shows_on_a_cpu(tmp_path):
    model = with_first_weight_times(1e5)
    assert opened(model, tmp_path)(pixels(1, 96, 96))[2].isfinite().all()
    assert not opened(with_every_rounding(in_half_precision(model)), tmp_path)(pixels(1, 96, 96))[2].isfinite().any()


def test_a_weight_too_large_for_fp16_stays_in_fp32(tmp_path):
    model = with_every_rounding(in_half_precision(with_first_weight_times(1e7)))
    assert opened(model, tmp_path)(pixels(1, 96, 96))[2].isfinite().all()
