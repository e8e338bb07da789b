import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import mtdetr
from mtdetr.data.labels import Example, LabelSet
from mtdetr.errors import UserError
from mtdetr.model.result import Result
from mtdetr.runtimes.model import Model
from mtdetr.runtimes.torch_runtime import TorchRuntime
from mtdetr.training.evaluation import score
from mtdetr.training.thresholds import Ranking, fit_thresholds
from tests.tiny import tiny_detector

NAMES = ("triangle", "circle", "square")


class Guesser(Model):
    """Answers with the true boxes, disturbed, and with its classes in another order than the labels'."""

    def __init__(self, file, noise, classes=NAMES):
        super().__init__(TorchRuntime(tiny_detector(classes=classes), torch.device("cpu")))
        self.labels, self.noise = mtdetr.read_dataset(file).split("val"), noise

    def stream(self, images, batch_size=None):
        random = np.random.default_rng(0)
        for index, example in enumerate(self.labels.examples):
            boxes = np.tile(example.boxes, (2, 1))
            odds = self.noise * random.random((len(boxes), 4))
            odds[np.arange(len(example.labels)), [NAMES.index(self.labels.classes[i]) for i in example.labels]] += 1
            odds[:, -1] += 0.1
            boxes = boxes + 5 * self.noise * random.standard_normal(boxes.shape)
            yield (
                index,
                Result(boxes, odds / odds.sum(1, keepdims=True), None, self.classes, self.card.thresholds, 1, 1),
            )


def test_true_boxes_score_100_and_unknown_classes_0(shapes):
    file = shapes / "data" / "val.json"
    assert mtdetr.evaluate(file, Guesser(file, 0)).ap == pytest.approx(100)
    result = mtdetr.evaluate(file, Guesser(file, 0, ("triangle", "circle", "cat")))
    assert result.per_class == pytest.approx({"triangle": 100, "circle": 100, "cat": None, "square": 0})
    with pytest.raises(UserError, match="matched by name"):
        mtdetr.evaluate(file, Guesser(file, 0, ("a", "b", "c")))


def test_ap_equals_that_of_stock_pycocotools_on_the_users_file(shapes, tmp_path):
    file = shutil.copytree(shapes / "data", tmp_path / "data") / "val.json"
    content = json.loads(file.read_text())
    for annotation in content["annotations"][::5]:
        annotation["iscrowd"] = 1
    file.write_text(json.dumps(content))
    model = Guesser(file, 1)
    ids = {category["name"]: category["id"] for category in content["categories"]}
    guesses = [
        {"image_id": index + 1, "category_id": ids[name], "bbox": [x0, y0, x1 - x0, y1 - y0], "score": probs[label]}
        for index, result in model.stream(None)
        for (x0, y0, x1, y1), probs in zip(result.boxes, result.probs, strict=True)
        for label, name in enumerate(NAMES)
    ]
    truth = COCO(file)
    stock = COCOeval(truth, truth.loadRes(guesses), "bbox")
    stock.evaluate(), stock.accumulate(), stock.summarize()
    ours = mtdetr.evaluate(file, model)
    assert 10 < ours.ap < 90
    assert [ours.ap, ours.ap50] == pytest.approx(100 * stock.stats[:2])


@given(seed=st.integers(0, 10_000), queries=st.sampled_from([1, 8, 60]))
def test_ties_crowds_and_overlaps_exactly_at_a_threshold_count_as_in_pycocotools(seed, queries):
    random = np.random.default_rng(seed)

    def on_a_grid(count):
        corner = random.integers(0, 3, (count, 2))
        return np.hstack([corner, corner + random.integers(2, 6, (count, 2))]).astype(np.float32)

    examples = [
        Example(Path(), 9, 9, on_a_grid(count), random.integers(3, size=count), np.arange(count) % 4 == 3)
        for count in (9, 0, 4)
    ]
    results = [
        Result(on_a_grid(queries), random.integers(0, 6, (queries, 4)) / 8, None, NAMES, (0.3,) * 3, 9, 9)
        for _ in examples
    ]
    model = SimpleNamespace(classes=NAMES, card=SimpleNamespace(category_ids=(0, 1, 2)))
    model.stream = lambda paths: reversed(list(enumerate(results)))
    ours = score(model, LabelSet(NAMES, (0, 1, 2), examples))

    def indexed(rows):
        coco = COCO()
        coco.dataset = {kind: [{"id": number} for number in range(3)] for kind in ("images", "categories")}
        coco.dataset["annotations"] = [
            {"id": number, "image_id": image, "category_id": label, "bbox": [*box[:2], *box[2:] - box[:2]], "area": 1}
            | more
            for number, (image, label, box, more) in enumerate(rows, 1)
        ]
        coco.createIndex()
        return coco

    truths = [
        (image, label, box, {"iscrowd": crowd})
        for image, example in enumerate(examples)
        for box, label, crowd in zip(example.boxes, example.labels, example.crowd, strict=True)
    ]
    guesses = [
        (image, label, result.boxes[query], {"score": result.probs[query, label]})
        for image, result in enumerate(results)
        for query, label in sorted(np.ndindex(queries, 3), key=lambda pair: -result.probs[pair])[:100]
        if result.probs[query, label]
    ]
    stock = COCOeval(indexed(truths), indexed(guesses), "bbox")
    stock.evaluate(), stock.accumulate()
    expected = 100 * stock.eval["precision"][..., 0, -1].mean((0, 1))
    assert list(ours.per_class.values()) == pytest.approx([ap if ap >= 0 else None for ap in expected])


def test_thresholds_separate_right_from_wrong_per_class_where_there_are_enough_boxes():
    def ranking(right, wrong, count):
        return Ranking(np.repeat([right, wrong], count), np.repeat([True, False], count), count)

    assert fit_thresholds([ranking(0.2, 0.1, 30), ranking(0.9, 0.7, 20)]) == pytest.approx((0.15, 0.8))
    assert fit_thresholds([ranking(0.2, 0.1, 30), ranking(0.9, 0.7, 2)]) == pytest.approx((0.15, 0.15))
    assert fit_thresholds([ranking(0.2, 0.1, 0)]) == (0.3,)
