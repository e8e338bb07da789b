"""The batches of each step."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import count
from typing import TypeVar

import numpy as np

from mtdetr.data.batches import Draw, LabelledBatch, UnlabelledBatch, labelled_batch, unlabelled_batch
from mtdetr.data.library import DETAIL, Library
from mtdetr.data.prefetch import MAX_THREADS, prefetch
from mtdetr.training.learner import Learner, Step
from mtdetr.training.record import StageName
from mtdetr.training.selection import TrainingData
from mtdetr.training.sources import lookalikes_of

Made = TypeVar("Made")
Batches = tuple[LabelledBatch, UnlabelledBatch | None]

LONGEST_WINDOW = 48
KEPT_PIXELS = 120_000_000
"""About 2 GB of a small ViT's features."""
WAITING_BYTES, FEWEST_WAITING = 4 << 30, 4
"""Of pictures that are ready for a GPU, if they are as large as a library keeps them; and of batches."""


def reused(make: Callable[[int], Made], first: int, uses: int, window: int) -> Iterator[Made]:
    """From step `first`: a new batch every `uses` steps, and in between, each of the last `window` in its turn."""
    kept: dict[int, Made] = {}
    for step in count(first):
        newest, turn = divmod(step, uses)
        number = newest - min(turn * window // (uses - 1), turn * newest // uses)
        if number not in kept:
            kept[number] = make(number)
        kept.pop(newest - window - 1, None)
        yield kept[number]


def feed(learner: Learner, data: TrainingData, stage: StageName, index: int, first: int) -> Generator[Step, None, None]:
    """This process's share of each step, from step `first` of the run's `index`th stage, without end."""
    config, schedule, both = learner.config, learner.config.schedule, stage == "student-teacher"
    banned = lookalikes_of(data.validation.paths() if both and data.validation else ())
    labelled = Library([example.path for example in data.labelled.examples], config.image, [config.seed, index, 1])
    unlabelled = Library(data.unlabelled, config.image, [config.seed, index, 2], banned)
    sizes = (schedule.labelled_batch, schedule.unlabeled_batch) if both else (schedule.supervised_batch, 0)

    def make(number: int) -> Batches:
        labelled_draw, unlabelled_draw = (
            Draw(number, size, learner.team.share(size), (config.seed, index, 3 + branch))
            for branch, size in enumerate(sizes)
        )
        pair = unlabelled_batch(unlabelled, unlabelled_draw, config, learner.device) if both else None
        return labelled_batch(data.labelled, labelled, labelled_draw, config, learner.device), pair

    def make_encoded(number: int) -> Batches:
        (batch, pair), encoded = make(number), partial(learner.passes.encoded, learner.student)
        if pair is not None:
            pair = pair._replace(weak=encoded(pair.weak), strong=encoded(pair.strong))
        return batch._replace(images=encoded(batch.images)), pair

    batches: Iterator[Batches]
    area = config.image.most_pixels
    if schedule.uses > 1:
        pixels = (sizes[0] + 2 * sizes[1]) * area
        batches = reused(make_encoded, first, schedule.uses, min(LONGEST_WINDOW, KEPT_PIXELS // pixels))
    elif learner.device.type == "cpu":
        # Another thread would only take a core from the network, whose threads then wait for each other.
        batches = map(make, count(first))
    else:
        affordable = WAITING_BYTES * learner.team.size // (3 * DETAIL**2 * area * sum(sizes))
        batches = prefetch(make, count(first), min(max(affordable, FEWEST_WAITING), MAX_THREADS))
    for step, made in enumerate(batches, first):
        yield Step(*made, int(np.random.default_rng([config.seed, index, 0, step]).integers(2**62)))
