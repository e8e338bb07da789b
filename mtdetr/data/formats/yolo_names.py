"""The files that give YOLO's class numbers their names, other than a data.yaml."""

import re
from contextlib import suppress
from pathlib import Path

import msgspec

from mtdetr.data.formats.naming import suffix_of
from mtdetr.data.formats.tree import listing, read_text
from mtdetr.errors import UserError

NAMES_FILE = re.compile(
    r"notes\.json|.*\.(names|labels)|(_|predefined_)?(classes|labels|(class_?)?names|(class|label)_?list)\.txt",
    re.IGNORECASE,
)


class _Category(msgspec.Struct):
    id: int
    name: str


class _Notes(msgspec.Struct):
    categories: list[_Category]


def read_names(file: Path) -> dict[int, str]:
    """One name on each line, or Label Studio's notes.json."""
    if suffix_of(file.name) != ".json":
        lines = [line.strip() for line in read_text(file).strip().splitlines()]
        # Every other line is empty where a script on Windows has ended them twice.
        if not all(lines) and any(lines[1::2]):
            raise UserError(
                f"{file} has an empty line between its names, which some tools count as a class and others don't. "
                "Put a name on it if the label files count it, or else remove it."
            )
        return dict(enumerate(filter(None, lines)))
    with suppress(msgspec.DecodeError):
        return {entry.id: entry.name for entry in msgspec.json.decode(read_text(file), type=_Notes).categories}
    return {}


def names_in(folder: Path) -> tuple[dict[int, str], Path] | None:
    """The names, and the file that gave them."""
    found = {folder / name: read_names(folder / name) for name in listing(folder)[0] if NAMES_FILE.fullmatch(name)}
    best = [file for file in found if found[file]]
    # Label Studio's classes.txt is out of step with the rows if the user gave the classes ids.
    best = [file for file in best if file.name == "notes.json"] or best
    best = [file for file in best if file.stem.lower() in ("classes", "obj")] or best
    if different := [file for file in best if found[file] != found[best[0]]]:
        raise UserError(f"{best[0]} and {different[0]} give different class names. Remove the one that is wrong.")
    return (found[best[0]], best[0]) if best else None
