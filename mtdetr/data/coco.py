"""Reads and writes one COCO label file."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from mtdetr.data.images import upright_size
from mtdetr.data.labels import Example, LabelSet, Skipped
from mtdetr.data.listing import absolute
from mtdetr.errors import ImageError, UserError, first_problem
from mtdetr.files import write_text

ASPECT_TOLERANCE = 0.02


class Entry(BaseModel):
    # Tools write the same id as 7 in one list and "7" in another.
    model_config = ConfigDict(coerce_numbers_to_str=True)


class Category(Entry):
    id: int
    name: str
    supercategory: str | None = None


class ImageEntry(Entry):
    id: str
    file_name: str
    width: float | None = None
    height: float | None = None


class Annotation(Entry):
    image_id: str
    category_id: int
    bbox: list[float | None] | None = None
    iscrowd: bool | None = False
    ignore: bool | None = False


class CocoFile(Entry):
    images: list[ImageEntry]
    categories: list[Category]
    annotations: list[Annotation]


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON ({error}). Export the labels again in COCO format.") from None


def _real_categories(coco: CocoFile) -> list[Category]:
    """Without the unused category 0 that Roboflow adds as the parent of the others."""
    used = {annotation.category_id for annotation in coco.annotations}
    parents = {category.supercategory for category in coco.categories if category.id != 0}
    real = [category for category in coco.categories if category.id != 0 or 0 in used or category.name not in parents]
    return sorted(real, key=lambda category: category.id)


def _image_folders(file: Path) -> list[Path]:
    """Where tools put the images of a label file, likeliest first."""
    split = re.sub(r"^instances_|[-_.]?(annotations?|labels?|coco)[-_.]?", "", file.stem)
    roots = [file.parent, file.parent.parent] if file.parent.name.lower() == "annotations" else [file.parent]
    folders = [root / below for root in roots for below in (split, f"images/{split}", "", "images", "data")]
    return [folder for folder in folders if folder.is_dir()]


def _candidates(name: str, folders: list[Path]) -> Iterator[Path]:
    """The name as written, then ever shorter ends of it, since it may be a path on another machine."""
    yield from (folder / name for folder in folders)
    foreign = PureWindowsPath(name)
    parts = foreign.parts[bool(foreign.anchor) :]
    for start in range(len(parts)):
        yield from (folder.joinpath(*parts[start:]) for folder in folders)


def _example(
    entry: ImageEntry, path: Path, annotations: list[Annotation], index_of: dict[int, int], skipped: list[Skipped]
) -> Example:
    width, height = upright_size(path)
    said_width, said_height = entry.width or width, entry.height or height
    scale_x, scale_y = width / said_width, height / said_height
    if abs(scale_x / scale_y - 1) > ASPECT_TOLERANCE:
        swapped = (said_width, said_height) == (height, width)
        cause = "they were probably made before its EXIF rotation" if swapped else "it was cropped or stretched since"
        raise ImageError(
            str(path), f"it is {width}x{height} but its labels say {said_width:g}x{said_height:g}: {cause}"
        )
    rows = []
    for annotation in annotations:
        box = np.array(annotation.bbox or [], np.float64)
        if annotation.category_id not in index_of:
            problem = f"has category id {annotation.category_id}, which the file does not declare"
        elif len(box) != 4 or not np.isfinite(box).all():
            problem = "is not four numbers"
        elif min(box[2:]) <= 0:
            problem = "has no area"
        else:
            x0, x1 = (min(max(x * scale_x, 0), width) for x in (box[0], box[0] + box[2]))
            y0, y1 = (min(max(y * scale_y, 0), height) for y in (box[1], box[1] + box[3]))
            if x1 > x0 and y1 > y0:
                crowd = bool(annotation.iscrowd or annotation.ignore)
                rows.append((x0, y0, x1, y1, index_of[annotation.category_id], crowd))
                continue
            problem = "lies outside the image"
        skipped.append(Skipped(str(path), f"the box {annotation.bbox} {problem}"))
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Example(path, width, height, table[:, :4], table[:, 4].astype(np.int64), table[:, 5].astype(bool))


def read_coco(file: Path, content: Any) -> LabelSet:
    """`content` is the file's parsed JSON. Whatever can't be used is listed in the result's `skipped`."""
    try:
        coco = CocoFile.model_validate(content)
    except ValidationError as error:
        raise UserError(f"{file} is not a COCO label file ({first_problem(error)}).") from None
    for kind, ids in (("image", [i.id for i in coco.images]), ("category", [str(c.id) for c in coco.categories])):
        if repeated := [key for key, count in Counter(ids).items() if count > 1]:
            raise UserError(
                f"{file} uses the {kind} id {repeated[0]} twice, so its boxes are ambiguous. Renumber them."
            )

    categories = _real_categories(coco)
    id_of: dict[str, int] = {}
    for category in categories:
        id_of.setdefault(category.name, category.id)
    position = {name: index for index, name in enumerate(id_of)}
    index_of = {category.id: position[category.name] for category in categories}
    annotations = defaultdict(list)
    for annotation in coco.annotations:
        annotations[annotation.image_id].append(annotation)

    folders = _image_folders(absolute(file))
    examples: list[Example] = []
    skipped: list[Skipped] = []
    listed: dict[Path, ImageEntry] = {}
    for entry in coco.images:
        own = annotations.pop(entry.id, [])
        path = next((path for path in _candidates(entry.file_name, folders) if path.is_file()), None)
        if path is None:
            skipped.append(Skipped(entry.file_name, f"the image was not found beside {file.name} or in images/"))
            continue
        if (first := listed.setdefault(absolute(path), entry)) is not entry:
            raise UserError(
                f"In {file}, image {first.id} ({first.file_name}) and image {entry.id} ({entry.file_name}) are both "
                f"{path}, so its boxes are ambiguous. Merge the two entries, or correct their names."
            )
        try:
            examples.append(_example(entry, absolute(path), own, index_of, skipped))
        except ImageError as error:
            skipped.append(Skipped(error.source, error.reason))
    for image_id, orphans in annotations.items():
        skipped.append(Skipped(str(file), f"{len(orphans)} boxes belong to image id {image_id}, which is not listed"))
    return LabelSet(tuple(id_of), tuple(id_of.values()), examples, skipped)


def write_coco(labels: LabelSet, file: Path) -> None:
    """With the user's own category ids. Images are named by their paths as they stand."""
    images, annotations = [], []
    for number, example in enumerate(labels.examples, 1):
        images.append({"id": number, "file_name": str(example.path), "width": example.width, "height": example.height})
        for (x0, y0, x1, y1), label, crowd in zip(example.boxes.tolist(), example.labels, example.crowd, strict=True):
            box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0), "iscrowd": int(crowd)}
            annotations.append({"image_id": number, "category_id": labels.category_ids[label], **box})
    content = {
        "info": {},
        "images": images,
        "annotations": [{"id": number, **entry} for number, entry in enumerate(annotations, 1)],
        "categories": [
            {"id": id_, "name": name} for id_, name in zip(labels.category_ids, labels.classes, strict=True)
        ],
    }
    write_text(file, json.dumps(content))
