"""The file that describes a YOLO data set: Ultralytics' data.yaml, or Darknet's obj.data."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from mtdetr.data.formats.naming import SPLITS, parts_of, split_of, suffix_of
from mtdetr.data.formats.tree import decoded, normal, read_lines, read_text, surroundings
from mtdetr.data.formats.yolo_names import read_names
from mtdetr.data.labels import Note, Skipped
from mtdetr.errors import UserError
from mtdetr.text import one_line

DESCRIPTION_SUFFIXES = (".yaml", ".yml", ".data")
USUAL_STEMS = ("data", "dataset", "obj")
ULTRALYTICS_HOME = "datasets"
NOTHING = ("", "null", "none", "~")


@dataclass
class Description:
    file: Path
    names: dict[int, str] | None = None
    keypoint_numbers: int = 0
    """How many follow the box in each row of a pose data set."""
    sources: dict[str, list[Path]] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)


def is_description(file: Path) -> bool:
    """By its keys alone, so that a broken one is reported and not passed over. A model's YAML has only `nc`."""
    if suffix_of(file.name) not in DESCRIPTION_SUFFIXES or not file.is_file():
        return False
    with file.open("rb") as stream:
        text = decoded(stream.read(1 << 20), "replace")
    keys = set(re.findall(r"""(?:^|[\r\n{,])[ \t]*["']?(\w+)["']?[ \t]*[:=]""", text))
    return "names" in keys or ("nc" in keys and bool(keys & SPLITS.keys()))


def _settings(file: Path) -> dict[str, Any]:
    if suffix_of(file.name) == ".data":
        return {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in read_lines(file))}
    try:
        # Everything stays text: classes are called no, on and 007, too.
        settings = yaml.load(read_text(file), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML: {one_line(error)}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{file} does not describe a YOLO data set. It needs `names:` and `train:`.")
    return settings


def _places(written: str, root: str, folder: Path, stay: bool) -> Iterator[Path]:
    """Where an entry may lead, likeliest first. The file was often written on another machine, or elsewhere on this."""
    written, root = written.replace("\\", "/"), root.replace("\\", "/")
    inside = folder.joinpath(*parts_of(written))
    # Roboflow writes ../train/images for the folder beside the file. A copied folder still names its original.
    if (written.startswith("../") and not root) or (stay and not normal(folder / root).is_relative_to(folder)):
        yield inside
    yield folder / Path(root).expanduser() / Path(written).expanduser()
    parts = parts_of(written) if re.match(r"/|[A-Za-z]:", written) else [*parts_of(root), *parts_of(written)]
    ends = [Path(*parts[start:]) for start in range(len(parts))]
    ends = [end for end in ends if split_of(Path(*end.parts[-2:])) == split_of("/".join(parts[-2:]))]
    yield from (folder / end for end in ends)
    bases = folder.parent, Path.cwd(), folder / ULTRALYTICS_HOME, Path.cwd() / ULTRALYTICS_HOME
    yield from (base / root / written for base in bases if root or suffix_of(written))
    yield from (base / end for base in surroundings(folder)[1:] for end in ends)


def _locate(written: str, root: str, folder: Path, stay: bool) -> Path | None:
    for place in _places(written, root, folder, stay):
        with suppress(OSError):  # /root/data from a notebook, say
            if place.exists():
                return normal(place)
    return None


def _names(settings: dict[str, Any], file: Path) -> dict[int, str] | None:
    names, count = settings.get("names") or None, settings.get("nc") or None
    if isinstance(names, str):
        found = _locate(names, "", file.parent, stay=True)
        return read_names(found) if found and found.is_file() else None
    if isinstance(names, list) and all(isinstance(entry, dict) for entry in names):  # "- 0: cat"
        names = {key: name for entry in names for key, name in entry.items()}
    numbered = names if isinstance(names, dict) else {str(index): name for index, name in enumerate(names or [])}
    if not all(key.isdecimal() and isinstance(name, str) for key, name in numbered.items()):
        raise UserError(f"`names` in {file} must be a list of class names, or have lines such as `0: cat`.")
    if numbered and count and count != str(len(numbered)):
        raise UserError(f"{file} has nc: {count} but {len(numbered)} names, so some class is misnamed. Correct either.")
    return {int(key): name for key, name in numbered.items()} or None


def read_description(file: Path, *, stay: bool) -> Description:
    """With `stay`, what lies in the file's own folder wins over a `path` that leads out of it."""
    settings = _settings(file)
    description = Description(file, _names(settings, file))
    match settings.get("kpt_shape"):
        case [str(points), str(numbers)] if points.isdecimal() and numbers.isdecimal():
            description.keypoint_numbers = int(points) * int(numbers)
    root = "" if str(settings.get("path", "")).lower() in NOTHING else str(settings["path"])
    for key, value in settings.items():
        for written in map(str, value if isinstance(value, list) else [value]) if key.lower() in SPLITS else ():
            if written.lower() in NOTHING:
                continue
            if found := _locate(written, root, file.parent, stay):
                description.sources.setdefault(SPLITS[key.lower()], []).append(found)
            elif SPLITS[key.lower()] == "test":  # Roboflow names one whether or not the export has it.
                text = f"The `{key}` of {file.name} is {written}, which was not found. Training needs none"
                description.notes.append(Note(text, only_for_check=True))
            else:
                description.skipped.append(Skipped(str(file), f"its `{key}` is {written}, which was not found"))
    return description


def likeliest_descriptions(files: list[Path]) -> list[Description]:
    """Those nearest to the top, among those whose images exist if there are any. Copies count once."""
    found = [read_description(file, stay=True) for file in files if is_description(file)]
    found = [description for description in found if description.sources] or found
    found = [each for each in found if len(each.file.parts) == min(len(other.file.parts) for other in found)]
    found = [description for description in found if description.file.stem.lower() in USUAL_STEMS] or found
    return list({repr((each.names, each.sources)): each for each in found}.values())
