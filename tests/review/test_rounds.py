"""Work belongs to the images, whatever pool they are opened from."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import mtdetr
from mtdetr.data.corrections import Corrections
from mtdetr.data.identity import quick_digest
from tests.pool.pools import made_up_row, write_frame, write_image, write_pool
from tests.review.rounds import CORRECTED, boxes_by_name, correct, retrained_pool, taken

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
        assert taken(newer) == set(map(str, images[:3]))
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
    assert taken(faces) == set()
    assert load(faces)[0].count_sample_tags() == {}
    assert lefts(dataset, "predictions") == [[20, 8]] * 5
    assert f"{dataset.name} has some of these images, but other classes" in capsys.readouterr().err
    load(pool, ["cat", "fox"])
    assert "New classes: fox. Where the 3 reviewed images" in capsys.readouterr().err


CATS_ONLY = {"classes": ("cat",), "category_ids": (7,), "thresholds": (0.5,)}


def test_an_image_reviewed_for_cats_is_no_truth_about_dogs(fo, load, pool, images, tmp_path, capsys):
    from mtdetr.review.operators import mark_reviewed

    cats, _ = load(retrained_pool(tmp_path / "cats", images, **CATS_ONLY))
    cats.limit(2).tag_samples("reviewed")
    before = truth(cats)
    assert taken(pool) == set()
    both, _ = load(pool)
    assert (both.count_sample_tags(), truth(cats)) == ({"recheck": 2}, before)
    assert "Nobody has looked for $dog <b>" in capsys.readouterr().err
    with pytest.raises(mtdetr.UserError, match="2 images have the tag recheck"):
        mtdetr.labels(pool, out=tmp_path / "out", reviewed=True)
    mark_reviewed(both, [both.first().id])
    assert both.count_sample_tags() == {"recheck": 1, "reviewed": 1}
    their_cat, our_dog = ("cat", [16, 4, 32, 20]), ("$dog <b>", [20, 10, 40, 40])
    assert truth(both) == ({"00.png": [their_cat, our_dog]}, Corrections(1, kept=2))
    cats.untag_samples("reviewed")
    assert load(tmp_path / "cats")[0].count_sample_tags() == {}


def test_a_model_of_fewer_classes_gets_the_marks_without_the_other_boxes(fo, load, pool, images, tmp_path):
    both, _ = load(pool)
    correct(fo, both, images)
    cats, _ = load(retrained_pool(tmp_path / "cats", images, **CATS_ONLY))
    assert mtdetr.read_dataset(f"fiftyone:{cats.name}").classes == ("cat",)
    assert truth(cats)[0] == {name: [box for box in boxes if box[0] == "cat"] for name, boxes in CORRECTED.items()}
    assert truth(both) == (CORRECTED, REPORT)


def test_a_class_that_was_added_in_review_keeps_the_dataset(fo, load, pool, images, tmp_path):
    dataset, _ = load(retrained_pool(tmp_path / "cats", images, **CATS_ONLY), ["$dog <b>"])
    dataset.limit(1).tag_samples("reviewed")
    assert load(pool)[0] is dataset
    assert list(truth(dataset)[0]) == ["00.png"]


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


def test_work_that_comes_home_to_another_dataset_is_not_left_behind(fo, load, images, tmp_path):
    from mtdetr.review.labels import write_reviewed
    from mtdetr.review.operators import _with_related

    sender, _ = load(write_pool(tmp_path / "first", [made_up_row(images[0])]))
    sender.tag_samples("sent")
    load(write_pool(tmp_path / "second", [made_up_row(images[1])]))
    dataset, _ = load(both := retrained_pool(tmp_path / "both", images))
    sender.set_values("tags", [["reviewed"]])
    assert mtdetr.labels(both, out=tmp_path / "out", reviewed=True).images == 1
    assert write_reviewed(_with_related(dataset), "coco", tmp_path / "out").images == 1
    assert list(truth(load(both)[0])[0]) == ["00.png"]
    shutil.rmtree(both)
    assert _with_related(dataset) == [dataset]


def test_a_pool_of_images_that_were_reviewed_apart_has_the_work_of_both(fo, load, images, tmp_path):
    for name, part in (("first", images[:2]), ("second", images[2:])):
        dataset, _ = load(write_pool(tmp_path / name, list(map(made_up_row, part))))
        dataset.limit(1).tag_samples("reviewed")
    both = retrained_pool(tmp_path / "both", images)
    marked = {str(images[0]), str(images[2])}
    assert taken(both) == marked
    dataset, _ = load(both)
    assert set(dataset.match_tags("reviewed").values("path")) == marked
    assert truth(dataset)[1] == Corrections(images=2, kept=4)
    dataset.untag_samples("reviewed")
    load(retrained_pool(tmp_path / "third", images))
    assert (dataset.count_sample_tags(), taken(both)) == ({}, set())


def test_work_follows_images_that_were_moved(fo, load, pool, images, tmp_path):
    correct(fo, load(pool)[0], images)
    moved = shutil.copytree(images[0].parent, tmp_path / "moved", copy_function=shutil.copy)
    shutil.rmtree(images[0].parent)
    dataset, _ = load(retrained_pool(tmp_path / "second", sorted(moved.iterdir())))
    assert truth(dataset) == (CORRECTED, REPORT)


def test_the_latest_work_follows_images_that_were_moved_twice(fo, load, pool, images, tmp_path):
    dataset, _ = load(pool)
    dataset.limit(1).tag_samples("reviewed")
    for name in ("moved", "again"):
        images = sorted(images[0].parent.rename(tmp_path / name).iterdir())
        assert load(write_pool(pool, list(map(made_up_row, images))))[0] is dataset
        if name == "moved":
            (sample := dataset[str(images[0])]).labels.detections = []
            sample.save()
    assert truth(dataset)[0] == {"00.png": []}


def test_an_image_that_was_marked_while_it_was_sent_is_carried_over(fo, load, pool, images, tmp_path, capsys):
    both, _ = load(pool)
    both.limit(2).tag_samples("sent")
    both.limit(1).tag_samples("reviewed")
    assert load(retrained_pool(tmp_path / "cats", images, **CATS_ONLY))[0].count_sample_tags() == {"reviewed": 1}
    assert "1 image is with an annotator" in capsys.readouterr().err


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


@pytest.mark.parametrize("stored_digest", [None, quick_digest])
def test_another_frame_of_the_same_camera_is_a_changed_image(fo, load, tmp_path, stored_digest):
    frames = [write_frame(tmp_path / name, 10) for name in ("kept.bmp", "replaced.bmp")]
    dataset, _ = load(pool := write_pool(tmp_path / "pool", [made_up_row(path, size=(320, 160)) for path in frames]))
    dataset.tag_samples("reviewed")
    if stored_digest:
        dataset._sample_collection.update_many({}, {"$set": {"digest": stored_digest(frames[0])}})
        load(pool)
    write_frame(frames[1], 30)
    assert list(truth(dataset)[0]) == ["kept.bmp"]


def test_the_short_digests_of_release_0_3_still_recognise_moved_and_touched_images(fo, load, pool, images, tmp_path):
    dataset, _ = load(pool)
    correct(fo, dataset, images)
    for path in images:
        dataset._sample_collection.update_one({"path": str(path)}, {"$set": {"digest": quick_digest(path)}})
        os.utime(path, (1, 1))
    assert truth(dataset) == (CORRECTED, REPORT)
    moved = images[0].parent.rename(tmp_path / "moved")
    assert truth(load(retrained_pool(tmp_path / "second", sorted(moved.iterdir())))[0]) == (CORRECTED, REPORT)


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
    assert len(mtdetr.plan(pool, budget=1)) == 1
