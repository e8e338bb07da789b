"""Gives the App a file that it shows the way the model saw it."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import ExifTags, Image
from platformdirs import user_cache_path

from mtdetr.data.formats.fiftyone_schema import stamp_text
from mtdetr.data.images import opened, read_image
from mtdetr.data.orientation import CORRECTIONS, correction
from mtdetr.database import Document
from mtdetr.errors import ImageError
from mtdetr.files import replacing
from mtdetr.locations import Location, Stamp, located

if TYPE_CHECKING:
    from mtdetr.pool.rows import Row  # It imports torch, which the App's server does without.

# Hidden, so that neither a Parquet reader nor a search for images walks into it.
PREVIEWS_NAME = ".previews"
BROWSER_FORMATS = frozenset({"JPEG", "MPO", "PNG", "WEBP"})
BROWSER_SUFFIXES = frozenset({".jpeg", ".jpg", ".png", ".webp"})


def _local_folder(pool: Location) -> Path:
    """Where review keeps its own files: in the pool, or for one on S3 in the user's cache."""
    if isinstance(pool, Path):
        return pool.resolve()
    return user_cache_path("mtdetr") / "pools" / hashlib.sha256(bytes(pool)).hexdigest()[:16]


def preview_path(pool: Location, row: "Row") -> Path:
    """A changed image gets a new name, which no browser has cached."""
    digest = hashlib.sha256(repr((row.path, *row.stamp)).encode()).hexdigest()
    return _local_folder(pool) / PREVIEWS_NAME / digest[:2] / f"{digest[2:26]}.jpg"


def _shows_upright(path: Path) -> bool:
    # What can't be told from its header gets a copy, and making that names the fault.
    with suppress(ImageError), opened(path) as image:
        if image.format not in BROWSER_FORMATS or path.suffix.lower() not in BROWSER_SUFFIXES:
            return False
        if "exif" not in image.info and "xmp" not in image.info and image.format == "JPEG":
            return True
        # Pillow also obeys an orientation in XMP. Browsers read it from EXIF only, and reliably only in a JPEG.
        obeyed = Image.Exif()
        if image.format in ("JPEG", "MPO"):
            obeyed.load(image.info.get("exif", b""))
        return correction(image) == CORRECTIONS.get(obeyed.get(ExifTags.Base.Orientation, 1))
    return False


def _write_preview(image: str, preview: Path) -> None:
    if not preview.exists():
        with replacing(preview) as partial:
            read_image(image).save(partial, "JPEG", quality=95)


def file_to_show(pool: Location, row: "Row") -> Path:
    """The image itself where that will do, or else an upright copy of the same size."""
    if isinstance(image := located(row.path), Path) and _shows_upright(image):
        return image
    _write_preview(row.path, preview := preview_path(pool, row))
    return preview


def fetch_preview(sample: Document) -> None:
    """Makes the file that a sample shows, if it is missing. The App reads no S3, and few images are ever seen."""
    if not (preview := Path(sample["filepath"])).exists():
        if (stamp := Stamp.of(sample["path"])) is None or stamp_text(stamp) != sample["stamp"]:
            raise ImageError(sample["path"], "it is gone or has changed since `mtdetr pseudolabel`")
        _write_preview(sample["path"], preview)
