"""The files of a data set, listed once, and the text inside them."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from mtdetr.console import say
from mtdetr.data.formats.naming import IMAGE_FOLDER, UNNAMED, essence, has_role, is_image, split_of, suffix_of
from mtdetr.errors import UserError
from mtdetr.runs import RUNS, RunFolder

CONTEXT_DEPTH = 3


def normal(path: Path) -> Path:
    """Absolute and without `..`. Links stay, since it is their names that tell images from labels."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def listing(folder: Path) -> tuple[list[str], list[str]]:
    """The sorted names of the visible files, and of the visible folders."""
    files: list[str] = []
    folders: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith("."):
                    # DirEntry.is_dir raises for a link to itself, and this doesn't.
                    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
                    (folders if is_folder else files).append(entry.name)
    except PermissionError:
        say(f"There is no permission to look into {folder}.")
    return sorted(files), sorted(folders)


def surroundings(folder: Path) -> list[Path]:
    """`folder`, and those above it as far as the data set's own: up from images/train, say."""
    found = [folder]
    while len(found) <= CONTEXT_DEPTH and _is_inner(found[-1].name):
        found.append(found[-1].parent)
    return found


def _is_inner(name: str) -> bool:
    return name.lower() != "data" and (has_role(name) or split_of(name) != UNNAMED or name == "obj")


def _companions(folder: Path) -> Iterator[Path]:
    """Where the other half lies if `folder` has only the images or only the labels: labels/val for images/val."""
    for level in (folder, *folder.parents)[:CONTEXT_DEPTH]:
        if has_role(level.name):
            for name in listing(level.parent)[1]:
                other = level.parent / name / folder.relative_to(level)
                if has_role(name) and essence([name]) == essence([level.name]) and other.is_dir():
                    yield other


class Tree:
    """File names by folder. Hidden files and the results of training runs are no part of a data set."""

    def __init__(self) -> None:
        self.files: dict[Path, list[str]] = {}

    def add(self, folder: Path, depth: int = 100, above: tuple[Path, ...] = ()) -> None:
        real = folder.resolve()
        is_loop = any(ancestor.is_relative_to(real) for ancestor in above)
        if folder in self.files or is_loop:
            return
        self.files[folder], children = listing(folder)
        run = RunFolder(folder)
        if run.record.name in self.files[folder] and run.samples.name in children:
            self.files[folder] = []
            return
        for name in children if depth else []:
            if name != RUNS.name:
                self.add(folder / name, depth - 1, (*above, real))

    def add_with_companions(self, folder: Path) -> None:
        for each in (folder, *_companions(folder)):
            self.add(each)

    def add_images_near(self, folder: Path) -> None:
        """For a folder of labels whose name says nothing of where its images are."""
        if not any(is_image(name) for names in self.files.values() for name in names):
            self.add(folder.parent, depth=0)
            for above in folder.parents[:2]:
                for name in listing(above)[1]:
                    if IMAGE_FOLDER.fullmatch(name.lower()):
                        self.add(above / name)

    def find(self, *suffixes: str, within: Path) -> Iterator[Path]:
        for folder, names in self.files.items():
            if folder.is_relative_to(within):
                yield from (folder / name for name in names if suffix_of(name) in suffixes)


def decoded(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or whatever a byte-order mark says."""
    return content.decode(json.detect_encoding(content), errors)


def read_text(file: Path) -> str:
    try:
        return decoded(file.read_bytes())
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text, so the names in it can't be read. Save it as UTF-8.") from None


def read_lines(file: Path) -> list[str]:
    """Stripped, and without the empty ones."""
    return [line for line in map(str.strip, read_text(file).splitlines()) if line]
