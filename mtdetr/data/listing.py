"""Finds the images that a folder, a glob or a list file stands for."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from mtdetr.errors import UserError
from mtdetr.runs import RunFolder

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)


def absolute(path: str | os.PathLike[str]) -> Path:
    """Without resolving a link to the file itself, whose own name is the one that its user knows."""
    path = Path(path).expanduser()
    return path.parent.resolve() / path.name if path.name not in ("", "..") else path.resolve()


def _is_image(name: str) -> bool:
    return not name.startswith(".") and Path(name).suffix.lower() in IMAGE_SUFFIXES


def _walk(root: Path) -> Iterator[Path]:
    seen: set[Path] = set()
    for name, folders, files in os.walk(root, followlinks=True):
        folder = Path(name).resolve()
        # A run keeps copies of some images, which must not join the pool that it is training on.
        if folder in seen or (seen and RunFolder(folder).record.exists() and RunFolder(folder).samples.exists()):
            folders.clear()
            continue
        seen.add(folder)
        folders[:] = sorted(child for child in folders if not child.startswith("."))
        yield from (folder / file for file in files if _is_image(file))


def _listed(file: Path) -> Iterator[Path]:
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8, with one image path on each line.") from None
    for line in filter(None, map(str.strip, lines)):
        yield absolute(file.parent / Path(line.strip('"')).expanduser())


def list_images(source: str | os.PathLike[str]) -> list[Path]:
    """Sorted absolute paths. Folders are searched in depth; a list file's relative paths start at that file."""
    path = Path(source).expanduser()
    if path.is_dir():
        found = set(_walk(path))
    elif path.is_file() and _is_image(path.name):
        found = {absolute(path)}
    elif path.is_file() and path.suffix.lower() in ("", ".txt", ".list", ".lst"):
        found = set(_listed(path))
    elif path.is_file():
        raise UserError(
            f"{source} is neither an image nor a .txt list of images. Name a folder, a glob or a list file."
        )
    elif glob.has_magic(str(path)):
        matches = glob.iglob(str(path), recursive=True)  # noqa: PTH207 - Path.glob takes no absolute pattern
        found = {absolute(match) for match in matches if _is_image(Path(match).name)}
    else:
        raise UserError(f"{source} does not exist. Name a folder, a glob or a list file of images.")
    if not found:
        raise UserError(
            f"There are no images in {source}. Names must end in one of {' '.join(sorted(IMAGE_SUFFIXES))}."
        )
    return sorted(found)
