import json
import socket

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from mtdetr.errors import UserError
from mtdetr.model.backbone import backbone_facts
from mtdetr.model.detector import Detector, Inference
from mtdetr.model.heads import class_distribution
from mtdetr.model.sources import read_detector
from mtdetr.model.weights import save_detector
from tests.tiny import VARIANTS, tiny_detector


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_saved_detector_predicts_the_same(tmp_path, variant):
    detector = tiny_detector(variant)
    save_detector(detector, tmp_path / "model.safetensors")
    loaded = read_detector(tmp_path / "model.safetensors")
    images = torch.randint(0, 256, (2, 3, 96, 96), dtype=torch.uint8)
    assert loaded.card == detector.card
    torch.testing.assert_close(Inference(loaded)(images), Inference(detector)(images), rtol=0, atol=0)


def test_an_image_with_fewer_tokens_than_queries_still_gets_them_all():
    boxes, probs, _ = Inference(tiny_detector("two_stage", queries=300))(torch.zeros(1, 3, 32, 64))
    assert (boxes.shape, probs.shape) == ((1, 300, 4), (1, 300, 4))
    assert boxes.isfinite().all() and probs.isfinite().all()


def test_with_one_class_the_distribution_is_the_sigmoid():
    logits = torch.linspace(-5, 5, 7)[:, None]
    torch.testing.assert_close(class_distribution(logits), torch.cat([logits.sigmoid(), 1 - logits.sigmoid()], 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"thresholds": []}, "damaged"),
        ({"model": VARIANTS["vit"] | {"backbone": "hf-hub:someone/something"}}, "no backbone"),
        ({"model": VARIANTS["vit"] | {"width": 128}}, "don't fit"),
    ],
)
def test_files_that_cannot_be_trusted_are_refused(tmp_path, change, message):
    path = tmp_path / "model.safetensors"
    detector = tiny_detector()
    save_detector(detector, path)
    save_file(
        load_file(path), tmp_path / "changed.safetensors", {"mtdetr": json.dumps(detector.card.model_dump() | change)}
    )
    with pytest.raises(UserError, match=message):
        read_detector(tmp_path / "changed.safetensors")


def test_a_pickle_is_not_opened_and_a_mistyped_run_is_not_sought_on_the_hub(workdir):
    torch.save({}, "model.pt")
    with pytest.raises(UserError, match="not a whole safetensors file"):
        read_detector("model.pt")
    with pytest.raises(UserError, match="does not exist"):
        read_detector("runs/typo")


def test_weights_in_the_hubs_cache_are_read_with_no_network(tmp_path, monkeypatch):
    detector = tiny_detector()
    name = detector.card.model.backbone
    pretrained = timm.create_model(name)
    folder = tmp_path / f"models--{backbone_facts(name).hf_hub_id.replace('/', '--')}"
    (folder / "snapshots" / "abc").mkdir(parents=True)
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text("abc")
    save_file(pretrained.state_dict(), folder / "snapshots" / "abc" / "model.safetensors")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it went to the network"))
    network = Detector(detector.card, "pretrained").backbone.network
    assert torch.equal(network.patch_embed.proj.weight, pretrained.patch_embed.proj.weight)
