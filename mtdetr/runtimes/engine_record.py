"""What an engine is, in a file beside it. The engine itself stays as trtexec and Triton expect it."""

import hashlib
import os
import shlex
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, PositiveInt

from mtdetr.errors import UserError, refuse_newer_format
from mtdetr.files import replacing, write_text
from mtdetr.interrupts import uninterrupted
from mtdetr.model.card import FORMAT_VERSION as CARD_VERSION
from mtdetr.model.card import ModelCard
from mtdetr.runs import RunFolder
from mtdetr.runtimes.parity import Precision
from mtdetr.runtimes.tensorrt_library import LibraryName
from mtdetr.stored import parse_stored

FORMAT_VERSION = 1


def record_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def digest(plan: bytes) -> str:
    return hashlib.sha256(plan).hexdigest()


def seen_from(engine: Path, source: Path) -> str:
    """A relative path stays right when the run is moved, and tells nothing of the machine that built the engine."""
    if not source.exists():
        return source.as_posix()
    try:
        return f"./{Path(os.path.relpath(source.resolve(), engine.parent.resolve())).as_posix()}"
    except ValueError:  # on another Windows drive
        return source.resolve().as_posix()


class EngineRecord(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)

    format_version: int = FORMAT_VERSION
    card: ModelCard
    precision: Precision
    batch_size: PositiveInt
    library: LibraryName
    version: str
    gpu: str | None
    """The only kind that the engine is for; None if TensorRT for RTX will fit it to the one it meets."""
    verified_on: tuple[str, ...] = ()
    """The kinds of GPU on which it has given what torch gives."""
    weights: str
    """Where they are, seen from the engine's folder, or their hub name."""
    sha256: str

    @classmethod
    def read(cls, engine: Path) -> Self:
        path = record_path(engine)
        if not engine.is_file():
            raise UserError(f"{engine} does not exist. Run `mtdetr export --trt` to build an engine.")
        if not path.is_file():
            raise UserError(f"{engine} needs {path.name} beside it. Copy both files, or run `mtdetr export --trt`.")

        def build(fields: Any) -> Any:
            refuse_newer_format(f"The model in {path}", fields["card"]["format_version"], CARD_VERSION)
            return cls.model_validate(fields)

        return parse_stored(path.read_bytes(), build, FORMAT_VERSION, path, "Run `mtdetr export --trt` again.")

    def write(self, engine: Path) -> None:
        write_text(record_path(engine), self._text())

    def write_with(self, engine: Path, plan: bytes) -> None:
        """Both files. Whenever this is killed, an engine that is there has its own record beside it."""
        with uninterrupted(), replacing(engine) as new_engine, replacing(record_path(engine)) as new_record:
            new_engine.write_bytes(plan)
            new_record.write_text(self._text(), encoding="utf-8")
            engine.unlink(missing_ok=True)

    def _text(self) -> str:
        return self.model_dump_json(indent=2) + "\n"

    def source(self, engine: Path) -> Path:
        """The run, file or hub name that the engine was built from."""
        if not self.weights.startswith("."):
            return Path(self.weights)
        found = (engine.parent / self.weights).resolve()
        return found.relative_to(Path.cwd()) if found.is_relative_to(Path.cwd()) else found

    def rebuild_command(self, engine: Path) -> str:
        source = self.source(engine)
        words = ["mtdetr", "export", "--trt", "--model", str(source), "--batch-size", str(self.batch_size)]
        words += ["--precision", self.precision] if self.precision != "fp16" else []
        words += ["--out", str(engine)] if engine.resolve() != RunFolder(source).engine.resolve() else []
        return shlex.join(words)
