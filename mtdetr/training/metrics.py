"""Figures over time, as JSON lines and as TensorBoard events."""

import json
import math
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from mtdetr.files import write_text
from mtdetr.runs import RunFolder


def read_metrics(run: RunFolder) -> list[dict[str, Any]]:
    text = run.metrics.read_text(encoding="utf-8") if run.metrics.exists() else ""
    # A kill can leave a last line without its end.
    return [json.loads(line) for line in text.split("\n")[:-1]]


class MetricsLog:
    def __init__(self, run: RunFolder, step: int) -> None:
        """Forgets what was logged after `step`, since a resumed run takes those steps again."""
        write_text(run.metrics, "".join(json.dumps(row) + "\n" for row in read_metrics(run) if row["step"] <= step))
        self._file = run.metrics.open("a", encoding="utf-8", buffering=1)
        self._board = SummaryWriter(str(run.tensorboard), purge_step=step + 1, flush_secs=20)

    def write(self, step: int, stage: str, figures: dict[str, float | None]) -> None:
        finite = {name: value for name, value in figures.items() if value is not None and math.isfinite(value)}
        self._file.write(json.dumps({"step": step, "stage": stage} | finite) + "\n")
        for name, value in finite.items():
            self._board.add_scalar(name, value, step)

    def close(self) -> None:
        self._file.close()
        self._board.close()
