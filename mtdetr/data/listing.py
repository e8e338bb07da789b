"""Finds the images that a folder, a glob or a list file stands for, on a disk or on S3."""

import glob
import io
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import groupby, takewhile
from pathlib import Path

from mtdetr.console import say
from mtdetr.data.prefetch import MAX_THREADS, prefetch
from mtdetr.errors import UserError
from mtdetr.locations import AnyPath, Location, locate
from mtdetr.runs import RunFolder
from mtdetr.s3 import SCHEME, S3Path

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
UNREAD_PHOTO_SUFFIXES = frozenset({".arw", ".cr2", ".cr3", ".dng", ".heic", ".heif", ".jxl", ".nef", ".orf", ".raf"})
LIST_SUFFIXES = ("", ".txt", ".list", ".lst")


def absolute(path: AnyPath) -> Path:
    """Without resolving a link to the file itself, whose own name is the one that its user knows."""
    path = Path(path).expanduser()
    # Unlike Path.resolve, realpath doesn't raise on a loop of links.
    if path.name in ("", ".."):
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name)


def _suffix(path: Location) -> str:
    return os.path.splitext(path.name)[1].lower()  # noqa: PTH122 - for an S3Path too


def _mention_unreadable(error: OSError) -> None:
    say(f"Leaving out the folder {error.filename}: {error.strerror}.")


def _folders(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with the names of its files; once, however many links lead to it."""
    top = root.resolve()
    seen = set(top.parents)  # A link to a folder above is a loop too, which would bring in all that lies beside.
    for name, folders, files in os.walk(root, onerror=_mention_unreadable, followlinks=True):
        folder = Path(name).resolve()
        # A run keeps copies of some images, which must not join the pool that it is training on.
        run = RunFolder(folder)
        if folder in seen or (folder != top and run.record.exists() and run.samples.exists()):
            folders.clear()
            continue
        seen.add(folder)
        folders[:] = sorted(child for child in folders if not child.startswith("."))
        yield folder, files


def _expand(pattern: Path) -> Iterator[Path]:
    """`glob` is given no `**`, under which it would follow loops of links round and round."""
    parts = pattern.parts
    depth = parts.index("**") if "**" in parts else len(parts)
    for match in map(Path, glob.iglob(str(Path(*parts[:depth])))):  # noqa: PTH207 - Path.glob takes no absolute pattern
        if depth == len(parts):
            yield absolute(match)
        elif match.is_dir():
            for folder, _ in _folders(match):
                yield from _expand(Path(glob.escape(str(folder)), *(parts[depth + 1 :] or ["*"])))


def _matches(names: list[str], patterns: list[str]) -> bool:
    """As `glob` matches the parts of a path: no wildcard stands for a hidden name."""
    if not names or not patterns:
        return not names and not patterns
    if patterns[0] == "**":
        deeper = not names[0].startswith(".") and _matches(names[1:], patterns)
        return deeper or _matches(names, patterns[1:] or ["*"])
    visible = patterns[0].startswith(".") or not names[0].startswith(".")
    return visible and fnmatchcase(names[0], patterns[0]) and _matches(names[1:], patterns[1:])


def _objects(source: S3Path, is_folder: bool) -> Iterator[S3Path]:
    parts = source.key.split("/")
    fixed = parts if is_folder else [parts[0], *takewhile(lambda part: not glob.has_magic(part), parts[1:])]
    for path in S3Path("/".join(fixed)).objects():
        if _matches(path.key.split("/")[len(fixed) :], parts[len(fixed) :] or ["**"]):
            yield path


def _images_among(files: Iterable[Location]) -> Iterator[Location]:
    unread: Counter[str] = Counter()
    for path in files:
        if not path.name.startswith("."):
            if (suffix := _suffix(path)) in IMAGE_SUFFIXES:
                yield path
            elif suffix in UNREAD_PHOTO_SUFFIXES:
                unread[suffix] += 1
    for suffix, count in sorted(unread.items()):
        say(f"Leaving out {count:,} {suffix} files, which mtdetr can't decode. Convert them to JPEG to use them.")


def _entry(line: str, folder: Location) -> Location:
    if line.startswith(SCHEME):
        return S3Path.parse(line)
    if "\\" in line and not (folder / line).is_file():  # written on Windows
        line = line.replace("\\", "/")
    path = Path(line).expanduser()
    if isinstance(folder, Path):
        return absolute(folder / path)
    return absolute(path) if path.is_absolute() else S3Path(Path(os.path.normpath(folder.key / path)).as_posix())


def _with_status(path: Location) -> Location:
    try:
        return S3Path(path.key, path.stat()) if isinstance(path, S3Path) else path
    except OSError:
        return path


def _listed(file: Location) -> Iterator[Location]:
    content = file.open("rb") if isinstance(file, Path) else io.BytesIO(file.read_bytes())
    encoding = json.detect_encoding(content.read(4))  # PowerShell's > writes UTF-16.
    content.seek(0)
    try:
        with io.TextIOWrapper(content, encoding) as lines:
            entries = (_entry(line.strip('"'), file.parent) for line in map(str.strip, lines) if line)
            for kind, group in groupby(entries, type):
                if kind is S3Path:  # Each object's size and time take a request.
                    yield from prefetch(_with_status, group, MAX_THREADS, waits=True)
                else:
                    yield from group
    except ValueError:  # From the decoder, or for a path with a zero byte.
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8, with one image path on each line.") from None


def _named(path: Location) -> Iterable[Location]:
    if path.is_file():
        if _suffix(path) in IMAGE_SUFFIXES:
            return [absolute(path) if isinstance(path, Path) else path]
        if _suffix(path) in LIST_SUFFIXES:
            return _listed(path)
        raise UserError(f"{path} is neither an image nor a .txt list of images. Name a folder, a glob or a list file.")
    is_folder = path.exists()
    if not is_folder and not glob.has_magic(str(path)):
        raise UserError(f"{path} does not exist. Name a folder, a glob or a list file of images.")
    if isinstance(path, S3Path):
        return _images_among(_objects(path, is_folder))
    if is_folder:
        return _images_among(folder / name for folder, names in _folders(path) for name in names)
    return _images_among(_expand(path))


def find_images(source: AnyPath) -> Iterator[Location]:
    """Absolute paths as they are found: in no order, and perhaps twice.

    Folders are searched in depth; a list file's relative paths start at that file.
    """
    found = None
    for found in _named(locate(source)):
        yield found
    if found is None:
        raise UserError(
            f"There are no images in {source}. Names must end in one of {' '.join(sorted(IMAGE_SUFFIXES))}."
        )


def list_images(source: AnyPath) -> list[Path]:
    """`find_images`, sorted, for uses that need files on this machine."""
    found = set()
    for path in find_images(source):
        if isinstance(path, S3Path):
            raise UserError(f"{path} is on S3, and this needs images on this machine. Copy them here first.")
        found.add(path)
    return sorted(found)
