"""Writes labels as COCO, YOLO or Pascal VOC, laid out as their tools expect."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import yaml
from lxml import etree

from mtdetr.console import say
from mtdetr.data.coco import write_coco
from mtdetr.data.formats.naming import is_image, key_of
from mtdetr.data.formats.voc import CORNERS
from mtdetr.data.formats.yolo_names import NAMES_FILE
from mtdetr.data.labels import Example, LabelSet
from mtdetr.errors import UserError

Splits = Mapping[str, LabelSet]
"""All share one list of classes."""

MOST_YOLO_NUMBERS = 1000
# In XML, in a path on Windows or in a list of images, these would be refused or taken for something else.
AWKWARD = re.compile(r'^[#.\s]|["\\:\x00-\x1f\x85\u2028\u2029\ud800-\udfff]|\s(?=(-1|0|1)?\.\w+$)')
# What XML forbids; and space at either end, which readers strip, so that the boxes would come back as another class.
UNFIT_FOR_VOC = re.compile(r"^\s|\s$|[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class FileNames:
    """Gives each image a name in one flat folder: its own, unless that is taken or would be misread."""

    def __init__(self, given: Mapping[str, str]) -> None:
        """`given` has the image of each name from earlier times. A training run may still be reading by those."""
        self.given = dict(given)
        self._taken = set(map(key_of, given))
        self._repeats: dict[str, int] = {}
        self._kept: dict[str, list[str]] = defaultdict(list)
        for name, image in given.items():
            self._kept[image].append(name)

    def choose(self, path: Path, digest: str | None) -> str:
        """A copy is known by its digest, and a link by its path."""
        image = digest or str(path)
        kept = self._kept.get(image) or self._kept.get(str(path))
        name = kept.pop(0) if kept else self._unused(path.name)
        self.given[name] = image
        return name

    def _unused(self, own: str) -> str:
        name = AWKWARD.sub("_", own if is_image(own) else f"{own}.jpg")
        stem, _, suffix = name.rpartition(".")
        key = key_of(name)
        while key_of(name) in self._taken or NAMES_FILE.fullmatch(f"{Path(name).stem}.txt"):
            self._repeats[key] = self._repeats.get(key, 1) + 1
            name = f"{stem}-{self._repeats[key]}.{suffix}"
        self._taken.add(key_of(name))
        return name


def _coco(splits: Splits, folder: Path) -> None:
    for split, labels in splits.items():
        write_coco(labels, folder / f"{split}.json")


def _yolo_numbers(ids: tuple[int, ...]) -> tuple[int, ...]:
    if min(ids) >= 0 and max(ids) < max(MOST_YOLO_NUMBERS, len(ids)):
        return ids
    say(f"YOLO counts classes from 0, so it can't have ids from {min(ids)} to {max(ids)}. They are numbered in order.")
    return tuple(range(len(ids)))


def _yolo(splits: Splits, folder: Path) -> None:
    first = next(iter(splits.values()))
    numbers = _yolo_numbers(first.category_ids)
    for split, labels in splits.items():
        (folder / "labels" / split).mkdir(parents=True)
        for example in labels.examples:
            kept = ~example.crowd  # YOLO has no such flag, and a crowd is not one object.
            corners = example.boxes[kept].astype(float) / ([example.width, example.height] * 2)
            rows = [
                f"{numbers[label]} {(x0 + x1) / 2:.6f} {(y0 + y1) / 2:.6f} {x1 - x0:.6f} {y1 - y0:.6f}\n"
                for label, (x0, y0, x1, y1) in zip(example.labels[kept].tolist(), corners.tolist(), strict=True)
            ]
            (folder / "labels" / split / f"{example.path.stem}.txt").write_text("".join(rows), encoding="utf-8")
    # Ultralytics insists on a name for every number up to the largest, and on a `val`.
    names = {number: f"unused-{number}" for number in range(max(numbers))}
    names |= dict(zip(numbers, first.classes, strict=True))
    places = {split: f"images/{split}" for split in splits}
    description = places | {"val": places.get("val", next(iter(places.values()))), "names": dict(sorted(names.items()))}
    (folder / "data.yaml").write_text(yaml.safe_dump(description, sort_keys=False, allow_unicode=True), "utf-8")


def _element(parent: etree._Element, tag: str, **children: object) -> etree._Element:
    element = etree.SubElement(parent, tag)
    for name, value in children.items():
        etree.SubElement(element, name).text = str(value)
    return element


def _voc_file(example: Example, classes: tuple[str, ...]) -> bytes:
    root = etree.Element("annotation")
    etree.SubElement(root, "filename").text = example.path.name
    _element(root, "size", width=example.width, height=example.height, depth=3)
    # Whole pixels, since most readers of VOC take nothing else.
    corners = example.boxes.round().astype(int)
    corners[:, :2] = corners[:, :2].clip(max=[example.width - 1, example.height - 1])
    corners[:, 2:] = corners[:, 2:].clip(min=corners[:, :2] + 1)
    for box, label, crowd in zip(corners.tolist(), example.labels, example.crowd, strict=True):
        if UNFIT_FOR_VOC.search(name := classes[label]):
            raise UserError(f"VOC can't hold the class name {name!r}. Choose another --format.")
        entry = _element(root, "object", name=name, pose="Unspecified", truncated=0, difficult=int(crowd))
        _element(entry, "bndbox", **dict(zip(CORNERS, box, strict=True)))
    return bytes(etree.tostring(root, encoding="utf-8", pretty_print=True))


def _voc(splits: Splits, folder: Path) -> None:
    files, lists = folder / "Annotations", folder / "ImageSets" / "Main"
    files.mkdir()
    lists.mkdir(parents=True)
    for split, labels in splits.items():
        for example in labels.examples:
            (files / f"{example.path.stem}.xml").write_bytes(_voc_file(example, labels.classes))
        (lists / f"{split}.txt").write_text("".join(f"{each.path.stem}\n" for each in labels.examples), "utf-8")


@dataclass(frozen=True)
class Format:
    images: str
    """The folder for a split's images."""
    write: Callable[[Splits, Path], None]
    """Takes examples whose paths are bare file names."""


FORMATS = {"coco": Format("images", _coco), "yolo": Format("images/{split}", _yolo), "voc": Format("JPEGImages", _voc)}


def renamed(splits: Splits, names: FileNames, digests: Mapping[Path, str]) -> dict[str, LabelSet]:
    """As `Format.write` takes them."""

    def flat(example: Example) -> Example:
        return replace(example, path=Path(names.choose(example.path, digests.get(example.path))))

    return {split: replace(labels, examples=list(map(flat, labels.examples))) for split, labels in splits.items()}
