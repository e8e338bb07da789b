import re
import shutil

import onnx
import pytest
import torch

from mtdetr.ops import cuda_kernels
from mtdetr.ops.arguments import Variant
from mtdetr.settings import build_config
from mtdetr_export import attention, plugin
from mtdetr_export.half import in_half_precision
from tests.export.exported import graph
from tests.export.plugin_driver import BuiltPlugin, without_a_builder
from tests.ops.cases import assert_correct, make_case, unusual
from tests.ops.host import HostModule

if torch.version.cuda is None:
    pytest.skip("NVRTC comes with torch's CUDA builds", allow_module_level=True)

VARIANTS = [
    plugin.attention_variant(build_config({"preset": "default"}).model, "fp16"),
    plugin.attention_variant(build_config({"preset": "small"}).model, "fp32"),
    unusual(torch.float32),
]
each_variant = pytest.mark.parametrize("variant", VARIANTS, ids=plugin.plugin_name)


def inputs(case):
    return [*case.tensors, torch.tensor(case.flat_shapes, dtype=torch.int32, device=case.tensors[0].device)]


@pytest.fixture
def built(variant, monkeypatch, capfd):
    api = without_a_builder(monkeypatch)
    plugin.register(api, variant)
    assert capfd.readouterr().out == ""  # --json depends on it
    node = onnx.helper.make_node(attention.NAME, attention.INPUTS, ["output"], "one", domain=attention.DOMAIN)
    alone = onnx.helper.make_model(onnx.helper.make_graph([node], "alone", [], []))
    return BuiltPlugin(api, plugin.with_plugin_nodes(alone, variant).graph.node[-1], inputs(make_case(variant)))


def assembled(ptx, architecture):
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(1, [f"-arch=sm_{architecture}"])
    nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "plugin")
    nvjitlink.complete(linker)
    code = bytearray(nvjitlink.get_linked_cubin_size(linker))
    nvjitlink.get_linked_cubin(linker, code)
    nvjitlink.destroy(linker)
    return bytes(code)


def cases(variant):
    """A decoder's and an encoder's, with other batch and map sizes than the plugin was built on."""
    other_maps = ((2, 7), (3, 1), (1, 2), (4, 4), (1, 1))[: variant.levels]
    return [make_case(variant, batch=3, queries=1), make_case(variant, batch=1, queries=65, shapes=other_maps)]


@each_variant
def test_the_ptx_has_one_entry_point_and_assembles(built, variant):
    ((name, parameters),) = re.findall(r"\.entry (\w+)\((.*?)\)", built.ptx.decode(), re.DOTALL)
    assert name == built.kernel
    # The assembler refuses whatever is newer than this, so any driver from CUDA 12.0 on can compile it.
    assert re.findall(rb"\.version (\S+)", built.ptx) == [b"8.0"]
    assert re.findall(r"\.param \.[ub](\d+)", parameters) == ["64"] * 5 + ["32"] * 2 + ["64"]
    for architecture in (75, 80, 86, 89, 90, 100, 120) if variant == VARIANTS[0] else (75, 90):
        assert f".text.{name}\0".encode() in assembled(built.ptx, architecture)


@each_variant
@pytest.mark.skipif(shutil.which("g++") is None, reason="running CUDA source on the host needs g++")
def test_its_launch_gives_the_right_answer_on_the_host(built, variant, tmp_path, capfd):
    module = HostModule(cuda_kernels.source(variant, plugin=True), tmp_path)
    for case in cases(variant):
        assert_correct([built.run(module.launch, inputs(case))], case, count=1)
    assert "runtime error" not in capfd.readouterr().err


@each_variant
@pytest.mark.gpu
def test_its_ptx_gives_the_right_answer_on_a_gpu(built, variant):
    from mtdetr.ops.nvrtc import Module

    module = Module(assembled(built.ptx, "{}{}".format(*torch.cuda.get_device_capability())), 0)
    for case in cases(variant):
        assert_correct([built.run(module.launch, inputs(case.to("cuda")))], case, count=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_each_attention_node_names_the_plugin_and_gets_the_types_of_its_kernel(dtype):
    model = graph("two_stage") if dtype == torch.float32 else in_half_precision(graph("two_stage"))
    variant = Variant(dtype, heads=2, channels=32, levels=4, points=4)
    rewritten = plugin.with_plugin_nodes(model, variant)
    assert not rewritten.functions
    described = onnx.shape_inference.infer_shapes(rewritten).graph.value_info
    types = {value.name: onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type) for value in described}
    number = "FLOAT" if dtype == torch.float32 else "FLOAT16"
    nodes = [(node.op_type, [types[name] for name in node.input]) for node in rewritten.graph.node if node.domain]
    assert nodes == [(plugin.plugin_name(variant), [number, number, number, "FLOAT", "INT32"])] * 3
