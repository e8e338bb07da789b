"""One training step: Eq. 1, an optimiser step, and the teacher's update."""

from collections.abc import Iterator
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from mtdetr.config import Augmentation, Config
from mtdetr.console import say
from mtdetr.data.batches import Images, LabelledBatch, Targets, UnlabelledBatch
from mtdetr.data.colour import distort
from mtdetr.devices import PRECISIONS, autocast, fastest_dtype
from mtdetr.errors import UserError
from mtdetr.model.detector import Detector, Output
from mtdetr.model.queries import Predictions
from mtdetr.training.losses import hard_label_loss, is_object, proposal_loss, soft_label_loss, supervised_loss
from mtdetr.training.optimizer import create_optimizer
from mtdetr.training.teacher import pseudo_labels, update_teacher

CPU_MEMORY = 8 << 30
BYTES_PER_PIXEL = 3000
"""What the paper's model needs to train in 16 bits. It is only the first guess at how many images fit."""


class Learner:
    def __init__(self, detector: Detector, config: Config, device: torch.device) -> None:
        self.config, self.device = config, device
        self.dtype = fastest_dtype(device) if config.precision == "auto" else PRECISIONS[config.precision]
        self.student = detector.to(device).train()
        self.optimizer = create_optimizer(self.student, config.optimizer)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        # Frozen weights are shared, not copied.
        frozen = {id(weight): weight for weight in self.student.parameters() if not weight.requires_grad}
        self.teacher = deepcopy(self.student, frozen).requires_grad_(False).eval()
        self.student_weights: dict[str, Tensor] = {
            name: weight for name, weight in self.student.named_parameters() if weight.requires_grad
        }
        self.teacher_weights: dict[str, Tensor] = {
            name: self.teacher.get_parameter(name) for name in self.student_weights
        }
        memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else CPU_MEMORY
        pixels = config.image.size * (config.image.max_size or config.image.size)
        self.images_per_pass = max(1, 2 * memory // (self.dtype.itemsize * BYTES_PER_PIXEL * pixels))

    @torch.no_grad()
    def restart_from(self, weights: dict[str, Tensor]) -> None:
        """Student and teacher both become `weights`, and the optimiser forgets."""
        for name, weight in weights.items():
            self.student_weights[name].copy_(weight)
            self.teacher_weights[name].copy_(weight)
        self.optimizer.state.clear()

    def step(
        self,
        labelled: LabelledBatch,
        unlabelled: UnlabelledBatch | None,
        seed: int,
        learning_rate: float,
        keep_rate: float,
    ) -> dict[str, float]:
        """A step whose gradient isn't finite changes nothing, and reports that norm."""
        while True:
            try:
                figures = self._backward(labelled, unlabelled, seed)
                break
            except torch.OutOfMemoryError:
                largest = max(len(labelled.images.sizes), len(unlabelled.weak.sizes) if unlabelled else 0)
                self.images_per_pass = min(self.images_per_pass, largest) // 2
                if not self.images_per_pass:
                    raise UserError("One image doesn't fit in the GPU's memory. Lower image.size.") from None
                say(f"Out of GPU memory: going on with the same batch in passes of {self.images_per_pass} images.")
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["share"]
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.student_weights.values(), self.config.optimizer.clip, foreach=True)
        if norm.isfinite():
            self.scaler.step(self.optimizer)
            update_teacher(list(self.teacher_weights.values()), list(self.student_weights.values()), keep_rate)
        self.scaler.update()
        return {name: float(value) for name, value in (figures | {"gradient_norm": norm}).items()}

    def _backward(self, labelled: LabelledBatch, unlabelled: UnlabelledBatch | None, seed: int) -> dict[str, Tensor]:
        """Eq. 1, with each branch divided by its number of targets."""
        self.optimizer.zero_grad()
        torch.manual_seed(seed)
        random = np.random.default_rng(seed)
        weights, views, teacher = self.config.loss, self.config.views, self.config.teacher

        targets = labelled.targets.to(self.device)
        count = targets.present.sum().clamp(min=1)
        passes = self._passes(self.student, labelled.images, views.labelled, random)
        losses = [self._learn(supervised_loss(output, targets.rows(part), weights) / count) for part, output in passes]
        figures = {"supervised_loss": torch.stack(losses).sum()}
        if unlabelled is None:
            return figures

        targets = self.pseudo_label(unlabelled)
        objects = (is_object(targets.probs) & targets.present).sum()
        count = (targets.present.sum() if weights.unlabeled_per == "query" else objects).clamp(min=len(targets.present))
        loss = soft_label_loss if teacher.threshold is None else hard_label_loss
        losses = []
        for part, output in self._passes(self.student, unlabelled.strong, views.strong, random):
            rows = targets.rows(part)
            if not teacher.background_steers:
                rows = rows._replace(present=rows.present & (rows.probs[..., -1] < 0.97))
            total = loss(output.layers, rows, weights)
            if teacher.proposals and output.proposals is not None:
                hard = torch.nn.functional.one_hot(rows.probs.argmax(-1), rows.probs.shape[-1]).float()
                sure = rows.present & is_object(rows.probs)
                order = sure.int().argsort(dim=1, descending=True, stable=True)[:, : int(sure.sum(1).max()), None]
                packed = Targets(
                    rows.boxes.take_along_dim(order, 1),
                    hard.take_along_dim(order, 1),
                    sure.take_along_dim(order[..., 0], 1),
                )
                total = total + proposal_loss(output.proposals, packed, weights)
            losses.append(self._learn(weights.unlabeled * total / count))
        return figures | {"unlabeled_loss": torch.stack(losses).sum(), "pseudo_objects": objects / len(targets.present)}

    @torch.no_grad()
    def pseudo_label(self, batch: UnlabelledBatch) -> Targets:
        layers = [output.layers for _, output in self._passes(self.teacher, batch.weak)]
        predictions = Predictions(torch.cat([x.logits[-1] for x in layers]), torch.cat([x.boxes[-1] for x in layers]))
        return pseudo_labels(predictions, batch.weak_to_strong.to(self.device), self.config.teacher)

    def _passes(
        self,
        detector: Detector,
        images: Images,
        colour: Augmentation | None = None,
        random: np.random.Generator | None = None,
    ) -> Iterator[tuple[slice, Output]]:
        """Runs a batch in parts that fit in memory."""
        pixels, mask = images.pixels.to(self.device), images.mask(self.device)
        if colour is not None and random is not None:
            pixels = distort(pixels, images.sizes, colour, random)
        for start in range(0, len(pixels), self.images_per_pass):
            part = slice(start, start + self.images_per_pass)
            with autocast(self.device, self.dtype):
                output = detector(pixels[part], None if mask is None else mask[part])
            yield part, output

    def _learn(self, loss: Tensor) -> Tensor:
        self.scaler.scale(loss).backward()
        return loss.detach()
