import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from mtdetr.data.coco import read_coco, write_coco
from mtdetr.data.labels import Example, LabelSet
from mtdetr.errors import UserError
from mtdetr.settings import build_config, read_settings
from mtdetr.training.selection import select_data
from mtdetr.training.train import train
from tests.tiny import TINY_TRAINING


def select(*sources, **settings):
    return select_data(build_config({"preset": "small", "data": list(map(str, sources))}, settings))


def batch(file, images, boxes=1, classes=("star", "circle")):
    """Each image has one box, of a class that `shapes` lacks and under an id that it has."""
    box = np.float32([[1, 2, 30, 40]])[:boxes], np.zeros(boxes, np.int64), np.zeros(boxes, bool)
    examples = [Example(path, *Image.open(path).size, *box) for path in images]
    write_coco(LabelSet(classes, (1, 9), examples), file)
    return file


def test_the_later_source_wins_an_image_and_the_earlier_its_ids(shapes, tmp_path):
    first, second = sorted(shapes.glob("data/images/train-*"))[:2]
    new = shapes / "unlabeled" / "unlabeled-000.jpg"
    copies = [shutil.copy(second, tmp_path / "renamed.jpg"), shutil.copy(new, tmp_path / "new.jpg")]
    data = select(shapes / "data", batch(tmp_path / "b.json", [first, *copies]), unlabeled=str(shapes / "unlabeled"))
    assert (data.labelled.classes, data.labelled.category_ids) == (
        ("circle", "square", "triangle", "star"),
        (1, 2, 3, 4),
    )
    assert data.validation.classes == data.labelled.classes
    starred = [each.path for each in data.labelled.examples if each.labels.tolist() == [3]]
    assert (starred, len(data.labelled.examples)) == ([first, second, copies[1]], 25)
    assert len(data.unlabelled) == 11 and new not in data.unlabelled


@pytest.mark.parametrize(
    ("classes", "added", "label"), [(("Square", "star"), ("star",), 1), (("Square", "square"), ("Square",), 3)]
)
def test_letter_case_alone_makes_no_new_class_unless_a_source_has_both(shapes, tmp_path, capsys, classes, added, label):
    image = shapes / "unlabeled" / "unlabeled-000.jpg"
    labelled = select(shapes / "data", batch(tmp_path / "b.json", [image], classes=classes)).labelled
    assert (labelled.classes[3:], labelled.examples[-1].labels.tolist()) == (added, [label])
    said = capsys.readouterr().err
    assert f"data, so background in its images: {added[0]}." in said
    assert "b.json, so background in its images: circle, triangle." in said


def test_images_in_the_wrong_place_are_explained(shapes, capsys):
    with pytest.raises(UserError, match="put them after --unlabeled"):
        select(shapes / "data", shapes / "unlabeled")
    assert select(shapes / "data", unlabeled=str(shapes / "data")).unlabelled == []
    assert "Every image of --unlabeled (32)" in capsys.readouterr().err


def test_a_later_source_can_be_all_true_negatives_or_all_validation(shapes, tmp_path):
    images = sorted(shapes.glob("unlabeled/*"))
    data = select(shapes / "data", batch(tmp_path / "b.json", images[:2], 0), batch(tmp_path / "val.json", images[2:5]))
    assert (len(data.labelled.examples), len(data.validation.examples)) == (26, 11)


def test_validation_images_and_their_copies_are_neither_trained_on_nor_relabelled(shapes, tmp_path):
    same, copied, resized = sorted(shapes.glob("data/images/val-*"))[:3]
    Image.open(resized).resize((640, 480)).save(tmp_path / "resized.png")
    leaks = [same, shutil.copy(copied, tmp_path / "copy.jpg"), tmp_path / "resized.png"]
    alone, data = select(shapes / "data"), select(shapes / "data", batch(tmp_path / "b.json", leaks))
    assert data.labelled.paths() == alone.labelled.paths()
    assert data.validation.box_counts() == [*alone.validation.box_counts(), 0]


def test_every_round_holds_out_the_same_images(shapes, tmp_path):
    first = shapes / "data" / "train.json"
    held = select(first).validation.paths()
    data = select(first, batch(tmp_path / "b.json", [*shapes.glob("unlabeled/*"), *held]))
    assert (data.validation.paths(), len(data.labelled.examples)) == (held, 32)


def test_a_holdout_has_nothing_that_the_starting_model_has_learned(shapes, tmp_path):
    labels = read_coco(shapes / "data" / "train.json")
    write_coco(replace(labels, examples=labels.examples[3:]), tmp_path / "few.json")
    run = train(tmp_path / "few.json", steps=1, out=tmp_path / "run", settings=TINY_TRAINING)
    learned = read_coco(run.path / "labelled.json").paths()
    assert select(shapes / "data" / "train.json").validation.paths() & learned
    held = select(shapes / "data" / "train.json", init=str(run)).validation.paths()
    assert held == read_coco(run.path / "validation.json").paths()
    with pytest.raises(UserError, match="other data or settings"):
        train([tmp_path / "few.json", shapes / "data" / "train.json"], steps=1, out=run, settings=TINY_TRAINING)


def test_a_config_file_lists_sources_and_leaves_a_datasets_name_alone(tmp_path):
    (tmp_path / "a.yaml").write_text("data: [labels, 'fiftyone:mine']")
    assert read_settings(tmp_path / "a.yaml")["data"] == [str(tmp_path / "labels"), "fiftyone:mine"]
