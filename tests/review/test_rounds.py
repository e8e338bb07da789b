"""Work belongs to the images, whatever pool they are opened from."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import mtdetr
from mtdetr.data.corrections import Corrections
from mtdetr.pool.store import open_pool
from mtdetr.review.lookup import reviewed_paths
from tests.pool.pools import made_up_row, write_image, write_pool
from tests.review.rounds import CORRECTED, boxes_by_name, correct, retrained_pool

REPORT = Corrections(images=3, kept=2, moved=1, relabelled=1, added=1, deleted=2)


def truth(dataset):
    read = mtdetr.read_dataset(f"fiftyone:{dataset.name}")
    return boxes_by_name(read.splits["train"]), read.corrections


def lefts(dataset, field):
    return [[round(box[0] * 80) for box in boxes or []] for boxes in dataset.values(f"{field}.detections.bounding_box")]


def test_a_new_model_replaces_its_own_part_and_nobodys_work(fo, load, pool, images, tmp_path):
    dataset, _ = load(pool)
    correct(fo, dataset, images)
    dataset.set_values("note", ["mine"] * 5)
    for name in ("second", "third"):
        newer = retrained_pool(tmp_path / name, images)
        assert reviewed_paths(open_pool(newer)) == set(map(str, images[:3]))
        assert load(newer) == (dataset, 5)
        assert lefts(dataset, "predictions") == [[28, 16]] * 5
        assert lefts(dataset, "labels") == [[0, 8], [], [20, 8, 40], [8], [28, 16]]
        assert truth(dataset) == (CORRECTED, REPORT)
    assert load(pool) == (dataset, 5)
    assert (lefts(dataset, "labels")[3:], dataset.values("note")) == ([[8], [20, 8]], ["mine"] * 5)


def test_emptied_boxes_stay_so_after_a_model_that_finds_nothing(fo, load, pool, images, tmp_path):
    dataset, _ = load(pool)
    sample = dataset.first()
    sample.labels.detections = []
    sample.save()
    load(retrained_pool(tmp_path / "blind", images, thresholds=(1, 1)))
    assert len(dataset.load_saved_view("nothing found")) == 5
    load(retrained_pool(tmp_path / "third", images))
    assert lefts(dataset, "labels")[:2] == [[], [28, 16]]


def test_a_smaller_pool_hides_the_other_images_and_keeps_their_work(fo, load, pool, images, tmp_path):
    dataset, _ = load(pool)
    correct(fo, dataset, images)
    load(retrained_pool(tmp_path / "rest", images[4:]))
    assert dataset.load_saved_view("uncertain").values("path") == [str(images[4])]
    assert truth(dataset) == (CORRECTED, REPORT)


def test_a_model_of_other_classes_gets_a_dataset_of_its_own(fo, load, pool, images, tmp_path, capsys):
    dataset, _ = load(pool)
    correct(fo, dataset, images)
    faces = retrained_pool(tmp_path / "faces", images, classes=("cat", "face"))
    assert reviewed_paths(open_pool(faces)) == set()
    assert load(faces)[0].count_sample_tags() == {}
    assert lefts(dataset, "predictions") == [[20, 8]] * 5
    assert f"{dataset.name} has some of these images, but other classes" in capsys.readouterr().err
    load(pool, ["cat", "fox"])
    assert "New classes: fox. Where the 3 reviewed images" in capsys.readouterr().err


def test_a_clone_is_a_backup_that_counts_only_once_its_original_is_gone(fo, load, pool, images, tmp_path):
    dataset, _ = load(pool)
    dataset.limit(1).tag_samples("reviewed")
    backup = dataset.clone("backup", persistent=True)
    correct(fo, dataset, images)
    written = mtdetr.read_dataset(mtdetr.labels(pool, out=tmp_path / "out", reviewed=True))
    assert boxes_by_name(written.split("train")) == CORRECTED
    assert load(retrained_pool(tmp_path / "second", images))[0] is dataset
    dataset.delete()
    assert load(pool)[0] is backup


def test_work_that_comes_home_to_another_dataset_is_exported_by_the_button_too(fo, load, images, tmp_path):
    from mtdetr.review.labels import write_reviewed
    from mtdetr.review.operators import _with_related

    sender, _ = load(write_pool(tmp_path / "first", [made_up_row(images[0])]))
    sender.tag_samples("sent")
    load(write_pool(tmp_path / "second", [made_up_row(images[1])]))
    dataset, _ = load(both := retrained_pool(tmp_path / "both", images))
    sender.set_values("tags", [["reviewed"]])
    assert mtdetr.labels(both, out=tmp_path / "out", reviewed=True).images == 1
    assert write_reviewed(_with_related(dataset), "coco", tmp_path / "out").images == 1
    shutil.rmtree(both)
    assert _with_related(dataset) == [dataset]


def test_a_pool_of_images_that_were_reviewed_apart_has_the_work_of_both(fo, load, images, tmp_path):
    for name, part in (("first", images[:2]), ("second", images[2:])):
        dataset, _ = load(write_pool(tmp_path / name, list(map(made_up_row, part))))
        dataset.limit(1).tag_samples("reviewed")
    both = retrained_pool(tmp_path / "both", images)
    marked = {str(images[0]), str(images[2])}
    assert reviewed_paths(open_pool(both)) == marked
    dataset, _ = load(both)
    assert set(dataset.match_tags("reviewed").values("path")) == marked
    assert truth(dataset)[1] == Corrections(images=2, kept=4)
    dataset.untag_samples("reviewed")
    load(retrained_pool(tmp_path / "third", images))
    assert (dataset.count_sample_tags(), reviewed_paths(open_pool(both))) == ({}, set())


def test_work_follows_images_that_were_moved(fo, load, pool, images, tmp_path):
    correct(fo, load(pool)[0], images)
    moved = shutil.copytree(images[0].parent, tmp_path / "moved", copy_function=shutil.copy)
    shutil.rmtree(images[0].parent)
    dataset, _ = load(retrained_pool(tmp_path / "second", sorted(moved.iterdir())))
    assert truth(dataset) == (CORRECTED, REPORT)


def test_a_changed_image_is_no_truth_until_it_is_marked_again_and_a_new_time_is_no_change(fo, load, pool, images):
    from mtdetr.review.operators import mark_reviewed

    dataset, _ = load(pool)
    correct(fo, dataset, images)
    write_image(images[0], seed=9)
    os.utime(images[2], (1, 1))
    for _ in ("before", "after the pool has caught up"):
        assert list(truth(dataset)[0]) == ["01.png", "02.png"]
        load(write_pool(pool, list(map(made_up_row, images))))
    assert dataset.values("image_changed") == [True, False, False, False, False]
    mark_reviewed(dataset, [dataset.first().id])
    assert truth(dataset)[0] == CORRECTED


def test_two_commands_at_once_make_one_dataset(fo, load, pool, images, tmp_path):
    with ThreadPoolExecutor() as threads:
        list(threads.map(load, [pool, retrained_pool(tmp_path / "second", images)]))
    assert [len(fo.load_dataset(name)) for name in fo.list_datasets()] == [5]


def test_a_dataset_of_the_first_release_opens_with_its_edits(fo, load, pool, images, tmp_path):
    """`version_1` holds what that release stored, after some edits. It is never rewritten."""
    from bson import json_util

    text = (Path(__file__).parent / "version_1" / "collections.json").read_text()
    stored = json_util.loads(text.replace("ROOT", json.dumps(str(tmp_path))[1:-1]))
    record = stored["datasets"][0]
    manifest = json.loads((pool / "_manifest.json").read_text()) | {"id": record["info"]["mtdetr"]["pool_id"]}
    (pool / "_manifest.json").write_text(json.dumps(manifest))
    for sample, image in zip(stored[record["sample_collection_name"]], images, strict=True):
        sample["stamp"] = f"{image.stat().st_size}:{image.stat().st_mtime_ns}"
    for collection, documents in stored.items():
        fo.core.odm.get_db_conn()[collection].insert_many(documents)

    dataset = fo.load_dataset(record["name"])
    then = {name: CORRECTED[name] for name in ("00.png", "01.png")}, Corrections(2, kept=1, moved=1, deleted=2)
    assert truth(dataset) == then
    for opened, untouched in ((pool, [20, 8]), (retrained_pool(tmp_path / "second", images), [28, 16])):
        assert load(opened)[0] is dataset
        assert truth(dataset) == then
        assert dataset.values("labels.detections.label")[2] == ["cat", "cat"]
        assert (lefts(dataset, "labels")[4], dataset.values("note")[3]) == (untouched, "mine")
        assert {"my view", "most-uncertain-first", "to annotate"} <= set(dataset.list_saved_views())
        assert dataset.first().predictions.detections[0].margin == pytest.approx(0.85)


def test_with_no_database_nothing_is_reviewed_and_fiftyone_is_not_started(pool, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("mtdetr.database.connect", lambda: pytest.fail("it was started"))
    assert reviewed_paths(open_pool(pool)) == set()
