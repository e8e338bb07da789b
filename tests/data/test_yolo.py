import json
import shutil

import pytest

from mtdetr.data.dataset import read_dataset
from mtdetr.data.labels import Fault
from mtdetr.errors import UserError
from tests.data.exports import BOX, IMAGE, ROW, contents, noted, write, xml

DOG = "1" + ROW[1:]
NAMES = "names: [cat, dog]\n"
TWO_SPLITS = {"train": {"a.jpg": ["cat"]}, "val": {"b.jpg": ["dog"]}}
ULTRALYTICS = "images/train/a.jpg labels/train/a.txt images/val/b.jpg labels/val/b.txt"
ROBOFLOW = "train/images/a.jpg train/labels/a.txt valid/images/b.jpg valid/labels/b.txt"
FLAT = "images/a.jpg labels/a.txt images/b.jpg labels/b.txt"
SPLITS = "train: images/train\nval: images/val\n"


def two_images(folder, paths, more):
    return write(folder, dict(zip(paths.split(), [IMAGE, ROW, IMAGE, DOG], strict=True)) | more)


@pytest.mark.parametrize(
    ("paths", "more"),
    [
        (ULTRALYTICS, {"coco8.yaml": f"path: ../datasets/coco8\n{SPLITS}test:\nnames:\n  0: cat\n  1: dog"}),
        (ULTRALYTICS, {"data.YML": f"\ufeffpath: E:\\sets\\pets\r\n{SPLITS}{NAMES}".replace("/", "\\")}),
        (ULTRALYTICS, {"cfg/pets.yaml": f"path: ..\n{SPLITS}{NAMES}", "cfg/model.yaml": "nc: 80"}),
        (ULTRALYTICS, {"dataset.yaml": f"train: [/content/images/train/]\nval: /content/images/val\n{NAMES}"}),
        (ULTRALYTICS, {"data.yaml": f"nc: 2\r{NAMES}", "runs/detect/labels/a.txt": DOG, "labels/train/._a.txt": "\0"}),
        (ULTRALYTICS, {"classes.txt": "cat\r\ndog\r\n\r\n".encode("utf-16")}),
        (ULTRALYTICS, {"classes.txt": "cat\r\r\ndog\r\r\n"}),
        (FLAT, {"classes.txt": "cat\ndog", "autosplit_train.txt": "./images/a.jpg", "autosplit_val.txt": "b.jpg"}),
        (ROBOFLOW, {"data.yaml": f"train: ../train/images\nval: ../valid/images\nnc: 2\n{NAMES}"}),
        (ROBOFLOW, {"data.yaml": f"train: Pets-3/train/images\nval: Pets-3/valid/images\n{NAMES}"}),
        (ROBOFLOW, {"data.yaml": f"train: train\n{NAMES}"}),
        (FLAT, {"d.yaml": f"train: x.txt\nval: y.txt\n{NAMES}", "x.txt": "./images/a.jpg", "y.txt": "D:\\b.JPG"}),
        (FLAT, {"classes.txt": "cat\ndog", "splits/train.txt": "a", "splits/val.txt": "b"}),
        ("train/a.jpg train/a.txt valid/b.jpg valid/b.txt", {"train/_darknet.labels": "cat\ndog"}),
        (
            "obj/a.jpg obj/a.txt obj/b.jpg obj/b.txt",
            {"obj.data": "classes = 2\ntrain = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names"}
            | {"obj.names": "cat\ndog", "train.txt": "data/obj/a.jpg", "test.txt": "data/obj/b.jpg"},
        ),
        (
            "train/images/train/a.jpg train/labels/train/a.txt val/images/train/b.jpg val/labels/train/b.txt",
            dict.fromkeys(["train/data.yaml", "val/data.yaml"], f"train: images/train\n{NAMES}"),
        ),
    ],
)
def test_layouts_read_alike(tmp_path, paths, more):
    assert contents(two_images(tmp_path, paths, more)) == TWO_SPLITS
    assert read_dataset(tmp_path).skipped == []


@pytest.mark.parametrize("named", ["images/val", "labels/val", "labels/val/b.txt", "list.txt"])
def test_any_part_can_be_named_and_keeps_its_class_names(tmp_path, named):
    two_images(tmp_path, ULTRALYTICS, {"data.yaml": SPLITS + NAMES, "list.txt": str(tmp_path / "images/val/b.jpg")})
    assert contents(tmp_path / named) == {"all": {"b.jpg": ["dog"]}}


@pytest.mark.parametrize(
    "row",
    [
        f"\ufeff{ROW}\r\n\r\n",
        ROW.encode("utf-16"),
        "0.0\t2e-1  .2 0.2 0.2 ",
        "0 0,2 0,2 0,2 0,2",
        "0, 0.2, 0.2, 0.2, 0.2",
        f"# made by a script\n{ROW} 0.93",
        "0 0.1 0.1 0.3 0.2 0.2 0.3",
        f"{ROW} 0.9 0.9 2 0 0 0",
        f"{ROW} 0 0 0 0 0 0",
    ],
)
def test_rows_as_tools_save_them_read_alike(tmp_path, row):
    dataset = read_dataset(write(tmp_path, {"a.PNG": IMAGE, "a.TXT": row}))
    assert (dataset.split("train").examples[0].boxes.tolist(), dataset.skipped) == ([BOX], [])


def test_keypoints_that_look_like_a_polygon_are_told_by_the_description(tmp_path):
    write(tmp_path, {"a.jpg": IMAGE, "a.txt": f"{ROW} 0.9 0.9", "data.yaml": f"kpt_shape: [1, 2]\n{NAMES}"})
    assert read_dataset(tmp_path).split("train").examples[0].boxes.tolist() == [BOX]


def test_a_sixth_number_is_not_dropped_in_silence(tmp_path):
    assert noted(read_dataset(write(tmp_path, {"a.jpg": IMAGE, "a.txt": f"{ROW} 1.57"})), "confidence") == ["a.jpg"]


def test_a_path_may_start_in_the_datasets_folder(tmp_path):
    for name in ("pets", "others"):
        two_images(tmp_path / "datasets" / name, ULTRALYTICS, {})
    dataset = read_dataset(write(tmp_path, {"pets.yaml": f"path: pets\n{SPLITS}{NAMES}"}) / "pets.yaml")
    assert (dataset.split("val").paths(), dataset.skipped) == ({tmp_path / "datasets/pets/images/val/b.jpg"}, [])


def test_own_class_names_win_over_a_neighbours_description(tmp_path):
    two_images(write(tmp_path, {"data.yaml": "names: [car, bus]"}) / "pet_data", FLAT, {"classes.txt": "cat\ndog"})
    assert read_dataset(tmp_path / "pet_data").classes == ("cat", "dog")


def test_a_list_has_the_class_names_beside_it(tmp_path):
    write(tmp_path, {"data/a.jpg": IMAGE, "data/a.txt": ROW, "obj.names": "cat", "images.txt": "data/a.jpg"})
    assert contents(tmp_path / "images.txt") == {"all": {"a.jpg": ["cat"]}}


def test_a_listed_image_is_never_taken_from_another_folder(tmp_path):
    lists = {"data.yaml": f"train: t.txt\nval: v.txt\n{NAMES}", "t.txt": "./one/images/a.jpg"}
    lists["v.txt"] = "./two/images/a.jpg\n./two/images/b.jpg"
    two_images(tmp_path, "one/images/a.jpg one/labels/a.txt two/images/b.jpg two/labels/b.txt", lists)
    assert contents(tmp_path) == TWO_SPLITS


def test_test_images_are_not_trained_on_and_validation_images_are_named(tmp_path):
    files = {"data.yaml": f"train: images\nval: images/val\ntest: images/test\n{NAMES}"}
    dataset = read_dataset(
        two_images(tmp_path, ULTRALYTICS, files | {"images/test/c.jpg": IMAGE, "labels/test/c.txt": ROW})
    )
    assert {path.name for path in dataset.split("train").paths()} == {"a.jpg", "b.jpg"}
    assert (noted(dataset, "also in the test"), noted(dataset, "validation only")) == (["c.jpg"], ["b.jpg"])


def test_names_stay_text_and_keep_their_ids(tmp_path):
    write(tmp_path, {"a.jpg": IMAGE, "a.txt": "7" + ROW[1:], "data.yaml": "names: {7: no, 2: 007, 40: null}"})
    labels = read_dataset(tmp_path).split("train")
    assert (labels.classes, labels.category_ids, labels.box_counts()) == (("007", "no", "null"), (2, 7, 40), [0, 1, 0])


def test_label_studios_ids_win_over_its_list(tmp_path):
    notes = json.dumps({"categories": [{"id": 1, "name": "cat"}, {"id": 0, "name": "dog"}]})
    two_images(tmp_path, FLAT, {"notes.json": notes, "classes.txt": "cat\ndog"})
    assert contents(tmp_path) == {"all": {"a.jpg": ["dog"], "b.jpg": ["cat"]}}


def test_label_studios_prefix_is_looked_past_unless_two_files_share_a_name(tmp_path):
    labels = {"labels/0005f269-a.txt": ROW, "labels/0018e72c__day%201%2Fb.txt": DOG}
    labels |= {"labels/aaaaaaaa-c.txt": ROW, "labels/bbbbbbbb-c.txt": DOG}
    dataset = read_dataset(write(tmp_path, labels | {f"images/{name}.jpg": IMAGE for name in "abc"}))
    assert contents(tmp_path) == {"all": {"a.jpg": ["0"], "b.jpg": ["1"]}}
    assert [item.fault for item in dataset.skipped].count(Fault.MISSING_IMAGE) == 2


def test_class_order_can_differ_between_splits(tmp_path):
    two_images(tmp_path, ULTRALYTICS, {"labels/train/classes.txt": "cat\ndog", "labels/val/classes.txt": "dog\ncat"})
    assert contents(tmp_path)["val"] == {"b.jpg": ["cat"]}
    with pytest.raises(UserError, match="number the same classes differently"):
        read_dataset(write(tmp_path, {"data.yaml": SPLITS + NAMES}))


def test_a_missing_image_is_never_taken_from_another_split(tmp_path):
    two_images(tmp_path, ULTRALYTICS, {"labels/val/a.txt": DOG, "data.yaml": SPLITS + NAMES})
    listed = {"lists.yaml": f"train: images/train\nval: v.txt\n{NAMES}", "v.txt": "/x/val/a.jpg\n/x/val/b.jpg"}
    for source in (tmp_path, write(tmp_path, listed) / "lists.yaml"):
        assert contents(source) == TWO_SPLITS
        assert [item.fault for item in read_dataset(source).skipped] == [Fault.MISSING_IMAGE]


def test_a_copy_is_read_and_not_the_original_that_it_names(tmp_path):
    original = two_images(tmp_path / "one", ULTRALYTICS, {"data.yaml": f"path: {tmp_path / 'one'}\n{SPLITS}{NAMES}"})
    copy = write(shutil.copytree(original, tmp_path / "two"), {"labels/val/b.txt": ROW})
    assert contents(copy)["val"] == {"b.jpg": ["cat"]}
    assert contents(copy / "data.yaml") == TWO_SPLITS
    assert noted(read_dataset(copy / "data.yaml"), "leads out") == ["train", "val"]


def test_a_val_split_that_repeats_train_is_left_out(tmp_path):
    two_images(tmp_path, FLAT, {"data.yaml": f"train: images\nval: images\ntest: nowhere\n{NAMES}"})
    dataset = read_dataset(tmp_path)
    assert (list(dataset.splits), noted(dataset, "val split is left out")) == (["train"], [])


@pytest.mark.parametrize(("split", "mentions"), [("test", 0), ("val", 1)])
def test_a_missing_split_is_mentioned_once_unless_training_needs_none(tmp_path, capsys, split, mentions):
    two_images(tmp_path, FLAT, {"data.yaml": f"train: images\n{split}: nowhere\n{NAMES}"})
    dataset = read_dataset(tmp_path)
    dataset.split("train").mention_skipped()
    assert len(capsys.readouterr().err.splitlines()) == len(dataset.skipped) == mentions
    assert "nowhere" in str([*dataset.notes, *dataset.skipped])


def test_an_image_with_no_label_file_is_background_unless_labelling_is_unfinished(tmp_path):
    two_images(tmp_path, FLAT, {"images/c.jpg": IMAGE, "images/d.jpg": IMAGE, "images/d.xml": xml(), "x/e.jpg": IMAGE})
    dataset = read_dataset(tmp_path)
    assert contents(tmp_path) == {"all": {"a.jpg": ["0"], "b.jpg": ["1"], "c.jpg": []}}
    assert (noted(dataset, "background"), noted(dataset, "not used")) == (["c.jpg"], ["e.jpg"])
    assert "but an XML file" in dataset.skipped[0].reason
    write(tmp_path, {f"images/{number}.jpg": IMAGE for number in range(10)})
    assert list(contents(tmp_path)["all"]) == ["a.jpg", "b.jpg"]
    assert [item.fault for item in read_dataset(tmp_path).skipped] == [Fault.UNLABELLED] * 12


def test_images_of_another_label_folder_do_not_become_background(tmp_path):
    paths = "images/a.jpg labels/train/a.txt images/b.jpg labels/val/b.txt"
    two_images(tmp_path, paths, {"labels/classes.txt": "cat\ndog"})
    assert contents(tmp_path) == TWO_SPLITS
    assert contents(tmp_path / "labels/train") == {"all": {"a.jpg": ["cat"]}}


def test_bad_rows_are_named_and_an_unreadable_file_is_no_background(tmp_path):
    rows = [ROW, "0 .5 .5 0 .1", "0 1.5 .5 .1 .1", "5 .5 .5 .1 .1", "0 .5 .5", "0 1 1 .2 .2"]
    write(tmp_path, {"a.jpg": IMAGE, "a.txt": "\n".join(rows), "b.jpg": IMAGE, "b.txt": "0 20 10 20 10"})
    dataset = read_dataset(write(tmp_path, {"classes.txt": "cat"}))
    [example] = dataset.split("train").examples
    assert (example.boxes.tolist(), noted(dataset, "cut")) == ([BOX, [90, 45, 100, 50]], ["a.jpg"])
    assert {item.fault: item.reason.partition("line ")[2][0] for item in dataset.skipped} == {
        Fault.NO_AREA: "2",
        Fault.OUTSIDE: "3",
        Fault.UNKNOWN_CLASS: "4",
        Fault.MALFORMED: "5",
        Fault.UNUSABLE_FILE: "1",
    }
    assert "pixels" in dataset.skipped[-1].reason


def test_links_are_followed_but_not_in_circles(tmp_path):
    two_images(tmp_path, "store/a.jpg set/labels/a.txt store/b.jpg set/labels/b.txt", {})
    (tmp_path / "set/images").symlink_to(tmp_path / "store")
    (tmp_path / "store/up").symlink_to(tmp_path)
    (tmp_path / "set/self").symlink_to("self")
    assert read_dataset(tmp_path / "set").split("train").paths() == set(tmp_path.glob("store/*.jpg"))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"data.yaml": f"nc: 3\n{NAMES}"}, "nc: 3 but 2 names"),
        ({"data.yaml": "names: [cat"}, "not valid YAML"),
        ({"data.yaml": "names: {cat: 0}"}, "must be a list"),
        ({"classes.txt": "café".encode("cp1252")}, "not UTF-8"),
        ({"classes.txt": "cat\n\ndog\nbird"}, "empty line"),
        ({"classes.txt": "dog\ncat", "data.yaml": NAMES}, "number the same classes differently"),
        ({"a.yaml": NAMES, "b.yaml": "names: [dog, cat]"}, "Name the one"),
        ({"a.names": "cat\ndog", "b.names": "dog\ncat"}, "different class names"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, files, cause):
    with pytest.raises(UserError, match=cause):
        read_dataset(two_images(tmp_path, FLAT, files))


def test_two_sets_of_labels_for_the_same_images_are_refused_until_one_is_named(tmp_path):
    write(tmp_path, {"images/a.jpg": IMAGE, "first/a.txt": ROW, "second/a.txt": DOG})
    with pytest.raises(UserError, match="different labels"):
        read_dataset(tmp_path)
    assert contents(tmp_path / "second") == {"all": {"a.jpg": ["1"]}}
