"""Labels whose width and height are the image's, swapped.

Some tools draw on the pixels as they are stored, before EXIF rotation. Others draw on the upright picture, and still
write down the stored size. The files look alike, but a box that fits only one of the two frames tells them apart.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from PIL import ExifTags, Image

Frame = Literal["stated", "upright"]
Corners = Sequence[float]

SLACK = 2
"""Pixels. Tools that count from 1 overshoot the edge."""


def quarter_turn(path: Path) -> int | None:
    """The EXIF orientation, if it is one of those that swap width and height."""
    with Image.open(path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    return orientation if orientation in (5, 6, 7, 8) else None


def only_frame(boxes: Sequence[Corners], width: int, height: int) -> Frame | None:
    """The frame that holds all the boxes, if just one does. `width` and `height` are upright."""
    right, bottom = (max((box[side] for box in boxes), default=0) - SLACK for side in (2, 3))
    upright, stated = right <= width and bottom <= height, right <= height and bottom <= width
    return None if upright == stated else "upright" if upright else "stated"


def turned_upright(box: Corners, orientation: int, width: int, height: int) -> Corners:
    """A box on the stored pixels, on the upright picture of `width` and `height`."""
    top, left, bottom, right = box
    if orientation in (6, 7):
        left, right = width - right, width - left
    if orientation in (7, 8):
        top, bottom = height - bottom, height - top
    return left, top, right, bottom
