import sys
from pathlib import Path

import pytest

from mtdetr.errors import UserError
from mtdetr.pool import store
from mtdetr.pool.store import open_pool
from mtdetr.s3 import S3Path
from tests.pool.pools import made_up_row, write_image, write_pool


def documents(dataset):
    return {sample["path"]: sample for sample in dataset._sample_collection.find()}


def test_samples_hold_the_thresholded_boxes_most_uncertain_first(load, pool, images):
    dataset, imported = load(pool)
    assert (imported, dataset.persistent, dataset.active_label_schemas) == (5, True, ["labels"])
    assert dataset.load_saved_view("uncertain").values("filepath") == [str(path) for path in images[::-1]]
    sample = dataset.first()
    assert [(box.label, round(box.confidence, 2), box.bounding_box) for box in sample.labels.detections] == [
        ("$dog <b>", 0.9, [0.25, 0.25, 0.25, 0.75]),
        ("cat", 0.6, pytest.approx([0.1, 0.1, 0.2, 0.4])),
    ]
    dog, cat = sample.predictions.detections
    assert [dog.id, cat.id] == [box.id for box in sample.labels.detections]
    assert (cat.top_classes, cat.top_scores) == (["cat", "$dog <b>"], pytest.approx([0.6, 0.1]))
    assert (cat.margin, cat.entropy) == pytest.approx((0.3, 0.898), abs=1e-3)


def test_images_on_s3_are_fetched_only_when_they_are_looked_at(load, bucket, images, tmp_path):
    from mtdetr.review.server import _fetch_if_missing

    source = bucket.upload(images[0].parent, "images")
    pool = write_pool(S3Path.parse(bucket / "pool"), [made_up_row(f"{source}/{path.name}") for path in images])
    bucket.put(f"images/{images[0].name}", b"changed since")
    dataset, imported = load(pool)
    assert (imported, load(pool)[1]) == (5, 0)
    files = list(map(Path, dataset.sort_by("path").values("filepath")))
    assert all(file.is_relative_to(tmp_path) for file in files)
    for file in files[:2]:
        _fetch_if_missing(str(file))
    assert [file.exists() for file in files] == [False, True, False, False, False]


def test_the_annotate_tab_can_describe_every_field(load, pool):
    assert load(pool)[0].generate_label_schemas(scan_samples=False)["predictions"]["type"] == "detections"


def test_raw_documents_are_laid_out_like_those_of_fiftyone(fo, load, pool):
    def layout(value):
        if isinstance(value, dict):
            return {key: layout(item) for key, item in value.items()}
        return [layout(item) for item in value] if isinstance(value, list) else type(value)

    dataset, _ = load(pool)
    boxes = fo.Detections(detections=[fo.Detection(label="cat", bounding_box=[0.5] * 4, confidence=0.5)] * 2)
    extras = {"top_classes": ["a", "b"], "top_scores": [0.5] * 2, "entropy": 0.5, "margin": 0.5}
    predicted = fo.Detections(
        detections=[fo.Detection(label="cat", bounding_box=[0.5] * 4, confidence=0.5, **extras)] * 2
    )
    metadata = fo.ImageMetadata(size_bytes=1, mime_type="image/png", width=1, height=1)
    fields = {"path": "theirs", "stamp": "", "digest": "", "pool_id": "", "uncertainty": 0.5, "confused": []}
    dataset.add_sample(
        fo.Sample("a.png", metadata=metadata, labels=boxes, predictions=predicted, image_changed=False, **fields)
    )
    dataset._sample_collection.update_many({}, {"$unset": {"duplicate_group": ""}})
    stored = documents(dataset)
    assert layout(stored.pop("theirs")) == layout(stored.popitem()[1])


def test_peoples_work_outlives_new_and_changed_images(fo, load, pool, images):
    dataset, _ = load(pool)
    moved, emptied, tagged, box_tagged, untouched = (dataset[str(path)] for path in images)
    moved.labels.detections[0].bounding_box = [0.0, 0.0, 0.5, 0.5]
    emptied.labels.detections = []
    tagged.tags.append("reviewed")
    for sample in (moved, emptied, tagged):
        sample.save()
    dataset.select(box_tagged.id).tag_labels("good", "labels")
    dataset.add_sample_field("note", fo.StringField)
    dataset.set_values("note", ["mine"] * 5)
    before = documents(dataset)
    assert load(pool)[1] == 0
    assert documents(dataset) == before

    paths = [write_image(path, size=(160, 80)) for path in (*images, images[0].with_name("new.png"))]
    assert load(write_pool(pool, [made_up_row(path, size=(160, 80)) for path in paths]))[1] == 6
    after = documents(dataset)
    assert len(after) == len(dataset) == 6
    for path in map(str, images[:4]):
        assert after[path]["image_changed"]
        for field in ("_id", "labels", "tags", "note"):
            assert after[path][field] == before[path][field]
        assert after[path]["proposed"] == before[path]["predictions"]
    untouched.reload()
    assert untouched.labels.detections[0].bounding_box == [0.125, 0.125, 0.125, 0.375]
    assert (untouched.image_changed, untouched.note, untouched.metadata.width) == (False, "mine", 160)


def test_an_import_that_is_cut_short_is_finished_without_loss(fo, load, pool, monkeypatch):
    from pymongo.collection import Collection

    bulk_write = Collection.bulk_write

    def cut_short(collection, writes, **_):
        bulk_write(collection, writes[:1])
        raise SystemExit

    monkeypatch.setattr(store, "ROWS_PER_READ", 2)
    for owner, name, replacement in [
        (fo.Dataset, "activate_label_schemas", lambda *_: sys.exit()),
        (Collection, "bulk_write", cut_short),
    ]:
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(owner, name, replacement)
            load(pool)
    (name,) = (name for name in fo.list_datasets() if name.endswith(open_pool(pool).manifest.id))
    sample = fo.load_dataset(name).first()
    del sample.labels.detections[0]
    sample.save()
    dataset, imported = load(pool)
    assert (imported, dataset.active_label_schemas) == (4, ["labels"])
    assert [len(boxes) for boxes in dataset.values("labels.detections")] == [1, 2, 2, 2, 2]


def test_a_moved_pool_keeps_its_dataset_and_its_previews(load, tmp_path):
    pool = write_pool(tmp_path / "Пул", [made_up_row(write_image(tmp_path / "a.tif"))])
    dataset, _ = load(pool)
    dataset.tag_samples("reviewed")
    again, _ = load(pool.rename(tmp_path / "moved"))
    sample = again.first()
    assert (again.name, sample.tags, sample.image_changed) == (dataset.name, ["reviewed"], False)
    assert Path(sample.filepath).is_file()


def test_images_that_are_gone_or_changed_are_left_out_aloud(load, pool, images, capsys):
    images[0].unlink()
    write_image(images[1], size=(9, 9))
    assert len(load(pool)[0]) == 3
    assert "Left out 2 images" in capsys.readouterr().err


def test_a_newer_dataset_is_refused_by_name(load, pool):
    dataset, _ = load(pool)
    dataset.info["mtdetr"]["format_version"] = 2
    dataset.save()
    with pytest.raises(UserError, match="format version 2"):
        load(pool)
