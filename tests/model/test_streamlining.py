import pytest
import torch

from mtdetr.model import fused, streamlining
from mtdetr.model.fused import FusedConvolution, FusedLinear
from mtdetr.model.winograd import WinogradConvolution
from mtdetr.runtimes.parity import TOLERANCES, compare
from mtdetr.runtimes.streamlined_runtime import StreamlinedRuntime
from mtdetr.runtimes.torch_runtime import TorchRuntime
from tests.tiny import tiny_detector

CPU = torch.device("cpu")


def detector(variant, **model):
    """With batch norms that do something."""
    made = tiny_detector(variant, **model)
    for name, buffer in made.backbone.named_buffers():
        buffer.uniform_(*((0.5, 1) if name.endswith(("weight", "var")) else (-0.2, 0.2)))
    return made


def batch(count, height, width):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(0, 256, (count, 3, height, width), dtype=torch.uint8, generator=generator)


@pytest.mark.parametrize(
    ("variant", "model", "convolutions"),
    [
        ("vit", {}, 0),
        ("two_stage", {}, 9),
        ("plain", {"backbone": "resnet10t", "dilation": True}, 8),
        ("refined", {"backbone": "resnet18", "features": (1, 2)}, 9),
        ("refined", {"backbone": "resnet26", "features": (0, 1, 2)}, 13),
        ("refined", {"backbone": "seresnet18", "features": (1, 2)}, 1),
        ("refined", {"backbone": "test_efficientnet"}, 0),
    ],
)
def test_it_computes_what_the_detector_does(variant, model, convolutions, monkeypatch):
    monkeypatch.setattr(streamlining, "TOKENS_PER_THREAD", 100)
    reference, rewritten = TorchRuntime(detector(variant, **model), CPU), detector(variant, **model)
    runtime = StreamlinedRuntime(rewritten, CPU)
    kinds = [type(part) for part in rewritten.modules()]
    assert kinds.count(FusedConvolution) + kinds.count(WinogradConvolution) == convolutions and FusedLinear in kinds
    for shape in [(2, 96, 96)] if variant == "vit" else [(2, 64, 96), (1, 96, 64), (1, 64, 96)]:
        assert max(compare(runtime, reference, batch(*shape))) < 1e-4


def test_without_onednn_it_computes_the_same(monkeypatch):
    monkeypatch.setattr(fused, "ONEDNN_FUSES", False)
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    runtime = StreamlinedRuntime(detector("plain"), CPU)
    assert max(compare(runtime, TorchRuntime(detector("plain"), CPU), batch(2, 64, 96))) < 1e-4


def test_a_stage_that_older_timm_has_pruned_is_passed_over():
    plain, rewritten = (detector("plain", features=(1, 2)) for _ in range(2))
    rewritten.backbone.network.layer4 = torch.nn.Identity()
    assert max(compare(StreamlinedRuntime(rewritten, CPU), TorchRuntime(plain, CPU), batch(1, 32, 32))) < 1e-4


@pytest.mark.parametrize("size", [(1, 1), (4, 8), (7, 10)])
def test_winograd_gives_the_convolution_at_any_size(size):
    torch.manual_seed(0)
    layer, maps = torch.nn.Conv2d(128, 24, 3, padding=1), torch.randn(2, 128, *size)
    assert WinogradConvolution.suits(layer)
    torch.testing.assert_close(WinogradConvolution(layer)(maps), layer(maps).relu(), atol=3e-5, rtol=0)


def test_a_feature_map_that_the_neck_reads_is_not_overwritten():
    options = {"backbone": "resnet18", "features": (0, 1)}
    plain, rewritten = detector("plain", **options), detector("plain", **options)
    for each in (plain, rewritten):
        each.backbone.network.maxpool = torch.nn.Identity()
    streamlining.streamline(rewritten, CPU, torch.float32)
    images = batch(1, 32, 32)
    with torch.no_grad():
        torch.testing.assert_close(rewritten.features(images), plain.features(images), atol=1e-4, rtol=1e-4)


def test_tables_are_kept_for_a_few_sizes_only():
    rewritten = detector("plain")
    runtime = StreamlinedRuntime(rewritten, CPU)
    for width in range(32, 32 * 12, 32):
        runtime(batch(1, 32, width))
    assert len(rewritten.tables) == 8


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", ["vit", "refined"])
def test_in_16_bits_it_is_as_close_as_an_export_must_be(variant, device):
    runtime = StreamlinedRuntime(detector(variant), torch.device(device), torch.float16)
    found = compare(runtime, TorchRuntime(detector(variant), CPU), batch(2, 96, 96), "fp16")
    assert found.within(TOLERANCES["fp16"]) and found.embedding > 1e-5
