import json
import math
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
import yaml
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mtdetr
from mtdetr.errors import UserError
from mtdetr.files import sole_writer
from mtdetr.model.weights import save_detector
from mtdetr.runs import RunFolder
from mtdetr.training import keeper, learner, loop
from mtdetr.training.keeper import has_collapsed
from mtdetr.training.metrics import read_metrics
from mtdetr.training.record import Checkpoint
from tests.tiny import TINY_TRAINING, VARIANTS, tiny_detector


@pytest.fixture
def train(shapes, workdir):
    def call(settings=(), **options):
        options = {"unlabeled": shapes / "unlabeled", "steps": None if "time" in options else 4} | options
        return mtdetr.train(options.pop("data", shapes / "data"), settings=TINY_TRAINING | dict(settings), **options)

    return call


def record_of(run):
    return json.loads(RunFolder(run.path).record.read_text())


def test_both_stages_learn_and_leave_a_whole_run(train):
    convolutional = VARIANTS["vit"] | {"backbone": "test_convnext", "features": (1, 2, 3)}
    run = train({"model": convolutional, "optimizer.backbone_rate": 1, "optimizer.learning_rate": 2e-3}, steps=400)
    folder = RunFolder(run.path)
    first, second = record_of(run)["checkpoints"]
    assert (first["stage"], second["stage"], second["step"]) == ("supervised", "student-teacher", 400)
    assert run.ap == second["ap"] > run.supervised_ap == first["ap"] > 1
    assert mtdetr.evaluate().ap == pytest.approx(run.ap, abs=0.01)
    assert mtdetr.load(run).card.thresholds == tuple(second["thresholds"])
    assert read_metrics(folder)[-2]["unlabeled_loss"] > 0
    events = EventAccumulator(str(folder.tensorboard)).Reload()
    assert [event.value for event in events.Scalars("ap")] == pytest.approx([first["ap"], second["ap"]])
    assert f"{run.ap - run.supervised_ap:+.1f} AP" in folder.report.read_text()


@pytest.mark.parametrize("variant", ["plain", "two_stage"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_papers_recipe_trains_on_padded_batches(train, variant, precision):
    batches = {"supervised_batch": 2, "labelled_batch": 2, "unlabeled_batch": 2}
    model = VARIANTS[variant] | {"dropout": 0.1}
    run = train(
        {"model": model, "image.max_size": 160, "schedule": batches, "precision": precision}, preset="paper", steps=10
    )
    [row] = [row for row in read_metrics(RunFolder(run.path)) if "keep_rate" in row]
    assert min(row["supervised_loss"], row["unlabeled_loss"], row["gradient_norm"]) > 0
    assert row["learning_rate"] == pytest.approx(2e-5)
    assert 0.99 < row["keep_rate"] < 1


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_stopped_run_resumes_to_the_weights_of_an_unbroken_one(shapes, workdir, stop):
    settings = TINY_TRAINING | {"model": VARIANTS["vit"] | {"dropout": 0.1}, "schedule.evaluations": 4, "steps": 80}
    settings |= {"data": str(shapes / "data"), "unlabeled": str(shapes / "unlabeled")}
    (workdir / "mtdetr.yaml").write_text(yaml.safe_dump(settings))
    broken = RunFolder(workdir / "broken")
    with subprocess.Popen([sys.executable, "-m", "mtdetr_cli", "train", "--out", "broken"]) as process:
        while not broken.record.exists() or json.loads(broken.record.read_text())["step"] < 50:
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(stop)
    assert process.returncode == (130 if stop == signal.SIGTERM else -stop)
    assert 50 <= json.loads(broken.record.read_text())["step"] < 80

    whole = RunFolder(mtdetr.train(out="whole").path)
    mtdetr.train(out="broken")
    torch.testing.assert_close(load_file(broken.state), load_file(whole.state), rtol=0, atol=0)
    assert broken.teacher.read_bytes() == whole.teacher.read_bytes()
    assert read_metrics(broken) == read_metrics(whole)


def test_a_finished_run_is_returned_and_never_overwritten(train):
    run = train()
    teacher = RunFolder(run.path).teacher
    written = teacher.stat().st_mtime_ns
    assert train() == run
    assert train(seed=1).path != run.path
    with pytest.raises(UserError, match="other data or settings"):
        train(steps=6, out=run.path)
    assert mtdetr.train(config=RunFolder(run.path).config) == run
    assert teacher.stat().st_mtime_ns == written


def test_changed_labels_do_not_resume(train, shapes, workdir):
    data = shutil.copytree(shapes / "data", workdir / "data")
    train(data=data, out="run")
    labels = json.loads((data / "train.json").read_text())
    labels["annotations"][0]["bbox"][0] += 1
    (data / "train.json").write_text(json.dumps(labels))
    with pytest.raises(UserError, match="other data"):
        train(data=data, out="run")


def test_foreign_folders_and_second_writers_are_refused(train, workdir):
    (workdir / "photos").mkdir()
    (workdir / "photos" / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="not a run"):
        train(out="photos")
    with sole_writer(workdir / "busy"), pytest.raises(UserError, match="Another mtdetr"):
        train(out="busy")


def test_with_no_validation_data_there_is_no_ap(train, shapes):
    run = train(data=shapes / "data" / "train.json", label_count=5)
    assert (run.ap, run.supervised_ap) == (None, None)
    assert record_of(run)["kept"]["stage"] == "student-teacher"
    assert "Not measured" in RunFolder(run.path).report.read_text()


def test_init_keeps_the_weights_and_the_classes_that_it_shares(train, workdir):
    start = tiny_detector("vit", classes=("triangle", "cat"))
    save_detector(start, workdir / "start.safetensors")
    run = train({"optimizer.learning_rate": 1e-12, "image.size": 128}, init="start.safetensors", steps=1)
    before, after = start.state_dict(), load_file(RunFolder(run.path).teacher)
    assert mtdetr.load(run).classes == ("circle", "square", "triangle")
    torch.testing.assert_close(after["decoder.0.expand.weight"], before["decoder.0.expand.weight"])
    torch.testing.assert_close(after["heads.1.classifier.weight"][2], before["heads.1.classifier.weight"][0])
    assert after["heads.1.classifier.bias"][0].item() == pytest.approx(math.log(1 / 99))
    with pytest.raises(UserError, match="no weights that fit"):
        train({"model.width": 128}, init="start.safetensors")


def test_a_loss_that_is_not_finite_ends_the_stage_and_keeps_the_best_teacher(train, monkeypatch):
    monkeypatch.setattr(learner, "unsupervised_loss", lambda output, *_: output.answer.logits.sum() * math.nan)
    monkeypatch.setattr(loop, "MAX_FAILED_STEPS", 3)
    run = train({"loss.pseudo": "cross_entropy"}, steps=12)
    record = record_of(run)
    assert (record["step"], record["kept"]["step"]) == (8, 5)
    assert "not finite" in record["notes"][0]
    assert all(weight.isfinite().all() for weight in load_file(RunFolder(run.path).teacher).values())


@pytest.mark.parametrize(
    ("before", "after", "collapsed"),
    [
        ((30, 5), (10, 5), True),
        ((30, 5), (28, 0.5), False),
        ((0.5, 0), (0.1, 0), False),
        ((None, 5), (None, 0.2), True),
        ((None, 5), (None, 60), True),
        ((None, 5), (None, 7), False),
    ],
)
def test_collapse(before, after, collapsed):
    kept, now = (Checkpoint(stage="supervised", step=1, ap=ap, boxes_per_image=boxes) for ap, boxes in (before, after))
    assert has_collapsed(now, kept) is collapsed


def test_a_collapse_ends_the_second_stage_and_keeps_the_teacher_from_before(train, monkeypatch):
    aps, score = iter([20, 30, 31, 9]), keeper.score
    monkeypatch.setattr(keeper, "score", lambda *arguments: replace(score(*arguments), ap=next(aps)))
    run = train({"schedule.evaluations": 3, "schedule.supervised_share": 0.25}, steps=8)
    record = record_of(run)
    assert (run.ap, record["kept"]["step"], record["step"]) == (31, 4, 6)
    assert "collapsed" in record["notes"][0]


def test_running_out_of_memory_splits_the_batch_and_takes_the_same_step(train, monkeypatch):
    exact = {"precision": "fp32", "optimizer.soap_rate": 0}
    whole = train(exact, steps=10, out="whole")
    detect = learner.Detector.detect

    def one_at_a_time(detector, maps, *more):
        if len(maps[0]) > 1:
            raise torch.OutOfMemoryError
        return detect(detector, maps, *more)

    monkeypatch.setattr(learner.Detector, "detect", one_at_a_time)
    split = train(exact, steps=10, out="split")
    ours, theirs = (read_metrics(RunFolder(run.path))[1] for run in (split, whole))
    for figure in ("supervised_loss", "unlabeled_loss", "gradient_norm"):
        assert ours[figure] == pytest.approx(theirs[figure], rel=1e-2)


@pytest.mark.parametrize(("epochs", "steps", "reason"), [(1e6, 0, "useful teacher"), (0, 10**6, "too few to gain")])
def test_a_time_too_short_for_the_second_stage_goes_to_the_first(train, epochs, steps, reason):
    record = record_of(train({"schedule.least_epochs": epochs, "schedule.least_steps": steps}, time=1))
    assert reason in record["notes"][0]
    assert {point["stage"] for point in record["checkpoints"]} == {"supervised"}
    assert "longer --time" in record["notes"][0]


def test_class_names_stay_text_in_the_report(train, shapes, workdir):
    data = shutil.copytree(shapes / "data", workdir / "data")
    for file in data.glob("*.json"):
        file.write_text(file.read_text().replace("circle", "<script>猫</script>"))
    report = RunFolder(train(data=data).path).report.read_text(encoding="utf-8")
    assert "&lt;script&gt;猫" in report
    assert "<script>" not in report


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_both_stages_run_on_a_gpu(train, precision):
    run = train({"precision": precision, "optimizer.backbone_rate": 0.1}, device="cuda", steps=60)
    assert read_metrics(RunFolder(run.path))[-2]["unlabeled_loss"] > 0
    assert record_of(run)["notes"] == []


def test_a_step_limit_that_ends_the_first_stage_early_keeps_the_second(train):
    record = record_of(train({"schedule.least_epochs": 1e6}, time="1h", steps=4))
    assert record["checkpoints"][-1]["stage"] == "student-teacher"


def test_a_validation_set_too_large_for_the_time_is_sampled(train, monkeypatch):
    monkeypatch.setattr(keeper, "WATCHED_IMAGES", 3)
    run = train(time=1e-4)
    assert record_of(run)["validation_images"] == 3
    assert "on 3 validation images" in RunFolder(run.path).report.read_text()
    assert mtdetr.evaluate().images == 8


def test_a_pool_of_only_validation_copies_ends_with_the_supervised_teacher(train, shapes, workdir):
    shutil.copy(shapes / "data" / "images" / "val-000.jpg", workdir / "renamed.jpg")
    run = train(unlabeled=".")
    assert "copy of a validation image" in record_of(run)["notes"][0]
    assert run.ap == run.supervised_ap
    assert train(unlabeled=".") == run


def test_scoring_training_images_says_so(train, shapes, capfd):
    mtdetr.evaluate(shapes / "data" / "train.json", train())
    assert "trained on 24 of these" in capfd.readouterr().err


def test_fp16_skips_the_steps_that_overflow_and_then_learns(train):
    run = train({"precision": "fp16"}, steps=40)
    assert record_of(run)["notes"] == []
    second = [row for row in read_metrics(RunFolder(run.path)) if "unlabeled_loss" in row]
    assert any(row.get("gradient_norm", 0) > 0 for row in second)
    assert all(row["supervised_loss"] > 0 for row in second)


def test_a_run_in_place_of_the_data_is_the_model_to_score(train):
    older = train(out="runs/older")
    RunFolder(train(out="runs/newer").path).teacher.write_bytes(b"not the model that was named")
    assert mtdetr.evaluate(older).images == mtdetr.evaluate(RunFolder(older.path).teacher).images == 8


def test_scoring_says_when_the_validation_images_have_moved(train, shapes, workdir):
    run = train(data=shutil.copytree(shapes / "data", workdir / "data"))
    (workdir / "data").rename(workdir / "elsewhere")
    with pytest.raises(UserError, match="no longer where they were"):
        mtdetr.evaluate(model=run)


def test_the_length_of_both_stages_is_said_at_the_start(train, capfd):
    train(steps=2, settings={"schedule.supervised_share": 0.5})
    assert "Training in 2 stages, for up to 1 + 1 steps." in capfd.readouterr().err


def test_a_starting_model_needs_no_passes_to_be_a_teacher(train):
    record = record_of(train({"schedule.least_epochs": 1e6, "schedule.least_steps": 0}, init=train(), time=1))
    assert record["checkpoints"][-1]["stage"] == "student-teacher"
