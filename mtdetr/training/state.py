"""Everything that a run needs to go on after a stop, in one safetensors file."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from mtdetr.errors import UserError
from mtdetr.model.card import ModelCard
from mtdetr.model.detector import Detector
from mtdetr.model.weights import assemble, write_tensors
from mtdetr.training.learner import Learner
from mtdetr.training.record import Record

Weights = dict[str, Tensor]


def save_state(path: Path, learner: Learner, kept: Weights, record: Record) -> None:
    groups = {"student": learner.student.state_dict(), "teacher": learner.teacher_weights, "kept": kept}
    flags = {}
    for index, entries in learner.optimizer.state_dict()["state"].items():
        groups[f"optimizer.{index}"] = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
        flags[index] = {name: value for name, value in entries.items() if not isinstance(value, Tensor)}
    tensors = {f"{group}/{name}": tensor for group, members in groups.items() for name, tensor in members.items()}
    metadata = {
        "record": record.model_dump_json(),
        "optimizer": json.dumps(flags),
        "scaler": json.dumps(learner.scaler.state_dict()),
    }
    write_tensors(tensors, metadata | learner.student.card.to_metadata(), path)


class SavedState:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with safe_open(path, "pt") as file:
                self._metadata = file.metadata()
        except SafetensorError:
            raise UserError(f"{path} is damaged. Delete it to train this run from the start.") from None
        self.record = Record.parse(self._metadata["record"], path)
        self._groups: dict[str, Weights] = {"kept": {}}
        for key, tensor in load_file(path).items():
            group, _, name = key.partition("/")
            self._groups.setdefault(group, {})[name] = tensor.clone()
        self.kept = self._groups["kept"]

    def student(self) -> Detector:
        return assemble(ModelCard.from_metadata(self._metadata, self._path), self._groups["student"], self._path)

    def restore(self, learner: Learner) -> None:
        """Completes a learner that was built around `student()`."""
        for name, weight in self._groups["teacher"].items():
            learner.teacher_weights[name].copy_(weight)
        flags = json.loads(self._metadata["optimizer"])
        moments = {int(index): self._groups[f"optimizer.{index}"] | entries for index, entries in flags.items()}
        learner.optimizer.load_state_dict(learner.optimizer.state_dict() | {"state": moments})
        if scaler := json.loads(self._metadata["scaler"]):
            learner.scaler.load_state_dict(scaler)
