from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mtdetr.data.labels import Example, LabelSet
from mtdetr.training import keeper
from mtdetr.training.record import Record
from mtdetr.training.selection import TrainingData


class SlowToPlan:
    """A model with its own clock: a millisecond an image, and a second more for each new size of batch."""

    def __init__(self):
        self.seconds, self.planned = 0, set()

    def stream(self, paths):
        self.seconds += len(paths) / 1000 + (len(paths) not in self.planned)
        self.planned.add(len(paths))
        return []


def test_the_time_that_a_gpu_takes_to_plan_does_not_shrink_the_validation_set(monkeypatch):
    model = SlowToPlan()
    monkeypatch.setattr(keeper, "TorchRuntime", lambda *_: None)
    monkeypatch.setattr(keeper, "Model", lambda _: model)
    monkeypatch.setattr(keeper, "monotonic", lambda: model.seconds)
    boxes = np.zeros((0, 4), np.float32), np.zeros(0, int), np.zeros(0, bool)
    labels = LabelSet(("a",), (1,), [Example(Path(f"{number}.jpg"), 64, 64, *boxes) for number in range(2000)])
    learner, record = SimpleNamespace(teacher=None, device=torch.device("cuda")), Record(job="")
    watching = keeper.Keeper(learner, TrainingData(labels, [], labels), record, {})
    watching.fit_into(72)
    assert len(watching.watched.examples) == 2000
    assert record.evaluation_seconds == pytest.approx(2)
