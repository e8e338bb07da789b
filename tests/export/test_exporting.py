import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import mtdetr
from mtdetr.errors import UserError
from mtdetr.files import LOCK_NAME, replacing, sole_writer
from mtdetr.runs import RunFolder
from mtdetr.runtimes.loading import load_fastest
from mtdetr_export import export, exporting
from mtdetr_export.half import in_half_precision
from tests.export.exported import exported_run, graph, graph_bytes, misaligned, trained_run


@pytest.fixture
def traced(monkeypatch):
    """The real graph of the run's teacher, without tracing it again for each test."""
    model = graph()
    monkeypatch.setattr(exporting, "onnx_graph", lambda detector: model)
    return model


def save_pictures(folder, count):
    folder.mkdir()
    for index in range(count):
        Image.radial_gradient("L").resize((60 + 9 * index, 80)).save(folder / f"{index}.jpg")
    return folder


def written(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != LOCK_NAME)


def test_the_newest_run_is_exported_with_no_chatter(workdir):
    run = trained_run(Path("runs/first"))
    save_pictures(run.samples, 2)
    script = (
        "import sys, mtdetr_export; assert 'torch' not in sys.modules;"
        "done = mtdetr_export.export(); print(done.path, done.images, 0 < done.max_box_error < 1e-4)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout == f"{run.onnx} 2 True\n"
    *steps, verdict = (line for line in done.stderr.splitlines() if not line.startswith("Verifying"))
    assert [line.split()[0] for line in steps] == ["Using", "Tracing"]
    assert verdict == f"{run.onnx} matches torch on 2 images."
    assert written(run.onnx.parent) == ["teacher.onnx"]
    assert mtdetr.load(run.path, runtime="onnx", device="cpu").runtime.name == "onnx"


@pytest.mark.parametrize("had_export", [False, True])
def test_a_wrong_export_is_not_kept(had_export, traced, tmp_path):
    run = (exported_run if had_export else trained_run)(tmp_path)
    misaligned(traced)
    with pytest.raises(UserError, match="differs from torch"):
        export(run.path)
    assert written(run.onnx.parent) == ["teacher.onnx"] * had_export
    assert not had_export or run.onnx.read_bytes() == graph_bytes("vit")


def test_named_images_come_before_samples_and_samples_before_generated_ones(traced, tmp_path, capsys):
    run = trained_run(tmp_path)
    assert export(run.path).images == 3
    assert "generated pictures" in capsys.readouterr().err
    save_pictures(run.samples, 2)
    assert export(run.path).images == 2
    assert export(run.path, images=save_pictures(tmp_path / "many", 11)).images == 8
    assert "generated pictures" not in capsys.readouterr().err


def test_unreadable_images_are_left_out_but_some_must_remain(traced, tmp_path, capsys):
    run, folder = trained_run(tmp_path), save_pictures(tmp_path / "images", 1)
    (folder / "bad.jpg").write_text("no picture")
    assert export(run.path, images=folder).images == 1
    assert "bad.jpg" in capsys.readouterr().err
    with pytest.raises(UserError, match="can't be read"):
        export(run.path, images=folder / "bad.jpg")


def test_destinations(traced, tmp_path):
    run = trained_run(tmp_path / "run")
    assert export(run.teacher).path == run.path / "teacher.onnx"
    assert export(run.path, out=tmp_path).path == tmp_path / "teacher.onnx"
    assert export(run.path, out=f"{tmp_path}/build/").path == tmp_path / "build" / "teacher.onnx"
    exported = export(run.path, out=tmp_path / "new" / "cats.onnx")
    assert mtdetr.load(exported, device="cpu").source == str(tmp_path / "new" / "cats.onnx")
    with pytest.raises(UserError, match=r"ends in \.onnx"):
        export(run.path, out=run.teacher)
    with pytest.raises(UserError, match="Can't write"):
        export(run.path, out=run.teacher / "cats.onnx")
    with pytest.raises(UserError, match="needs torch weights"):
        export(exported)


def test_fp16_goes_beside_fp32_and_a_cpu_prefers_fp32(traced, tmp_path):
    run = trained_run(tmp_path)
    half = export(run.path, precision="fp16")
    assert (half.path.name, half.precision, half.verified) == ("teacher.fp16.onnx", "fp16", True)
    assert mtdetr.load(run.path, runtime="onnx", device="cpu").source == str(half.path)
    assert load_fastest(run.path, device="cpu").runtime.name == "torch"
    full = export(run.path)
    assert full.max_box_error < half.max_box_error
    assert load_fastest(run.path, device="cpu").source == str(full.path)
    assert RunFolder.around(half.path) == RunFolder.around(run.engine) == run


def test_a_wrong_fp16_export_is_not_kept(traced, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "in_half_precision", lambda graph: misaligned(in_half_precision(graph)))
    run = trained_run(tmp_path)
    with pytest.raises(UserError, match=r"differs from torch.*\nTry --precision fp32"):
        export(run.path, precision="fp16")
    assert written(run.onnx.parent) == []


def test_a_second_export_leaves_the_first_one_alone(tmp_path):
    run = trained_run(tmp_path)
    with sole_writer(run.onnx.parent), replacing(run.onnx) as partial:
        partial.write_text("first")
        with pytest.raises(UserError, match="Another mtdetr command"):
            export(run.path)
    assert run.onnx.read_text() == "first"
