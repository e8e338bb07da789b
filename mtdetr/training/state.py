"""Everything that a run needs to go on: after a stop, from one safetensors file, or in another process."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from mtdetr.config import Config
from mtdetr.errors import UserError
from mtdetr.model.card import ModelCard
from mtdetr.model.weights import assemble, portable, write_tensors
from mtdetr.training.learner import Learner
from mtdetr.training.record import Record
from mtdetr.training.team import Team

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class State:
    path: Path
    groups: dict[str, Weights]
    metadata: dict[str, str]

    @classmethod
    def of(cls, path: Path, learner: Learner, kept: Weights, record: Record) -> Self:
        groups = {"student": learner.student.state_dict(), "teacher": learner.teacher_weights, "kept": kept}
        if learner.config.teacher.class_means:
            groups["classes"] = {"moments": learner.class_means.moments}
        flags = {}
        for index, entries in learner.optimizer.state_dict()["state"].items():
            groups[f"optimizer.{index}"] = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
            flags[index] = {name: value for name, value in entries.items() if not isinstance(value, Tensor)}
        metadata = {
            "record": record.model_dump_json(),
            "optimizer": json.dumps(flags),
            "scaler": json.dumps(learner.scaler.state_dict()),
        }
        on_cpu = {group: portable(members) for group, members in groups.items()}
        return cls(path, on_cpu, metadata | learner.student.card.to_metadata())

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata()
        except SafetensorError:
            raise UserError(f"{path} is damaged. Delete it to train this run from the start.") from None
        groups: dict[str, Weights] = {"kept": {}}
        for key, tensor in load_file(path).items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = tensor.clone()
        return cls(path, groups, metadata)

    def write(self) -> None:
        named = {
            f"{group}/{name}": tensor for group, members in self.groups.items() for name, tensor in members.items()
        }
        write_tensors(named, self.metadata, self.path)

    @property
    def record(self) -> Record:
        return Record.parse(self.metadata["record"], self.path)

    def learner(self, config: Config, team: Team) -> Learner:
        student = assemble(ModelCard.from_metadata(self.metadata, self.path), self.groups["student"], self.path)
        learner = Learner(student, config, team)
        for name, weight in self.groups["teacher"].items():
            learner.teacher_weights[name].copy_(weight)
        if "classes" in self.groups:
            learner.class_means.moments.copy_(self.groups["classes"]["moments"])
        flags = json.loads(self.metadata["optimizer"])
        moments = {int(index): self.groups[f"optimizer.{index}"] | entries for index, entries in flags.items()}
        learner.optimizer.load_state_dict(learner.optimizer.state_dict() | {"state": moments})
        if scaler := json.loads(self.metadata["scaler"]):
            learner.scaler.load_state_dict(scaler)
        return learner
