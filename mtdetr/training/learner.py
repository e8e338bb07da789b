"""One training step: Eq. 1, an optimiser step, and the teacher's update.

Nothing here reads a number from a GPU, so the host queues one step while the GPU is still working on the last.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor

from mtdetr.config import Config, LossConfig
from mtdetr.data.batches import Images, LabelledBatch, UnlabelledBatch
from mtdetr.data.targets import Targets
from mtdetr.devices import PRECISIONS, fastest_dtype, keep_freed_memory, sent
from mtdetr.model.detector import Detector, Output
from mtdetr.model.queries import Predictions
from mtdetr.training.class_means import ClassMeans, class_moments
from mtdetr.training.compiling import Compiler
from mtdetr.training.figures import Figures
from mtdetr.training.hints import Hints, draw_hints
from mtdetr.training.losses import hint_loss, supervised_loss, unsupervised_loss
from mtdetr.training.memory import economise
from mtdetr.training.optimizer import create_optimizer
from mtdetr.training.passes import Passes
from mtdetr.training.teacher import pseudo_labels, update_teacher, without_background
from mtdetr.training.team import Team

Loss = Callable[[Output, Targets, LossConfig], Tensor]

TARGET_STEP = 16
"""Where shapes must be few, labels are padded to a multiple of this."""


class Step(NamedTuple):
    labelled: LabelledBatch
    unlabelled: UnlabelledBatch | None
    seed: int


class Branch(NamedTuple):
    """One term of Eq. 1."""

    images: Images
    targets: Targets
    hints: Hints | None
    loss: Loss
    weight: float
    divisors: Tensor
    """[2]: what the loss and the hints' loss are divided by, over all processes."""
    gains: Tensor | None = None
    """[B, channels]: dropout on the backbone's features."""
    class_moments: Tensor | None = None
    """Where to add up the features of the targets' classes."""


def _branch_loss(
    loss: Loss, output: Output, targets: Targets, hinted: Targets | None, divisors: Tensor, weights: LossConfig
) -> Tensor:
    value = loss(output, targets, weights) / divisors[0]
    if hinted is None or output.hinted is None:
        return value
    return value + hint_loss(output.hinted, hinted, weights) / divisors[1]


class Learner:
    def __init__(self, detector: Detector, config: Config, team: Team) -> None:
        device = team.device
        self.config, self.team, self.device = config, team, device
        self.dtype = fastest_dtype(device) if config.precision == "auto" else PRECISIONS[config.precision]
        if device.type == "cpu":
            keep_freed_memory()
        else:
            economise(detector)
        self.student = detector.to(device).train()
        self.optimizer = create_optimizer(self.student, config.optimizer)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        # Frozen weights are shared, not copied.
        frozen = {id(weight): weight for weight in self.student.parameters() if not weight.requires_grad}
        self.teacher = deepcopy(self.student, frozen).requires_grad_(False).eval()
        self.teacher.recomputed_layers = 0
        self.class_means = ClassMeans(len(detector.card.classes), detector.backbone.channels[-1], device)
        self.compiler = Compiler(quiet=team.rank > 0)
        if config.compile == "on":
            self.compiler.start()
        self.passes = Passes(config, device, self.dtype, self.compiler)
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

    @property
    def fixed_shapes(self) -> bool:
        """Whether targets are padded. A CPU is quicker without, unless each new shape would be compiled."""
        return self.device.type != "cpu" or self.compiler.active

    @torch.no_grad()
    def restart_from(self, weights: dict[str, Tensor]) -> None:
        """Student and teacher both become `weights`, and the optimiser forgets."""
        for name, weight in weights.items():
            self.student_weights[name].copy_(weight)
            self.teacher_weights[name].copy_(weight)
        self.optimizer = create_optimizer(self.student, self.config.optimizer)

    def step(self, step: Step, learning_rate: float, keep_rate: float, compiled: bool = False) -> Figures:
        """A gradient that isn't finite changes neither the student nor the optimiser, and its norm says so.

        Once a step is `compiled`, so are all that follow.
        """
        if compiled:
            self.compiler.start()
        config, team = self.config, self.team
        noise = torch.Generator().manual_seed(step.seed)
        branches = [self._labelled_branch(step.labelled, noise)]
        figures = {}
        if step.unlabelled is not None:
            branches.append(self._unlabelled_branch(step.unlabelled, noise))
            figures["pseudo_objects"] = branches[1].targets.objects().sum() / config.schedule.unlabeled_batch
        losses = self.passes.persevering(lambda: self._backward(branches, step.seed + team.rank), branches[-1].images)
        figures |= zip(("supervised_loss", "unlabeled_loss"), losses, strict=False)
        totals = team.total(torch.stack(list(figures.values())))
        team.total(self._gradient)
        if branches[0].class_moments is not None:
            self.class_means.add(team.total(branches[0].class_moments))
        norm = self._descend(learning_rate)
        update_teacher(list(self.teacher_weights.values()), list(self.student_weights.values()), keep_rate)
        return Figures([*figures, "gradient_norm"], torch.cat([totals, norm[None]]))

    def _descend(self, learning_rate: float) -> Tensor:
        """Returns the gradient's norm. Not by `scaler.step`, which waits for the GPU with all but fused optimisers."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["share"]
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.student_weights.values(), self.config.optimizer.clip, foreach=True)
        self._gradient.nan_to_num_(0, 0, 0)
        self.optimizer.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
        self.optimizer.step()
        self.scaler.update()
        return norm

    def _labelled_branch(self, batch: LabelledBatch, noise: torch.Generator) -> Branch:
        targets = (batch.targets.padded(TARGET_STEP) if self.fixed_shapes else batch.targets).to(self.device)
        hints = self._hints(batch.images, targets, noise)
        divisors = self._divisors(targets.present, hints, 1)
        moments = torch.zeros_like(self.class_means.moments) if self.config.teacher.class_means else None
        return Branch(batch.images, targets, hints, supervised_loss, 1, divisors, class_moments=moments)

    def _unlabelled_branch(self, batch: UnlabelledBatch, noise: torch.Generator) -> Branch:
        config = self.config
        predictions = self.passes.persevering(lambda: self._teacher_answer(batch.weak), batch.weak)
        targets = pseudo_labels(predictions, config.teacher).placed(batch.weak_to_strong)
        raw = config.loss.pseudo == "cross_entropy" and config.teacher.threshold is None
        targets, most = targets if raw else without_background(targets), config.model.queries
        targets = targets.likeliest(most) if self.fixed_shapes else targets.trimmed(most)
        hints = self._hints(batch.strong, targets, noise)
        divisors = self._divisors(targets.present if raw else targets.objects(), hints, batch.strong.draw.size)
        hidden, channels = config.views.hidden_features, sum(self.student.backbone.channels)
        gains = (self._noise(batch.strong, noise, channels) >= hidden) / (1 - hidden) if hidden else None
        loss = unsupervised_loss if raw else supervised_loss
        return Branch(batch.strong, targets, hints, loss, config.loss.unlabeled, divisors, gains)

    @torch.no_grad()
    def _teacher_answer(self, images: Images) -> Predictions:
        answers = []
        for _, output, features_in in self.passes.run(self.teacher, images):
            logits, boxes = output.answer
            if weight := self.config.teacher.class_means:
                logits = self.class_means.corrected(logits, features_in(boxes), weight)
            answers.append((logits, boxes))
        return Predictions(*map(torch.cat, zip(*answers, strict=True)))

    def _hints(self, images: Images, targets: Targets, noise: torch.Generator) -> Hints | None:
        count = self.config.loss.hints if self.config.model.token_queries else 0
        return draw_hints(targets, self._noise(images, noise, count, 5))

    def _noise(self, images: Images, noise: torch.Generator, *shape: int) -> Tensor:
        """Drawn for the whole batch, so that an image's own doesn't depend on the number of processes."""
        return sent(torch.rand(images.draw.size, *shape, generator=noise)[list(images.draw.slots)], self.device)

    def _divisors(self, counted: Tensor, hints: Hints | None, least: int) -> Tensor:
        hinted = counted[:0] if hints is None else hints.targets.present
        count, hint_count = self.team.total(torch.stack([counted.sum(), hinted.sum()]))
        return torch.stack([count.clamp(min=least), hint_count.clamp(min=1)])

    def _backward(self, branches: list[Branch], seed: int) -> list[Tensor]:
        """Eq. 1, with each branch divided by its number of targets. Returns the loss of each."""
        self._gradient.zero_()
        torch.manual_seed(seed)
        return [torch.stack(list(self._learn(branch))).sum() for branch in branches]

    def _learn(self, branch: Branch) -> Iterator[Tensor]:
        weights, hints = self.config.loss, branch.hints
        if branch.class_moments is not None:
            branch.class_moments.zero_()  # an earlier try may have got part of the way
        passes = self.passes.run(self.student, branch.images, hints.boxes if hints else None, branch.gains)
        for part, output, features_in in passes:
            targets, hinted = branch.targets.rows(part), hints.targets.rows(part) if hints else None
            if branch.class_moments is not None:
                branch.class_moments.add_(class_moments(features_in(targets.boxes), targets))
            value = self.compiler.run(_branch_loss, branch.loss, output, targets, hinted, branch.divisors, weights)
            self.scaler.scale(branch.weight * value).backward()
            yield branch.weight * value.detach()
