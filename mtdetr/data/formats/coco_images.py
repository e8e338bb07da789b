"""Finds the images that a COCO file names."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from mtdetr.data.formats.naming import (
    before_upload,
    common_end,
    contradict,
    essence,
    folded,
    is_image,
    parts_of,
    split_of,
)
from mtdetr.data.formats.tree import Tree, listing

SEARCH_DEPTH = 4
LABEL_FOLDER = re.compile(r"(.*[-_ ])?(ann(o|ot|otation)?s?|labels?|jsons?)([-_ ].*)?", re.IGNORECASE)


def _named_like(split: str, root: Path) -> list[str]:
    """For val: valid, val_images or images/validation. Not val_labels, whose masks are named like the images."""
    folders = [above / name for above in (root, root / "images") if above.is_dir() for name in listing(above)[1]]
    folders = [folder for folder in folders if not LABEL_FOLDER.fullmatch(folder.name)]
    return [str(folder) for folder in folders if essence([folder.name]) == essence([split]) != ()]


def _usual_folders(file: Path) -> list[Path]:
    """Where tools put the images of a label file, likeliest first."""
    split = re.sub(r"^instances_|[-_.]?(annotations?|labels?|coco)[-_.]?", "", file.stem)
    roots = [file.parent, file.parent.parent] if file.parent.name.lower() == "annotations" else [file.parent]
    folders = [
        root / below
        for root in roots
        for below in (split, f"images/{split}", *_named_like(split, root), "", "images", "data")
    ]
    return list(dict.fromkeys(folder for folder in folders if folder.is_dir()))


def _candidates(name: str, folders: list[Path]) -> Iterator[Path]:
    """The name as written, then ever shorter ends of it, since it may be a path on another machine."""
    yield from (folder / name for folder in folders)
    foreign = PureWindowsPath(name)
    parts = foreign.parts[bool(foreign.anchor) :]
    for start in range(len(parts)):
        yield from (folder.joinpath(*parts[start:]) for folder in folders)


def _as_written(name: str, folders: list[Path]) -> Path | None:
    with suppress(OSError):  # a URL can be too long for a file name, and another user's folder closed
        return next((path for path in _candidates(name, folders) if path.is_file()), None)
    return None


def _spellings(name: str) -> list[list[str]]:
    """The parts of a path, and of a URL: Label Studio's /data/local-files/?d=a%20b.jpg, or a signed one."""
    url = unquote(name.rpartition("?d=")[2].partition("?")[0])
    spellings = [parts for parts in (parts_of(name), parts_of(url)) if parts]
    return [[before_upload(parts[-1])] for parts in spellings[:1]] + spellings


def _search(names: Sequence[str], tree: Tree, taken: set[Path | None], root: Path, split: str) -> list[Path | None]:
    """By file name alone, in any letter case. Where several images or names fit equally well, none is taken."""
    by_name = defaultdict(list)
    for folder, files in tree.files.items():
        for path in (folder / file for file in files if is_image(file)):
            if path not in taken:
                by_name[folded(path.name)].append(path)
    splits = {folder: split_of(folder.relative_to(root)) for folder in tree.files}
    hits = [{path: parts for parts in _spellings(name) for path in by_name[folded(parts[-1])]} for name in names]
    popularity = Counter(path.parent for paths in hits for path in paths)
    # Splits often number their images alike, so another split's folder counts only if this one has none.
    if len(taken) > 1 or not all(contradict(splits[folder], split) for folder in popularity):
        hits = [{path: paths[path] for path in paths if not contradict(splits[path.parent], split)} for paths in hits]
    found: list[Path | None] = []
    for paths in hits:
        ranks = {
            path: (common_end(parts, path.parts), splits[path.parent] == split, popularity[path.parent])
            for path, parts in paths.items()
        }
        best = [path for path, rank in ranks.items() if rank == max(ranks.values())]
        found.append(best[0] if len(best) == 1 else None)
    claims = Counter(found)
    return [path if claims[path] == 1 else None for path in found]


def find_images(file: Path, names: Sequence[str]) -> list[Path | None]:
    """In the usual folders. If those have none of the images, anywhere below the data set's folder."""
    folders = _usual_folders(file)
    found = [_as_written(name, folders) for name in names]
    missing = [index for index, path in enumerate(found) if path is None]
    if missing:
        root = file.parent.parent if LABEL_FOLDER.fullmatch(file.parent.name) else file.parent
        taken, tree = set(found), Tree()
        if len(missing) == len(names):
            tree.add(root, SEARCH_DEPTH)
        for folder in {path.parent for path in taken if path}:
            if folder.is_relative_to(root):
                tree.add(folder, depth=0)
        searched = _search([names[index] for index in missing], tree, taken, root, split_of(file.relative_to(root)))
        for index, path in zip(missing, searched, strict=True):
            found[index] = path
    return found
