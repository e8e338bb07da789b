"""Settings that follow from the data, the time and the device, for the presets other than `paper`."""

import math

import numpy as np
import torch

from mtdetr.config import Config
from mtdetr.data.labels import LabelSet
from mtdetr.devices import fastest_dtype
from mtdetr.settings import Settings

QUERIES_PER_BOX, QUERY_STEP, MAX_QUERIES = 2, 50, 900
SMALL_OBJECT_PIXELS = 20
SIZE_STEP = 112
"""A multiple of both usual patch sizes, 14 and 16."""
SECONDS_AT_PRESET_SIZE = {"cpu": 600, "cuda": 240}
STEPS_PER_ROOT_IMAGE = 400
CLOSEST_VIEW = 2
USES_ON_CPU = 4


def queries_for(labels: LabelSet, least: int) -> int:
    most_boxes = max(int((~example.crowd).sum()) for example in labels.examples)
    return max(least, min(math.ceil(QUERIES_PER_BOX * most_boxes / QUERY_STEP) * QUERY_STEP, MAX_QUERIES))


def wanted_size(labels: LabelSet) -> float:
    """At which the smaller boxes can be seen."""
    areas = [
        np.prod(example.boxes[:, 2:] - example.boxes[:, :2], 1)[~example.crowd] / (example.width * example.height)
        for example in labels.examples
    ]
    return SMALL_OBJECT_PIXELS / math.sqrt(np.quantile(np.concatenate(areas), 0.25))


def size_for(wanted: float, native: float, least: int, budget: float) -> int:
    """Within the images' own size and `budget` times the cost of `least`."""
    affordable = min(native, least * math.sqrt(min(budget, 4)))
    return max(least, SIZE_STEP * min(round(wanted / SIZE_STEP), math.floor(affordable / SIZE_STEP)))


def adapted_settings(config: Config, labels: LabelSet, device: torch.device, size: int | None = None) -> Settings:
    """`size` is that of the images, if the user or the starting model has fixed it."""
    budget = math.inf if config.time is None else config.time / SECONDS_AT_PRESET_SIZE[device.type]
    wanted = wanted_size(labels)
    native = float(np.median([max(example.width, example.height) for example in labels.examples]))
    size = size or size_for(wanted, native, config.image.size, budget)
    # Objects too small for the student are shown to the teacher in close-up.
    zoom = round(min(max(min(wanted, native) / size, 1), CLOSEST_VIEW), 1)
    settings: Settings = {
        "model.queries": queries_for(labels, config.model.queries),
        "image.size": size,
        "views.weak_zoom": (round(max(1, 0.6 * zoom), 1), zoom),
    }
    if config.steps is None and config.time is None:
        settings["steps"] = round(STEPS_PER_ROOT_IMAGE * math.sqrt(len(labels.examples)) / 100) * 100
    if device.type == "cpu" and not config.optimizer.backbone_rate:
        settings["schedule.uses"] = USES_ON_CPU
    if fastest_dtype(device) != torch.bfloat16:  # Muon computes in bf16, and would take most of each step
        settings["optimizer.muon_rate"] = 0
    return settings
