import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from mtdetr.errors import UserError
from mtdetr.model.sources import read_detector

transformers = pytest.importorskip("transformers")

VARIANTS = {
    "plain": {},
    "refined": {"with_box_refine": True},
    "two_stage": {"with_box_refine": True, "two_stage": True},
}
REDUCED = {
    "backbone": "resnet18",
    "encoder_layers": 2,
    "decoder_layers": 3,
    "num_queries": 40,
    "two_stage_num_proposals": 40,
}


def saved_peer(folder, **settings):
    torch.manual_seed(0)
    config = transformers.DeformableDetrConfig(id2label=dict(enumerate(["N/A", "cat", "N/A", "dog"])), **settings)
    peer = transformers.DeformableDetrForObjectDetection(config).eval()
    with torch.no_grad():
        # Offsets and attention weights start at zero, where a mistake in using them would not show.
        for name, parameter in peer.named_parameters():
            if "backbone" not in name:
                parameter.add_(0.02 * torch.randn_like(parameter))
        for name, buffer in peer.named_buffers():
            if buffer.is_floating_point():
                buffer.mul_(torch.rand_like(buffer) * 0.2 + 0.7).add_(0.05 * torch.rand_like(buffer))
                assert "backbone" in name
    peer.save_pretrained(folder)
    return peer


def padded_batch():
    generator = torch.Generator().manual_seed(1)
    images = torch.randint(0, 256, (3, 3, 150, 203), generator=generator, dtype=torch.uint8)
    mask = torch.zeros(3, 150, 203, dtype=torch.bool)
    for row, (height, width) in zip(mask, [(150, 120), (97, 203), (131, 166)], strict=True):
        row[:height, :width] = True
    return images, mask


def assert_same_outputs(peer, detector):
    images, mask = padded_batch()
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    with torch.no_grad():
        theirs = peer(pixel_values=(images / 255 - mean) / std * mask[:, None], pixel_mask=mask.long())
        logits, boxes = detector(images, mask).layers
    assert theirs.pred_boxes[..., :2].std(1).min() > 0.005
    torch.testing.assert_close(logits[-1], theirs.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(boxes[-1], theirs.pred_boxes, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_outputs_match_transformers_on_a_padded_batch(tmp_path, variant):
    peer = saved_peer(tmp_path, **REDUCED, **VARIANTS[variant])
    assert_same_outputs(peer, read_detector(tmp_path))


def test_of_heads_that_are_not_tied_the_last_answers(tmp_path):
    peer = saved_peer(tmp_path, **REDUCED)
    bias = peer.class_embed[2].bias = torch.nn.Parameter(torch.arange(4.0))
    weights = tmp_path / "model.safetensors"
    save_file(load_file(weights) | {"class_embed.2.bias": bias.detach()}, weights)
    assert_same_outputs(peer, read_detector(tmp_path))


def test_the_papers_full_model_matches(tmp_path):
    peer = saved_peer(tmp_path)
    detector = read_detector(tmp_path)
    assert (detector.card.model.backbone, len(detector.encoder), len(detector.decoder)) == ("resnet50", 6, 6)
    assert detector.card.classes == ("N/A 0", "cat", "N/A 2", "dog")
    assert_same_outputs(peer, detector)


@pytest.mark.parametrize("settings", [{"num_feature_levels": 1}, {"dilation": True}])
def test_single_scale_and_dilated_models_match(tmp_path, settings):
    peer = saved_peer(tmp_path, **REDUCED | {"backbone": "resnet26"} | settings)
    assert_same_outputs(peer, read_detector(tmp_path))


def test_a_checkpoint_in_the_layout_of_transformers_4_matches(tmp_path):
    peer = saved_peer(tmp_path, **REDUCED)
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"backbone_config": None, "backbone": "resnet18"}))
    older = {
        name.replace("backbone.model", "backbone.conv_encoder.model")
        .replace("o_proj", "out_proj")
        .replace("mlp.", ""): tensor
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(older, tmp_path / "model.safetensors")
    assert_same_outputs(peer, read_detector(tmp_path))


def test_other_models_and_pickles_are_refused(tmp_path):
    saved_peer(tmp_path, **REDUCED)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickled"):
        read_detector(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "detr"}')
    with pytest.raises(UserError, match="a detr model"):
        read_detector(tmp_path)
