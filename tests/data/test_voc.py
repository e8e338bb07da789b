import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from mtdetr.data.dataset import read_dataset
from mtdetr.data.images import read_image
from mtdetr.data.labels import Fault
from mtdetr.errors import UserError
from tests.data.exports import BOX, IMAGE, contents, noted, thing, write, xml

DOG = xml(thing("dog"))
TWO_SPLITS = {"train": {"a.jpg": ["cat"]}, "val": {"b.jpg": ["dog"]}}


def year(name, **lists):
    files = {f"{name}/ImageSets/Main/{split}.txt": "\n".join(ids) for split, ids in lists.items()}
    for id_ in {id_.split()[0] for ids in lists.values() for id_ in ids}:
        files |= {f"{name}/JPEGImages/{id_}.jpg": IMAGE, f"{name}/Annotations/{id_}.xml": xml(thing(name))}
        files |= {f"{name}/SegmentationClass/{id_}.png": IMAGE}
    return files


@pytest.mark.parametrize(
    ("paths", "more"),
    [
        ("train/a.jpg train/a.xml valid/b.jpg valid/b.xml", {"README.roboflow.txt": "Exported"}),
        ("train/data/a.jpg train/labels/a.xml validation/data/b.jpg validation/labels/b.xml", {}),
        ("images/train/a.jpg annotations/train/A.XML images/val/b.jpg annotations/valid/b.jpg.xml", {}),
        ("train_images/a.jpg train_annots/a.xml val_images/b.jpg val_annots/b.xml", {}),
        ("TrainImages/a.jpg TrainAnnotations/a.xml ValImages/b.jpg ValAnnotations/b.xml", {}),
        ("trainset/a.jpg trainset/a.xml validset/b.jpg validset/b.xml", {}),
        ("train/test_tube/a.jpg train/test_tube/a.xml val/toy_train/b.jpg val/toy_train/b.xml", {}),
        ("training/my_train/a.jpg training/my_train/a.xml training/my_val/b.jpg training/my_val/b.xml", {}),
        ("images/train/a.jpg xml/a.xml images/val/b.jpg xml/b.xml", {}),
        (
            "JPEGImages/x/a.jpg Annotations/x/a.xml JPEGImages/y/b.jpg Annotations/y/b.xml",
            {"ImageSets/Main/Train.txt": "\ufeffx/a\r\n\r\n", "ImageSets/Main/Validation.txt": "y\\b.jpg"},
        ),
        (
            "JPEGImages/a.jpg Annotations/a.xml JPEGImages/b.jpg Annotations/b.xml",
            {"ImageSets/Main/trainval.txt": "a\nb", "ImageSets/Main/val.txt": "b", "ImageSets/Main/test.txt": ""},
        ),
        (
            "images/a.jpg annotations/xmls/a.xml images/b.jpg annotations/xmls/b.xml",
            {"train.txt": "./images/a.jpg ./annotations/a.xml", "valid.txt": "./images/b.jpg ./annotations/b.xml"},
        ),
    ],
)
def test_layouts_read_alike(tmp_path, paths, more):
    write(tmp_path, dict(zip(paths.split(), [IMAGE, xml(), IMAGE, DOG], strict=True)) | more)
    assert contents(tmp_path) == TWO_SPLITS
    assert read_dataset(tmp_path).skipped == []


def test_a_devkit_merges_its_years_and_a_list_names_one_split(tmp_path):
    lists = {"train": "1", "val": "2", "trainval": "12", "test": "3", "train_val": ["1 -1", "2  1"]}
    write(tmp_path, year("VOC2007", **lists) | year("VOC2012", train="4", val="1"))
    write(tmp_path, {"VOC2007/ImageSets/Layout/train.txt": "3", "VOC2012/Annotations/9.xml": DOG})
    write(tmp_path, {"VOC2012/JPEGImages/9.jpg": IMAGE})
    assert contents(tmp_path) == {
        "train": {"1.jpg": ["VOC2007"], "4.jpg": ["VOC2012"]},
        "val": {"2.jpg": ["VOC2007"], "1.jpg": ["VOC2012"]},
        "test": {"3.jpg": ["VOC2007"]},
    }
    assert [(item.path[-5:], item.fault) for item in read_dataset(tmp_path).skipped] == [("9.xml", Fault.UNLISTED)]
    main = tmp_path / "VOC2007/ImageSets/Main"
    for name, split, images in (("trainval", "train", "12"), ("test", "val", "3"), ("train_val", "val", "12")):
        labels = read_dataset(main / f"{name}.txt").split(split)
        assert ("".join(example.path.stem for example in labels.examples), labels.skipped) == (images, [])


@pytest.mark.parametrize("named", ["Annotations", "JPEGImages", "Annotations/a.xml"])
def test_any_part_can_be_named(tmp_path, named):
    write(tmp_path, {"Annotations/a.xml": xml(), "JPEGImages/a.jpg": IMAGE})
    assert contents(tmp_path / named) == {"all": {"a.jpg": ["cat"]}}


@pytest.mark.parametrize(
    "content",
    [
        xml(thing("猫")).encode("utf-8-sig"),
        xml(thing("猫")).encode("utf-16"),
        ('<?xml version="1.0" encoding="GBK"?>' + xml(thing("猫"))).encode("gbk"),
        '\r\n<?xml version="1.0"?>\r\n' + xml(thing("\r\n  猫 <!-- a cat -->\r\n")),
        xml(thing("猫")).replace("<annotation>", '<annotation xmlns="urn:voc" verified="yes">'),
        xml(thing("猫", ["10.0", " 5 ", "3e1", 15]), size=(0, 0)),
        xml(thing("猫", more="<difficult>Unspecified</difficult>"), size=("", "")),
        xml(thing("猫", [20, 10, 60, 30]), size=(200, 100)),
        xml(thing("猫", more=thing("head", [1, 1, 2, 2]).replace("object", "part"))),
    ],
)
def test_files_as_tools_save_them_read_alike(tmp_path, content):
    dataset = read_dataset(write(tmp_path, {"a.jpg": IMAGE, "a.xml": content}))
    [example] = dataset.split("train").examples
    assert (dataset.classes, example.boxes.tolist(), example.crowd.tolist()) == (("猫",), [BOX], [False])
    assert dataset.skipped == []


def test_difficult_boxes_are_ignored_and_classes_numbered_by_the_alphabet(tmp_path):
    things = [
        thing("zebra", more="<difficult>1</difficult>"),
        thing("cat", more="<difficult>True</difficult>"),
        thing(),
    ]
    labels = read_dataset(write(tmp_path, {"a.jpg": IMAGE, "a.xml": xml(*things)})).split("train")
    assert (labels.classes, labels.category_ids) == (("cat", "zebra"), (1, 2))
    assert (labels.box_counts(), labels.box_counts(crowd=True)) == ([1, 0], [2, 1])


def test_a_box_that_cvat_has_rotated_gives_the_upright_box_around_it(tmp_path):
    rotation = "<attributes><attribute><name>rotation</name><value>30.0</value></attribute></attributes>"
    dataset = read_dataset(write(tmp_path, {"a.jpg": IMAGE, "a.xml": xml(thing(box=[30, 20, 70, 30], more=rotation))}))
    corners = (np.array([-20 - 5j, 20 - 5j, 20 + 5j, -20 + 5j]) * np.exp(1j * np.pi / 6)) + 50 + 25j
    around = [corners.real.min(), corners.imag.min(), corners.real.max(), corners.imag.max()]
    assert dataset.split("train").examples[0].boxes[0] == pytest.approx(around)
    assert noted(dataset, "rotated") == ["a.jpg"]


def test_the_name_inside_counts_only_where_the_files_own_does_not_settle_it(tmp_path):
    files = {"a.xml": xml(filename="b.jpg"), "7.xml": xml(thing("dog"), filename="C:\\x\\b.jpg")}
    files |= {"c.xml": xml(filename="c.png"), "a.jpg": IMAGE, "b.jpg": IMAGE, "c.jpg": IMAGE, "c.png": IMAGE}
    assert contents(write(tmp_path, files)) == {"all": {"a.jpg": ["cat"], "b.jpg": ["dog"], "c.png": ["cat"]}}


def test_all_that_is_left_out_is_named(tmp_path):
    bad = [thing(box=[5, 5, 5, 9]), thing(box=[200, 5, 209, 9]), thing(box=["x", 1, 2, 3]), thing("")]
    files = {"boxes.xml": xml(thing(), *bad), "empty.xml": xml(" "), "cut.xml": xml()[:-9], "gone.xml": xml()}
    files |= {"cropped.xml": xml(size=(100, 100)), "broken.xml": xml(), "broken.jpg": "no picture"}
    files |= {f"{name}.jpg": IMAGE for name in ("boxes", "empty", "cut", "cropped", "bare")}
    dataset = read_dataset(write(tmp_path, files))
    assert contents(tmp_path) == {"all": {"boxes.jpg": ["cat"], "empty.jpg": []}}
    assert noted(dataset, "contain no objects") == ["empty.jpg"]
    assert {item.fault: item.path.removeprefix(f"{tmp_path}/") for item in dataset.skipped} == {
        **dict.fromkeys([Fault.NO_AREA, Fault.OUTSIDE, Fault.MALFORMED, Fault.UNKNOWN_CLASS], "boxes.xml"),
        Fault.UNUSABLE_FILE: "cut.xml",
        Fault.MISSING_IMAGE: "gone.xml",
        Fault.OTHER_SIZE: "cropped.jpg",
        Fault.BROKEN_IMAGE: "broken.jpg",
        Fault.UNLABELLED: "bare.jpg",
    }


def test_entities_are_not_expanded(tmp_path):
    head = f'<!DOCTYPE annotation [<!ENTITY name SYSTEM "{tmp_path}/private">]>'
    write(tmp_path, {"private": "secret", "a.jpg": IMAGE, "a.xml": head + xml(thing(), thing("&name;"))})
    assert read_dataset(tmp_path).classes == ("cat",)


def test_fractions_and_other_xml_are_refused(tmp_path):
    with pytest.raises(UserError, match="<annotations>"):
        read_dataset(write(tmp_path, {"a.jpg": IMAGE, "annotations.xml": "<annotations><image/></annotations>"}))
    with pytest.raises(UserError, match="needs pixels"):
        read_dataset(write(tmp_path, {"a.xml": xml(thing(box=[0.1, 0.1, 0.3, 0.3]))}))


def photo(orientation, box):
    """Stored as 100x50, with a white patch at `box`."""
    image, exif, stream = Image.new("RGB", (100, 50)), Image.Exif(), io.BytesIO()
    image.paste("white", box)
    exif[ExifTags.Base.Orientation] = orientation
    image.save(stream, "PNG", exif=exif)
    return stream.getvalue()


def patch_of(path):
    rows, columns = np.nonzero(np.asarray(read_image(path))[..., 0])
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("drawn_upright", [False, True])
def test_boxes_land_on_the_object_when_labels_give_the_size_before_rotation(tmp_path, orientation, drawn_upright):
    for name, box in (("a", (70, 10, 90, 25)), ("b", (5, 20, 15, 45))):
        write(tmp_path, {f"{name}.png": photo(orientation, box)})
        write(tmp_path, {f"{name}.xml": xml(thing(box=patch_of(tmp_path / f"{name}.png") if drawn_upright else box))})
    dataset = read_dataset(tmp_path)
    examples = dataset.split("train").examples
    assert [example.boxes.tolist() for example in examples] == [[patch_of(example.path)] for example in examples]
    assert noted(dataset, "as they are" if drawn_upright else "turned upright") == ["a.png", "b.png"]


def test_boxes_that_fit_either_way_up_are_not_guessed(tmp_path):
    dataset = read_dataset(write(tmp_path, {"a.png": photo(6, BOX), "a.xml": xml()}))
    assert dataset.splits["all"].examples == []
    assert "before EXIF rotation" in dataset.skipped[0].reason
