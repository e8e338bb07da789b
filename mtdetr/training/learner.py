"""One training step: Eq. 1, an optimiser step, and the teacher's update."""

from collections.abc import Callable, Iterator
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from mtdetr.config import Config, LossConfig
from mtdetr.console import say
from mtdetr.data.batches import Images, LabelledBatch, Targets, UnlabelledBatch
from mtdetr.devices import PRECISIONS, autocast, fastest_dtype
from mtdetr.errors import UserError
from mtdetr.model.detector import Detector, Output
from mtdetr.model.queries import Predictions
from mtdetr.training.hints import draw_hints
from mtdetr.training.losses import hint_loss, supervised_loss, unsupervised_loss
from mtdetr.training.optimizer import create_optimizer
from mtdetr.training.teacher import pseudo_labels, update_teacher, without_background

Loss = Callable[[Output, Targets, LossConfig], Tensor]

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
        images = labelled.images.distorted(views.labelled, random, self.device)
        figures = {"supervised_loss": self._learn(images, targets, supervised_loss, targets.present.sum().clamp(min=1))}
        if unlabelled is None:
            return figures

        with torch.no_grad():
            answers = [output.answer for _, output in self._passes(self.teacher, unlabelled.weak)]
        predictions = Predictions(*map(torch.cat, zip(*answers, strict=True)))
        targets = pseudo_labels(predictions, unlabelled.weak_to_strong.to(self.device), teacher)
        objects, size = targets.objects().sum(), len(unlabelled.weak.sizes)
        loss: Loss
        if weights.pseudo == "cross_entropy" and teacher.threshold is None:
            loss, count = unsupervised_loss, targets.present.sum()
        else:
            loss, count, targets = supervised_loss, objects, without_background(targets)
        images = unlabelled.strong.distorted(views.strong, random, self.device)
        figures["unlabeled_loss"] = self._learn(images, targets, loss, count.clamp(min=size), weights.unlabeled)
        return figures | {"pseudo_objects": objects / size}

    def _learn(self, images: Images, targets: Targets, loss: Loss, count: Tensor, weight: float = 1) -> Tensor:
        """Adds the gradient of one branch, and returns its loss."""
        weights, losses = self.config.loss, []
        hints = draw_hints(targets, weights.hints) if self.config.model.token_queries else None
        for part, output in self._passes(self.student, images, hints.boxes if hints else None):
            value = loss(output, targets.rows(part), weights) / count
            if hints is not None and output.hinted is not None:
                hinted = hint_loss(output.hinted, hints.targets.rows(part), weights)
                value = value + hinted / hints.targets.present.sum().clamp(min=1)
            self.scaler.scale(weight * value).backward()
            losses.append(weight * value.detach())
        return torch.stack(losses).sum()

    def _passes(
        self, detector: Detector, images: Images, hints: Tensor | None = None
    ) -> Iterator[tuple[slice, Output]]:
        """Runs a batch in parts that fit in memory."""
        inputs = images.pixels.to(self.device), images.mask(self.device), hints
        for start in range(0, len(images.sizes), self.images_per_pass):
            part = slice(start, start + self.images_per_pass)
            with autocast(self.device, self.dtype):
                output = detector(*(None if tensor is None else tensor[part] for tensor in inputs))
            yield part, output
