import numpy as np
import pytest
from PIL import ExifTags, Image

from mtdetr.config import ImageConfig
from mtdetr.data.images import read_image, upright_size
from mtdetr.data.listing import list_images
from mtdetr.data.resizing import input_size
from mtdetr.errors import ImageError, UserError

UPRIGHT = np.kron(np.array([[0, 50, 100], [150, 200, 250]], np.uint8), np.ones((16, 16), np.uint8))
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.T,
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].T,
    8: np.rot90(UPRIGHT, -1),
}


def assert_is_upright(path):
    for source in (path, path.read_bytes()):
        assert upright_size(source) == (48, 32)
        assert np.abs(np.asarray(read_image(source), int) - UPRIGHT[..., None]).mean() < 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_rotation(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(STORED[orientation]).convert("RGB").save(tmp_path / f"a.{suffix}", exif=exif)
    assert_is_upright(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize(
    ("mode", "kind"), [("L", "PNG"), ("P", "PNG"), ("RGBA", "PNG"), ("CMYK", "JPEG"), ("I;16", "PNG")]
)
def test_every_pixel_format_gives_the_same_picture_whatever_its_name(tmp_path, mode, kind):
    image = (
        Image.fromarray(UPRIGHT.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(UPRIGHT).convert(mode)
    )
    image.save(tmp_path / "a.jpg", kind)
    assert_is_upright(tmp_path / "a.jpg")


def test_unusable_images_say_why(tmp_path):
    (tmp_path / "text.jpg").write_text("hello")
    Image.new("1", (9500, 9400)).save(tmp_path / "huge.png")
    for source, reason in [
        (tmp_path / "text.jpg", "not an image"),
        (tmp_path / "gone.jpg", "No such file"),
        (tmp_path / "huge.png", "more than 89,000,000 pixels"),
        ((tmp_path / "huge.png").read_bytes(), "more than 89,000,000 pixels"),
        (b"", "given as bytes: not an image"),
        (np.zeros((3, 20, 20), np.uint8), "height x width x 3"),
    ]:
        with pytest.raises(ImageError, match=reason):
            read_image(source)


def test_input_sizes():
    assert input_size(640, 480, ImageConfig()) == (1056, 800)
    assert input_size(480, 640, ImageConfig(multiple=1)) == (800, 1067)
    assert input_size(1, 5000, ImageConfig()) == (32, 1344)
    assert input_size(640, 480, ImageConfig(size=224, max_size=None)) == (224, 224)


def test_folders_globs_and_lists_name_the_same_images(tmp_path):
    (tmp_path / "in" / "sub").mkdir(parents=True)
    wanted = [tmp_path / "in" / "A b.JPG", tmp_path / "in" / "sub" / "猫.png"]
    for path in [*wanted, tmp_path / "in" / "._A b.JPG", tmp_path / "in" / "notes.md"]:
        path.touch()
    (tmp_path / "list.txt").write_text('in/A b.JPG\r\n\r\n"in/sub/猫.png"\r\n', encoding="utf-8-sig")
    assert list_images(tmp_path / "in" / "**" / "*") == list_images(tmp_path / "list.txt") == wanted
    (tmp_path / "in" / "sub" / "loop").symlink_to(tmp_path / "in")
    assert list_images(tmp_path / "in") == wanted
    with pytest.raises(UserError, match="does not exist"):
        list_images(tmp_path / "out")
