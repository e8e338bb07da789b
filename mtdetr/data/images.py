"""Decoding: training and every runtime see an image through these functions."""

import errno
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from mtdetr.data.orientation import QUARTER_TURNS, correction
from mtdetr.errors import ImageError, UserError
from mtdetr.locations import AnyPath, located
from mtdetr.s3 import S3Path

ImageSource = AnyPath | bytes | Image.Image | NDArray[Any]
"""A path may be on S3. `bytes` are an image file's contents."""
Size = tuple[int, int]

MAX_PIXELS = 89_000_000
MAX_BYTES = 550_000_000
"""Room for `MAX_PIXELS` of uncompressed 16-bit RGB."""
# Pillow knows dozens more, among them PostScript, which it would hand to Ghostscript to run.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")


def path_of(source: ImageSource) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def name_of(source: ImageSource) -> str:
    return path_of(source) or f"given as {type(source).__name__}"


@contextmanager
def _blaming(source: ImageSource) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # On a damaged file, Pillow's decoders raise nearly every kind.
        raise ImageError(name_of(source), _reason(error)) from None


@contextmanager
def opened(source: ImageSource) -> Iterator[Image.Image]:
    """Turns whatever goes wrong with this image, in the block too, into an `ImageError`."""
    with _blaming(source):
        if isinstance(source, Image.Image):
            yield source
        elif isinstance(source, str | os.PathLike | bytes):
            with _stream(source) as stream, Image.open(stream, formats=FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image
        else:
            yield _from_array(source)


def _reason(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"it has more than {MAX_PIXELS:,} pixels"
    if isinstance(error, OSError) and error.errno == errno.EFBIG:
        return f"it is larger than {MAX_BYTES // 10**6} MB"
    if isinstance(error, UnidentifiedImageError):
        return "not an image file"
    if isinstance(error, MemoryError):
        return "there is not enough memory to decode it"
    return getattr(error, "strerror", None) or str(error) or "it is damaged"


def _stream(source: AnyPath | bytes) -> IO[bytes]:
    if isinstance(source, bytes):
        if len(source) <= MAX_BYTES:
            return io.BytesIO(source)
    elif isinstance(path := located(source), S3Path):
        return io.BytesIO(path.read_bytes(MAX_BYTES))
    elif not stat.S_ISREG((status := path.stat()).st_mode):
        raise UnidentifiedImageError  # Opening a pipe would wait for ever.
    elif status.st_size <= MAX_BYTES:
        return path.open("rb")
    raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))


def _from_array(source: Any) -> Image.Image:
    pixels = np.asarray(source)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)) or not pixels.size:
        raise ValueError(f"arrays must be uint8 RGB, height x width x 3, and this one is {pixels.dtype} {pixels.shape}")
    return Image.fromarray(pixels)


def _upright_size(image: Image.Image) -> Size:
    return (image.height, image.width) if correction(image) in QUARTER_TURNS else image.size


def _upright_rgb(stored: Image.Image) -> Image.Image:
    turn = correction(stored)
    image = stored.copy() if turn is None else stored.transpose(turn)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        values = np.asarray(image)
        if values.min() < 0 or values.max() >= 2**16:
            raise ValueError("negative or 32-bit pixels have no fixed range; save it with 8 or 16 unsigned bits")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data and not (image.mode == "RGBA" and image.getchannel("A").getextrema()[0] == 255):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    image.info = {}  # With its orientation left in, it would be turned again when it is read or saved.
    return image


def read_file(source: AnyPath | bytes) -> bytes:
    """The contents of an image file, within the same limits."""
    with _blaming(source), _stream(source) as stream:
        return stream.read()


def upright_size(source: ImageSource) -> Size:
    """Width and height after EXIF rotation, without decoding."""
    with opened(source) as image:
        return _upright_size(image)


def read_image(source: ImageSource) -> Image.Image:
    """The upright picture in 8-bit RGB. Transparency shows white, and 16 bits are scaled down."""
    with opened(source) as image:
        return _upright_rgb(image)


def read_reduced(source: ImageSource, needed: Callable[[int, int], Size]) -> tuple[Image.Image, Size]:
    """As `read_image`, with the full upright size. A JPEG may come at 1/2, 1/4 or 1/8 of it, which decodes faster.

    `needed` gives, for the full size, the least that will do.
    """
    with opened(source) as image:
        width, height = _upright_size(image)
        least_width, least_height = needed(width, height)
        spare = min(width / least_width, height / least_height) if image is not source else 1
        factor = next((factor for factor in (8, 4, 2) if factor <= spare), 1)
        size = image.width // factor, image.height // factor
        drafted = image.draft(None, size) if factor > 1 else None
        if drafted and image.size != size:
            # The last row or column stands for fewer pixels than the others, and would shift the picture.
            return _upright_rgb(image.resize(size, Image.Resampling.BILINEAR, drafted[1])), (width, height)
        return _upright_rgb(image), (width, height)
