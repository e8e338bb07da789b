"""Where things are in a run folder."""

from dataclasses import dataclass
from pathlib import Path

from mtdetr.console import say
from mtdetr.errors import UserError

RUNS = Path("runs")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def around(cls, source: str | Path) -> "RunFolder | None":
        """The run that `source` is, or whose teacher or export it is."""
        runs = (cls(folder) for folder in (Path(source), *Path(source).parents[:2]))
        return next((run for run in runs if run.record.is_file() and Path(source) in run.models), None)

    @property
    def models(self) -> tuple[Path, ...]:
        """Every name of this run's teacher."""
        return self.path, self.teacher, self.onnx, half_precision_name(self.onnx), self.engine

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def labelled(self) -> Path:
        return self.path / "labelled.json"

    @property
    def validation(self) -> Path:
        return self.path / "validation.json"

    @property
    def state(self) -> Path:
        return self.path / "state.safetensors"

    @property
    def teacher(self) -> Path:
        return self.path / "teacher.safetensors"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def samples(self) -> Path:
        """A few of the run's own images, on which exports are verified."""
        return self.path / "samples"

    @property
    def onnx(self) -> Path:
        return self.path / "exports" / "teacher.onnx"

    @property
    def engine(self) -> Path:
        return self.onnx.with_suffix(".engine")


def half_precision_name(onnx: Path) -> Path:
    return onnx.with_suffix(".fp16.onnx")


def newest_run() -> RunFolder:
    """The run under ./runs that `train` worked on last, among those that have a teacher."""
    records = sorted(RUNS.glob("*/run.json"), key=lambda record: record.stat().st_mtime_ns, reverse=True)
    runs = [RunFolder(record.parent) for record in records]
    if not runs:
        raise UserError("There is no trained run under ./runs. Run `mtdetr train`, or name a model with --model.")
    trained = next((run for run in runs if run.teacher.exists()), None)
    unfinished = f"{runs[0].path} has no model yet, since its training has not come to the first evaluation."
    if trained is None:
        raise UserError(f"{unfinished}\nWait for it or, if it was stopped, run the same `mtdetr train` command again.")
    if trained != runs[0]:
        say(unfinished)
    return trained
