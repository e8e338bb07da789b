"""report.html: how good the model is, what the unlabelled images added, and which classes need labels."""

import base64
import io
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jinja2 import Environment, StrictUndefined
from PIL import Image

from mtdetr.config import Config
from mtdetr.data.drawing import draw_result
from mtdetr.data.images import read_image
from mtdetr.errors import ImageError
from mtdetr.files import replacing, write_text
from mtdetr.model.result import Result
from mtdetr.runs import RunFolder
from mtdetr.runtimes.loading import load
from mtdetr.training import charts
from mtdetr.training.metrics import read_metrics
from mtdetr.training.record import Record
from mtdetr.training.selection import TrainingData

SAMPLES = 8
SAMPLE_SIDE = 1333
FEW_BOXES = 20
WEAK_SHARE = 0.7


class ClassRow(NamedTuple):
    name: str
    ap: float | None
    supervised_ap: float | None
    boxes: int
    validation_boxes: int
    threshold: float
    need: str
    """Why the class needs labels, or nothing."""


def _sample_paths(data: TrainingData) -> list[Path]:
    paths = sorted(data.validation.paths() if data.validation else data.labelled.paths())
    return paths[:: max(1, len(paths) // SAMPLES)][:SAMPLES]


def save_samples(data: TrainingData, run: RunFolder) -> None:
    for number, path in enumerate(_sample_paths(data)):
        with suppress(ImageError), replacing(run.samples / f"{number}.jpg") as partial:
            image = read_image(path)
            image.thumbnail((SAMPLE_SIDE, SAMPLE_SIDE))
            image.save(partial, "JPEG", quality=90)


def class_rows(record: Record, data: TrainingData, thresholds: tuple[float, ...]) -> list[ClassRow]:
    """Weakest first."""
    assert record.kept is not None
    labels, overall = data.labelled, record.kept.ap or 0
    checked = (
        data.validation.sample(record.validation_images).box_counts() if data.validation else [0] * len(thresholds)
    )
    rows = []
    for name, boxes, validation_boxes, threshold in zip(
        labels.classes, labels.box_counts(), checked, thresholds, strict=False
    ):
        ap = record.kept.per_class.get(name)
        needs = ["low AP"] * (ap is not None and ap < WEAK_SHARE * overall) + ["few boxes"] * (boxes < FEW_BOXES)
        before = record.supervised.per_class.get(name) if record.supervised else None
        rows.append(ClassRow(name, ap, before, boxes, validation_boxes, threshold, ", ".join(needs)))
    return sorted(rows, key=lambda row: (row.ap is None, row.ap or 0, row.boxes))


def _charts(run: RunFolder, steps: int) -> list[charts.Chart]:
    rows = read_metrics(run)
    titles = {
        "ap": "Validation AP of the teacher",
        "supervised_loss": "Loss on labelled images",
        "unlabeled_loss": "Loss on unlabelled images",
        "pseudo_objects": "Pseudo-labelled objects in a view, mosaics included",
    }
    drawn = []
    for key, title in titles.items():
        series: charts.Series = {}
        for row in (row for row in rows if key in row):
            series.setdefault(row["stage"], []).append((row["step"], row[key]))
        drawn.append(charts.line_chart(title, series, steps))
    return [chart for chart in drawn if chart is not None]


def _data_url(image: Image.Image) -> str:
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()


def write_report(run: RunFolder, record: Record, config: Config, data: TrainingData, device: torch.device) -> None:
    model = load(run.teacher, device=str(device))
    results = [result for _, result in model.stream(_sample_paths(data)) if isinstance(result, Result)]
    second = [point for point in record.checkpoints if point.stage == "student-teacher" and point.ap is not None]
    facts: dict[str, Any] = {
        "name": run.path.resolve().name,
        "record": record,
        "config": config,
        "data": data,
        "device": device,
        "second": max(second, key=lambda point: point.ap or 0, default=None),
        "classes": class_rows(record, data, model.card.thresholds),
        "charts": _charts(run, record.step),
        "frame": charts,
        "samples": [(Path(str(result.path)).name, _data_url(draw_result(result))) for result in results],
    }
    template = files("mtdetr.training").joinpath("report.html").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    write_text(run.report, environment.from_string(template).render(facts))
