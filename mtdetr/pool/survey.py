"""A pool for images that no model has seen: it holds the pretrained backbone's embeddings, and no predictions."""

import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mtdetr.console import say
from mtdetr.data.listing import find_images
from mtdetr.devices import choose_device
from mtdetr.errors import UserError
from mtdetr.locations import AnyPath
from mtdetr.model.backbone import backbone_facts
from mtdetr.model.card import ModelCard
from mtdetr.model.detector import Detector
from mtdetr.model.weights import fingerprinted
from mtdetr.pool.candidates import drawn
from mtdetr.pool.labelling import pseudolabel
from mtdetr.pool.manifest import Manifest
from mtdetr.pool.plans import fit_for_a_list
from mtdetr.pool.store import Pool, default_folder, open_filled_pool
from mtdetr.runtimes.model import Model
from mtdetr.runtimes.torch_runtime import Outputs, TorchRuntime
from mtdetr.settings import build_config, read_settings
from mtdetr.text import counted

PREFIX = "survey-"
SURVEYED_IMAGES = 2048
IMAGES_PER_PICK = 4


def is_survey(manifest: Manifest) -> bool:
    return manifest.fingerprint.startswith(PREFIX)


class _BackboneRuntime(TorchRuntime):
    def _predict(self, images: Tensor) -> Outputs:
        boxes, probs, embedding = self._forward(images.to(self.device), self._embed)
        return boxes, probs, embedding.cpu()

    def _embed(self, images: Tensor) -> Outputs:
        """With one query for each image, which is surely no object."""
        embedding = F.normalize(self._network.detector.features(images)[-1].float().mean((2, 3)), dim=-1)
        return torch.zeros(len(images), 1, 4), torch.tensor([0.0, 1.0]).repeat(len(images), 1, 1), embedding


def survey_model(settings: Mapping[str, Any], device: str | None) -> Model:
    """That of the `small` preset on every device, so that the same images give the same plan."""
    project = {key: value for key, value in read_settings().items() if key == "backbone_weights"}
    config = build_config({"preset": "small"}, project, settings)
    facts = backbone_facts(config.model.backbone)
    card = ModelCard(
        classes=("object",),
        category_ids=(1,),
        thresholds=(0.5,),
        model=config.model,
        image=config.image,
        mean=facts.mean,
        std=facts.std,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        detector = Detector(card, config.backbone_weights)
    digest = fingerprinted(card, detector.backbone.state_dict()).fingerprint
    detector.card = card.model_copy(update={"fingerprint": PREFIX + digest})
    return Model(_BackboneRuntime(detector, choose_device(device)))


def sample_images(source: AnyPath, picks: int) -> list[str]:
    """All of them, or a random part that is large enough for `picks`."""
    wanted = max(SURVEYED_IMAGES, IMAGES_PER_PICK * picks)
    try:
        found = {str(path) for path in find_images(source)}
    except UserError as error:
        raise UserError(f"{os.fspath(source)} is not a pool. {error}") from None
    paths = fit_for_a_list(found)
    if len(paths) > wanted:
        say(f"Looking at {wanted:,} of the {len(paths):,} images, at random: enough to see what is typical of them.")
    return drawn(paths, wanted)


def survey(source: AnyPath, paths: list[str], model: Model) -> Pool:
    """Embeds `paths` into the pool of `source`, where they are not there already."""
    folder = default_folder(source, model.card.fingerprint.removeprefix(PREFIX))
    with TemporaryDirectory() as scratch:
        listed = Path(scratch, "images.txt")
        listed.write_text("\n".join(paths), "utf-8")
        done = pseudolabel(listed, model, folder)
    if done.failed:
        say(f"{counted(done.failed, 'image')} can't be read; {done.failures_file} says why.")
    return open_filled_pool(folder)
