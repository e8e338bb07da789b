"""`mtdetr.train`: from options to a finished run folder."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import yaml

from mtdetr.console import say, working
from mtdetr.data.corrections import Corrections
from mtdetr.database import DATASET_PREFIX
from mtdetr.devices import choose_device
from mtdetr.errors import UserError
from mtdetr.files import sole_writer, write_text
from mtdetr.locations import AnyPath
from mtdetr.runs import RUNS, RunFolder
from mtdetr.settings import Settings, build_config, merge, read_settings
from mtdetr.text import counted
from mtdetr.training.following import follow
from mtdetr.training.job import Job, completed, resolve_job, with_absolute_paths
from mtdetr.training.learner import Learner
from mtdetr.training.loop import Loop
from mtdetr.training.record import Record
from mtdetr.training.report import save_samples, write_report
from mtdetr.training.selection import store_selection
from mtdetr.training.stages import plan_stages
from mtdetr.training.start import starting_detector
from mtdetr.training.state import State
from mtdetr.training.team import StepError, Team, assembled

if TYPE_CHECKING:
    import fiftyone as fo


@dataclass(frozen=True)
class Run:
    """A finished run. It stands for its folder wherever a path or a model is asked for."""

    path: Path
    ap: float | None
    """Of the kept teacher, in percent; None with no validation data."""
    supervised_ap: float | None
    """Of the best teacher before any unlabelled image was used."""
    corrections: Corrections | None = None
    """What people did to the model's boxes in the reviewed labels, if there were any."""

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


def train(
    data: "AnyPath | fo.Dataset | Sequence[AnyPath | fo.Dataset] | None" = None,
    *,
    unlabeled: AnyPath | Sequence[AnyPath] | None = None,
    val: AnyPath | None = None,
    preset: str | None = None,
    init: AnyPath | None = None,
    label_count: int | None = None,
    seed: int | None = None,
    steps: int | None = None,
    time: str | float | None = None,
    supervised_only: bool | None = None,
    device: str | None = None,
    devices: int | None = None,
    out: AnyPath | None = None,
    config: AnyPath | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Run:
    """Trains on the labels in `data`, then on `unlabeled` images too. The same call again resumes.

    `data` can be a list, and FiftyOne datasets can be in it. An image that is in two has the boxes of the later.
    `settings` takes any key of `mtdetr.config.Config`, dotted or nested, and `config` a YAML file of them.
    `time` is in seconds, or text such as "30m". Under torchrun, every process calls this and gets the same result.
    """
    started = monotonic()
    pools = [unlabeled] if isinstance(unlabeled, str | os.PathLike) else unlabeled
    options: Settings = {key: path and os.fspath(path) for key, path in (("val", val), ("init", init))}
    sources = data if isinstance(data, list | tuple) else [] if data is None else [data]
    options["data"] = list(map(_source_name, sources)) or None
    options |= {"unlabeled": [os.fspath(pool) for pool in pools] if pools else None, "preset": preset, "seed": seed}
    options |= {"label_count": label_count, "supervised_only": supervised_only, "device": device, "devices": devices}
    named = {key: value for key, value in options.items() if value is not None}
    if steps is not None or time is not None:  # one budget replaces the other
        named |= {"steps": steps, "time": time}
    given = completed(merge(read_settings(config), settings or {}, named))
    asked = build_config(given)
    with assembled(choose_device(asked.device), asked.devices) as team:
        if team.rank:
            if isinstance(outcome := follow(team), UserError):
                raise outcome
            return outcome
        try:
            return team.announce(_lead(given, out, team, started))
        except UserError as error:
            if not isinstance(error, StepError):
                team.announce(UserError(str(error)))
            raise


def _source_name(source: "AnyPath | fo.Dataset") -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if "fiftyone" in sys.modules and isinstance(source, sys.modules["fiftyone"].Dataset):
        return DATASET_PREFIX + source.name
    raise UserError(f"A {type(source).__name__} is no label source. Give a path, or a whole FiftyOne dataset.")


def _lead(given: Settings, out: AnyPath | None, team: Team, started: float) -> Run:
    job = resolve_job(given, team)
    run = RunFolder(Path(out).expanduser() if out is not None else RUNS / job.name)
    _refuse_foreign(run.path)
    with sole_writer(run.path):
        record = _finish(job, run, team, started)
    assert record.kept is not None
    return Run(run.path, record.kept.ap, record.supervised.ap if record.supervised else None, job.data.corrections)


def _refuse_foreign(folder: Path) -> None:
    if folder.is_file() or (not RunFolder(folder).record.exists() and any(folder.glob("[!.]*"))):
        raise UserError(f"{folder} exists and is not a run. Choose a new or empty folder for --out.")


def _length(job: Job) -> str:
    """The progress bar knows only its own stage."""
    stages = plan_stages(job.config, job.data)
    start = f"Training in {counted(len(stages), 'stage')}"
    if job.config.time is not None:
        return f"{start}, for up to {timedelta(seconds=round(job.config.time))}."
    steps = " + ".join(f"{stage.steps:,}" for stage in stages)
    return f"{start}, for up to {steps} steps. --time 30m would set the length instead."


def _finish(job: Job, run: RunFolder, team: Team, started: float) -> Record:
    config, data = job.config, job.data
    record = Record.parse(run.record.read_bytes(), run.record) if run.record.exists() else Record(job=job.digest)
    if record.job != job.digest and (record.step or run.teacher.exists()):
        raise UserError(
            f"{run.path} was started with other data or settings, and is left as it is. --config {run.config} gives "
            f"its own settings.\nOr choose another --out, with --init {run.path} to go on from its teacher."
        )
    if record.finished:
        say(f"{run.path} has already finished, so there is nothing to train.")
        run.record.touch()  # the commands that follow take the newest run
        return record

    counts = f"{len(data.labelled.examples)} labelled, {len(data.unlabelled)} unlabelled"
    say(f"{run.path}: {counts} and {len(data.validation.examples) if data.validation else 0} validation images.")
    shape = f"{config.model.backbone}, {config.image.size} px, {config.model.queries} queries"
    say(f"Preset {config.preset} on {team.device if team.size == 1 else f'{team.size} devices'}: {shape}.")
    say(_length(job))
    if not data.unlabelled and not config.supervised_only:
        advice = "" if config.unlabeled else " Name some with --unlabeled."
        say(f"There are no unlabelled images, so only the supervised stage runs.{advice}")
    saved = State.read(run.state) if run.state.exists() else None
    if saved is not None and saved.record.job == job.digest:
        record, kept, learner = saved.record, saved.groups["kept"], saved.learner(config, team)
        say(f"Resuming from step {record.step}.")
    else:
        record, kept = Record(job=job.digest), {}
        learner = Learner(starting_detector(config, data.labelled, job.init), config, team)
        write_text(run.record, record.model_dump_json(indent=2))
        write_text(run.config, yaml.safe_dump(with_absolute_paths(config), sort_keys=False, allow_unicode=True))
        store_selection(data, run)
        save_samples(data, run)
    Loop(learner, data, run, record, kept, started).finish()
    with working("Writing the report"):
        write_report(run, record, config, data, team.device)
    record.finished = True
    write_text(run.record, record.model_dump_json(indent=2))
    return record
