"""Boxes that are not written upright.

Labels can have the image's width and height swapped. Some tools draw on the pixels as they are stored, before EXIF
rotation. Others draw on the upright picture, and still write down the stored size. The files look alike, but a box that
fits only one of the two frames tells them apart.
"""

from collections.abc import Sequence
from math import cos, isfinite, radians, sin
from pathlib import Path
from typing import Literal

from PIL import Image

from mtdetr.data.images import opened
from mtdetr.data.orientation import QUARTER_TURNS, correction

Frame = Literal["stated", "upright"]
Corners = Sequence[float]

SLACK = 2
"""Pixels. Tools that count from 1 overshoot the edge."""


def quarter_turn(path: Path) -> Image.Transpose | None:
    """What its EXIF orientation does to it, if that swaps width and height."""
    with opened(path) as image:
        return turn if (turn := correction(image)) in QUARTER_TURNS else None


def only_frame(boxes: Sequence[Corners], width: int, height: int) -> Frame | None:
    """The frame that holds all the boxes, if just one does. `width` and `height` are upright."""
    right, bottom = (max((box[side] for box in boxes), default=0) - SLACK for side in (2, 3))
    upright, stated = right <= width and bottom <= height, right <= height and bottom <= width
    return None if upright == stated else "upright" if upright else "stated"


def turned_upright(box: Corners, turn: Image.Transpose, width: int, height: int) -> Corners:
    """A box on the stored pixels, on the upright picture of `width` and `height`."""
    top, left, bottom, right = box
    if turn in (Image.Transpose.ROTATE_270, Image.Transpose.TRANSVERSE):
        left, right = width - right, width - left
    if turn in (Image.Transpose.ROTATE_90, Image.Transpose.TRANSVERSE):
        top, bottom = height - bottom, height - top
    return left, top, right, bottom


def around_rotated(box: Corners, degrees: float) -> Corners | None:
    """The upright box around one that is rotated about its centre, as CVAT writes it."""
    if not isfinite(degrees):
        return None
    x0, y0, x1, y1 = box
    along, across = abs(cos(radians(degrees))), abs(sin(radians(degrees)))
    width, height = (x1 - x0) * along + (y1 - y0) * across, (x1 - x0) * across + (y1 - y0) * along
    return (x0 + x1 - width) / 2, (y0 + y1 - height) / 2, (x0 + x1 + width) / 2, (y0 + y1 + height) / 2
