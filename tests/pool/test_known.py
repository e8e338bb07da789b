import json
import shutil
from pathlib import Path

import pytest

import mtdetr
from mtdetr.data.coco import write_coco
from mtdetr.pool import planning
from mtdetr.pool.candidates import read_candidates
from mtdetr.pool.choosing import choose
from mtdetr.pool.history import History, run_of
from mtdetr.pool.known import named_images
from mtdetr.pool.planning import plan
from mtdetr.pool.reasons import explain
from mtdetr.pool.store import open_pool
from mtdetr.runs import RunFolder
from tests.pool.pools import write_pool
from tests.pool.scenes import around, kinds, rows, scattered
from tests.tiny import TINY_TRAINING


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    return mtdetr.train(shapes / "data", steps=2, out=tmp_path_factory.mktemp("run"), settings=TINY_TRAINING)


def test_the_images_of_the_run_are_left_out(run, shapes, workdir):
    pool = mtdetr.pseudolabel(shapes, run)
    assert pool.labelled == 44
    assert {pick.path for pick in plan(budget=44)} == named_images(shapes / "unlabeled")


def test_renamed_copies_of_them_are_too_and_the_model_looks_only_once(run, shapes, workdir, monkeypatch):
    images = shutil.copytree(shapes / "unlabeled", workdir / "images")
    new = named_images(images)
    history = History.of(RunFolder(run.path))
    for index, path in enumerate([min(history.labelled), min(history.validation)]):
        shutil.copy(path, images / f"copy-{index}.jpg")
    mtdetr.pseudolabel(images, run)
    picks = plan(budget=14)
    assert {pick.path for pick in picks} == new
    monkeypatch.delattr(planning, "load_fastest")
    assert plan(budget=14) == picks


def test_a_run_is_no_pool_and_is_named_from_here(run, shapes, workdir, capsys):
    shutil.copytree(run, "runs/mine")
    with pytest.raises(mtdetr.UserError, match="is a run's model, not a pool"):
        plan("runs/mine", budget=1)
    mtdetr.pseudolabel(shapes / "unlabeled", "runs/mine")
    plan(budget=1)
    assert "validation images of runs/mine," in capsys.readouterr().err


def test_an_older_pool_finds_its_run_by_the_fingerprint(run, shapes, workdir, capsys):
    pool = mtdetr.pseudolabel(shapes / "unlabeled", run).pool
    manifest = json.loads((pool / "_manifest.json").read_text())
    del manifest["model"]
    (pool / "_manifest.json").write_text(json.dumps(manifest))
    plan(budget=1)
    assert "run that made this pool was not found" in capsys.readouterr().err
    for name in ("broken", "right"):
        shutil.copytree(run, f"runs/{name}")
    Path("runs/broken/teacher.safetensors").write_text("cut short")
    assert run_of(open_pool(pool)).path == Path("runs/right")


def test_exclude_takes_labels_folders_globs_and_lists(shapes, tmp_path):
    train, unlabelled = named_images(shapes / "data" / "train.json"), named_images(shapes / "unlabeled")
    assert (len(train), len(unlabelled)) == (24, 12)
    assert named_images(f"{shapes}/unlabeled/*.jpg") == unlabelled
    (tmp_path / "list.txt").write_text("\n".join(train))
    assert named_images([tmp_path / "list.txt", "s3://bucket/a.jpg"]) == train | {"s3://bucket/a.jpg"}
    (tmp_path / "labels").mkdir()
    write_coco(mtdetr.read_dataset(shapes / "data").split("train"), tmp_path / "labels" / "train.json")
    assert named_images(tmp_path / "labels") == train


def planned(folder, made, history, count):
    pool = open_pool(write_pool(folder, made))
    candidates, known = read_candidates(pool, count, {*history.labelled, *history.validation})
    knowledge = planning._knowledge(known, set(), history, pool)
    choices = list(choose(candidates.images, knowledge))[:count]
    return list(explain(choices, candidates, knowledge, history, pool.manifest))


@pytest.mark.parametrize(
    ("labels", "ap", "fact"), [([0], (30, 30), "rare: in 0 training images"), ([0, 1], (60, 5), "weak: AP 5")]
)
def test_rare_and_weak_classes_come_first(tmp_path, labels, ap, fact):
    done = rows("done", scattered(4, 1))
    made = done + rows("cat", scattered(20, 2), cat=0.9) + rows("dog", scattered(2, 3), dog=0.3)
    history = History({each.path: labels for each in done}, {}, dict(zip(("cat", "$dog <b>"), ap, strict=True)))
    picks = planned(tmp_path, made, history, 2)
    assert kinds(picks) == ["dog", "dog"]
    assert fact in picks[0].reason


def test_validation_images_cover_nothing_and_scale_the_estimate_of_boxes(tmp_path):
    first, second = scattered(2)
    many = rows("many", around(first, 30, 0.15), cat=0.2, objects=3)
    validation = rows("validation", around(first, 6, 0.15, 1), cat=0.2)
    history = History({}, {each.path: [0, 0] for each in validation})
    [pick] = planned(tmp_path, many + validation + rows("some", around(second, 15, 0.15), cat=0.2), history, 1)
    assert (kinds([pick]), pick.boxes) == (["many"], 6)


def test_a_reviewed_image_whose_copy_was_trained_on_counts_once(tmp_path):
    vectors = scattered(3)
    reviewed, trained = rows("reviewed", vectors, dog=0.9), rows("copy", vectors[:2], dog=0.9)
    pool = open_pool(write_pool(tmp_path, reviewed + trained + rows("new", scattered(2, 1))))
    excluded, history = {each.path for each in reviewed}, History({each.path: [1] for each in trained})
    _, known = read_candidates(pool, 1, {*excluded, *history.labelled})
    assert planning._knowledge(known, excluded, history, pool).images_with.tolist() == [0, 3]
