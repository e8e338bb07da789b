"""COCO AP through pycocotools, and the display thresholds that the same matches suggest."""

import io
import os
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mtdetr.console import progress, say
from mtdetr.data.dataset import read_dataset
from mtdetr.data.labels import Example, LabelSet
from mtdetr.errors import ImageError, UserError
from mtdetr.model.card import UNFITTED_THRESHOLD
from mtdetr.model.result import Result
from mtdetr.model.sources import ModelSource, named_or_newest
from mtdetr.runs import RunFolder
from mtdetr.runtimes.loading import load
from mtdetr.runtimes.model import Model
from mtdetr.settings import default_data, read_settings
from mtdetr.training.selection import stored_labels
from mtdetr.training.thresholds import Ranking, fit_thresholds

MAX_DETECTIONS = 100


@dataclass(frozen=True)
class Evaluation:
    """AP is in percent."""

    ap: float
    ap50: float
    per_class: dict[str, float | None]
    """None for a class with no box to find."""
    images: int
    boxes_per_image: float
    """Queries that score 0.3 or more."""
    thresholds: tuple[float, ...]
    """For each class, the score with the best F1 on these images."""


def _entry(image: int, label: int, corners: Any, **more: Any) -> dict[str, Any]:
    x0, y0, x1, y1 = map(float, corners)
    return {"image_id": image, "category_id": int(label), "bbox": [x0, y0, x1 - x0, y1 - y0], "area": 1, **more}


def _truths(image: int, example: Example) -> Iterator[dict[str, Any]]:
    for box, label, crowd in zip(example.boxes, example.labels, example.crowd, strict=True):
        yield _entry(image, label, box, iscrowd=int(crowd))


def _guesses(image: int, result: Result) -> Iterator[dict[str, Any]]:
    """The best (query, class) pairs, as Deformable DETR is scored."""
    scores = result.probs[:, :-1] * np.isfinite(result.boxes).all(1, keepdims=True)
    best = np.argsort(-scores, axis=None, kind="stable")[:MAX_DETECTIONS]
    for query, label in zip(*np.unravel_index(best, scores.shape), strict=True):
        if scores[query, label] > 0:
            yield _entry(image, label, result.boxes[query], score=float(scores[query, label]))


def _indexed(entries: list[dict[str, Any]], labels: LabelSet) -> COCO:
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(len(labels.examples))],
        "categories": [{"id": index} for index in range(len(labels.classes))],
        # pycocotools takes an id of 0 for "not matched".
        "annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)],
    }
    coco.createIndex()
    return coco


def _ranking(scorer: COCOeval, label: int) -> Ranking:
    images = [image for image in scorer.evalImgs if image is not None and image["category_id"] == label]
    scores = np.array([score for image in images for score in image["dtScores"]])
    right = np.array([match > 0 for image in images for match in image["dtMatches"][0]], bool)
    counted = np.array([not ignored for image in images for ignored in image["dtIgnore"][0]], bool)
    return Ranking(scores[counted], right[counted], sum(int((image["gtIgnore"] == 0).sum()) for image in images))


def score(model: Model, labels: LabelSet) -> Evaluation:
    """Classes are matched by name. One that the model doesn't know scores 0."""
    labels = labels.with_classes(model.classes, model.card.category_ids)
    truths: list[dict[str, Any]] = []
    guesses: list[dict[str, Any]] = []
    images = confident = 0
    with progress("Evaluating", len(labels.examples), "images") as bar:
        for index, result in model.stream(example.path for example in labels.examples):
            bar.advance()
            if isinstance(result, ImageError):
                say(f"{result} It is left out of the AP.")
                continue
            truths += _truths(index, labels.examples[index])
            guesses += _guesses(index, result)
            images += 1
            confident += len(result.detections(UNFITTED_THRESHOLD))
    if all(truth["iscrowd"] for truth in truths):
        raise UserError(
            "No readable validation image has a box, so there is no AP. `mtdetr check` shows what was read."
        )
    with redirect_stdout(io.StringIO()):
        scorer = COCOeval(_indexed(truths, labels), _indexed(guesses, labels), "bbox")
        scorer.params.areaRng, scorer.params.areaRngLbl = scorer.params.areaRng[:1], ["all"]
        scorer.params.maxDets = [MAX_DETECTIONS]
        scorer.evaluate()
        scorer.accumulate()
    by_iou = 100 * scorer.eval["precision"][..., 0, 0].mean(1)
    has_truth = by_iou[0] >= 0
    return Evaluation(
        ap=float(by_iou[:, has_truth].mean()),
        ap50=float(by_iou[0, has_truth].mean()),
        per_class={
            name: float(ap) if ap >= 0 else None for name, ap in zip(labels.classes, by_iou.mean(0), strict=True)
        },
        images=images,
        boxes_per_image=confident / images,
        thresholds=fit_thresholds([_ranking(scorer, label) for label in range(len(model.classes))]),
    )


def evaluate(
    data: str | os.PathLike[str] | None = None,
    model: Model | ModelSource | None = None,
    *,
    runtime: str | None = None,
    device: str | None = None,
) -> Evaluation:
    """The AP of `model` (by default the newest run) on `data` (by default that run's validation images)."""
    if not isinstance(model, Model):
        source = named_or_newest(model)
        model = load(source, runtime=runtime, device=device)
    run = RunFolder.around(model.source)
    labels = stored_labels(run.validation) if data is None and run is not None else None
    if labels is None:
        settings = read_settings() if data is None else {}
        dataset = read_dataset(data or settings.get("val") or default_data(settings))
        labels = dataset.split("val", "test")
        [split] = [name for name, candidate in dataset.splits.items() if candidate is labels]
        say(f"Scoring the {len(labels.examples)} images of {dataset.source} (split: {split}).")
    else:
        say(f"Scoring the run's {len(labels.examples)} validation images.")
    labels.mention_skipped()
    labels.check_classes(model.classes, "the model")
    trained = stored_labels(run.labelled) if run is not None else None
    if trained is not None and (seen := labels.paths() & trained.paths()):
        say(f"The model was trained on {len(seen)} of these images, so this AP is higher than new images would give.")
    return score(model, labels)
