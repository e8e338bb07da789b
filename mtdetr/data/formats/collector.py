"""Holds the boxes of every format to the same rules, and keeps account of all that it changes or leaves out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from math import inf, isfinite
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mtdetr.console import progress
from mtdetr.data.formats.turning import SLACK, Corners, only_frame, quarter_turn, turned_upright
from mtdetr.data.images import Size, upright_size
from mtdetr.data.labels import Example, Fault, LabelSet, Note, Skipped
from mtdetr.data.prefetch import prefetch
from mtdetr.errors import ImageError, UserError

Box = tuple[str, Corners | None, bool, object]
"""The class name, the corners in pixels, whether AP ignores it, and how the file wrote it."""

ASPECT_TOLERANCE = 0.02
READERS, CHUNK = 8, 256
"""A cold disk or a network share answers many requests as quickly as one."""

EMPTY = "Images whose labels list no box are taken to contain no objects"
RESIZED = "Images that were resized after labelling have their boxes scaled"
CUT = "Boxes that reach over the image's edge are cut to it"
OUTLINE = "Polygons and rotated boxes are read as the upright box around them"
TURNED = "Boxes that were drawn before the image's EXIF rotation are turned upright"
SWAPPED = "Labels that swap width and height, while the boxes fit the upright image, are taken as they are"


class Swapped(NamedTuple):
    path: Path
    size: Size
    boxes: list[Box]
    source: Path


def _sizes(paths: Sequence[Path]) -> list[Size | ImageError]:
    sizes: list[Size | ImageError] = []
    for path in paths:
        try:
            sizes.append(upright_size(path))
        except ImageError as error:
            sizes.append(error)
    return sizes


class Collector:
    def __init__(self, categories: Mapping[int, str]) -> None:
        """Ids that share a name are one class, with the first of those ids."""
        self._ids: dict[str, int] = {}
        for category_id, name in sorted(categories.items()):
            self._ids.setdefault(name, category_id)
        self._indices = {name: index for index, name in enumerate(self._ids)}
        self._examples: list[Example] = []
        self._swapped: list[Swapped] = []
        self._skipped: list[Skipped] = []
        self._notes: dict[str, list[Path]] = defaultdict(list)
        self._resolved = cache(Path.resolve)

    def absolute(self, path: Path) -> Path:
        """As `listing.absolute`, but each folder is resolved only once."""
        folder = path.parent
        return path if self._resolved(folder) == folder else self._resolved(folder) / path.name

    def skip(self, path: Path | str, reason: str, fault: Fault) -> None:
        self._skipped.append(Skipped(str(path), reason, fault))

    def note(self, text: str, path: Path) -> None:
        if self._notes[text][-1:] != [path]:
            self._notes[text].append(path)

    def measure(self, paths: Sequence[Path]) -> Iterator[Size | None]:
        """Each image's upright size. One that can't be read is skipped, and gives None."""
        chunks = [paths[start : start + CHUNK] for start in range(0, len(paths), CHUNK)]
        with progress("Reading labels", len(paths), "images") as bar:
            for sizes in prefetch(_sizes, chunks, READERS, waits=True):
                for size in sizes:
                    if isinstance(size, ImageError):
                        self.skip(size.source, size.reason, Fault.BROKEN_IMAGE)
                    yield None if isinstance(size, ImageError) else size
                bar.advance(len(sizes))

    def add(self, path: Path, size: Size, stated: Sequence[float | None], boxes: list[Box], source: Path) -> None:
        """`stated` is the size that the labels give, and `source` the file under which a bad box is reported."""
        width, height = size
        if tuple(stated) == (height, width) != size:  # `finish` decides, once all such images are known.
            self._swapped.append(Swapped(path, size, boxes, source))
            return
        # For a size that they don't know, tools write 0 or -1.
        stated_width = stated[0] if stated[0] and 0 < stated[0] < inf else width
        stated_height = stated[1] if stated[1] and 0 < stated[1] < inf else height
        scale_x, scale_y = width / stated_width, height / stated_height
        if abs(scale_x / scale_y - 1) > ASPECT_TOLERANCE:
            self._skip_other_shape(path, size, stated_width, stated_height)
            return
        if scale_x != 1 or scale_y != 1:
            self.note(RESIZED, path)
        rows = []
        for name, corners, ignored, written in boxes:
            if corners is None or not isfinite(sum(corners)):
                self.skip(source, f"the box {written} is not four numbers", Fault.MALFORMED)
                continue
            x0, y0, x1, y1 = corners[0] * scale_x, corners[1] * scale_y, corners[2] * scale_x, corners[3] * scale_y
            if x1 <= x0 or y1 <= y0:
                self.skip(source, f"the box {written} has no area", Fault.NO_AREA)
                continue
            if x0 < 0 or y0 < 0 or x1 > width or y1 > height:
                if x1 <= 0 or y1 <= 0 or x0 >= width or y0 >= height:
                    self.skip(source, f"the box {written} lies outside the image", Fault.OUTSIDE)
                    continue
                if max(-x0, -y0, x1 - width, y1 - height) > SLACK:
                    self.note(CUT, path)
                x0, y0, x1, y1 = max(x0, 0), max(y0, 0), min(x1, width), min(y1, height)
            rows.append((x0, y0, x1, y1, self._indices[name], ignored))
        if boxes and not any(corners for _, corners, *_ in boxes):
            self.skip(source, "none of its boxes can be read, so the image is left out", Fault.UNUSABLE_FILE)
            return
        table = np.array(rows, np.float32).reshape(-1, 6)
        labels, crowd = table[:, 4].astype(np.int64), table[:, 5].astype(bool)
        self._examples.append(Example(path, width, height, table[:, :4], labels, crowd))

    def _skip_other_shape(self, path: Path, size: Size, stated_width: float, stated_height: float) -> None:
        width, height = size
        if abs(width * stated_width - height * stated_height) > ASPECT_TOLERANCE * height * stated_height:
            cause = "it was cropped or stretched since, so use the image that was labelled"
        elif quarter_turn(path):
            cause = (
                "that is its shape before EXIF rotation. Remove its EXIF orientation if the boxes were drawn on it "
                "lying sideways, or else swap width and height in the labels"
            )
        else:
            cause = (
                "it was rotated since, as happens when EXIF rotation is applied, or the labels swap width and height. "
                "Turn it back, or correct them"
            )
        reason = f"it is {width}x{height} but its labels say {stated_width:g}x{stated_height:g}: {cause}"
        self.skip(path, reason, Fault.OTHER_SIZE)

    def _settle(self, images: list[Swapped]) -> None:
        """One tool labelled them, so those whose boxes tell the frame speak for the rest, unless they disagree."""
        frames = [only_frame([box[1] for box in image.boxes if box[1]], *image.size) for image in images]
        told = set(frames) - {None}
        for (path, size, boxes, source), own in zip(images, frames, strict=True):
            frame = next(iter(told)) if len(told) == 1 else own
            if frame == "stated" and (turn := quarter_turn(path)):
                boxes = [(box[0], box[1] and turned_upright(box[1], turn, *size), *box[2:]) for box in boxes]
                self.note(TURNED, path)
            elif frame == "upright":
                self.note(SWAPPED, path)
            elif boxes:
                self._skip_other_shape(path, size, size[1], size[0])
                continue
            self.add(path, size, size, boxes, source)

    def finish(self, source: Path) -> LabelSet:
        for tagged in (True, False):
            self._settle([image for image in self._swapped if bool(quarter_turn(image.path)) == tagged])
        boxed = [example for example in self._examples if len(example.boxes)]
        if boxed and all(example.boxes.max() < 2 and example.boxes[:, 2:].min() < 1 for example in boxed):
            raise UserError(
                f"Every box in {source} lies in its image's first pixel, so they are probably fractions of the image's "
                "size. This format needs pixels: multiply them by the width and height."
            )
        notes = [Note(text, paths) for text, paths in self._notes.items()]
        return LabelSet(tuple(self._ids), tuple(self._ids.values()), self._examples, self._skipped, notes)
