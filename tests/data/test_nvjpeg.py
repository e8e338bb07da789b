"""Without a GPU, torchvision's CPU decoder stands in for nvJPEG, behind the same call."""

import io

import numpy as np
import pytest
import torch
import torchvision.io
from PIL import ExifTags, Image

from mtdetr.config import ImageConfig
from mtdetr.data import nvjpeg
from mtdetr.data.images import read_image
from mtdetr.data.nvjpeg import GpuDecoder, ordinary_jpeg
from mtdetr.data.resizing import prepare, resize
from mtdetr.runtimes import model as models
from mtdetr.runtimes.torch_runtime import TorchRuntime
from tests.runtimes.test_model import CPU, assert_same
from tests.tiny import tiny_detector

CONFIG = ImageConfig(size=64, max_size=128)


def photo(seed=0, size=(120, 80), mode="RGB", orientation=1, kind="JPEG", **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).resize(size).convert(mode).save(file := io.BytesIO(), kind, exif=exif, **options)
    return file.getvalue()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def decoder(request):
    decode = GpuDecoder(torch.device(request.param), CONFIG)
    return lambda files: decode([ordinary_jpeg(file) for file in files])


def test_it_gives_pillows_picture_for_every_orientation(decoder, monkeypatch):
    monkeypatch.setattr(nvjpeg, "PIXELS_AT_ONCE", 3 * 120 * 80)
    files = [photo(tag, orientation=tag) for tag in range(1, 9)] + [photo(mode="L"), photo(size=(33, 51))]
    for file, (pixels, size) in zip(files, decoder(files), strict=True):
        upright = read_image(file)
        assert size == upright.size
        assert (pixels.cpu().float() - prepare(upright, CONFIG)).abs().mean() < (0.01 if pixels.is_cpu else 2)


def test_any_other_file_is_left_to_pillow(monkeypatch):
    monkeypatch.setattr(nvjpeg, "PIXELS_AT_ONCE", 120 * 80)
    whole = photo()
    others = [whole[:-300], whole[:30], b"", photo(kind="PNG"), photo(mode="CMYK"), photo(progressive=True)]
    others += [photo(keep_rgb=True), photo(size=(121, 80)), whole + bytes(nvjpeg.MAX_FILE_BYTES)]
    assert [ordinary_jpeg(file) for file in others] == [None] * len(others)
    assert ordinary_jpeg(whole + b"a trailer")


def test_a_file_that_fails_its_batch_costs_only_itself(decoder):
    whole = photo()
    table = whole.index(b"\xff\xc4") + 5
    bad = whole[:table] + b"\xff" * 16 + whole[table + 16 :]  # impossible Huffman codes, which the header doesn't show
    assert [found is None for found in decoder([whole, bad, photo(1)])] == [False, True, False]


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_a_decoder_that_does_not_work_is_not_used(decoder, fault, monkeypatch, capsys):
    decode = torchvision.io.decode_jpeg
    monkeypatch.setattr(torchvision.io, "decode_jpeg", lambda *given: [each.flip(0) for each in decode(*given)])
    if fault == "missing":
        monkeypatch.delattr(torchvision.io, "decode_jpeg")
    assert decoder([photo()]) == decoder([photo(1)]) == [None]
    assert capsys.readouterr().err.count("Decoding on the CPU") == 1


@pytest.mark.parametrize("size", [(300, 200), (30, 20)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_resizing_in_floats_as_a_gpu_does_is_within_one_level(size, device):
    pixels = torch.randint(0, 256, (2, 3, *size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    theirs = resize(pixels.float() if device == "cpu" else pixels.to(device), CONFIG).cpu()
    assert (theirs.float() - resize(pixels, CONFIG)).abs().max() <= 1


def test_a_long_stream_mixes_both_decoders_and_keeps_paths_and_errors(tmp_path, monkeypatch):
    files = {"a.jpg": photo(orientation=6), "b.jpg": photo(kind="PNG"), "c.jpg": photo()[:-300], "d.jpg": photo(2)}
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    sources = [*(tmp_path / name for name in [*files, "missing.jpg"]), read_image(photo(3)), photo(4)]
    model = models.Model(TorchRuntime(tiny_detector("refined"), CPU))
    expected = dict(model.stream(sources))

    decode, counts = torchvision.io.decode_jpeg, []
    monkeypatch.setattr(torchvision.io, "decode_jpeg", lambda *given: counts.append(len(given[0])) or decode(*given))
    monkeypatch.setattr(models, "has_jpeg_engine", lambda device: True)
    model.expect(models.IMAGES_WORTH_GPU_DECODING)
    found = dict(model.stream(iter(sources), batch_size=4))
    assert sum(counts) == 3 + 1  # one is the check
    for index in (0, 1, 3, 5, 6):
        assert_same(found[index], expected[index])
        assert found[index].path == expected[index].path
    assert [str(found[index]) for index in (2, 4)] == [str(expected[index]) for index in (2, 4)]
