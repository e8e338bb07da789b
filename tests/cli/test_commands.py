import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from PIL import Image

import mtdetr
from mtdetr.model.weights import save_detector
from mtdetr_cli.main import main
from mtdetr_cli.reviewing import _training_command
from tests.tiny import TINY_TRAINING, tiny_detector


@pytest.fixture
def answer(capfd):
    """Runs a command with --json, and gives the object that must be all of its stdout."""

    def run(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capfd.readouterr().out)

    return run


def test_the_commands_work_as_typed_one_after_the_other(shapes, workdir, answer):
    shutil.copytree(shapes / "data", workdir / "data")
    (workdir / "mtdetr.yaml").write_text(yaml.safe_dump(TINY_TRAINING | {"steps": 4}))
    checked = answer("check")
    assert (checked["format"], checked["images"], checked["skipped"]) == ("coco", 32, [])
    assert checked["boxes"] == sum(len(json.loads(f.read_text())["annotations"]) for f in shapes.glob("data/*.json"))

    trained = answer("train", "--unlabeled", shapes / "unlabeled")
    assert trained["ap"] >= trained["supervised_ap"] >= 0
    exported = answer("export")
    assert Path(exported["path"]).is_relative_to(trained["run"])
    assert max(exported["max_box_error"], exported["max_score_error"]) < 1e-3
    for model in ([], ["--model", exported["path"]]):
        scored = answer("eval", *model)
        assert scored["ap"] == pytest.approx(trained["ap"], abs=0.05)
        assert list(scored["per_class"]) == checked["classes"] == ["circle", "square", "triangle"]

    labelled = answer("pseudolabel", shapes / "unlabeled")
    assert (labelled["labelled"], labelled["failed"], labelled["runtime"]) == (12, 0, "onnx")
    assert answer("pseudolabel", shapes / "unlabeled", "--runtime", "torch")["labelled"] == 0
    assert len({pick["path"] for pick in answer("plan", "--budget", 5)["images"]}) == 5

    # The next round keeps this one's labels and unlabelled images, and has the reviewed labels once.
    expected = shlex.join(["mtdetr", "train", "data", "reviewed", "--unlabeled", str(shapes / "unlabeled")])
    assert _training_command(None, Path("reviewed")) == expected
    assert _training_command(labelled["pool"], Path("data")) == expected.replace(" reviewed", "")


def test_an_interrupted_pseudolabel_says_how_to_go_on(monkeypatch, capfd):
    monkeypatch.setattr(mtdetr, "pseudolabel", Mock(side_effect=KeyboardInterrupt))
    assert main(["pseudolabel", "images"]) == 130
    assert "The same command continues" in capfd.readouterr().err


def test_no_next_step_is_offered_for_a_pool_of_failures(workdir, capfd):
    save_detector(tiny_detector(), workdir / "model.safetensors")
    (workdir / "list.txt").write_text("gone.jpg")
    assert main(["pseudolabel", "list.txt", "--model", "model.safetensors"]) == 0
    assert capfd.readouterr().out.splitlines()[-1].startswith("1 failed")


def test_the_demo_runs_the_loop_and_draws_a_picture(workdir, answer):
    settings = [f"--set={key}={json.dumps(value)}" for key, value in TINY_TRAINING.items()]
    done = answer("demo", "--time", "1s", *settings)
    assert done["next"] == f"mtdetr review {done['pool']}"
    assert len(done["plan"]) == 3
    assert "student-teacher" in Path(done["run"], "run.json").read_text()
    with Image.open(done["picture"]) as picture:
        assert picture.width > 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train"], "No labelled data"),
        (["train", "missing.json"], "does not exist"),
        (["train", "x", "--time", "10"], "not a duration"),
        (["train", "x", "--steps", "many"], "--steps"),
        (["train", "x", "--device", "cuda:99"], "not available"),
        (["trian"], "Did you mean"),
        (["train", "--unlabelled", "x"], "`mtdetr train --help`"),
        (["pseudolabel", *(f"{number}.jpg" for number in range(999))], "...).\nPut quotes around a glob"),
        (["export", "runs/first"], "goes after --model"),
        (["export"], "no trained run"),
        (["export", "--precision", "int8"], "--precision"),
        (["export", "--batch-size", "4"], "Add --trt"),
        (["export", "--model", "http://127.0.0.1:8000"], "is a server"),
        (["serve", "--port", "0"], "no trained run"),
        (["eval", "--model", "gone.onnx"], "gone.onnx"),
        (["pseudolabel", "nowhere"], "does not exist"),
        (["plan", "--budget", "3"], "pool"),
        (["demo", "."], "in use"),
    ],
)
def test_a_mistake_gives_a_line_or_two_and_exit_code_2(workdir, capfd, arguments, message):
    (workdir / "mine.txt").touch()
    assert main(arguments) == 2
    out, error = capfd.readouterr()
    assert out == ""
    assert message in error and len(error.splitlines()) <= 2
    assert [path.name for path in workdir.iterdir()] == ["mine.txt"]


def test_an_argument_in_an_error_cannot_steer_the_terminal(capfd):
    assert main(["doctor", "\x1b[2J"]) == 2
    error = capfd.readouterr().err
    assert "\\x1b[2J" in error and "\x1b" not in error


def test_help_imports_nothing_heavy():
    script = "import sys; from mtdetr_cli.main import main; main(['train', '--help']); print(*sys.modules)"
    words = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "--unlabeled" in words
    assert not words & {"torch", "numpy", "pyarrow", "rich"}
