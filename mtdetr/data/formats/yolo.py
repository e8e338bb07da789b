"""Reads YOLO: a text file for each image, with a row for each object, in fractions of the image's size."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mtdetr.data.formats.collector import EMPTY, OUTLINE, Box, Collector
from mtdetr.data.formats.layout import Layout, with_images
from mtdetr.data.formats.lists import LIST_NAME
from mtdetr.data.formats.naming import key_of
from mtdetr.data.formats.pairs import Kind, Pair
from mtdetr.data.formats.tree import Tree, decoded, surroundings
from mtdetr.data.formats.yolo_description import Description
from mtdetr.data.formats.yolo_names import NAMES_FILE, names_in
from mtdetr.data.images import Size
from mtdetr.data.labels import Fault, LabelSet, Note
from mtdetr.errors import UserError

LARGEST_FRACTION = 3
"""A box can overhang its image, but a larger number is in pixels."""
FEW_BACKGROUNDS = 10
SHOWN_LETTERS = 60

BACKGROUND = "Images with no label file are taken to contain no objects, as YOLO takes them (background)"
SIXTH = "The number after a box is taken for a confidence or a track id, and is not used"
NO_NAMES = "No data.yaml, classes.txt or obj.names gives class names, so the classes are called by their numbers"


class Row(NamedTuple):
    category: int
    corners: tuple[float, float, float, float]
    """In fractions."""
    convention: str = ""
    """The note that says how it was read, unless it is a plain box."""


class BadRowError(Exception):
    pass


def _numbers(line: str) -> list[float]:
    # A comma separates numbers that have decimal points. Otherwise it is the decimal mark.
    with suppress(ValueError):
        return list(map(float, line.replace(",", " " if "." in line or " " not in line else ".").split()))
    return []


def _has_keypoints(values: list[float]) -> bool:
    """After the box come x, y and visibility. A polygon's numbers come in pairs, and are never 2."""
    flags = set(values[6::3])
    return len(values) % 3 == 1 and flags <= {0, 1, 2} and (2 in flags or len(values) % 2 == 1 or not any(values[4:]))


def parse_row(line: str, keypoint_numbers: int = 0) -> Row:
    category, *values = _numbers(line) or [0.0]
    is_box = len(values) in (4, 5, 4 + keypoint_numbers, 5 + keypoint_numbers) or _has_keypoints(values)
    if len(values) < 4 or not category.is_integer() or (not is_box and len(values) % 2):
        raise BadRowError("is not a class number followed by a box or a polygon")
    if max(values[:4] if is_box else values) > LARGEST_FRACTION:
        raise BadRowError("seems to be in pixels, and YOLO needs fractions of the image's size")
    if is_box:
        x, y, width, height = values[:4]
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return Row(int(category), corners, SIXTH if len(values) == 5 else "")
    return Row(int(category), (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])), OUTLINE)


def _lines(file: Path, limit: int = -1) -> list[tuple[int, str]]:
    """With their numbers. A letter that can't be decoded spoils only its row."""
    with file.open("rb") as stream:
        lines = decoded(stream.read(limit), "replace").splitlines()
    stripped = enumerate((line.partition("#")[0].strip() for line in lines), 1)
    return [(number, line) for number, line in stripped if line]


def has_rows(file: Path) -> bool:
    with suppress(OSError):
        return any(len(_numbers(" ".join(line.split()[:5]))) >= 5 for _, line in _lines(file, 1024))
    return False


def _is_label(file: Path) -> bool:
    is_empty = file.is_file() and not file.stat().st_size
    return has_rows(file) or (is_empty and not LIST_NAME.fullmatch(file.name) and not NAMES_FILE.fullmatch(file.name))


KIND = Kind(".txt", "labels", _is_label)


def _add(file: Path, path: Path, size: Size, names: Mapping[int, str], keypoints: int, collector: Collector) -> None:
    try:
        lines = _lines(file)
    except OSError as error:
        collector.skip(file, f"it can't be read ({error.strerror}), so its image is left out", Fault.UNUSABLE_FILE)
        return
    boxes: list[Box] = []
    bad = []
    width, height = size
    for number, line in lines:
        written = f"on line {number} ({line[:SHOWN_LETTERS]}{'...' * (len(line) > SHOWN_LETTERS)})"
        try:
            category, (x0, y0, x1, y1), convention = parse_row(line, keypoints)
        except BadRowError as error:
            bad.append(f"the row {written} {error}")
            continue
        if convention:
            collector.note(convention, path)
        if category in names:
            boxes.append((names[category], (x0 * width, y0 * height, x1 * width, y1 * height), False, written))
        else:
            collector.skip(file, f"the box {written} has class {category}, which has no name", Fault.UNKNOWN_CLASS)
    if bad and len(bad) == len(lines):
        collector.skip(file, f"{bad[0]}. No row can be read, so its image is left out", Fault.UNUSABLE_FILE)
        return
    for reason in bad:
        collector.skip(file, reason, Fault.MALFORMED)
    if not lines:
        collector.note(EMPTY, path)
    collector.add(path, size, size, boxes, file)


def _without_unlabelled(pairs: list[Pair], in_xml: set[str], collector: Collector) -> list[Pair]:
    """YOLO takes an image with no label file as background. That would be wrong where labelling is unfinished."""
    bare = sum(1 for pair in pairs if pair.image and not pair.label)
    labelled = sum(1 for pair in pairs if pair.image and pair.label)
    kept = []
    for pair in pairs:
        if pair.label or not pair.image:
            doubt = ""
        elif key_of(pair.name) in in_xml:
            doubt = "but an XML file"
        elif not labelled or bare > max(labelled, FEW_BACKGROUNDS):
            doubt = "like most images of its split"
        else:
            doubt = "but may have one in another folder or under another name" * pair.loose
        if doubt:
            reason = f"it has no YOLO label file, {doubt}, so it is left out. An empty one makes it background"
            collector.skip(pair.folder / pair.name, reason, Fault.UNLABELLED)
        else:
            kept.append(pair)
    return kept


def _numbered(files: list[Path]) -> dict[int, str]:
    """The classes that the rows use, as names for themselves."""
    used = set()
    for file in files:
        with suppress(OSError):
            for _, line in _lines(file):
                with suppress(BadRowError):
                    used.add(parse_row(line).category)
    return {category: str(category) for category in used if category >= 0}


def _check_against(description: Description, folders: Collection[Path], layout: Layout) -> None:
    """labelImg's classes.txt is often left behind when classes are renamed or dropped. A reordering may be real."""
    assert description.names is not None
    around = [above for own in folders for above in surroundings(own) if above.is_relative_to(description.file.parent)]
    for folder in dict.fromkeys([*folders, *around]):
        found = None
        with suppress(UserError):
            found = names_in(folder)
        if found and found[0] != description.names:
            if sorted(found[0].values()) == sorted(description.names.values()):
                raise UserError(
                    f"{description.file} and {found[1]} number the same classes differently. "
                    "Remove the one that the label files don't follow."
                )
            layout.notes.append(Note(f"The class names are those of {description.file.name}, and not of", [found[1]]))


def _class_names(
    layout: Layout, source: Path, tree: Tree, description: Description | None
) -> dict[Path, dict[int, str]]:
    """For each folder of label files. labelImg keeps a classes.txt in each, and their orders can differ."""
    labelled = [pair for pairs in layout.splits.values() for pair in pairs if pair.label]
    homes = {pair.label.parent: pair.folder for pair in labelled if pair.label}
    if description and description.names:
        _check_against(description, homes, layout)
        return dict.fromkeys(homes, description.names)
    near = cache(names_in)
    found = {}
    for folder, home in homes.items():
        around = [folder, home, *(above for above in folder.parents if above in tree.files), *surroundings(folder)]
        around += [source.parent] if source.is_file() else []
        found[folder] = next(filter(None, map(near, around)), None)
    first = next(filter(None, found.values()), None)
    if first is None:
        layout.notes.append(Note(NO_NAMES))
        return dict.fromkeys(homes, _numbered([pair.label for pair in labelled if pair.label]))
    layout.notes.append(Note("The class names are those of", sorted({each[1] for each in found.values() if each})))
    return {folder: (each or first)[0] for folder, each in found.items()}


def read_yolo(layout: Layout, source: Path, tree: Tree, description: Description | None) -> dict[str, LabelSet]:
    names = _class_names(layout, source, tree, description)
    keypoints = description.keypoint_numbers if description else 0
    in_xml = {key_of(file.name) for file in tree.find(".xml", within=Path(source.anchor))}
    splits = {}
    for split, pairs in layout.splits.items():
        own = [names[folder] for folder in dict.fromkeys(pair.label.parent for pair in pairs if pair.label)]
        categories = dict(own[0] if own else {})
        for name in dict.fromkeys(name for each in own[1:] for name in each.values()):
            if name not in categories.values():
                categories[max(categories) + 1] = name
        collector = Collector(categories)
        for pair, path, size in with_images(_without_unlabelled(pairs, in_xml, collector), collector):
            if pair.label:
                _add(pair.label, path, size, names[pair.label.parent], keypoints, collector)
            else:
                collector.note(BACKGROUND, path)
                collector.add(path, size, size, [], path)
        splits[split] = collector.finish(source)
    return splits
