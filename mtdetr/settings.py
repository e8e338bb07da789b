"""Builds a `Config` from layers: a preset, then a file, then `key=value` pairs and named options."""

import os
from collections.abc import Iterable, Mapping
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
    except yaml.YAMLError as error:
        raise UserError(f"{source} is not valid YAML: {one_line(error)}") from None


def read_settings(file: str | os.PathLike[str] | None = None) -> Settings:
    """The named file, or ./mtdetr.yaml if there is one. Paths inside it start at its folder."""
    if file is None and not PROJECT_FILE.exists():
        return {}
    path = Path(file or PROJECT_FILE).expanduser()
    if not path.is_file():
        raise UserError(f"The config file {path} does not exist.")
    settings = _parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold settings, one `key: value` on each line.")
    if (run := RunFolder(path.parent)).config == path and run.record.is_file():
        # A setting that is newer than the run takes its default, not the preset's value: that is how it trained.
        settings = merge(Config(preset="paper").model_dump(mode="json"), settings)

    def located(value: Any) -> Any:
        if isinstance(value, list):
            return [located(item) for item in value]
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
    try:
        defaults = Config(preset=settings["preset"]).model_dump()
        return Config.model_validate(merge(defaults, presets[settings["preset"]], settings))
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] != "extra_forbidden":
            raise UserError(f"Bad setting {first_problem(error)}.") from None
        key = ".".join(map(str, problem["loc"]))
        similar = get_close_matches(key, keys_of(), n=1, cutoff=0.5)
        hint = f"Did you mean {similar[0]}?" if similar else "docs/configuration.md lists them."
        raise UserError(f"There is no setting {key}. {hint}") from None
