"""Which way up an image file is stored."""

import os
import struct
from typing import IO, TYPE_CHECKING

from PIL import ExifTags, Image

if TYPE_CHECKING:
    from torch import Tensor

CORRECTIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
QUARTER_TURNS = frozenset(CORRECTIONS[tag] for tag in (5, 6, 7, 8))
FLIPPED_AXES = {CORRECTIONS[tag]: axes for tag, axes in {2: [2], 3: [1, 2], 4: [1], 6: [2], 7: [1, 2], 8: [1]}.items()}
"""Of [channels, height, width], once a quarter turn has swapped the last two."""
PNG_SIGNATURE_BYTES, PNG_CHECKSUM_BYTES = 8, 4


def correction(image: Image.Image) -> Image.Transpose | None:
    """What makes it upright. Viewers show an image whose EXIF is damaged as it is stored, and so does this."""
    if image.format == "TIFF":
        return None  # Pillow turns it while loading, and gives its size already turned.
    if image.format == "PNG" and (stream := getattr(image, "fp", None)) and _may_hold_late_orientation(stream):
        image.load()
    try:
        # Not the PNG reader's own method, which always decodes the pixels in case EXIF follows them.
        return CORRECTIONS.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return None


def turned(pixels: "Tensor", turn: Image.Transpose | None) -> "Tensor":
    """Pillow's `transpose`, for [channels, height, width]."""
    pixels = pixels.mT if turn in QUARTER_TURNS else pixels
    return pixels.flip(FLIPPED_AXES[turn]) if turn is not None and turn in FLIPPED_AXES else pixels


def _may_hold_late_orientation(png: IO[bytes]) -> bool:
    """Whether EXIF, XMP or ImageMagick's text form of EXIF comes after the pixels."""
    png.seek(PNG_SIGNATURE_BYTES)
    after_pixels = False
    while len(head := png.read(8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        if kind == b"IEND" or not kind.isalpha():
            break
        after_pixels |= kind == b"IDAT"
        start = png.read(min(length, 16))
        if after_pixels and (kind == b"eXIf" or start.startswith((b"XML:com.adobe", b"Raw profile", b"exif"))):
            return True
        png.seek(length - len(start) + PNG_CHECKSUM_BYTES, os.SEEK_CUR)
    return False
