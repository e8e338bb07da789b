import json

import pytest
from PIL import Image

from mtdetr.data.dataset import read_dataset
from mtdetr.errors import UserError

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
    for item, reason in zip(labels.skipped, ["no area", "outside", "category id 5", "four numbers"], strict=True):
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


@pytest.mark.parametrize(
    ("case", "images", "boxes", "classes"),
    [
        ("coco-roboflow-dummy0", 2, 28, 13),
        ("coco-cvat", 3, 16, 20),
        ("coco-id-gaps-crowd", 2, 3, 3),
        ("coco-labelstudio", 2, 13, 7),
        ("coco-fiftyone-GENERATED", 3, 6, 3),
    ],
)
def test_real_exports(shared_data, case, images, boxes, classes):
    dataset = read_dataset(shared_data / "formats" / case)
    examples = [example for labels in dataset.splits.values() for example in labels.examples]
    assert (len(examples), sum(len(e.boxes) for e in examples), len(dataset.classes)) == (images, boxes, classes)
    assert dataset.skipped == []
