"""How far a run has come and what it has scored: `run.json`, and the same inside the resumable state."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from mtdetr.stored import parse_stored

FORMAT_VERSION = 1

StageName = Literal["supervised", "student-teacher"]


class Checkpoint(BaseModel):
    """One evaluation of the teacher. Without validation data it has no AP."""

    stage: StageName
    step: int
    boxes_per_image: float
    ap: float | None = None
    ap50: float | None = None
    per_class: dict[str, float | None] = {}
    thresholds: tuple[float, ...] | None = None


class Record(BaseModel):
    format_version: int = FORMAT_VERSION
    job: str
    """Digest of the settings and the data. Only the same job resumes."""
    finished: bool = False
    stage: int = 0
    step: int = 0
    seconds: float = 0
    stage_first_step: int = 0
    stage_first_second: float = 0
    stage_evaluations: int = 0
    """How many of the stage's evaluations have come due."""
    failed_steps: int = 0
    """In a row, for a gradient that was not finite."""
    evaluation_seconds: float = 0
    """What one evaluation takes."""
    validation_images: int | None = None
    """How many are scored, if there is no time for all."""
    checkpoints: list[Checkpoint] = []
    kept: Checkpoint | None = None
    """The one that `teacher.safetensors` holds."""
    supervised: Checkpoint | None = None
    """The best before any unlabelled image was used."""
    notes: list[str] = []

    @property
    def stage_steps(self) -> int:
        return self.step - self.stage_first_step

    @classmethod
    def parse(cls, text: str | bytes, source: Path) -> Self:
        return parse_stored(text, cls.model_validate, FORMAT_VERSION, source, "Choose another --out.")
