import json
from pathlib import Path

import pytest
from PIL import Image

import mtdetr
from mtdetr.data.coco import read_coco
from mtdetr.data.corrections import Corrections
from mtdetr.errors import UserError
from mtdetr.s3 import S3Path
from mtdetr.settings import build_config
from mtdetr.training.selection import select_data
from mtdetr_cli.main import main
from tests.pool.pools import made_up_row, write_image, write_pool
from tests.review.rounds import CORRECTED, boxes_by_name, correct
from tests.tiny import TINY_TRAINING


@pytest.fixture
def corrected(fo, load, pool, images):
    dataset, _ = load(pool)
    correct(fo, dataset, images)
    return dataset


def test_predictions_are_written_without_fiftyone(pool, images, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("mtdetr.database.find_spec", lambda name: None)
    images[0].unlink()
    for threshold, boxes in (([], 8), (["--threshold", "0.8"], 4), (["--threshold", "0"], 12)):
        assert main(["labels", str(pool), "--out", str(tmp_path / "out"), "--format=yolo", "--json", *threshold]) == 0
        done = json.loads(capfd.readouterr().out)
        assert (done["images"], done["boxes"], done["skipped"][0]["path"]) == (4, boxes, str(images[0]))
        assert sum(mtdetr.read_dataset(done["path"]).split("train").box_counts()) == boxes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "csv"}, "Choose from coco, yolo, voc"),
        ({"threshold": 50}, "from 0 to 1"),
        ({"threshold": 0.5, "reviewed": True}, "Leave one"),
        ({"reviewed": True}, "have not been opened"),
        ({"out": "s3://bucket/labels"}, "on this machine"),
    ],
)
def test_mistakes_are_named_and_write_nothing(pool, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        mtdetr.labels(pool, **{"out": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()


def test_only_marked_images_come_home_in_every_format(corrected, pool, tmp_path, capfd):
    for format in ("coco", "yolo", "voc"):
        done = mtdetr.labels(pool, out=tmp_path / "out", format=format, reviewed=True)
        read = mtdetr.read_dataset(done)
        assert (read.format, boxes_by_name(read.splits["train"])) == (format, CORRECTED)
        assert (read.classes, read.splits["train"].category_ids) == (("cat", "$dog <b>", "bird"), (7, 90, 91))
        assert read.corrections == done.corrections == Corrections(3, 2, 1, 1, 1, 2)
    assert "1 image has edits or tagged boxes but no reviewed mark" in capfd.readouterr().err


@pytest.mark.parametrize("loss", [Path.unlink, lambda path: write_image(path, seed=9)])
def test_writing_again_drops_an_unmarked_image_but_never_a_last_copy(corrected, pool, images, tmp_path, loss):
    mtdetr.labels(pool, out=tmp_path / "out", reviewed=True)
    corrected.match({"path": str(images[1])}).untag_samples("reviewed")
    assert mtdetr.labels(pool, out=tmp_path / "out", reviewed=True).images == 2
    loss(images[0])
    with pytest.raises(UserError, match=r"1 reviewed image whose original is gone or changed, such as .*00\.png"):
        mtdetr.labels(pool, out=tmp_path / "out", reviewed=True)
    assert list(boxes_by_name(mtdetr.read_dataset(tmp_path / "out").split("train"))) == ["00.png", "02.png"]


def test_written_labels_outlive_their_database(corrected, load, pool, tmp_path):
    mtdetr.labels(pool, out=tmp_path / "out", reviewed=True)
    corrected.delete()
    load(pool)[0].limit(1).tag_samples("reviewed")
    with pytest.raises(UserError, match="another dataset"):
        mtdetr.labels(pool, out=tmp_path / "out", reviewed=True)
    assert boxes_by_name(mtdetr.read_dataset(tmp_path / "out").split("train")) == CORRECTED


def test_an_edited_image_with_another_tag_is_counted_as_unmarked(corrected, pool, tmp_path, capfd):
    corrected.tag_samples("night")
    mtdetr.labels(pool, out=tmp_path / "out", reviewed=True)
    assert "1 image has edits" in capfd.readouterr().err
    mtdetr.read_dataset(f"fiftyone:{corrected.name}")
    assert "1 image has edits" in capfd.readouterr().err


def test_tagging_boxes_is_not_marking_an_image(load, pool, tmp_path):
    load(pool)[0].limit(2).tag_labels("reviewed")
    with pytest.raises(UserError, match="2 images have edits or tagged boxes"):
        mtdetr.labels(pool, out=tmp_path / "out", reviewed=True)


def test_training_takes_a_dataset_and_starts_anew_after_each_correction(corrected, shapes, images, workdir):
    def train():
        return mtdetr.train([shapes / "data", corrected], unlabeled=images[0].parent, steps=2, settings=TINY_TRAINING)

    first = train()
    learned = boxes_by_name(read_coco(first.path / "labelled.json"))
    assert (len(learned), {name: learned[name] for name in CORRECTED}) == (27, CORRECTED)
    assert first.corrections.added == 1
    assert mtdetr.train(config=first.path / "config.yaml").path == first.path
    sample = corrected.first()
    sample.labels.detections[1].label = "bird"
    sample.save()
    assert train().path != first.path


def test_reviewed_images_on_s3_are_fetched_and_leave_the_unlabelled_ones(load, bucket, images, tmp_path):
    source = bucket.upload(images[0].parent, "images")
    pool = write_pool(tmp_path / "remote", [made_up_row(f"{source}/{path.name}") for path in images])
    dataset, _ = load(pool)
    dataset.limit(2).tag_samples("reviewed")
    for data in (f"fiftyone:{dataset.name}", str(mtdetr.labels(pool, out=tmp_path / "out", reviewed=True).path)):
        chosen = select_data(build_config({"preset": "small", "data": data, "unlabeled": source}))
        assert sorted(path.read_bytes() for path in chosen.labelled.paths()) == sorted(map(Path.read_bytes, images[:2]))
        assert chosen.unlabelled == [S3Path.parse(f"{source}/{path.name}") for path in images[2:]]
    assert len(mtdetr.read_dataset(mtdetr.labels(pool, out=tmp_path / "predicted")).split("train").examples) == 5


def test_anyones_dataset_is_read_by_its_tags(fo, images):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (80, 40)).save(turned := images[0].with_name("turned.jpg"), exif=exif)
    dataset = fo.Dataset("my #1")
    for path, tags in ((turned, []), (images[1], ["validation"]), (images[2], []), (images[3], [])):
        boxes = fo.Detections(detections=[fo.Detection(label="cat", bounding_box=[0, 0, 0.5, 0.5], iscrowd=len(tags))])
        dataset.add_sample(fo.Sample(str(path), tags=tags, mine=boxes, guesses=boxes.copy(), path="not ours"))
    for source, message in (("gone", "has no dataset gone"), ("my #1", "#FIELD"), ("my #1#mine", "marked reviewed")):
        with pytest.raises(UserError, match=message):
            mtdetr.read_dataset(f"fiftyone:{source}")
    dataset.limit(3).tag_samples("reviewed")
    dataset.select(dataset.values("id")[2]).clear_sample_field("mine")
    read = mtdetr.read_dataset("fiftyone:my #1#mine")
    assert boxes_by_name(read.splits["train"]) == {"02.png": [], "turned.jpg": [("cat", [0, 0, 20, 40])]}
    assert (read.splits["val"].examples[0].crowd.tolist(), read.corrections) == ([True], None)
    with pytest.raises(UserError, match="whole FiftyOne dataset"):
        mtdetr.train(dataset.limit(1))
