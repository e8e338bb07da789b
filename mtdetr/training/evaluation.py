"""COCO AP, and the display thresholds that the same matches suggest."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mtdetr.console import progress, say
from mtdetr.data.dataset import read_dataset
from mtdetr.data.labels import LabelSet
from mtdetr.errors import ImageError, UserError
from mtdetr.locations import AnyPath
from mtdetr.model.card import UNFITTED_THRESHOLD
from mtdetr.model.sources import ModelSource, named_or_newest
from mtdetr.runs import RunFolder
from mtdetr.runtimes.loading import load
from mtdetr.runtimes.model import Model
from mtdetr.settings import default_data, read_settings
from mtdetr.training.average_precision import Guesses, average_precisions, by_class, judge
from mtdetr.training.selection import stored_labels
from mtdetr.training.thresholds import Ranking, fit_thresholds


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


def score(model: Model, labels: LabelSet) -> Evaluation:
    """Classes are matched by name. One that the model doesn't know scores 0."""
    labels = labels.with_classes(model.classes, model.card.category_ids)
    judged: dict[int, Guesses] = {}
    truths, confident = np.zeros(len(labels.classes), int), 0
    with progress("Evaluating", len(labels.examples), "images") as bar:
        for index, result in model.stream(example.path for example in labels.examples):
            bar.advance()
            if isinstance(result, ImageError):
                say(f"{result} It is left out of the AP.")
                continue
            example = labels.examples[index]
            judged[index] = judge(result, example)
            truths += np.bincount(example.labels[~example.crowd], minlength=len(truths))
            confident += len(result.detections(UNFITTED_THRESHOLD))
    if not truths.any():
        raise UserError(
            "No readable validation image has a box, so there is no AP. `mtdetr check` shows what was read."
        )
    classes = list(
        zip(by_class([judged[index] for index in sorted(judged)], len(truths)), truths.tolist(), strict=True)
    )
    by_iou = {
        name: 100 * average_precisions(guesses, count)
        for name, (guesses, count) in zip(labels.classes, classes, strict=True)
        if count
    }
    mean = np.mean(list(by_iou.values()), 0)
    rankings = [Ranking(*guesses.counted(0), count) for guesses, count in classes[: len(model.classes)]]
    return Evaluation(
        ap=float(mean.mean()),
        ap50=float(mean[0]),
        per_class={name: float(by_iou[name].mean()) if name in by_iou else None for name in labels.classes},
        images=len(judged),
        boxes_per_image=confident / len(judged),
        thresholds=fit_thresholds(rankings),
    )


def _is_model(path: Path) -> bool:
    return RunFolder(path).record.is_file() or path.suffix in (".safetensors", ".onnx", ".engine")


def evaluate(
    data: AnyPath | None = None,
    model: Model | ModelSource | None = None,
    *,
    runtime: str | None = None,
    device: str | None = None,
) -> Evaluation:
    """The AP of `model` (by default the newest run) on `data` (by default that run's validation images).

    A run or a model file in place of `data` is the model.
    """
    if model is None and data is not None and _is_model(Path(data).expanduser()):
        data, model = None, data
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
    elif not labels.examples:
        raise UserError("The run's validation images are no longer where they were. Name their labels as DATA.")
    else:
        say(f"Scoring the run's {len(labels.examples)} validation images.")
    labels.mention_skipped()
    labels.check_classes(model.classes, "the model")
    trained = stored_labels(run.labelled) if run is not None else None
    if trained is not None and (seen := labels.paths() & trained.paths()):
        say(f"The model was trained on {len(seen)} of these images, so this AP is higher than new images would give.")
    return score(model, labels)
