import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from mtdetr.data import label_folder
from mtdetr.data.dataset import read_dataset
from mtdetr.data.label_folder import write_label_folder
from mtdetr.data.labels import Example, LabelSet
from mtdetr.data.receipt import RECEIPT_NAME, Receipt
from mtdetr.errors import UserError
from tests.pool.pools import write_frame, write_image

CLASSES = ("no", "<кот> & co", "never seen")
NAMES = ("a/1.jpg", "b/1.jpg", "b/1.png", "1-2.jpg", "classes.jpg", "train.jpg", "#x 1.jpg", "снимок 7.JPG", "a.b.jpg")


def example(path, index):
    boxes = np.float32([[index, 2, 30, 20], [40, 10, 80, 40]])[: index % 3]
    return Example(write_image(path, index), 80, 40, boxes, np.arange(len(boxes)), np.zeros(len(boxes), bool))


@pytest.fixture
def write(tmp_path):
    examples = [example(tmp_path / "images" / name, index) for index, name in enumerate(NAMES)]

    def write(format="coco", ids=(3, 0, 17), dataset=None, validation=0):
        parts = {"train": examples[validation:], "val": examples[:validation]}
        splits = {name: LabelSet(CLASSES, ids, part) for name, part in parts.items() if part}
        write_label_folder(
            splits, tmp_path / "out", format, Receipt(classes=CLASSES, category_ids=ids, dataset=dataset)
        )
        return splits

    return write


def contents(labels):
    return {
        each.path.read_bytes(): ([labels.classes[label] for label in each.labels], each.boxes.round(2).tolist())
        for each in labels.examples
    }


@pytest.mark.parametrize("validation", [0, 2])
@pytest.mark.parametrize("ids", [(3, 0, 17), (-1, 5, 10**12)])
@pytest.mark.parametrize("format", ["coco", "yolo", "voc"])
def test_what_is_written_reads_back_whatever_the_images_are_called(write, tmp_path, format, ids, validation):
    splits = write(format, ids, validation=validation)
    read = read_dataset(tmp_path / "out")
    assert (read.format, read.classes, read.splits["train"].category_ids, read.skipped) == (format, CLASSES, ids, [])
    (tmp_path / "out" / RECEIPT_NAME).unlink()
    for each in (read, read_dataset(tmp_path / "out")):
        assert {name: contents(part) for name, part in each.splits.items()} == {
            name: contents(part) for name, part in splits.items()
        }


@pytest.mark.parametrize("format", ["coco", "yolo", "voc"])
def test_the_boxes_of_a_rotated_photo_stay_upright(tmp_path, format):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = example(tmp_path / "turned.jpg", 2)
    Image.new("RGB", (40, 80)).save(upright.path, exif=exif)
    labels = LabelSet(CLASSES, (3, 0, 17), [upright])
    write_label_folder({"train": labels}, tmp_path / "out", format, Receipt(classes=CLASSES, category_ids=(3, 0, 17)))
    assert contents(read_dataset(tmp_path / "out").split("train")) == contents(labels)


@pytest.mark.parametrize("name", ["cat ", "c\x01t"])
def test_voc_refuses_a_class_name_that_would_not_come_back(tmp_path, name):
    labels = LabelSet((name,), (1,), [example(tmp_path / "a.jpg", 1)])
    with pytest.raises(UserError, match="VOC can't hold"):
        write_label_folder({"train": labels}, tmp_path / "out", "voc", Receipt(classes=(name,), category_ids=(1,)))


def test_the_files_themselves_hold_the_users_ids(write, tmp_path):
    write("coco")
    assert {box["category_id"] for box in json.loads((tmp_path / "out/train.json").read_text())["annotations"]} == {
        0,
        3,
    }
    write("yolo")
    names = yaml.safe_load((tmp_path / "out/data.yaml").read_bytes())["names"]
    assert (list(names), names[3], names[0]) == (list(range(18)), *CLASSES[:2])
    assert (tmp_path / "out/labels/train/1-2.txt").read_text() == "3 0.193750 0.275000 0.362500 0.450000\n"
    assert not (tmp_path / "out/train.json").exists()


def test_a_folder_that_may_hold_someones_work_is_left_alone(write, tmp_path):
    write("yolo")
    assert all(path.is_symlink() for path in tmp_path.glob("out/images/train/*"))
    write("yolo", dataset="first")
    assert not any(path.is_symlink() for path in tmp_path.glob("out/images/train/*"))
    for other in (None, "second"):
        with pytest.raises(UserError, match="holds the reviewed labels of another dataset, first"):
            write(dataset=other)
    (edited := tmp_path / "out/labels/train/1.txt").write_text("3 0.5 0.5 0.1 0.1\n")
    with pytest.raises(UserError, match="has been changed"):
        write(dataset="first")
    (tmp_path / "out" / RECEIPT_NAME).unlink()
    with pytest.raises(UserError, match="is not empty"):
        write()
    assert edited.read_text().startswith("3 0.5")


@pytest.mark.parametrize("change", ["image", "link"])
def test_an_edited_image_or_an_added_link_is_a_change(write, tmp_path, change):
    write(dataset="first")
    if change == "image":
        write_image(tmp_path / "out/images/1.jpg", seed=99)
    else:
        (tmp_path / "out/more").symlink_to(tmp_path / "images")
    with pytest.raises(UserError, match="has been changed"):
        write(dataset="first")


def test_a_folder_is_not_written_from_its_own_images(write, tmp_path):
    write()
    again = {"train": read_dataset(tmp_path / "out").split("train")}
    with pytest.raises(UserError, match="holds some of the images"):
        write_label_folder(again, tmp_path / "out", "coco", Receipt(classes=CLASSES, category_ids=(3, 0, 17)))


def test_a_kill_leaves_the_old_labels_or_a_folder_that_says_it_is_unfinished(write, tmp_path, monkeypatch):
    def kill(*arguments, **options):
        raise KeyboardInterrupt

    write("voc")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(label_folder, "_place", kill)
        write("coco")
    assert read_dataset(tmp_path / "out").format == "voc"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(label_folder, "_move_in", kill)
        write("coco")
    with pytest.raises(UserError, match="has not finished"):
        read_dataset(tmp_path / "out")
    write("coco")
    assert read_dataset(tmp_path / "out").format == "coco"


def write_reviewed(folder, paths, format="coco", dataset="pool-1"):
    boxes = np.float32([[8, 4, 24, 20]]), np.zeros(1, np.int64), np.zeros(1, bool)
    labels = LabelSet(("cat",), (7,), [Example(path, *Image.open(path).size, *boxes) for path in paths])
    receipt = Receipt(classes=("cat",), category_ids=(7,), dataset=dataset, dataset_id="1")
    write_label_folder({"train": labels}, folder, format, receipt)
    return {path.name: path.read_bytes() for path in read_dataset(folder).split("train").paths()}


def test_a_name_never_passes_to_another_image_and_no_image_that_stays_is_ever_missing(tmp_path, monkeypatch):
    first, second, third = (write_image(tmp_path / str(seed) / "a.jpg", seed) for seed in range(3))
    out, move, seen = tmp_path / "out", Path.replace, []
    assert write_reviewed(out, [second]) == {"a.jpg": second.read_bytes()}
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *paths: (seen.append((out / "images/a.jpg").exists()), move(*paths)))
        assert write_reviewed(out, [first, second]) == {"a.jpg": second.read_bytes(), "a-2.jpg": first.read_bytes()}
    assert set(seen) == {True}
    write_reviewed(out, [first])
    assert write_reviewed(out, [first, third], "voc") == {"a-2.jpg": first.read_bytes(), "a-3.jpg": third.read_bytes()}


def test_a_predicted_image_keeps_its_name_too_and_when_it_has_been_reviewed(tmp_path):
    first, second = (write_image(tmp_path / str(seed) / "a.jpg", seed) for seed in range(2))
    write_reviewed(tmp_path / "out", [second], dataset=None)
    for dataset in (None, "pool-1", "pool-1"):
        written = write_reviewed(tmp_path / "out", [first, second], dataset=dataset)
        assert written == {"a.jpg": second.read_bytes(), "a-2.jpg": first.read_bytes()}


def test_no_reviewed_image_leaves_the_folder_unsaid(tmp_path, capsys):
    images = [write_image(tmp_path / f"{seed}.jpg", seed) for seed in range(2)]
    for _ in range(2):
        write_reviewed(tmp_path / "out", images)
    assert "Taking" not in capsys.readouterr().err
    write_reviewed(tmp_path / "out", images[:1])
    assert f"no longer marked reviewed for these classes, such as {images[1]}" in capsys.readouterr().err


def test_the_last_copy_of_a_frame_is_not_taken_for_another_frame(tmp_path):
    kept, gone = write_frame(tmp_path / "1.bmp", 10), write_frame(tmp_path / "2.bmp", 30)
    write_reviewed(tmp_path / "out", [kept, gone])
    gone.unlink()
    with pytest.raises(UserError, match="whose original is gone"):
        write_reviewed(tmp_path / "out", [kept])


def test_a_folder_of_version_1_is_read_guarded_and_written_again(workdir):
    """`version_1` is never rewritten. The originals that it names don't exist."""
    out = shutil.copytree(Path(__file__).parent / "version_1", workdir / "out")
    read = read_dataset(out)
    assert (read.classes, read.splits["train"].category_ids, read.corrections.kept) == (("cat", "dog"), (7, 90), 2)
    moved = sorted(shutil.copytree(out / "images", workdir / "moved").iterdir())
    with pytest.raises(UserError, match=r"original is gone or changed, such as images/b\.png"):
        write_reviewed(out, moved[:1])
    assert write_reviewed(out, moved).keys() == {"a.png", "b.png"}
