"""The training rows of `speed.py`: the paper model's two kinds of step, against `transformers` with the same weights.

python benchmarks/speed_training.py --device cpu

Our figure includes reading JPEG files and making the views. The peer is handed one batch that is already on the device.
The learning rate is 0, so that both do the same work in every step.
"""

import argparse
import gc
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from peer import save_random_model
from peer_training import Batch, Peer
from PIL import Image
from rows import Row

from mtdetr.data.labels import Example, LabelSet
from mtdetr.devices import choose_device, fastest_dtype
from mtdetr.model.sources import read_detector
from mtdetr.settings import build_config
from mtdetr.training.feed import feed
from mtdetr.training.learner import Learner
from mtdetr.training.record import StageName
from mtdetr.training.selection import TrainingData
from mtdetr.training.team import Team

PHOTO, BOXES = (640, 384), 7
TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 0.05, torch.float16: 0.05}
WITH_DROPOUT = 0.15
TARGETS = {"supervised": (3, 4), "student-teacher": (3, 5)}


class Scale(NamedTuple):
    height: int
    width: int
    batch: int
    photos: int
    """On a GPU, more than a library keeps, so that they are decoded again."""
    warm_steps: int
    steps: int


GPU, CPU, TINY = Scale(800, 1333, 6, 192, 5, 60), Scale(192, 320, 2, 8, 0, 2), Scale(96, 160, 2, 4, 0, 1)


class Measured(NamedTuple):
    seconds: float
    gibibytes: float


def write_photos(folder: Path, count: int, classes: tuple[str, ...]) -> TrainingData:
    random, examples = np.random.default_rng(0), []
    folder.mkdir(exist_ok=True)
    for path in (folder / f"{number}.jpg" for number in range(count)):
        Image.fromarray(random.integers(256, size=(96, 160, 3), dtype=np.uint8)).resize(PHOTO).save(path, quality=90)
        corners = random.uniform(0, 0.6, (BOXES, 2))
        boxes = (np.hstack([corners, corners + random.uniform(0.1, 0.4, (BOXES, 2))]) * (PHOTO * 2)).astype(np.float32)
        examples.append(Example(path, *PHOTO, boxes, random.integers(len(classes), size=BOXES), np.zeros(BOXES, bool)))
    labels = LabelSet(classes, tuple(range(len(classes))), examples)
    return TrainingData(labels, [example.path for example in examples], None)


def measure(step: Callable[[], object], device: torch.device, warm_steps: int, steps: int) -> Measured:
    def run(count: int) -> float:
        for _ in range(count):
            step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    started = run(warm_steps)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    seconds = (run(steps) - started) / steps
    return Measured(seconds, torch.cuda.max_memory_allocated(device) / 2**30 if device.type == "cuda" else 0)


def disagreement(ours: Mapping[str, float], theirs: Mapping[str, float], tolerance: float) -> float:
    worst = float(np.max([abs(ours[name] / value - 1) for name, value in theirs.items()]))
    if not worst <= tolerance:
        raise AssertionError(f"the steps disagree: {dict(ours)} against {dict(theirs)}")
    return worst


def learner_for(folder: Path, device: torch.device, scale: Scale) -> Learner:
    detector = read_detector(folder)
    settings = {
        "preset": "paper",
        "model": detector.card.model.model_dump(),
        "image": {"size": scale.height, "max_size": scale.width, "multiple": 1},
        "views.smallest": 1,
        "schedule": dict.fromkeys(("supervised_batch", "labelled_batch", "unlabeled_batch"), scale.batch),
    }
    return Learner(detector, build_config(settings), Team(device))


def time_ours(
    folder: Path, device: torch.device, scale: Scale, stage: StageName
) -> tuple[Batch, dict[str, float], dict[str, Measured]]:
    """The first batch, its figures with no dropout, and the timings."""
    learner = learner_for(folder, device, scale)
    data = write_photos(folder.parent / "training-photos", scale.photos, learner.student.card.classes)
    with closing(feed(learner, data, stage, 0, 0)) as steps:
        first = next(steps)
        learner.student.eval()
        figures = dict(learner.step(first, 0, 1))
        learner.student.train()
        timings = {"eager": measure(lambda: learner.step(next(steps), 0, 1), device, scale.warm_steps, scale.steps)}
        if scale is GPU:
            losses = {name: value for name, value in figures.items() if name.endswith("loss")}
            disagreement(learner.step(first, 0, 1, compiled=True), losses, WITH_DROPOUT)
            compiled = measure(lambda: learner.step(next(steps), 0, 1), device, scale.warm_steps, scale.steps)
            timings |= {"compiled": compiled} if learner.compiler.active else {}
    return Batch.of(first, device), figures, timings


def stage_rows(folder: Path, device: torch.device, scale: Scale, stage: StageName) -> Iterator[Row]:
    batch, figures, timings = time_ours(folder, device, scale, stage)
    gc.collect()
    dtype = fastest_dtype(device)
    peer = Peer(folder, device, dtype, with_teacher=batch.unlabelled is not None)
    peer.student.eval()
    expected = {name: float(value) for name, value in peer.step(batch).items()}
    if dtype != torch.float32:  # in 16 bits the two break near ties differently, which moves gradients but not losses
        del expected["gradient_norm"]
    difference = disagreement(figures, expected, TOLERANCES[dtype])
    peer.student.train()
    theirs = measure(
        lambda: peer.step(batch), device, scale.warm_steps // 2, max(scale.steps // 6, min(scale.steps, 2))
    )

    images = scale.batch * (1 if batch.unlabelled is None else 2)
    mode, ours = list(timings.items())[-1]
    work = f"{stage.capitalize()} step, {images} images of {scale.height}x{scale.width}"
    must, goal = TARGETS[stage] if scale is GPU else (None, None)
    note = "; ".join(f"{name}: {images / timing.seconds:.3g} img/s" for name, timing in timings.items())
    peers = {peer.name: images / theirs.seconds}
    yield Row(f"{work}, {mode}", "img/s", images / ours.seconds, peers, True, must, goal, difference, note)
    if device.type == "cuda":
        peak, must = max(timing.gibibytes for timing in timings.values()), 2 if scale is GPU else None
        yield Row(f"{work}, peak memory", "GiB", peak, {peer.name: theirs.gibibytes}, False, must, None, None)


def rows(device: torch.device, tiny: bool, scratch: Path) -> Iterator[Row]:
    folder = save_random_model(scratch / "training-model", tiny)
    for stage in TARGETS:
        gc.collect()
        yield from stage_rows(folder, device, TINY if tiny else GPU if device.type == "cuda" else CPU, stage)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--tiny", action="store_true", help="a small model, to see that everything runs")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        for row in rows(choose_device(options.device), options.tiny, Path(scratch)):
            print(row, flush=True)


if __name__ == "__main__":
    main()
