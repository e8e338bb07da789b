"""Reads and writes one COCO label file."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import nan
from pathlib import Path
from typing import Any

import msgspec
from pydantic import TypeAdapter, ValidationError

from mtdetr.data.formats.coco_images import find_images
from mtdetr.data.formats.collector import EMPTY, OUTLINE, Box, Collector
from mtdetr.data.formats.turning import Corners, around_rotated
from mtdetr.data.labels import Fault, LabelSet
from mtdetr.data.listing import absolute
from mtdetr.errors import UserError, first_problem
from mtdetr.files import replacing
from mtdetr.text import counted

# Tools write the same id as 7 in one list and "7" in another, so these are compared as text.
Text = str | int | float


@dataclass(slots=True)
class Category:
    id: int
    name: Text
    supercategory: Text | None = None


@dataclass(slots=True)
class ImageEntry:
    id: Text
    file_name: Text
    width: float | None = None
    height: float | None = None


@dataclass(slots=True)
class Annotation:
    image_id: Text
    category_id: int | None = None
    bbox: tuple[float | None, ...] | None = None
    iscrowd: bool | None = False
    ignore: bool | None = False
    attributes: Any = None


@dataclass(slots=True)
class CocoFile:
    images: list[ImageEntry]
    categories: list[Category]
    annotations: list[Annotation]


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Name a label file, saved as UTF-8, or its folder.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON ({error}). Export the labels again in COCO format.") from None


def load_coco(file: Path) -> Any:
    """The content for `read_coco`. Most of a large file is polygons, which are passed over unparsed."""
    try:
        return msgspec.json.decode(file.read_bytes(), type=CocoFile, strict=False)
    except (ValueError, RecursionError, msgspec.DecodeError):
        # msgspec keeps to the standard. The slower json and pydantic also take NaN, a byte-order mark, and "07" for 7.
        return read_json(file)


def is_coco(content: Any) -> bool:
    return isinstance(content, CocoFile) or (isinstance(content, dict) and {"images", "annotations"} <= content.keys())


def _validated(file: Path, content: Any) -> CocoFile:
    try:
        coco = content if isinstance(content, CocoFile) else TypeAdapter(CocoFile).validate_python(content)
    except ValidationError as error:
        problem = first_problem(error) if isinstance(content, dict) else "it has no `images` and `annotations`"
        raise UserError(f"{file} is not a COCO label file ({problem}). Export as COCO, Pascal VOC or YOLO.") from None
    for kind, entries in (("image", coco.images), ("category", coco.categories)):
        if repeated := [key for key, count in Counter(str(entry.id) for entry in entries).items() if count > 1]:
            raise UserError(
                f"{file} uses the {kind} id {repeated[0]} twice, so its boxes are ambiguous. Renumber them."
            )
    return coco


def _real_categories(coco: CocoFile) -> dict[int, str]:
    """Without the unused category 0 that Roboflow adds as the parent of the others."""
    names = {category.id: str(category.name) for category in coco.categories}
    parents = {str(each.supercategory) for each in coco.categories if each.id != 0 and each.supercategory is not None}
    if names.get(0) in parents and all(annotation.category_id != 0 for annotation in coco.annotations):
        del names[0]
    return names


def _boxes(annotations: list[Annotation], names: dict[int, str], path: Path, collector: Collector) -> Iterator[Box]:
    for annotation in annotations:
        written = annotation.bbox and [nan if value is None else value for value in annotation.bbox]
        if annotation.category_id not in names:
            reason = f"the box {written} has category id {annotation.category_id}, which the file does not declare"
            collector.skip(path, reason, Fault.UNKNOWN_CLASS)
            continue
        corners: Corners | None = None
        if written and len(written) == 4:
            x, y, width, height = written
            corners = x, y, x + width, y + height
            match annotation.attributes:
                case {"rotation": float(degrees) | int(degrees)} if degrees:
                    corners = around_rotated(corners, degrees)
                    collector.note(OUTLINE, path)
        yield names[annotation.category_id], corners, bool(annotation.iscrowd or annotation.ignore), written


def _located(file: Path, images: list[ImageEntry], collector: Collector) -> dict[Path, ImageEntry]:
    listed: dict[Path, ImageEntry] = {}
    for entry, path in zip(images, find_images(absolute(file), [str(each.file_name) for each in images]), strict=True):
        if path is None:
            reason = f"the image was not found beside {file.name} or in images/"
            collector.skip(str(entry.file_name), reason, Fault.MISSING_IMAGE)
        elif (first := listed.setdefault(collector.absolute(path), entry)) is not entry:
            raise UserError(
                f"In {file}, image {first.id} ({first.file_name}) and image {entry.id} ({entry.file_name}) are both "
                f"{path}, so its boxes are ambiguous. Merge the two entries, or correct their names."
            )
    return listed


def read_coco(file: Path, content: Any = None) -> LabelSet:
    """`content` is the file's JSON, if it is parsed already. What can't be used is listed in the result's `skipped`."""
    coco = _validated(file, load_coco(file) if content is None else content)
    names = _real_categories(coco)
    collector = Collector(names)
    annotations = defaultdict(list)
    for annotation in coco.annotations:
        annotations[str(annotation.image_id)].append(annotation)
    listed = _located(file, coco.images, collector)
    for (path, entry), size in zip(listed.items(), collector.measure(list(listed)), strict=True):
        if size:
            own = annotations.get(str(entry.id), [])
            if not own:
                collector.note(EMPTY, path)
            collector.add(path, size, (entry.width, entry.height), list(_boxes(own, names, path, collector)), path)
    ids = {str(entry.id) for entry in coco.images}
    for image_id in (image_id for image_id in annotations if image_id not in ids):
        reason = f"image id {image_id} is not listed, but has {counted(len(annotations[image_id]), 'box', 'boxes')}"
        collector.skip(file, reason, Fault.MISSING_IMAGE)
    return collector.finish(file)


def _annotations(labels: LabelSet) -> Iterator[bytes]:
    number = 0
    for image_id, example in enumerate(labels.examples, 1):
        columns = example.boxes.tolist(), example.labels.tolist(), example.crowd.tolist()
        for (x0, y0, x1, y1), label, crowd in zip(*columns, strict=True):
            number += 1
            box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0), "iscrowd": int(crowd)}
            entry = {"id": number, "image_id": image_id, "category_id": int(labels.category_ids[label]), **box}
            yield b", " * (number > 1) + msgspec.json.encode(entry)


def write_coco(labels: LabelSet, file: Path) -> None:
    """With the user's own category ids. Images are named by their paths as they stand."""
    images = [
        {"id": number, "file_name": str(example.path), "width": example.width, "height": example.height}
        for number, example in enumerate(labels.examples, 1)
    ]
    categories = [{"id": id_, "name": name} for id_, name in zip(labels.category_ids, labels.classes, strict=True)]
    head = json.dumps({"info": {}, "images": images, "categories": categories}).removesuffix("}")
    # The boxes are streamed: as objects, those of a large data set would take several times its memory.
    with replacing(file) as partial, partial.open("wb") as stream:
        stream.write(f'{head}, "annotations": ['.encode())
        stream.writelines(_annotations(labels))
        stream.write(b"]}")
