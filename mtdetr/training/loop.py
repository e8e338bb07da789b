"""Runs the stages: steps, evaluations and saves."""

import math
from collections import deque
from contextlib import closing
from dataclasses import replace
from statistics import median
from time import monotonic
from typing import NamedTuple

from mtdetr.console import progress, say, working
from mtdetr.data.library import NoUsableImageError
from mtdetr.devices import PRECISIONS
from mtdetr.errors import UserError
from mtdetr.files import write_text
from mtdetr.interrupts import stop_requests
from mtdetr.runs import RunFolder
from mtdetr.training.compiling import compiling_pays
from mtdetr.training.feed import feed
from mtdetr.training.figures import Figures
from mtdetr.training.following import Briefing, Rates
from mtdetr.training.keeper import Keeper
from mtdetr.training.learner import Learner, Step
from mtdetr.training.metrics import MetricsLog
from mtdetr.training.optimizer import learning_rate
from mtdetr.training.record import Record, StageName
from mtdetr.training.selection import TrainingData
from mtdetr.training.stages import Stage, plan_stages, too_little_time
from mtdetr.training.state import State, Weights
from mtdetr.training.teacher import cosine_keep_rate, starting_keep_rate

STEPS_BETWEEN_LOGS = 10
SECONDS_BETWEEN_SAVES = 60
TIMED_STEPS = 30
MAX_FAILED_STEPS = 30
"""fp16 needs up to 16 to find its loss scale."""
EVALUATION_SHARE, LONGEST_EVALUATION = 0.05, 0.15
"""As shares of a run's time: past the first, only the ends of stages are scored; none may take over the second."""


class Taken(NamedTuple):
    """A step whose figures have not been read."""

    number: int
    stage: StageName
    rates: Rates
    figures: Figures


class Loop:
    def __init__(
        self, learner: Learner, data: TrainingData, run: RunFolder, record: Record, kept: Weights, started: float
    ) -> None:
        """`started` is the `monotonic` time from which this call counts against the run's time."""
        self.learner, self.config, self.data, self.run, self.record = learner, learner.config, data, run, record
        self.keeper = Keeper(learner, data, record, kept)
        self.stages = plan_stages(self.config, data)
        self._origin = started - record.seconds
        self._saved = monotonic()
        self._unread: deque[Taken] = deque()
        self._loss = math.nan
        self._durations: deque[float] = deque(maxlen=TIMED_STEPS)

    def finish(self) -> None:
        record = self.record
        self.keeper.write(self.run)
        if self.config.time is not None and not record.evaluation_seconds:
            with working("Timing the model"):
                self.keeper.fit_into(LONGEST_EVALUATION * self.config.time)
        if record.validation_images:
            self._note(
                f"To leave time for training, AP is measured on {record.validation_images} of the validation images. "
                "`mtdetr eval` scores them all."
            )
        with closing(MetricsLog(self.run, record.step)) as self._log, stop_requests() as self._stop:
            while record.stage < len(self.stages):
                try:
                    self._run_stage(self._current_stage())
                except NoUsableImageError as error:
                    if record.kept is None:
                        raise
                    self._give_up(str(error).removesuffix("."))
                self._read_figures(leave=0)
                self.learner.restart_from(self.keeper.weights)
                record.stage += 1
                record.stage_first_step, record.stage_first_second = record.step, self._tick()
                record.stage_evaluations = record.failed_steps = 0
                self._save()

    def _current_stage(self) -> Stage:
        stage = self.stages[self.record.stage]
        if reason := too_little_time(self.config, self.data, self.stages, self.record):
            self._note(f"{reason} The rest goes to the labels; a longer --time would use the unlabelled images.")
            return replace(stage, name="supervised")
        return stage

    def _run_stage(self, stage: Stage) -> None:
        record, evaluations = self.record, self.config.schedule.evaluations
        self._brief_followers(stage)
        self._durations.clear()
        batches = feed(self.learner, self.data, stage.name, record.stage, record.stage_steps)
        title = stage.name.capitalize() + f" ({record.stage + 1}/{len(self.stages)})" * (len(self.stages) > 1)
        with closing(batches), progress(title, 1, "steps", stage.progress(record)) as bar:
            for batch in batches:
                self._step(stage, batch)
                done = stage.progress(record)
                bar.advance(completed=done, note=f"loss {self._loss:.2f}")
                if record.failed_steps >= MAX_FAILED_STEPS:
                    return self._give_up(f"The loss was not finite for {MAX_FAILED_STEPS} steps in a row")
                due = math.floor(done * evaluations + 1e-9)
                if done >= 1 or due > record.stage_evaluations:
                    record.stage_evaluations = due
                    if self._evaluate(stage, last=done >= 1):
                        return None
                if self._stop.is_set():
                    self._save()
                    model = "" if record.kept else ", before there is a model"
                    say(f"Stopped and saved at step {record.step}{model}. The same command continues from there.")
                    raise KeyboardInterrupt
                if monotonic() - self._saved > SECONDS_BETWEEN_SAVES:
                    self._save()
        return None

    def _brief_followers(self, stage: Stage) -> None:
        if self.learner.team.size == 1:
            return
        state = State.of(self.run.state, self.learner, {}, self.record)
        # On other hardware, "auto" could scale the loss differently.
        precision = next(name for name, dtype in PRECISIONS.items() if dtype == self.learner.dtype)
        config = self.config.model_copy(update={"precision": precision})
        self.learner.team.announce(Briefing(config, self.data, state, stage.name))

    def _step(self, stage: Stage, batch: Step) -> None:
        record, teacher = self.record, self.config.teacher
        done, last_stage = stage.progress(record), record.stage == len(self.stages) - 1
        rate = learning_rate(self.config.optimizer, record.stage_steps, done, last_stage)
        keep_rate = starting_keep_rate(teacher, stage.expected_steps(record))
        if stage.name == "supervised":
            keep_rate *= teacher.average_supervised
        elif teacher.cosine:
            keep_rate = cosine_keep_rate(keep_rate, done)
        rates = self.learner.team.announce(Rates(rate, keep_rate, self._compiling_pays()))
        figures = self.learner.step(batch, *rates)
        record.step += 1
        self._unread.append(Taken(record.step, stage.name, rates, figures))
        self._read_figures(leave=1)
        before = record.seconds
        self._durations.append(self._tick() - before)

    def _read_figures(self, leave: int) -> None:
        """Waits for all but the last `leave` steps. A GPU with none left to work on would stand idle."""
        record = self.record
        while self._unread and (len(self._unread) > leave or self._unread[0].figures.arrived):
            number, stage, rates, figures = self._unread.popleft()
            self._loss = figures["supervised_loss"]
            record.failed_steps = 0 if math.isfinite(figures["gradient_norm"]) else record.failed_steps + 1
            if number % STEPS_BETWEEN_LOGS == 0:
                self._log.write(number, stage, {**figures, "learning_rate": rates.learning, "keep_rate": rates.keep})

    def _compiling_pays(self) -> bool:
        config, record = self.config, self.record
        if config.compile != "auto" or self.learner.device.type != "cuda" or len(self._durations) < TIMED_STEPS:
            return False
        return compiling_pays(self.stages, record, median(self._durations))

    def _evaluate(self, stage: Stage, last: bool) -> bool:
        """Returns whether the stage is over."""
        record, patience = self.record, self.config.schedule.patience
        spent = (len(record.checkpoints) + len(self.stages) - record.stage + 1) * record.evaluation_seconds
        if not last and self.config.time is not None and spent > EVALUATION_SHARE * self.config.time:
            return False
        self._read_figures(leave=0)
        collapsed = self.keeper.evaluate(stage.name)
        now = record.checkpoints[-1]
        self._log.write(now.step, now.stage, {"ap": now.ap, "ap50": now.ap50, "boxes_per_image": now.boxes_per_image})
        if collapsed:
            self._give_up("The teacher collapsed")
        waited = len(record.checkpoints) - 1 - record.checkpoints.index(record.kept or now)
        stalled = stage.name == "supervised" and patience is not None and waited >= patience
        if stalled and not last:
            self._note(f"Validation stopped improving, so the supervised stage ended at step {record.step}.")
        over = last or collapsed or stalled
        if not over:
            self._save()
        return over

    def _give_up(self, problem: str) -> None:
        record = self.record
        if record.kept is None:
            raise UserError(f"{problem}. Lower optimizer.learning_rate, or use --set precision=fp32.")
        self._note(
            f"{problem}, so this stage ended at step {record.step}. The teacher of step {record.kept.step} is kept."
        )

    def _note(self, note: str) -> None:
        if note not in self.record.notes:
            self.record.notes.append(note)
            say(note)

    def _tick(self) -> float:
        self.record.seconds = monotonic() - self._origin
        return self.record.seconds

    def _save(self) -> None:
        """The state goes first: after a kill, the teacher and the record are written again from it."""
        record = self.record
        self._read_figures(leave=0)
        self._tick()
        State.of(self.run.state, self.learner, self.keeper.weights, record).write()
        self.keeper.write(self.run)
        write_text(self.run.record, record.model_dump_json(indent=2))
        self._saved = monotonic()
