"""What `--model` and `--init` can name."""

import os
import re
from pathlib import Path

from mtdetr.console import say
from mtdetr.errors import UserError
from mtdetr.locations import AnyPath
from mtdetr.model.detector import Detector
from mtdetr.model.transformers_import import import_transformers_model, is_hub_name
from mtdetr.model.weights import load_detector
from mtdetr.runs import RunFolder, newest_run

ModelSource = AnyPath


def named_or_newest(source: ModelSource | None) -> Path:
    if source is not None:
        return Path(source).expanduser()
    run = newest_run()
    say(f"Using the newest run, {run.path}.")
    return run.path


def server_url(source: ModelSource) -> str | None:
    """The address, if `source` names a server. It may have been through a `Path`, which drops one of its slashes."""
    found = re.fullmatch(r"(https?):[/\\]+(.*)", os.fspath(source), re.IGNORECASE)
    return f"{found[1].lower()}://{found[2].rstrip('/')}" if found else None


def read_detector(source: ModelSource) -> Detector:
    """The torch weights of a run folder, a model file, or a transformers folder or hub name."""
    if url := server_url(source):
        raise UserError(f"{url} is a server, and this needs torch weights. Name a run folder or a model file.")
    path = Path(source).expanduser()
    run = RunFolder(path)
    if run.teacher.is_file():
        return load_detector(run.teacher)
    if run.record.is_file():
        raise UserError(f"The run {path} has no teacher yet. Run its `mtdetr train` command again to continue it.")
    if path.is_file() and path.suffix in (".onnx", ".engine"):
        raise UserError(
            f"{path} is an export, and this needs torch weights. Name its run folder or a .safetensors file."
        )
    if path == RunFolder(path.parent).state:
        raise UserError(f"{path} is what a run resumes from, not a model. Name the run folder, {path.parent}.")
    if path.is_file():
        return load_detector(path)
    if (path / "config.json").is_file() or is_hub_name(path):
        return import_transformers_model(path)
    problem = "holds no model" if path.exists() else "does not exist"
    raise UserError(f"{path} {problem}. Name a run folder, a model file, or a transformers folder or hub name.")
