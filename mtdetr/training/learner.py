"""One training step: Eq. 1, an optimiser step, and the teacher's update.

Nothing here reads a number from a GPU, so the host queues one step while the GPU is still working on the last.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import reduce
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
from mtdetr.training.passes import Passes, Shown
from mtdetr.training.teacher import pseudo_labels, update_teacher, without_background
from mtdetr.training.team import Team

Loss = Callable[[Output, Targets, LossConfig], Tensor]

TARGET_STEP = 16
"""Where shapes must be few, labels are padded to a multiple of this."""


class Step(NamedTuple):
    labelled: LabelledBatch
    unlabelled: UnlabelledBatch | None
    seed: int


class Lesson(NamedTuple):
    """What goes with each image."""

    targets: Targets
    hints: Hints | None
    gains: Tensor | None = None
    """[B, channels]: dropout on the backbone's features."""


class Term(NamedTuple):
    """Of Eq. 1."""

    loss: Loss
    weight: float
    divisors: Tensor
    """[2]: what the loss and the hints' loss are divided by, over all processes."""
    moves_class_means: bool = False


class Branch(NamedTuple):
    images: Images
    lesson: Lesson
    term: Term


class Learnt(NamedTuple):
    loss: Tensor
    class_moments: Tensor | None

    def plus(self, other: "Learnt") -> "Learnt":
        mine, theirs = self.class_moments, other.class_moments
        return Learnt(self.loss + other.loss, None if mine is None or theirs is None else mine + theirs)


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
            self.passes.start_compiling()
        config, team = self.config, self.team
        noise = torch.Generator().manual_seed(step.seed)
        branches = [self._labelled_branch(step.labelled, noise)]
        figures = {}
        if step.unlabelled is not None:
            branches.append(self._unlabelled_branch(step.unlabelled, noise))
            figures["pseudo_objects"] = branches[1].lesson.targets.objects().sum() / config.schedule.unlabeled_batch
        learnt = self.passes.persevering(lambda: self._backward(branches, step.seed + team.rank), branches[-1].images)
        figures |= zip(("supervised_loss", "unlabeled_loss"), (loss for loss, _ in learnt), strict=False)
        totals = team.total(torch.stack(list(figures.values())))
        team.total(self._gradient)
        if learnt[0].class_moments is not None:
            self.class_means.add(team.total(learnt[0].class_moments))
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
        term = Term(supervised_loss, 1, divisors, moves_class_means=self.config.teacher.class_means > 0)
        return Branch(batch.images, Lesson(targets, hints), term)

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
        term = Term(unsupervised_loss if raw else supervised_loss, config.loss.unlabeled, divisors)
        return Branch(batch.strong, Lesson(targets, hints, gains), term)

    @torch.no_grad()
    def _teacher_answer(self, images: Images) -> Predictions:
        logits, boxes, features = map(torch.cat, zip(*self.passes.each(self._teacher_pass, images), strict=True))
        weight = self.config.teacher.class_means
        return Predictions(self.class_means.corrected(logits, features, weight) if weight else logits, boxes)

    def _teacher_pass(self, shown: Shown, _: None) -> tuple[Tensor, Tensor, Tensor]:
        output, features_in = self.passes.detect(self.teacher, shown)
        logits, boxes = output.answer
        return logits, boxes, features_in(boxes) if self.config.teacher.class_means else boxes[..., :0]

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

    def _backward(self, branches: list[Branch], seed: int) -> list[Learnt]:
        """Eq. 1, with each branch divided by its number of targets."""
        self._gradient.zero_()
        torch.manual_seed(seed)
        return [reduce(Learnt.plus, self.passes.each(self._student_pass, *branch)) for branch in branches]

    def _student_pass(self, shown: Shown, lesson: Lesson, term: Term) -> Learnt:
        """Adds to the gradient."""
        targets, hints, gains = lesson
        output, features_in = self.passes.detect(self.student, shown, hints.boxes if hints else None, gains)
        moments = class_moments(features_in(targets.boxes), targets) if term.moves_class_means else None
        hinted = hints.targets if hints else None
        value = self.compiler.run(_branch_loss, term.loss, output, targets, hinted, term.divisors, self.config.loss)
        self.scaler.scale(term.weight * value).backward()
        return Learnt(term.weight * value.detach(), moments)
