import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from mtdetr.data.labels import Example, LabelSet
from mtdetr.errors import UserError
from mtdetr.settings import build_config
from mtdetr.training.selection import hold_out, select_data
from mtdetr.training.train import train
from tests.pool.s3_server import bucket, s3_server  # noqa: F401
from tests.tiny import TINY_TRAINING


def example(name, label):
    return Example(Path(name), 9, 9, np.ones((1, 4)), np.array([label]), np.zeros(1, bool))


def select(**settings):
    return select_data(build_config({"preset": "small"}, settings))


def test_label_count_keeps_some_labels_by_seed_and_pools_the_rest(shapes):
    first, again, other = (select(data=str(shapes / "data"), label_count=6, seed=seed) for seed in (0, 0, 1))
    assert (len(first.labelled.examples), len(first.unlabelled), len(first.validation.examples)) == (6, 18, 8)
    assert first.labelled.paths() == again.labelled.paths() != other.labelled.paths()
    with pytest.raises(UserError, match="only 24"):
        select(data=str(shapes / "data"), label_count=25)


def test_validation_and_labelled_images_stay_out_of_the_pool(shapes):
    assert select(data=str(shapes / "data"), unlabeled=str(shapes)).unlabelled == sorted(
        (shapes / "unlabeled").iterdir()
    )


def test_unlabelled_images_on_s3_teach_what_they_do_on_disk(shapes, bucket, tmp_path):  # noqa: F811
    source = bucket.upload(shapes / "unlabeled", "images")
    teachers = []
    for name, unlabeled in (("s3", source), ("disk", shapes / "unlabeled")):
        run = train(shapes / "data", unlabeled=unlabeled, steps=4, out=tmp_path / name, settings=TINY_TRAINING)
        teachers.append(load_file(run.path / "state.safetensors"))
    assert "student-teacher" in (tmp_path / "s3" / "metrics.jsonl").read_text()
    assert all(tensor.equal(teachers[1][name]) for name, tensor in teachers[0].items())

    settings = {"data": str(shapes / "data"), "unlabeled": [source, str(shapes / "unlabeled")]}
    before = select(**settings)
    assert len(before.unlabelled) == 24
    bucket.put(f"images/{before.unlabelled[-1].name}", b"changed")
    assert select(**settings).fingerprint() != before.fingerprint()


def test_with_no_validation_set_some_images_are_held_out(shapes):
    data = select(data=str(shapes / "data" / "train.json"))
    assert (len(data.labelled.examples), len(data.validation.examples)) == (20, 4)
    assert not data.labelled.paths() & data.validation.paths()


def test_training_on_the_validation_images_is_refused(shapes):
    with pytest.raises(UserError, match="also a validation image"):
        select(data=str(shapes / "data" / "val.json"), val=str(shapes / "data" / "val.json"))


@pytest.mark.parametrize("seed", range(5))
def test_the_holdout_covers_rare_classes_and_never_takes_a_classs_only_image(seed):
    classes = [0] * 36 + [1] * 3 + [2]
    examples = [example(f"{number}.jpg", label) for number, label in enumerate(classes)]
    rest, aside = hold_out(LabelSet(("a", "b", "c"), (1, 2, 3), examples), 4, np.random.default_rng(seed))
    assert (rest.box_counts(), aside.box_counts()) == ([33, 2, 1], [3, 1, 0])


def test_augmented_copies_of_a_photo_are_held_out_together():
    examples = [example(f"{photo}_jpg.rf.{copy}.jpg", 0) for copy in "abc" for photo in range(10)]
    parts = hold_out(LabelSet(("a",), (1,), examples), 6, np.random.default_rng(0))
    assert [(len(part.examples), len({path.name[0] for path in part.paths()})) for part in parts] == [(24, 8), (6, 2)]


def test_mistakes_in_the_data_show_before_training(shapes, tmp_path):
    data = shutil.copytree(shapes / "data", tmp_path / "data")
    shutil.copytree(data, data / ".checkpoints")
    (tmp_path / "list.txt").write_text("gone.jpg")
    with pytest.raises(UserError, match="1 of the 1 images"):
        select(data=str(data), unlabeled=str(tmp_path / "list.txt"))
    (data / "val.json").write_text((data / "val.json").read_text().replace('"name": "', '"name": "big '))
    with pytest.raises(UserError, match="matched by name"):
        select(data=str(data))
    (data / "val.json").rename(data / "batch2.json")
    with pytest.raises(UserError, match="no split in it"):
        select(data=str(data))
