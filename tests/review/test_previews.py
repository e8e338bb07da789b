import numpy as np
import pytest
from PIL import ExifTags, Image

from mtdetr.review.previews import file_to_show
from tests.pool.pools import made_up_row

TURNED_IN_XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def shown(path, **options):
    """The stored picture is wide and white on its left, so turned upright it is tall and white on top."""
    image = Image.new("RGB", (80, 40))
    image.paste("white", (0, 0, 40, 40))
    image.save(path, **options)
    return file_to_show(path.parent / "pool", made_up_row(path))


def turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return {"exif": exif}


@pytest.mark.parametrize(("name", "options"), [("a.jpg", turned()), ("a.JPG", {}), ("a.png", {}), ("a.webp", {})])
def test_what_browsers_show_upright_is_not_copied(tmp_path, name, options):
    assert shown(tmp_path / name, **options) == tmp_path / name


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.webp", turned()),
        ("a.tiff", turned()),
        ("a.png", turned()),
        ("tiff.jpg", turned() | {"format": "TIFF"}),
        ("xmp.jpg", {"xmp": TURNED_IN_XMP}),
    ],
)
def test_the_rest_get_an_upright_preview(tmp_path, name, options):
    with Image.open(shown(tmp_path / name, **options)) as preview:
        assert (preview.format, preview.size, dict(preview.getexif())) == ("JPEG", (40, 80), {})
        assert np.asarray(preview)[:32].min() > 240 > 15 > np.asarray(preview)[48:].max()
