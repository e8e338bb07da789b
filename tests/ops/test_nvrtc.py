"""Compiling, caching and loading the CUDA kernels, none of which needs a GPU."""

import sys

import pytest
import torch

from mtdetr import ops
from mtdetr.data import painting
from mtdetr.errors import UserError
from mtdetr.ops import assignment, cuda, cuda_kernels, self_check

from .cases import GPU_DTYPES, tiny, unusual, usual

if torch.version.cuda is None:
    pytest.skip("NVRTC comes with torch's CUDA builds", allow_module_level=True)

from mtdetr.ops import nvrtc

SOURCE = 'extern "C" __global__ void fill(int* to) { *to = 1; }'
ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]
GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(nvrtc.platformdirs, "user_cache_path", lambda name: tmp_path / name)
    return tmp_path / "mtdetr" / "kernels"


def assert_compiles(variant, architecture):
    code = nvrtc.cubin(cuda_kernels.source(variant), architecture)
    for name in ("forward", "backward_scatter", "backward_link", "backward_gather"):
        assert f".text.{name}\0".encode() in code


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("module", "kernel"), [(assignment, "assign"), (painting, "paint")], ids=["assign", "paint"])
def test_the_kernels_of_training_compile_for_each_architecture(module, kernel, architecture):
    assert f".text.{kernel}\0".encode() in nvrtc.cubin(module.source(), architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)
def test_compiles_for_each_architecture(dtype, architecture):
    assert_compiles(usual(dtype), architecture)


@pytest.mark.parametrize("architecture", [75, 90])
@pytest.mark.parametrize("variant", [unusual(torch.bfloat16), tiny(torch.float16)], ids=["unusual", "tiny"])
def test_other_shapes_compile(variant, architecture):
    assert_compiles(variant, architecture)


def test_a_second_compilation_comes_from_the_disk(monkeypatch):
    first = nvrtc.cubin(SOURCE, 80)
    monkeypatch.setattr(nvrtc, "Program", None)
    assert nvrtc.cubin(SOURCE, 80) == first


def test_source_architecture_and_compiler_each_get_their_own_entry(cache_folder, monkeypatch):
    nvrtc.cubin(SOURCE, 80)
    nvrtc.cubin(SOURCE.replace("1", "2"), 80)
    nvrtc.cubin(SOURCE, 90)
    monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, 99, 0))
    nvrtc.cubin(SOURCE, 80)
    assert len(list(cache_folder.iterdir())) == 4


def test_a_damaged_entry_is_replaced(cache_folder):
    code = nvrtc.cubin(SOURCE, 80)
    (entry,) = cache_folder.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-100])
    assert nvrtc.cubin(SOURCE, 80) == code
    assert entry.read_bytes() == whole


def test_a_cache_that_cannot_be_written_costs_only_a_warning(cache_folder, caplog):
    cache_folder.parent.write_text("a file where the folder should be")
    assert nvrtc.cubin(SOURCE, 80).startswith(b"\x7fELF")
    assert "cannot be cached" in caplog.text


def test_kernels_that_fail_their_self_check_are_never_handed_out(monkeypatch):
    def fail(*_):
        raise self_check.SelfCheckError

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(self_check, "verify", fail)
    for _ in range(2):
        with pytest.raises(self_check.SelfCheckError):
            cuda.kernels_for(tiny(torch.bfloat16), GPU)


def test_an_old_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    with pytest.raises(UserError, match=r"7\.5 or newer"):
        cuda.kernels_for(tiny(torch.bfloat16), GPU)


def test_float64_is_refused():
    with pytest.raises(UserError, match=r"not torch\.float64"):
        cuda.kernels_for(tiny(torch.float64), GPU)


def test_a_missing_cuda_core_is_explained(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.delattr(ops, "nvrtc")
    monkeypatch.delitem(sys.modules, "mtdetr.ops.nvrtc")
    monkeypatch.setitem(sys.modules, "cuda.core", None)
    with pytest.raises(UserError, match="needs cuda-core"):
        cuda.kernels_for(tiny(torch.bfloat16), GPU)


def test_a_request_for_determinism_is_not_ignored():
    cuda.refuse_if_determinism_is_required()
    try:
        torch.use_deterministic_algorithms(True)
        with pytest.raises(RuntimeError, match="not deterministic"):
            cuda.refuse_if_determinism_is_required()
        torch.use_deterministic_algorithms(True, warn_only=True)
        with pytest.warns(UserWarning, match="not deterministic"):
            cuda.refuse_if_determinism_is_required()
    finally:
        torch.use_deterministic_algorithms(False)
