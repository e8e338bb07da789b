"""When an engine may be used. With no GPU, ONNX Runtime runs the graph in the engine's place."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest
import torch

from mtdetr.errors import UserError
from mtdetr.model.weights import save_detector
from mtdetr.pool.labelling import pseudolabel
from mtdetr.runs import RunFolder
from mtdetr.runtimes import engines, loading
from mtdetr.runtimes.engine_record import EngineRecord, digest, record_path, seen_from
from mtdetr.runtimes.onnx_runtime import OnnxRuntime
from mtdetr.runtimes.tensorrt_runtime import in_whole_batches
from tests.export.exported import CPU, graph, graph_bytes, misaligned, pixels, trained_run
from tests.tiny import tiny_detector

REBUILD = "\nRebuild it here: mtdetr export --trt --model runs/first --batch-size 4$"
NEWER_CARD = '{"format_version": 1, "card": {"format_version": 2}}'


def with_engine(run, plan=None, **changes):
    plan = plan or graph_bytes("vit")
    facts = {"precision": "fp32", "batch_size": 4, "library": "TensorRT", "version": "11.4.0", "gpu": None}
    record = EngineRecord(
        card=tiny_detector().card, weights=seen_from(run.engine, run.path), sha256=digest(plan), **facts | changes
    )
    record.write(run.engine)
    run.engine.write_bytes(plan)
    return run


@pytest.fixture
def run(workdir, monkeypatch):
    def stand_in(library, plan, card, device):
        Path("plan.onnx").write_bytes(plan)
        runtime = OnnxRuntime(Path("plan.onnx"), CPU)
        runtime.name = "tensorrt"
        return runtime

    monkeypatch.setattr(engines, "TensorRTRuntime", stand_in)
    monkeypatch.setattr(engines, "find_library", {"TensorRT": SimpleNamespace(version="11.4.0")}.get)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA L4")
    monkeypatch.setattr(loading, "choose_device", lambda name: torch.device(name or "cuda"))
    monkeypatch.setattr(loading, "GpuRuntime", lambda detector, device: engines.TorchRuntime(detector, CPU))
    return trained_run(Path("runs/first"))


def test_it_is_verified_once_on_each_kind_of_gpu_wherever_the_run_is_moved(run, capsys):
    moved = RunFolder(Path(shutil.move(with_engine(run, verified_on=("NVIDIA T4",)).path, "moved")))
    for first in (True, False):
        assert loading.load_fastest(moved.path).source == str(moved.engine)
        assert ("has not run on this kind of GPU" in capsys.readouterr().err) == first
    assert EngineRecord.read(moved.engine).verified_on == ("NVIDIA L4", "NVIDIA T4")
    moved.teacher.unlink()
    assert loading.load(moved.engine).card == tiny_detector().card


def test_a_wrong_engine_is_never_used(run, capsys):
    with_engine(run, onnx.ModelProto.SerializeToString(misaligned(graph())))
    for choice in ({"source": run.engine}, {"source": run.path, "runtime": "tensorrt"}):
        with pytest.raises(UserError, match=r"differs from torch.*\nRebuild it here: mtdetr export --trt"):
            loading.load(**choice)
    assert loading.load_fastest(run.path).runtime.name == "torch"
    assert "Not using the export" in capsys.readouterr().err
    assert EngineRecord.read(run.engine).verified_on == ()


def test_with_other_weights_it_cannot_be_verified_and_is_not_the_runs(run):
    save_detector(tiny_detector(seed=1), with_engine(run).teacher)
    with pytest.raises(UserError, match="must be verified on this GPU"):
        loading.load(run.engine)
    with_engine(run, verified_on=("NVIDIA L4",))
    with pytest.raises(UserError, match=r"out of date.*mtdetr export --trt"):
        loading.load(run.path, runtime="tensorrt")
    assert loading.load_fastest(run.path).runtime.name == "torch"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gpu": "NVIDIA H100"}, "built for the NVIDIA H100, and this GPU is an NVIDIA L4"),
        ({"version": "10.9.0"}, "built with TensorRT 10.9.0, and this is 11.4.0"),
        ({"library": "TensorRT for RTX"}, "not installed .pip install -U tensorrt-rtx"),
    ],
)
def test_an_engine_from_elsewhere_names_the_command_that_rebuilds_it(run, changes, message):
    with pytest.raises(UserError, match=f"{message}.*{REBUILD}"):
        loading.load(with_engine(run, precision="fp16", **changes).engine)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda engine: engine.write_bytes(b"cut"), "is damaged, or is not the engine"),
        (lambda engine: record_path(engine).unlink(), r"needs teacher\.engine\.json beside it"),
        (lambda engine: record_path(engine).write_text("[]"), "json is damaged"),
        (lambda engine: record_path(engine).write_text('{"format_version": 2}'), "Upgrade mtdetr"),
        (lambda engine: record_path(engine).write_text(NEWER_CARD), "Upgrade mtdetr"),
    ],
)
def test_damaged_files_are_refused(run, damage, message):
    damage(with_engine(run, verified_on=("NVIDIA L4",)).engine)
    with pytest.raises(UserError, match=message):
        loading.load(run.engine)


def test_a_cpu_is_refused(run):
    with pytest.raises(UserError, match="only on an NVIDIA GPU"):
        loading.load(with_engine(run).engine, device="cpu")


def test_with_ray_an_engine_is_refused_and_its_run_is_sent_whole(run, shapes):
    cluster = pytest.importorskip("mtdetr.pool.cluster")
    with pytest.raises(UserError, match=r"not with --ray\.\nName its run"):
        pseudolabel(shapes / "unlabeled", with_engine(run).engine, ray=True)
    assert not Path("pools").exists()
    shutil.copytree(shapes / "unlabeled", run.samples)
    for name, contents in cluster._model_files(str(run.path)).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(contents)
    shutil.rmtree("runs")
    assert loading.load_fastest("model").runtime.name == "tensorrt"
    assert list(RunFolder(Path("model")).samples.iterdir())


@pytest.mark.parametrize("count", [1, 4, 9])
def test_the_engine_sees_one_batch_size_and_the_caller_no_padding(count):
    def execute(batch):
        assert batch.shape == (4, 3, 5, 7) and batch.is_contiguous() and batch.storage_offset() == 0
        return [batch[:, channel] for channel in range(3)]

    images = pixels(count, 5, 7).to(memory_format=torch.channels_last)
    assert torch.equal(torch.stack(in_whole_batches(execute, images, 4, CPU), 1), images)
