"""Watches the teacher and keeps its best weights, so that more training never hands back a worse model."""

from time import monotonic

from mtdetr.console import say
from mtdetr.data.labels import LabelSet
from mtdetr.model.weights import save_detector
from mtdetr.runs import RunFolder
from mtdetr.runtimes.model import Model
from mtdetr.runtimes.torch_runtime import TorchRuntime
from mtdetr.training.evaluation import score
from mtdetr.training.learner import Learner
from mtdetr.training.record import Checkpoint, Record, StageName
from mtdetr.training.selection import TrainingData
from mtdetr.training.state import Weights

WATCHED_IMAGES = 32
TIMED_IMAGES = 8
LEAST_AP_TO_COLLAPSE = 2
COLLAPSED_AP = 0.5
COLLAPSED_BOXES = 5


def has_collapsed(now: Checkpoint, kept: Checkpoint) -> bool:
    """The AP has halved or, where there is no AP, the number of boxes has changed fivefold."""
    if now.ap is not None and kept.ap is not None:
        return kept.ap >= LEAST_AP_TO_COLLAPSE and now.ap < COLLAPSED_AP * kept.ap
    before = kept.boxes_per_image
    return before >= 0.5 and not before / COLLAPSED_BOXES < now.boxes_per_image < before * COLLAPSED_BOXES


class Keeper:
    def __init__(self, learner: Learner, data: TrainingData, record: Record, weights: Weights) -> None:
        self._learner, self._record = learner, record
        self._validated = data.validation is not None
        self._labels = data.validation or data.labelled.most_crowded(WATCHED_IMAGES)
        self._model = Model(TorchRuntime(learner.teacher, learner.device))
        self.weights = weights
        """The kept teacher's trainable weights."""
        self._written: Checkpoint | None = None

    @property
    def watched(self) -> LabelSet:
        return self._labels.sample(self._record.validation_images)

    def fit_into(self, seconds: float) -> None:
        """Estimates what an evaluation takes, and if that is over `seconds`, scores fewer images from now on."""
        paths = [example.path for example in self._labels.examples[:TIMED_IMAGES]]
        # The first call compiles kernels. On a GPU, cuDNN also takes up to a second to plan for each shape of batch.
        list(self._model.stream(paths if self._learner.device.type == "cuda" else paths[:1]))
        started = monotonic()
        list(self._model.stream(paths))
        each = (monotonic() - started) / len(paths)
        if (affordable := max(WATCHED_IMAGES, int(seconds / each))) < len(self._labels.examples):
            self._record.validation_images = affordable
        self._record.evaluation_seconds = each * len(self.watched.examples)

    def evaluate(self, stage: StageName) -> bool:
        """Scores the teacher and keeps it if it is the best so far. Returns whether it has collapsed."""
        record, started = self._record, monotonic()
        result = score(self._model, self.watched)
        record.evaluation_seconds = monotonic() - started
        figures = {"ap": result.ap, "ap50": result.ap50, "per_class": result.per_class, "thresholds": result.thresholds}
        now = Checkpoint.model_validate(
            {"stage": stage, "step": record.step, "boxes_per_image": result.boxes_per_image}
            | (figures if self._validated else {})
        )
        record.checkpoints.append(now)
        quality = f"AP {now.ap:.1f}, AP50 {now.ap50:.1f}, " if self._validated else ""
        say(f"Step {now.step} ({stage}): {quality}{now.boxes_per_image:.1f} boxes an image.")
        # With no AP the newest teacher is kept, so a slow collapse is measured from the supervised one.
        baseline = record.kept if self._validated else record.supervised
        if stage == "student-teacher" and baseline is not None and has_collapsed(now, baseline):
            return True
        if record.kept is None or (now.ap or 0) >= (record.kept.ap or 0):
            record.kept = now
            record.supervised = now if stage == "supervised" else record.supervised
            self.weights = {name: weight.to("cpu", copy=True) for name, weight in self._learner.teacher_weights.items()}
        return False

    def write(self, run: RunFolder) -> None:
        kept, teacher = self._record.kept, self._learner.teacher
        if kept is not None and kept is not self._written:
            teacher.card = teacher.card.model_copy(update={"thresholds": kept.thresholds or teacher.card.thresholds})
            save_detector(teacher, run.teacher, self.weights)
            self._written = kept
