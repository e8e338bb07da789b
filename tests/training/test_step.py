"""The step as a GPU takes it, as far as a CPU can show: padded targets, no reading from the device, and compiled."""

import math
import weakref
from collections import Counter
from itertools import islice

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from mtdetr.runtimes.cuda_graphs import Recorder, Recording
from mtdetr.settings import merge
from mtdetr.training import compiling, learner, memory, replays
from mtdetr.training.feed import feed
from mtdetr.training.job import completed, resolve_job
from mtdetr.training.learner import Learner
from mtdetr.training.record import Record
from mtdetr.training.stages import Stage
from mtdetr.training.start import starting_detector
from mtdetr.training.team import Team
from tests.tiny import TINY_TRAINING, VARIANTS

SMALL = {"optimizer.backbone_rate": 0.1, "teacher.pivot": 0.01, "model.decoder_layers": 1}
RECIPES = {
    "soap": SMALL,
    "muon": SMALL | {"optimizer.muon_rate": 2.5},
    "paper": {
        "preset": "paper",
        "model": VARIANTS["plain"]
        | {"decoder_layers": 1, "token_queries": False, "two_stage": False, "rivalry": False},
        "image": {"size": 192, "max_size": 288},
        "schedule": {"labelled_batch": 4, "unlabeled_batch": 4},
    },
}


@pytest.fixture
def start(shapes):
    def call(recipe, device="cpu", **more):
        given = {"data": str(shapes / "data"), "unlabeled": str(shapes / "unlabeled"), "precision": "fp32"}
        team = Team(torch.device(device))
        job = resolve_job(completed(merge(TINY_TRAINING, given, RECIPES[recipe], more)), team)
        student = Learner(starting_detector(job.config, job.data.labelled, None), job.config, team)
        return student, feed(student, job.data, "student-teacher", 0, 0)

    yield call
    torch.compiler.reset()


def figures_of(student, steps, count):
    return [dict(student.step(step, 1e-5, 0.9)) for step in islice(steps, count)]


def assert_agree(ours, theirs, tolerance=1e-3):
    for our_step, their_step in zip(ours, theirs, strict=True):
        assert our_step == pytest.approx(their_step, rel=tolerance)


class OperatorReads(TorchDispatchMode):
    """Counts the operators that make the host wait for a GPU."""

    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if "index" in operator.__name__ and isinstance(arguments[1], list):
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        if waits or "linalg_eigh" in operator.__name__:
            self.reads[operator.__name__] += 1
        return operator(*arguments, **named or {})


class MethodReads(TorchFunctionMode):
    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_function__(self, function, types, arguments=(), named=None):
        if function.__name__ in ("tolist", "numpy", "cpu", "new_tensor"):
            self.reads[function.__name__] += 1
        return function(*arguments, **named or {})


def reads_in(student, step):
    reads = Counter()
    with OperatorReads(reads), MethodReads(reads):
        student.step(step, 1e-4, 0.9)
    return reads


@pytest.mark.parametrize(("recipe", "precision"), [("soap", "fp32"), ("muon", "fp16"), ("paper", "fp32")])
def test_a_step_with_padded_targets_reads_nothing_from_the_device(start, monkeypatch, recipe, precision):
    student, steps = start(recipe, precision=precision)
    assert reads_in(student, next(steps))  # a CPU's own step trims its targets
    monkeypatch.setattr(Learner, "fixed_shapes", True)
    assert not reads_in(student, next(steps))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_gradient_that_is_not_finite_changes_neither_the_student_nor_the_optimiser(start, monkeypatch, recipe):
    student, steps = start(recipe)
    figures_of(student, steps, 2)

    def state():
        entries = student.optimizer.state_dict()["state"].values()
        return [tensor.clone() for named in (student.student_weights, *entries) for tensor in named.values()]

    before = state()
    monkeypatch.setattr(learner, "supervised_loss", lambda output, *_: output.answer.logits.sum() * math.inf)
    assert not math.isfinite(student.step(next(steps), 1e-2, 0.9)["gradient_norm"])
    torch.testing.assert_close(state(), before, atol=0, rtol=0)


def test_saving_memory_changes_neither_the_step_nor_what_is_stored(start, monkeypatch):
    monkeypatch.setattr(memory, "KEPT_LAYERS", 0)
    (plain, steps), (economical, _) = (start("paper", **{"model.dropout": 0.1}) for _ in range(2))
    for detector in (plain.student, economical.student):
        torch.manual_seed(0)
        for buffer in detector.backbone.buffers():
            buffer.uniform_(0.5, 1)
    memory.economise(economical.student)
    assert economical.student.state_dict().keys() == plain.student.state_dict().keys()
    step = next(steps)._replace(unlabelled=None)
    assert_agree(figures_of(economical, [step], 1), figures_of(plain, [step], 1))
    with torch.autocast("cpu"):
        assert economical.student.features(torch.zeros(1, 3, 32, 32))[-1].dtype == torch.bfloat16


@pytest.mark.parametrize(("recipe", "most_graphs"), [("soap", 6), ("paper", 7)])
def test_compiled_steps_are_the_eager_ones_in_a_few_unbroken_graphs(start, monkeypatch, recipe, most_graphs):
    counter = CompileCounterWithBackend("eager")
    monkeypatch.setattr(compiling, "BACKEND", counter)
    counters.clear()
    student, steps = start(recipe, compile="on")
    student.student.recomputed_layers = 1
    assert_agree(figures_of(student, steps, 8), figures_of(*start(recipe), 8))
    assert student.compiler.active
    assert not counters["graph_break"]
    assert 5 <= counter.frame_count <= most_graphs


def test_when_compiling_fails_the_step_is_taken_without(start, monkeypatch, capfd):
    def backend(graph, inputs):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(compiling, "BACKEND", backend)
    student, steps = start("soap")
    assert_agree([dict(student.step(next(steps), 1e-5, 0.9, True)) for _ in range(2)], figures_of(*start("soap"), 2))
    assert capfd.readouterr().err.count("Going on without compiling") == 1


@pytest.mark.parametrize(
    ("steps", "deadline", "pays"),
    [(2000, math.inf, False), (20_000, math.inf, True), (math.inf, 600, False), (math.inf, 7200, True)],
)
def test_compiling_pays_only_with_enough_of_the_run_left(steps, deadline, pays):
    stages = [Stage("supervised", steps / 2, deadline / 2), Stage("student-teacher", steps / 2, deadline)]
    assert compiling.compiling_pays(stages, Record(job="", step=30, seconds=10), 0.1) is pays


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("recipe", ["muon", "paper"])
def test_a_step_never_waits_for_a_gpu(start, recipe, precision):
    student, steps = start(recipe, "cuda", precision=precision)
    figures_of(student, [step := next(steps)] * 4, 4)  # the self-checks and the recordings wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        figures = student.step(step, 1e-4, 0.9)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert figures["supervised_loss"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", ["off", "on"])
@pytest.mark.parametrize("recipe", ["soap", "paper"])
def test_a_gpu_takes_the_steps_that_a_cpu_does(start, recipe, compiled):
    student, steps = start(recipe, "cuda", compile=compiled)
    assert_agree(figures_of(student, steps, 3), figures_of(*start(recipe), 3), 0.1)
    assert student.compiler.active == (compiled == "on")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_replayed_steps_are_the_plain_ones(start, monkeypatch, device):
    monkeypatch.setattr(Learner, "fixed_shapes", True)
    settings = {"schedule.labelled_batch": 4, "schedule.unlabeled_batch": 4}
    (replayed, steps), (plain, _) = (start("muon", device, **settings) for _ in range(2))
    replayed.passes.replays.active, plain.passes.replays.active = True, False
    # Two passes of one shape in each step, so that the second would overwrite what the first returned.
    replayed.passes.images_per_pass = plain.passes.images_per_pass = 2
    steps = list(islice(steps, 5))
    assert_agree(figures_of(replayed, steps, 5), figures_of(plain, steps, 5), 0.02)
    assert len(replayed.passes.replays.recorded) >= 3
    torch.testing.assert_close(replayed.class_means.moments, plain.class_means.moments, rtol=0.02, atol=1e-4)


def test_when_recording_fails_the_step_is_taken_without(start, monkeypatch, capfd):
    def record(self, function, *arguments):
        function(*arguments)
        raise torch.OutOfMemoryError("No room for a recording")

    monkeypatch.setattr(Recorder, "record", record)
    monkeypatch.setattr(Learner, "fixed_shapes", True)
    student, steps = start("soap")
    student.passes.replays.active = True
    assert_agree(figures_of(student, steps, 4), figures_of(*start("soap"), 4))
    assert capfd.readouterr().err.count("Going on without CUDA graphs") == 1


def test_a_learner_with_recordings_is_freed_as_soon_as_it_is_dropped(start, monkeypatch):
    monkeypatch.setattr(Recorder, "record", lambda _, function, *given: Recording(function(*given), object()))
    monkeypatch.setattr(replays, "CALLS_BEFORE_RECORDING", 1)
    student, steps = start("soap")
    student.passes.replays.active = True
    student.step(next(steps), 1e-5, 0.9)
    steps.close()
    assert student.passes.replays.recorded
    alive = weakref.ref(student)
    del student
    assert alive() is None
