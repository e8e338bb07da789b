import io
import os
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from mtdetr.config import ImageConfig
from mtdetr.data.images import MAX_BYTES, read_image, upright_size
from mtdetr.data.listing import list_images
from mtdetr.data.resizing import input_size, prepare, read_for_network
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
    assert read_image(read_image(path)).tobytes() == read_image(path).tobytes()


def tagged(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def encoded(image, kind, **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_rotation(tmp_path, suffix, orientation):
    Image.fromarray(STORED[orientation]).convert("RGB").save(tmp_path / f"a.{suffix}", exif=tagged(orientation))
    assert_is_upright(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize(("shape", "size"), [("Landscape", (240, 160)), ("Portrait", (160, 240))])
def test_real_photos_in_every_orientation(shared_data, shape, size):
    photos = [shared_data / "formats" / "exif-orientation" / f"{shape}_{tag}.jpg" for tag in range(9)]
    assert {upright_size(photo) for photo in photos} == {size}
    pixels = [np.asarray(read_image(photo), int) for photo in photos]
    assert max(np.abs(each - pixels[1]).mean() for each in pixels) < 8  # Each has its own digit painted on it.
    assert min(np.abs(np.flip(pixels[1], axes) - pixels[1]).mean() for axes in (0, 1, (0, 1))) > 16


def test_a_png_is_decoded_for_its_size_only_if_its_exif_follows_its_pixels(tmp_path, monkeypatch):
    plain = encoded(Image.fromarray(STORED[6]), "PNG")
    PngImagePlugin.putchunk(chunk := io.BytesIO(), b"eXIf", tagged(6).tobytes()[6:])
    (tmp_path / "late.png").write_bytes(plain[:-12] + chunk.getvalue() + plain[-12:])
    assert_is_upright(tmp_path / "late.png")
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", None)
    assert upright_size(plain) == (32, 48)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_damaged_exif_does_not_cost_the_picture(tmp_path, suffix):
    Image.fromarray(UPRIGHT).save(tmp_path / f"a.{suffix}", exif=b"Exif\0\0not a TIFF header")
    assert_is_upright(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize(
    "case",
    "L-PNG LA-PNG P-PNG P-GIF RGBA-PNG RGBA-WEBP RGB-BMP CMYK-JPEG CMYK-TIFF I;16-PNG I;16B-TIFF I;16-PPM".split(),  # noqa: SIM905
)
def test_every_pixel_format_gives_the_same_picture_whatever_its_name(tmp_path, case):
    mode, kind = case.split("-")
    deep = (UPRIGHT.astype(np.uint16) * 257).astype(">u2" if mode.endswith("B") else "<u2")
    image = Image.fromarray(deep) if mode.startswith("I") else Image.fromarray(UPRIGHT).convert(mode)
    image.save(tmp_path / "a.jpg", kind)
    assert_is_upright(tmp_path / "a.jpg")


def test_transparency_shows_white():
    for image, options in [(Image.new("RGBA", (1, 9)), {}), (Image.new("P", (1, 9)), {"transparency": 0})]:
        assert read_image(encoded(image, "PNG", **options)).getcolors() == [(9, (255, 255, 255))]


@pytest.mark.parametrize(
    ("size", "decoded"), [((1600, 1200), (300, 400)), ((1603, 1201), (300, 400)), ((380, 300), None)]
)
def test_a_large_photo_is_decoded_smaller_and_gives_the_network_the_same_picture(size, decoded):
    config = ImageConfig(size=96, max_size=None)
    scene = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)).resize(size)
    photo = encoded(scene, "JPEG", exif=tagged(6))
    reduced, full_size = read_for_network(photo, config)
    assert (full_size, reduced.size) == (size[::-1], decoded or size[::-1])
    assert (prepare(reduced, config).int() - prepare(read_image(photo), config)).abs().float().mean() < 1.5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
def test_a_damaged_file_gives_a_picture_or_an_image_error(kind):
    whole = encoded(Image.fromarray(UPRIGHT), kind, exif=tagged(6))
    with pytest.raises(ImageError):
        read_image(whole[: len(whole) // 2])
    random = np.random.default_rng(0)
    for _ in range(60):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[random.integers(0, min(len(whole), 200), 2)] ^= 1 << int(random.integers(8))
        with suppress(ImageError):
            assert read_image(damaged.tobytes()).size == upright_size(damaged.tobytes())


UNDER_A_MEMORY_CAP = """
import resource, sys, psutil
from mtdetr.data.images import ImageError, read_image
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 60 * 2**20,) * 2)
for path in sys.argv[1:]:
    try:
        print(read_image(path).size)
    except ImageError as error:
        print(error.reason)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_limits_are_met_before_memory_is_taken(tmp_path):
    paths = [tmp_path / name for name in ("wide.png", "long.webp", "tight.png", "pipe.jpg", "fine.png")]
    for path, size in zip(paths, [(20_000, 8_000), (8, 8), (9000, 9000), None, (8, 8)], strict=True):
        Image.new("1", size).save(path) if size else os.mkfifo(path)
    os.truncate(paths[1], MAX_BYTES + 1)
    assert subprocess.check_output([sys.executable, "-c", UNDER_A_MEMORY_CAP, *paths], text=True).splitlines() == [
        "it has more than 89,000,000 pixels",
        "it is larger than 550 MB",
        "there is not enough memory to decode it",
        "not an image file",
        "(8, 8)",
    ]


def test_unusable_images_say_why(tmp_path):
    (tmp_path / "text.jpg").write_text("hello")
    Image.new("1", (9500, 9400)).save(tmp_path / "huge.png")
    for source, reason in [
        (tmp_path / "text.jpg", "not an image"),
        (tmp_path / "gone.jpg", "No such file"),
        (tmp_path / "huge.png", "more than 89,000,000 pixels"),
        ((tmp_path / "huge.png").read_bytes(), "more than 89,000,000 pixels"),
        (b"", "given as bytes: not an image"),
        (encoded(Image.new("L", (8, 8)), "EPS"), "not an image"),
        (encoded(Image.new("I", (8, 8), 70_000), "TIFF"), "no fixed range"),
        (np.zeros((3, 20, 20), np.uint8), "height x width x 3"),
    ]:
        with pytest.raises(ImageError, match=reason):
            read_image(source)


def test_a_folder_that_cannot_be_read_is_named(tmp_path, monkeypatch, capsys):
    def scandir(path, scandir=os.scandir):  # Permissions would not stop root.
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    (tmp_path / "locked").mkdir()
    (tmp_path / "a.jpg").touch()
    monkeypatch.setattr(os, "scandir", scandir)
    assert list_images(tmp_path) == [tmp_path / "a.jpg"]
    assert "locked: Permission denied" in capsys.readouterr().err


def test_input_sizes():
    assert input_size(640, 480, ImageConfig()) == (1056, 800)
    assert input_size(480, 640, ImageConfig(multiple=1)) == (800, 1067)
    assert input_size(1, 5000, ImageConfig()) == (32, 1344)
    assert input_size(640, 480, ImageConfig(size=224, max_size=None)) == (224, 224)


def test_folders_globs_and_lists_name_the_same_images(tmp_path, capsys):
    (tmp_path / "in" / "sub").mkdir(parents=True)
    wanted = [tmp_path / "in" / "A b.JPG", tmp_path / "in" / "sub" / "猫.png"]
    for path in [*wanted, tmp_path / "in" / "._A b.JPG", tmp_path / "in" / "notes.md", tmp_path / "in" / "b.HEIC"]:
        path.touch()
    for encoding in ("utf-16", "utf-8-sig"):
        (tmp_path / "list.txt").write_text('in\\A b.JPG\r\n\r\n"in/sub/猫.png"\r\n', encoding=encoding)
        assert list_images(tmp_path / "in" / "**" / "*") == list_images(tmp_path / "list.txt") == wanted
    (tmp_path / "in" / "sub" / "loop").symlink_to(tmp_path / "in")
    (tmp_path / "in" / "up").symlink_to(tmp_path)
    (tmp_path / "beside.jpg").touch()
    (tmp_path / "in" / "another loop").symlink_to(tmp_path / "in")
    assert list_images(tmp_path / "in") == list_images(tmp_path / "in" / "**" / "*") == wanted
    assert "Leaving out 1 .heic files" in capsys.readouterr().err
    with pytest.raises(UserError, match="does not exist"):
        list_images(tmp_path / "out")
