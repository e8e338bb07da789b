import json

import pytest
from PIL import Image

from mtdetr.data.coco import read_coco, read_json, write_coco
from mtdetr.data.dataset import read_dataset
from mtdetr.errors import UserError
from tests.data import exports
from tests.data.exports import IMAGE, noted

CATEGORIES = [{"id": 9_000_000_000, "name": "dog"}, {"id": 0, "name": "cat"}]


def write(folder, boxes=((0, [10, 5, 20, 10]),), name="labels.json", categories=CATEGORIES, encoding="utf-8", **image):
    (folder / "images").mkdir(exist_ok=True)
    Image.new("RGB", (100, 50)).save(folder / "images" / "a.jpg")
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 100, "height": 50} | image],
        "annotations": [{"image_id": 1, "category_id": category, "bbox": box} for category, box in boxes],
        "categories": categories,
    }
    (folder / name).write_text(json.dumps(content), encoding=encoding)
    return folder / name


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"encoding": "utf-8-sig"},
        {"encoding": "utf-16"},
        {"id": "1"},
        {"width": None, "height": None},
        {"file_name": "C:\\Users\\someone\\images\\a.jpg"},
        {"file_name": "/elsewhere/a.jpg"},
        {"file_name": "A.JPG"},
        {"file_name": "images/c9822ed1-a.jpg"},
        {"file_name": "/data/local-files/?d=%61.jpg"},
        {"file_name": "https://example.com/a.jpg?signature=" + "x" * 300},
        {"width": -1, "height": "0"},
        {"score": float("nan")},
        {"boxes": [("0", ["010", "5.0", 20, 10])]},
        {"width": 200, "height": 100, "boxes": [(0, [20, 10, 40, 20])]},
    ],
)
def test_files_as_tools_save_them_read_alike(tmp_path, change):
    write(tmp_path, **change)
    labels = read_dataset(tmp_path).split("train")
    assert (labels.classes, labels.category_ids, labels.skipped) == (("cat", "dog"), (0, 9_000_000_000), [])
    assert labels.examples[0].boxes.tolist() == [[10, 5, 30, 15]]


def test_unusable_boxes_are_named_and_overhanging_ones_cut(tmp_path):
    boxes = [(0, [90, 40, 30, 30]), (0, [5, 5, 0, 9]), (0, [200, 5, 9, 9]), (5, [5, 5, 9, 9]), (0, None)]
    labels = read_dataset(write(tmp_path, boxes)).split("train")
    assert labels.examples[0].boxes.tolist() == [[90, 40, 100, 50]]
    for item, reason in zip(labels.skipped, ["category id 5", "no area", "outside", "four numbers"], strict=True):
        assert reason in item.reason


@pytest.mark.parametrize(
    ("change", "reason"), [({"file_name": "b.jpg"}, "not found"), ({"width": 50, "height": 100}, "EXIF")]
)
def test_unusable_images_are_named(tmp_path, change, reason):
    with pytest.raises(UserError, match=reason):
        read_dataset(write(tmp_path, **change)).split("train")


def test_splits_share_classes_by_name_whatever_their_ids(tmp_path):
    write(tmp_path, name="train.json")
    write(tmp_path, name="valid.json", categories=[{"id": 0, "name": "dog"}, {"id": 1, "name": "bird"}])
    dataset = read_dataset(tmp_path)
    assert dataset.classes == ("cat", "dog", "bird")
    assert [labels.box_counts() for labels in dataset.splits.values()] == [[1, 0, 0], [0, 1, 0]]


def test_ambiguous_and_broken_files_are_refused(tmp_path):
    write(tmp_path, name="a.json")
    write(tmp_path, name="b.json")
    with pytest.raises(UserError, match="same split"):
        read_dataset(tmp_path)
    with pytest.raises(UserError, match="category id 0 twice"):
        read_dataset(write(tmp_path, categories=[{"id": 0, "name": "a"}, {"id": 0, "name": "b"}]))
    twice = [{"id": 1, "file_name": "left/a.jpg"}, {"id": 2, "file_name": "right/a.jpg"}]
    (tmp_path / "a.json").write_text(json.dumps({"images": twice, "annotations": [], "categories": CATEGORIES}))
    with pytest.raises(UserError, match="are both"):
        read_dataset(tmp_path / "a.json")
    (tmp_path / "a.json").write_text('{"images": [')
    with pytest.raises(UserError, match="not valid JSON"):
        read_dataset(tmp_path / "a.json")


def naming(*names):
    images = [{"id": number, "file_name": name} for number, name in enumerate(names)]
    annotations = [{"image_id": 0, "category_id": 0, "bbox": [1, 1, 5, 5]}]
    return json.dumps({"images": images, "annotations": annotations, "categories": CATEGORIES})


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),
        ("labels/{}.json", "{}_pictures"),
        ("export/{}/annotations/instances_default.json", "export/{}/images/default"),
        ("{}.json", "JPEGImages/{}/day 1"),
    ],
)
def test_each_split_finds_its_own_images_though_they_are_named_alike(tmp_path, labels, images):
    for split in ("train", "val"):
        exports.write(
            tmp_path, {labels.format(split): naming("1.jpg", "2.jpg"), f"{images.format(split)}/1.jpg": IMAGE}
        )
    exports.write(tmp_path, {f"{images.format('train')}/2.jpg": IMAGE, "annotations/captions_val.json": naming()})
    dataset = read_dataset(tmp_path)
    assert dataset.splits["train"].paths() == {tmp_path / images.format("train") / name for name in ("1.jpg", "2.jpg")}
    assert dataset.splits["val"].paths() == {tmp_path / images.format("val") / "1.jpg"}
    assert [item.path for item in dataset.skipped] == ["2.jpg"]


def test_a_split_whose_images_are_missing_does_not_put_its_boxes_on_training_images(tmp_path):
    files = {"train.json": naming("1.jpg"), "val.json": naming("1.jpg").replace("[1, 1,", "[9, 9,")}
    dataset = read_dataset(exports.write(tmp_path, files | {"train/1.jpg": IMAGE}))
    assert [len(labels.examples) for labels in dataset.splits.values()] == [1, 0]
    assert "other boxes" in dataset.skipped[0].reason


def test_an_export_without_its_images_says_where_to_put_them(tmp_path):
    exports.write(tmp_path, {"annotations/instances_default.json": naming("a.jpg")})
    assert noted(read_dataset(tmp_path), "put them in images/") == []
    assert len(read_dataset(exports.write(tmp_path, {"images/a.jpg": IMAGE})).split("train").examples) == 1


def test_conventions_and_other_labels_are_stated(tmp_path):
    files = {"labels.json": naming("a.jpg", "b.jpg"), "a.jpg": IMAGE, "b.jpg": IMAGE, "c.jpg": IMAGE}
    dataset = read_dataset(exports.write(tmp_path, files | {"c.txt": exports.ROW}))
    assert (noted(dataset, "contain no objects"), noted(dataset, "don't list")) == (["b.jpg"], ["c.jpg"])
    assert (dataset.format, noted(dataset, "YOLO labels too")) == ("coco", [])


def test_only_check_mentions_the_images_of_the_file_beside(tmp_path, capsys):
    exports.write(
        tmp_path, {"train.json": naming("a.jpg"), "val.json": naming("b.jpg"), "a.jpg": IMAGE, "b.jpg": IMAGE}
    )
    dataset = read_dataset(tmp_path / "train.json")
    dataset.split("train").mention_skipped()
    assert (capsys.readouterr().err, noted(dataset, "don't list")) == ("", ["b.jpg"])


def test_a_splits_own_folder_wins_over_images_and_over_its_masks(tmp_path):
    files = dict.fromkeys(["images/1.png", "val_annotations/1.png", "val_images/1.png"], IMAGE)
    exports.write(tmp_path, files | {"annotations/valid.json": naming("1.png")})
    assert read_dataset(tmp_path).split("val").paths() == {tmp_path / "val_images/1.png"}


@pytest.mark.parametrize(
    ("attributes", "box"), [({"rotation": 90.0}, [15, 0, 25, 20]), ({"rotation": 0}, exports.BOX), ([3], exports.BOX)]
)
def test_a_box_that_cvat_has_rotated_gives_the_upright_box_around_it(tmp_path, attributes, box):
    file = write(tmp_path)
    file.write_text(file.read_text().replace('"bbox"', f'"attributes": {json.dumps(attributes)}, "bbox"'))
    assert read_dataset(file).split("train").examples[0].boxes[0] == pytest.approx(box, abs=1e-4)


def test_an_image_whose_boxes_cannot_be_read_is_not_taken_as_empty(tmp_path):
    dataset = read_dataset(write(tmp_path, [(0, [])]))
    assert (dataset.splits["all"].examples, "left out" in dataset.skipped[-1].reason) == ([], True)


def test_a_swapped_size_is_settled_by_the_boxes(tmp_path):
    dataset = read_dataset(write(tmp_path, [(0, [60, 5, 20, 10])], width=50, height=100))
    assert dataset.split("train").examples[0].boxes.tolist() == [[60, 5, 80, 15]]
    assert noted(dataset, "swap width and height") == ["a.jpg"]


def test_broken_json_matters_only_among_coco_files(tmp_path):
    exports.write(tmp_path, {"val.json": '{"images": [', "a.jpg": IMAGE, "a.txt": exports.ROW})
    assert read_dataset(tmp_path).format == "yolo"
    with pytest.raises(UserError, match=r"val\.json is not valid JSON"):
        read_dataset(exports.write(tmp_path, {"train.json": naming("a.jpg")}))


def test_what_is_written_reads_back_bit_for_bit(tmp_path):
    labels = read_dataset(write(tmp_path, [(0, [0.1, 1 / 3, 20.7, 9.9]), (9_000_000_000, [1, 2, 3, 4])])).split("all")
    labels.examples[0].crowd[1] = True
    write_coco(labels, file := tmp_path / "run" / "labelled.json")
    for again in (read_coco(file), read_coco(file, read_json(file))):
        assert (again.classes, again.category_ids, again.paths()) == (
            labels.classes,
            labels.category_ids,
            labels.paths(),
        )
        for field in ("boxes", "labels", "crowd"):
            assert getattr(again.examples[0], field).tobytes() == getattr(labels.examples[0], field).tobytes()
