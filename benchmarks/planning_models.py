"""Detectors that train in half a minute on one core, so that benchmarks/planning.py can afford dozens.

They are the `small` preset made smaller, trained by mtdetr's own step. The frozen backbone sees each image once, and
training flips and zooms its feature maps in place of the pictures.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from mtdetr.data.batches import Draw, Images, LabelledBatch, _targets
from mtdetr.data.geometry import random_flip, random_zoom
from mtdetr.data.labels import LabelSet
from mtdetr.data.resizing import prepare, read_for_network
from mtdetr.data.targets import Placement
from mtdetr.files import replacing
from mtdetr.model.heads import class_distribution
from mtdetr.model.result import Result
from mtdetr.settings import build_config
from mtdetr.training.learner import Learner, Step
from mtdetr.training.optimizer import learning_rate
from mtdetr.training.start import starting_detector
from mtdetr.training.teacher import starting_keep_rate
from mtdetr.training.team import Team

SETTINGS = {
    "preset": "small",
    "model": {"features": [8, 11], "levels": 3, "decoder_layers": 2, "queries": 40}
    | {"width": 64, "feedforward": 128, "heads": 2, "mixing": 0},
    "loss": {"hints": 20, "matches": 3},
    "optimizer": {"learning_rate": 2e-3, "warmup_steps": 10},
}
ZOOM = 0.75, 1.4
IMAGES_PER_PASS = 16


@dataclass
class Bench:
    """Some labelled images, and the backbone's maps of each, which `folder` keeps."""

    labels: LabelSet
    folder: Path
    settings: dict

    @cached_property
    def start(self):
        return starting_detector(build_config(self.settings), self.labels, None).eval()

    @cached_property
    def maps(self):
        return {example.path: self._maps_of(example.path) for example in self.labels.examples}

    @torch.no_grad()
    def _maps_of(self, path):
        card = self.start.card
        key = repr((path, card.model.backbone, card.model.features, card.image.size))
        file = self.folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.npy"
        if not file.exists():
            pixels = prepare(read_for_network(path, card.image)[0], card.image)
            with replacing(file) as partial, partial.open("wb") as stream:
                np.save(stream, torch.cat(self.start.features(pixels[None]), 1)[0].half().numpy())
        return torch.from_numpy(np.load(file))

    def stacked(self, paths):
        return torch.stack([self.maps[path] for path in paths]).float()

    def embeddings(self, paths):
        last = self.start.backbone.channels[-1]
        return F.normalize(torch.stack([self.maps[path][-last:].float().mean((1, 2)) for path in paths])).numpy()

    def train(self, labels, steps, seed):
        """From scratch, so that every model has had the same number of steps. Returns the last teacher."""
        config = build_config(self.settings, {"seed": seed, "backbone_weights": "random"})
        learner = Learner(starting_detector(config, labels, None), config, Team(torch.device("cpu")))
        random, size = np.random.default_rng(seed), config.schedule.supervised_batch
        epochs = [random.permutation(len(labels.examples)) for _ in range(steps * size // len(labels.examples) + 1)]
        for step, indices in enumerate(np.concatenate(epochs)[: steps * size].reshape(steps, size)):
            batch = self._batch(labels.subset(indices), step, random)
            rate = learning_rate(config.optimizer, step, step / steps, last_stage=True)
            learner.step(Step(batch, None, step), rate, starting_keep_rate(config.teacher, steps))
        return Trained(learner.teacher, self)

    def _batch(self, labels, number, random):
        maps = self.stacked(example.path for example in labels.examples)
        count = len(maps)
        matrices = np.stack([random_zoom(ZOOM, random) @ random_flip(0.5, random) for _ in range(count)])
        centring = np.array([[2, 0, -1], [0, 2, -1], [0, 0, 1]])  # grid_sample's coordinates span -1 to 1
        sources = torch.from_numpy(centring @ np.linalg.inv(centring @ matrices)).float()[:, :2]
        views = F.grid_sample(maps, F.affine_grid(sources, maps.shape, align_corners=False), align_corners=False)
        whole = torch.tensor([0.0, 0, 1, 1]).expand(count, 1, 4)
        placement = Placement(torch.arange(count)[:, None], torch.from_numpy(matrices).float()[:, None], whole)
        draw = Draw(number, count, range(count), ())
        images = Images(list(views.split(self.start.backbone.channels, 1)), [(1, 1)] * count, draw)
        return LabelledBatch(images, _targets(labels.examples, len(labels.classes)).placed(placement).trimmed())


class Trained:
    """As much of `mtdetr.Model` as scoring and pools need."""

    def __init__(self, detector, bench):
        self.detector, self.bench = detector, bench
        self.card, self.classes = detector.card, detector.card.classes

    @torch.no_grad()
    def stream(self, paths):
        paths = list(paths)
        sizes = {example.path: (example.width, example.height) for example in self.bench.labels.examples}
        for first in range(0, len(paths), IMAGES_PER_PASS):
            some = paths[first : first + IMAGES_PER_PASS]
            maps = self.bench.stacked(some).split(self.detector.backbone.channels, 1)
            logits, boxes = self.detector.detect(list(maps)).answer
            outputs = zip(boxes, class_distribution(logits), F.normalize(maps[-1].mean((2, 3))), strict=True)
            for index, (path, output) in enumerate(zip(some, outputs, strict=True), first):
                yield index, Result.from_network(*output, self.card, *sizes[path], str(path))
