"""painting.cu, executed on the CPU and driven by the code that drives it on a GPU, against PIL."""

import shutil

import pytest
import torch

from mtdetr.data import painting
from mtdetr.data.batches import Draw, unlabelled_batch
from mtdetr.data.library import Library
from mtdetr.data.painting import look_alike
from mtdetr.ops import cuda
from mtdetr.ops.self_check import SelfCheckError
from mtdetr.settings import build_config
from tests.ops.host import HostModule

CPU = torch.device("cpu")
RECIPES = {
    "paper": {
        "preset": "paper",
        "image": {"size": 64, "max_size": 96, "multiple": 8},
        "views.strong.warp_probability": 1,
    },
    "small": {"preset": "small", "image.size": 56, "views.weak_zoom": (1, 2)},
}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    if shutil.which("g++") is None:
        pytest.skip("running CUDA source on the host needs g++")
    return HostModule(painting.source(), tmp_path_factory.mktemp("host"))


@pytest.fixture
def use_kernel(monkeypatch):
    def use(launch):
        monkeypatch.setattr(painting, "paints_by_kernel", lambda device: True)
        monkeypatch.setattr(cuda, "load", lambda source, device: launch)

    yield use
    painting._launch_on.cache_clear()


def views(shapes, recipe, device=CPU):
    config = build_config(RECIPES[recipe])
    library = Library(sorted((shapes / "unlabeled").iterdir()), config.image, [0])
    batch = unlabelled_batch(library, Draw(0, 8, range(1, 7), (0,)), config, device)
    return batch.weak.pixels.cpu(), batch.strong.pixels.cpu()


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_kernel_paints_weak_and_strong_views_as_pil_does(shapes, host, use_kernel, recipe, capfd):
    expected = views(shapes, recipe)
    use_kernel(host.launch)
    for ours, theirs in zip(views(shapes, recipe), expected, strict=True):
        assert not ours.is_contiguous()  # the kernel's are channels-last
        assert look_alike(ours, theirs)
        assert (ours.float() - theirs).mean().abs() < 0.25
    assert "runtime error" not in capfd.readouterr().err


def test_a_kernel_that_fails_its_self_check_paints_nothing(shapes, host, use_kernel):
    def shifted(name, blocks, threads, arguments):
        arguments[2][..., 2] += 0.25
        host.launch(name, blocks, threads, arguments)

    use_kernel(shifted)
    with pytest.raises(SelfCheckError, match="paints training views"):
        views(shapes, "small")


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_gpu_paints_as_pil_does(shapes, recipe):
    assert all(map(look_alike, views(shapes, recipe, torch.device("cuda")), views(shapes, recipe)))
