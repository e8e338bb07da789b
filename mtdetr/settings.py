"""Builds a `Config` from layers: a preset, then a file, then `key=value` pairs and named options."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from mtdetr.config import Config
from mtdetr.database import DATASET_PREFIX
from mtdetr.errors import UserError, first_problem
from mtdetr.locations import is_address
from mtdetr.runs import RunFolder
from mtdetr.text import one_line

Settings = dict[str, Any]

PROJECT_FILE = Path("mtdetr.yaml")
PROJECT_DATA = Path("data")
OTHER_TOOLS_NAMES = {"lr": "learning_rate", "lr0": "learning_rate", "imgsz": "image.size", "batch_size": "batch"}


def merge(*layers: Mapping[str, Any]) -> Settings:
    """Later layers win, key by key. A dotted key stands for nested ones."""
    merged: Settings = {}
    for layer in layers:
        for dotted, value in layer.items():
            key, _, rest = str(dotted).partition(".")
            value = {rest: value} if rest else value
            if isinstance(value, Mapping):
                value = merge(merged[key] if isinstance(merged.get(key), dict) else {}, value)
            merged[key] = value
    return merged


def parse_assignments(assignments: Iterable[str]) -> Settings:
    settings: Settings = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set {assignment} has no value. Write key=value, as in --set image.size=336.")
        settings[key.strip()] = _parse_yaml(text, f"--set {assignment}")
    return settings


def _parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Put a path with backslashes in single quotes." if "escape" in str(error.problem) else ""
        raise UserError(f"{source} is not valid YAML{line}: {one_line(error.problem)}.{hint}") from None
    except yaml.YAMLError:
        raise UserError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None


def read_settings(file: str | os.PathLike[str] | None = None) -> Settings:
    """The named file, or ./mtdetr.yaml if there is one. Paths inside it start at its folder."""
    if file is None and not PROJECT_FILE.exists():
        return {}
    path = Path(file or PROJECT_FILE).expanduser()
    if not path.is_file():
        raise UserError(f"The config file {path} {'is not a file' if path.exists() else 'does not exist'}.")
    settings = _parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold settings, one `key: value` on each line.")
    if "names" in settings:
        raise UserError(f"{path} describes a YOLO data set, not settings. Give it as DATA: mtdetr train {path}")
    _refuse_unknown(merge(settings), f" in {path}")
    if (run := RunFolder(path.parent)).config == path and run.record.is_file():
        # A setting that is newer than the run takes its default, not the preset's value: that is how it trained.
        settings = merge(Config(preset="paper").model_dump(mode="json"), settings)

    def located(value: Any) -> Any:
        if isinstance(value, list):
            return [located(item) for item in value]
        value = str(value) if type(value) in (int, date) else value  # as YAML reads a folder named 2024 or 2024-05-01
        is_path = isinstance(value, str) and not is_address(value) and not value.startswith(DATASET_PREFIX)
        return str(path.parent / Path(value).expanduser()) if is_path else value

    # `init` and `backbone_weights` can also be names, which stay as they are.
    paths = ["data", "val", "unlabeled"]
    paths += [key for key in ("init", "backbone_weights") if Path(str(located(settings.get(key)))).exists()]
    return merge({key: located(value) if key in paths else value for key, value in settings.items()})


def label_sources(settings: Mapping[str, Any]) -> list[str]:
    if named := settings.get("data"):
        return list(map(str, named if isinstance(named, list | tuple) else [named]))
    if not PROJECT_DATA.exists():
        raise UserError("No labelled data was named. Give DATA, put it in ./data, or set `data:` in ./mtdetr.yaml.")
    return [str(PROJECT_DATA)]


def default_data(settings: Mapping[str, Any]) -> str:
    """For the commands that read one source."""
    return label_sources(settings)[0]


def keys_of(section: type[BaseModel] = Config) -> dict[str, str]:
    """Every dotted key, with what it means."""
    keys: dict[str, str] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            keys |= {f"{name}.{key}": meaning for key, meaning in keys_of(type(field.default)).items()}
        else:
            keys[name] = field.description or ""
    return keys


def build_config(*layers: Mapping[str, Any]) -> Config:
    """One of the layers names the preset that lies under them all."""
    settings = merge(*layers)
    presets = yaml.safe_load(files("mtdetr").joinpath("presets.yaml").read_bytes())
    if str(settings["preset"]) not in presets:
        raise UserError(f"There is no preset {settings['preset']!r}. Choose from {', '.join(presets)}.")
    _refuse_unknown(settings)
    try:
        defaults = Config(preset=settings["preset"]).model_dump()
        return Config.model_validate(merge(defaults, presets[settings["preset"]], settings))
    except ValidationError as error:
        raise UserError(f"Bad setting {first_problem(error)}.") from None


def _refuse_unknown(settings: Settings, where: str = "") -> None:
    known = keys_of()
    for key in _dotted_keys(settings):
        if key not in known:
            similar = _similar(key, list(known))
            hint = f"Did you mean {' or '.join(similar)}?" if similar else "docs/configuration.md lists them."
            raise UserError(f"There is no setting {key}{where}. {hint}")


def _dotted_keys(settings: Settings) -> Iterator[str]:
    for key, value in settings.items():
        yield from (f"{key}.{inner}" for inner in _dotted_keys(value)) if isinstance(value, dict) else [key]


def _similar(key: str, known: list[str]) -> list[str]:
    """A misspelling of one key or, failing that, the keys that have its words."""
    if misspelt := get_close_matches(key, known, n=1, cutoff=0.8):
        return misspelt
    words = re.split("[._]", OTHER_TOOLS_NAMES.get(key, key))
    shared = {other: len(set(words).intersection(re.split("[._]", other))) for other in known}
    most = max(shared.values())
    return [other for other in known if shared[other] == most > 0][:3]
