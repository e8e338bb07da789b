"""Figures over time, as JSON lines and as TensorBoard events."""

import json
import math
import time
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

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
        # Not SummaryWriter, whose thread dies on a full disk and leaves its caller waiting.
        run.tensorboard.mkdir(exist_ok=True)
        self._board = RecordWriter((run.tensorboard / f"events.out.tfevents.{time.time_ns()}").open("wb"))
        self._add(Event(file_version="brain.Event:2"))
        self._add(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def write(self, step: int, stage: str, figures: dict[str, float | None]) -> None:
        finite = {name: value for name, value in figures.items() if value is not None and math.isfinite(value)}
        self._file.write(json.dumps({"step": step, "stage": stage} | finite) + "\n")
        values = [Summary.Value(tag=name, simple_value=value) for name, value in finite.items()]
        self._add(Event(step=step, summary=Summary(value=values)))

    def _add(self, event: Event) -> None:
        event.wall_time = time.time()
        self._board.write(event.SerializeToString())
        self._board.flush()

    def close(self) -> None:
        self._file.close()
        self._board.close()
