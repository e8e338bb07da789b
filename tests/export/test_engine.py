"""Real engines. TensorRT for RTX builds them with no GPU; running one needs a GPU."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mtdetr.config import ImageConfig
from mtdetr.data.resizing import input_size
from mtdetr.errors import UserError
from mtdetr.model.card import ModelCard
from mtdetr.model.detector import Detector
from mtdetr.ops.arguments import Variant
from mtdetr.runtimes import tensorrt_library
from mtdetr.runtimes.engine_record import EngineRecord, digest
from mtdetr.runtimes.loading import load_fastest
from mtdetr.runtimes.parity import TOLERANCES, compare
from mtdetr.runtimes.torch_runtime import TorchRuntime
from mtdetr.settings import build_config
from mtdetr_cli.main import main
from mtdetr_export import engine, export, exporting, plugin
from mtdetr_export.graph import onnx_graph
from mtdetr_export.half import in_half_precision
from tests.export.exported import CPU, graph, pixels, trained_run
from tests.tiny import tiny_detector

TINY = Variant(torch.float32, heads=2, channels=32, levels=4, points=4)


@pytest.fixture
def rtx():
    return tensorrt_library.find_library(tensorrt_library.RTX) or pytest.skip("needs TensorRT for RTX")


def build(library, model=None, variant="vit"):
    return engine.build_engine(library, model or graph(variant), TINY, tiny_detector(variant).card.image, 2, CPU)


@pytest.mark.parametrize("preset", ["small", "default", "paper"])
def test_each_preset_builds(rtx, preset):
    config = build_config({"preset": preset})
    card = ModelCard(**dict(tiny_detector().card) | {"model": config.model, "image": config.image})
    half = in_half_precision(onnx_graph(Detector(card).eval()))
    variant = plugin.attention_variant(card.model, "fp16")
    plan = engine.build_engine(rtx, half, variant, card.image, engine.default_batch_size(card.image), CPU)
    assert len(plan) > 0.9 * half.ByteSize()


def test_export_trt_works_as_typed_with_no_gpu(rtx, workdir, capfd, monkeypatch):
    run = trained_run(workdir.joinpath("runs", "first").relative_to(workdir))
    monkeypatch.setattr(exporting, "onnx_graph", lambda detector: graph())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["export", "--trt", "--json"]) == 0
    out, error = capfd.readouterr()
    done = json.loads(out)
    assert (done["path"], done["onnx"]) == (str(run.engine), str(run.onnx))
    assert (done["precision"], done["verified"]) == ("fp16", False)
    assert 1e-6 < done["max_box_error"] < TOLERANCES["fp16"].box
    assert "has no plugins" in error and "unverified" in error and "[TRT]" not in error
    record = EngineRecord.read(run.engine)
    assert (record.verified_on, record.gpu, record.card) == ((), None, tiny_detector().card)
    assert (record.sha256, record.source(run.engine)) == (digest(run.engine.read_bytes()), run.path)
    assert str(workdir) not in record.model_dump_json()
    assert load_fastest().source == str(run.onnx)

    moved = export(run.path, trt=True, precision="fp32", batch_size=3, out="elsewhere/cats.engine")
    assert (str(moved.onnx), moved.max_box_error < 1e-4) == ("elsewhere/cats.onnx", True)
    assert EngineRecord.read(moved.path).rebuild_command(moved.path) == (
        "mtdetr export --trt --model runs/first --batch-size 3 --precision fp32 --out elsewhere/cats.engine"
    )


@pytest.mark.parametrize(("device", "command"), [("cpu", "tensorrt-rtx-cu"), ("cuda", "tensorrt-cu")])
def test_without_tensorrt_the_fix_is_two_lines_and_nothing_is_written(device, command, tmp_path, monkeypatch):
    for module in ("tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(tensorrt_library, "find_library", tensorrt_library.find_library.__wrapped__)
    monkeypatch.setattr(exporting, "choose_device", torch.device)
    run = trained_run(tmp_path)
    with pytest.raises(UserError, match=f"^.*not installed.\n.*pip install -U {command}.*$"):
        export(run.path, trt=True, device=device)
    assert not run.onnx.parent.exists()


def test_the_parser_cannot_fall_back_from_a_plugin_node(rtx):
    with pytest.raises(UserError, match=r"can't read the model's graph: .*([Pp]lugin|DeformableAttention)"):
        build(rtx, plugin.with_plugin_nodes(graph(), TINY))


def test_attention_made_of_standard_ops_does_not_count_as_a_plugin(rtx):
    network = rtx.builder().create_network(0)
    parser = rtx.api.OnnxParser(network, rtx.logger)
    assert parser.parse(graph().SerializeToString())
    with pytest.raises(UserError, match="only 0 of the 2 attention nodes"):
        engine.require_plugin_layers(rtx, network, 2)


def test_a_failed_build_gives_tensorrts_reason(rtx, monkeypatch):
    monkeypatch.setattr(engine, "input_sides", lambda image: [(64, 64), (32, 32), (96, 96)])
    with pytest.raises(UserError, match=r"can't build the engine: .*profile.*\n"):
        build(rtx, variant="plain")


def test_ctrl_c_stops_the_build(rtx, monkeypatch):
    plans, builder = [], rtx.api.Builder
    build_network = builder.build_serialized_network

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        plans.append(build_network(*arguments))

    monkeypatch.setattr(builder, "build_serialized_network", interrupted)
    with pytest.raises(KeyboardInterrupt):
        build(rtx)
    assert plans == [None]


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_the_timing_cache_is_written_and_a_damaged_one_replaced(rtx, tmp_path):
    path, written = tmp_path / "new" / "timings", []
    for _ in range(2):
        with engine.timing_cache(rtx.builder().create_builder_config(), path):
            pass
        written.append(path.read_bytes())
        path.write_bytes(b"damaged")
    assert written[0] == written[1] and len(written[0]) > 16


@given(st.integers(1, 30_000), st.integers(1, 30_000), st.sampled_from([1, 14, 32]), st.sampled_from([None, 700, 1333]))
def test_the_profile_covers_every_size_that_resizing_gives(width, height, multiple, max_size):
    image = ImageConfig(size=800, max_size=max_size, multiple=multiple)
    smallest, common, largest = engine.input_sides(image)
    for sides in (common, input_size(width, height, image)[::-1]):
        assert all(low <= side <= high for low, side, high in zip(smallest, sides, largest, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("variant", ["vit", "refined"])
def test_the_whole_way_on_a_gpu(variant, precision, tmp_path):
    try:
        tensorrt_library.library_to_build_with(torch.device("cuda"))
    except UserError:
        pytest.skip("needs TensorRT")
    run = trained_run(tmp_path, variant)
    assert export(run.path, trt=True, precision=precision, batch_size=4).verified

    record = EngineRecord.read(run.engine)
    record.model_copy(update={"verified_on": ()}).write(run.engine)
    model, reference = load_fastest(run.path), TorchRuntime(tiny_detector(variant), CPU)
    assert (model.runtime.name, EngineRecord.read(run.engine)) == ("tensorrt", record)
    for shape in [(9, 96, 96)] if variant == "vit" else [(5, 96, 128), (1, 160, 32), (5, 96, 128)]:
        assert compare(model.runtime, reference, pixels(*shape), precision).within(TOLERANCES[precision])

    # In a new process, where no plugin is registered.
    script = "import sys, mtdetr, PIL.Image; mtdetr.load(sys.argv[1]).predict(PIL.Image.new('RGB', (90, 50)))"
    subprocess.run([sys.executable, "-c", script, run.engine], check=True)
    if record.library == tensorrt_library.FULL and shutil.which("trtexec") and variant == "vit":
        subprocess.run(["trtexec", f"--loadEngine={run.engine}", "--duration=0"], check=True)
