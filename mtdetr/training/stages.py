"""Splits a run's steps or time between its stages."""

import math
from dataclasses import dataclass

from mtdetr.config import Config
from mtdetr.training.record import Record, StageName
from mtdetr.training.selection import TrainingData

CLOSING_SECONDS = 8
"""Kept free at the end of a timed run, for saving and the report, and for the imports before it."""
SECOND_STAGE_COST = 2
"""About what a student-teacher step takes, in supervised steps."""


@dataclass(frozen=True)
class Stage:
    name: StageName
    steps: float
    """Its length; infinite if only time limits it."""
    deadline: float
    """Seconds into the run by which it ends; infinite if only steps limit it."""

    def progress(self, record: Record) -> float:
        """0 to 1. The stage's last evaluation is counted into its time."""
        steps = record.stage_steps
        if not steps:
            return 0
        available = max(self.deadline - record.evaluation_seconds - record.stage_first_second, 1e-6)
        return min(1, max(steps / self.steps, (record.seconds - record.stage_first_second) / available))

    def expected_steps(self, record: Record) -> float:
        done = self.progress(record)
        return record.stage_steps / done if done else min(self.steps, 1)


def plan_stages(config: Config, data: TrainingData) -> list[Stage]:
    schedule = config.schedule
    share = schedule.supervised_share if data.unlabelled else 1
    if config.steps is not None:
        first_steps: float = math.ceil(config.steps * share)
        second_steps: float = config.steps - first_steps
    elif config.time is not None:
        first_steps = second_steps = math.inf
    else:
        first_steps = math.ceil(schedule.supervised_epochs * len(data.labelled.examples) / schedule.supervised_batch)
        second_steps = math.ceil(schedule.unlabeled_epochs * len(data.unlabelled) / schedule.unlabeled_batch)
    seconds = math.inf if config.time is None else config.time - CLOSING_SECONDS
    first = [Stage("supervised", first_steps, seconds * share)] if share > 0 else []
    return first + ([Stage("student-teacher", second_steps, seconds)] if share < 1 and second_steps else [])


def too_little_time(config: Config, data: TrainingData, stages: list[Stage], record: Record) -> str | None:
    """Why the second stage, which `record` has reached, would not pay. It is judged by the first stage's pace."""
    schedule, steps = config.schedule, record.stage_first_step
    if not record.stage or config.time is None or steps >= stages[0].steps:
        return None
    epochs = steps * schedule.supervised_batch / len(data.labelled.examples)
    if epochs < schedule.least_epochs and config.init is None:  # a starting model has had its passes
        return (
            f"The first stage had time for only {math.floor(epochs)} passes over the labelled images, and a useful "
            f"teacher needs {schedule.least_epochs:g}."
        )
    expected = max(0, steps * (stages[1].deadline / record.stage_first_second - 1) / SECOND_STAGE_COST)
    if expected < schedule.least_steps:
        return f"The time would allow only about {expected:.0f} student-teacher steps, too few to gain from them."
    return None
