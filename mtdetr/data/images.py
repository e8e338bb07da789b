"""Decoding: training and every runtime see an image through these functions."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from mtdetr.errors import ImageError

ImageSource = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any]
"""`bytes` are an image file's contents."""

MAX_PIXELS = 89_000_000
MAX_BYTES = 1_000_000_000
QUARTER_TURNS = (5, 6, 7, 8)


def path_of(source: ImageSource) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


@contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    """Turns whatever goes wrong with this image, in the block too, into an `ImageError`."""
    name = path_of(source) or f"given as {type(source).__name__}"
    try:
        if isinstance(source, Image.Image):
            yield source
        elif isinstance(source, str | os.PathLike | bytes):
            if (len(source) if isinstance(source, bytes) else Path(source).stat().st_size) > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES // 10**6:,} MB")
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image
        else:
            yield _from_array(source)
    except Image.DecompressionBombError:
        raise ImageError(name, f"it has more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise ImageError(name, "not an image file") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise ImageError(name, getattr(error, "strerror", None) or str(error)) from None


def _from_array(source: Any) -> Image.Image:
    pixels = np.asarray(source)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)) or not pixels.size:
        raise ValueError(f"arrays must be uint8 RGB, height x width x 3, and this one is {pixels.dtype} {pixels.shape}")
    return Image.fromarray(pixels)


def upright_size(source: ImageSource) -> tuple[int, int]:
    """Width and height after EXIF rotation."""
    with _opened(source) as image:
        # Pillow turns a TIFF by itself, and gives its size already turned.
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in QUARTER_TURNS
        return (image.height, image.width) if turned else image.size


def read_image(source: ImageSource) -> Image.Image:
    """The upright picture in 8-bit RGB. Transparency shows white, and 16 bits are scaled down."""
    with _opened(source) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode == "F":
            raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
