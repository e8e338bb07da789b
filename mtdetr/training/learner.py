"""One training step: Eq. 1, an optimiser step, and the teacher's update."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from mtdetr.config import Config, LossConfig
from mtdetr.console import say
from mtdetr.data.batches import Images, LabelledBatch, UnlabelledBatch
from mtdetr.data.targets import Targets
from mtdetr.devices import PRECISIONS, autocast, fastest_dtype, keep_freed_memory
from mtdetr.model.detector import Detector, Output
from mtdetr.model.queries import Predictions
from mtdetr.training.hints import Hints, draw_hints
from mtdetr.training.losses import hint_loss, supervised_loss, unsupervised_loss
from mtdetr.training.optimizer import create_optimizer
from mtdetr.training.teacher import pseudo_labels, update_teacher, without_background
from mtdetr.training.team import StepError, Team

Done = TypeVar("Done")

CPU_MEMORY = 8 << 30
BYTES_PER_PIXEL = 3000
"""What the paper's model needs to train in 16 bits. It is only the first guess at how many images fit."""


class Step(NamedTuple):
    labelled: LabelledBatch
    unlabelled: UnlabelledBatch | None
    seed: int


class Branch(NamedTuple):
    """One term of Eq. 1."""

    images: Images
    targets: Targets
    hints: Hints | None
    loss: Callable[[Output, Targets, LossConfig], Tensor]
    weight: float
    divisor: Tensor
    """What the loss is divided by, over all processes."""
    hint_divisor: Tensor
    gains: Tensor | None = None
    """[B, channels]: dropout on the backbone's features."""


def _rows(tensor: Tensor | None, part: slice) -> Tensor | None:
    return None if tensor is None else tensor[part]


class Learner:
    def __init__(self, detector: Detector, config: Config, team: Team) -> None:
        device = team.device
        self.config, self.team, self.device = config, team, device
        self.dtype = fastest_dtype(device) if config.precision == "auto" else PRECISIONS[config.precision]
        if device.type == "cpu":
            keep_freed_memory()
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
        # All gradients lie in one tensor, which the team sums once, however many passes each process needed.
        sizes = [weight.numel() for weight in self.student_weights.values()]
        self._gradient = torch.zeros(sum(sizes), device=device)
        for weight, part in zip(self.student_weights.values(), self._gradient.split(sizes), strict=True):
            weight.grad = part.view_as(weight)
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

    @torch.no_grad()
    def encoded(self, images: Images) -> Images:
        """With the frozen backbone's features, in half the memory."""
        pixels, mask = images.shown(self.device), images.mask(self.device)

        def encode() -> list[Tensor]:
            with autocast(self.device, self.dtype):
                parts = [self.student.features(pixels[part], _rows(mask, part)) for part in self._parts(images)]
            return [torch.cat(level).bfloat16() for level in zip(*parts, strict=True)]

        return replace(images, maps=self._within_memory(encode, images))

    def step(self, step: Step, learning_rate: float, keep_rate: float) -> dict[str, float]:
        """A step whose gradient isn't finite changes nothing, and reports that norm."""
        config, team = self.config, self.team
        noise = torch.Generator().manual_seed(step.seed)
        branches = [self._labelled_branch(step.labelled, noise)]
        figures = {}
        if step.unlabelled is not None:
            branches.append(self._unlabelled_branch(step.unlabelled, noise))
            figures["pseudo_objects"] = branches[1].targets.objects().sum() / config.schedule.unlabeled_batch
        losses = self._within_memory(lambda: self._backward(branches, step.seed + team.rank), branches[-1].images)
        figures |= zip(("supervised_loss", "unlabeled_loss"), losses, strict=False)
        totals = team.total(torch.stack(list(figures.values())))
        team.total(self._gradient)

        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["share"]
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.student_weights.values(), config.optimizer.clip, foreach=True)
        if norm.isfinite():
            self.scaler.step(self.optimizer)
            update_teacher(list(self.teacher_weights.values()), list(self.student_weights.values()), keep_rate)
        self.scaler.update()
        return dict(zip(figures, totals.tolist(), strict=True)) | {"gradient_norm": float(norm)}

    def _labelled_branch(self, batch: LabelledBatch, noise: torch.Generator) -> Branch:
        targets = batch.targets.to(self.device)
        hints = self._hints(batch.images, targets, noise)
        count, hint_count = self._counts(targets.present, hints)
        return Branch(batch.images, targets, hints, supervised_loss, 1, count.clamp(min=1), hint_count)

    def _unlabelled_branch(self, batch: UnlabelledBatch, noise: torch.Generator) -> Branch:
        config = self.config
        predictions = self._within_memory(lambda: self._teacher_answer(batch.weak), batch.weak)
        targets = pseudo_labels(predictions, config.teacher).placed(batch.weak_to_strong)
        raw = config.loss.pseudo == "cross_entropy" and config.teacher.threshold is None
        targets = (targets if raw else without_background(targets)).trimmed(config.model.queries)
        hints = self._hints(batch.strong, targets, noise)
        count, hint_count = self._counts(targets.present if raw else targets.objects(), hints)
        loss, count = unsupervised_loss if raw else supervised_loss, count.clamp(min=batch.strong.draw.size)
        hidden, channels = config.views.hidden_features, sum(self.student.backbone.channels)
        gains = (self._noise(batch.strong, noise, channels) >= hidden) / (1 - hidden) if hidden else None
        return Branch(batch.strong, targets, hints, loss, config.loss.unlabeled, count, hint_count, gains)

    @torch.no_grad()
    def _teacher_answer(self, images: Images) -> Predictions:
        answers = [output.answer for _, output in self._passes(self.teacher, images)]
        return Predictions(*map(torch.cat, zip(*answers, strict=True)))

    def _hints(self, images: Images, targets: Targets, noise: torch.Generator) -> Hints | None:
        count = self.config.loss.hints if self.config.model.token_queries else 0
        return draw_hints(targets, self._noise(images, noise, count, 5))

    def _noise(self, images: Images, noise: torch.Generator, *shape: int) -> Tensor:
        """Drawn for the whole batch, so that an image's own doesn't depend on the number of processes."""
        return torch.rand(images.draw.size, *shape, generator=noise)[list(images.draw.slots)].to(self.device)

    def _counts(self, counted: Tensor, hints: Hints | None) -> tuple[Tensor, Tensor]:
        hinted = counted[:0] if hints is None else hints.targets.present
        count, hint_count = self.team.total(torch.stack([counted.sum(), hinted.sum()]))
        return count, hint_count.clamp(min=1)

    def _backward(self, branches: list[Branch], seed: int) -> list[Tensor]:
        """Eq. 1, with each branch divided by its number of targets. Returns the loss of each."""
        self._gradient.zero_()
        torch.manual_seed(seed)
        return [torch.stack(list(self._learn(branch))).sum() for branch in branches]

    def _learn(self, branch: Branch) -> Iterator[Tensor]:
        weights, hints = self.config.loss, branch.hints
        for part, output in self._passes(self.student, branch.images, hints.boxes if hints else None, branch.gains):
            value = branch.loss(output, branch.targets.rows(part), weights) / branch.divisor
            if hints is not None and output.hinted is not None:
                value = value + hint_loss(output.hinted, hints.targets.rows(part), weights) / branch.hint_divisor
            self.scaler.scale(branch.weight * value).backward()
            yield branch.weight * value.detach()

    def _passes(
        self, detector: Detector, images: Images, hints: Tensor | None = None, gains: Tensor | None = None
    ) -> Iterator[tuple[slice, Output]]:
        """Runs a batch in parts that fit in memory."""
        inputs, whole_mask = images.maps or [images.shown(self.device)], images.mask(self.device)
        for part in self._parts(images):
            tensors, mask = [tensor[part].float() for tensor in inputs], _rows(whole_mask, part)
            with autocast(self.device, self.dtype):
                maps = tensors if images.maps else detector.features(tensors[0], mask)
                if gains is not None:
                    split = gains[part, :, None, None].split(detector.backbone.channels, 1)
                    maps = [features * gain for features, gain in zip(maps, split, strict=True)]
                output = detector.detect(maps, mask, _rows(hints, part))
            yield part, output

    def _parts(self, images: Images) -> list[slice]:
        size = self.images_per_pass
        return [slice(start, start + size) for start in range(0, len(images.sizes), size)]

    def _within_memory(self, work: Callable[[], Done], images: Images) -> Done:
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self.images_per_pass == 1:
                    raise StepError("One image doesn't fit in the GPU's memory. Lower image.size.") from None
                self.images_per_pass = max(1, min(self.images_per_pass, len(images.sizes)) // 2)
                say(f"Out of GPU memory: going on with the same batch in passes of {self.images_per_pass} images.")
