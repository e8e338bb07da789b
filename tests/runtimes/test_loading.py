import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from mtdetr.errors import UserError
from mtdetr.model.weights import save_detector
from mtdetr.runtimes.loading import load, load_fastest
from tests.export.exported import exported_run, graph_bytes, pixels
from tests.tiny import tiny_detector


def train_further(run):
    save_detector(tiny_detector(seed=1), run.teacher)


def refit_thresholds(run):
    detector = tiny_detector()
    detector.card = detector.card.model_copy(update={"thresholds": (0.5, 0.5, 0.5)})
    save_detector(detector, run.teacher)


def damage_export(run):
    run.onnx.write_bytes(graph_bytes("vit")[:5000])


def remove_export(run):
    run.onnx.unlink()


def test_every_source_gives_the_same_model(tmp_path):
    run = exported_run(tmp_path, "plain")
    run.teacher.with_suffix(".onnx").write_bytes(graph_bytes("plain"))
    image = pixels(1, 50, 90)[0].permute(1, 2, 0).numpy()
    (expected,) = load(run.path, device="cpu").predict(image)
    for source, asked, name in [
        (run.path, None, "torch"),
        (run.teacher, None, "torch"),
        (run.onnx, None, "onnx"),
        (run.path, "onnx", "onnx"),
        (run.teacher, "onnx", "onnx"),
    ]:
        model = load(source, runtime=asked, device="cpu")
        (result,) = model.predict(image)
        assert (model.runtime.name, model.card) == (name, tiny_detector("plain").card)
        np.testing.assert_allclose(result.boxes, expected.boxes, atol=1e-2)
        np.testing.assert_allclose(result.probs, expected.probs, atol=1e-4)


def test_on_a_cpu_the_fastest_is_the_export_unless_torch_is_asked_for(workdir, capsys):
    run = exported_run(Path("runs/first"))
    assert load_fastest(device="cpu").runtime.name == "onnx"
    assert capsys.readouterr().err == f"Using the newest run, {run.path}.\nRunning {run.onnx} in onnx on cpu.\n"
    assert load_fastest(runtime="torch", device="cpu").runtime.name == "torch"


def test_an_export_runs_without_the_slowest_imports_and_leaves_the_collector_on(tmp_path):
    program = (
        "import gc, sys, mtdetr, numpy; mtdetr.pseudolabel\n"
        "mtdetr.load(sys.argv[1], runtime='onnx', device='cpu').predict(numpy.zeros((9, 9, 3), 'uint8'))\n"
        "print({'timm', 'torchvision', 'numba', 'scipy'} & set(sys.modules), gc.isenabled(), gc.get_freeze_count())"
    )
    assert subprocess.check_output([sys.executable, "-c", program, exported_run(tmp_path).path]) == b"set() True 0\n"


def test_on_a_cpu_a_model_with_an_encoder_is_fastest_in_torch(tmp_path):
    assert load_fastest(exported_run(tmp_path, "plain").path, device="cpu").runtime.name == "torch"


@pytest.mark.gpu
def test_on_a_gpu_with_no_engine_the_fastest_is_torch(tmp_path):
    runtime = load_fastest(exported_run(tmp_path).path).runtime
    assert (runtime.name, runtime.device.type) == ("torch", "cuda")


@pytest.mark.parametrize("change", [train_further, refit_thresholds, damage_export, remove_export])
def test_an_export_that_is_not_the_teacher_is_never_used(change, tmp_path, capsys):
    run = exported_run(tmp_path)
    change(run)
    assert load_fastest(run.path, device="cpu").runtime.name == "torch"
    assert ("Not using the export" in capsys.readouterr().err) == run.onnx.exists()
    for loader in (load, load_fastest):
        with pytest.raises(UserError, match="mtdetr export"):
            loader(run.path, runtime="onnx", device="cpu")


@pytest.mark.parametrize("loader", [load, load_fastest])
@pytest.mark.parametrize(
    ("name", "choice", "message"),
    [
        (".", {"runtime": "tensorrt"}, "has no engine"),
        ("teacher.engine", {}, "does not exist"),
        (".", {"runtime": "openvino"}, "Unknown runtime"),
        (".", {"device": f"cuda:{torch.cuda.device_count()}"}, "not available"),
        ("exports/teacher.onnx", {"runtime": "torch"}, "needs torch weights"),
        ("missing.onnx", {}, "does not exist"),
        ("missing", {"runtime": "onnx"}, "does not exist"),
    ],
)
def test_a_choice_that_cannot_be_had_is_refused(loader, name, choice, message, tmp_path):
    with pytest.raises(UserError, match=message):
        loader(exported_run(tmp_path).path / name, **choice)


def test_a_run_with_no_teacher_does_not_fall_back_on_a_leftover_export(tmp_path):
    run = exported_run(tmp_path)
    run.teacher.unlink()
    with pytest.raises(UserError, match="no teacher yet"):
        load_fastest(run.path, device="cpu")
