"""The batches of each step."""

from collections.abc import Generator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtdetr.config import Config
from mtdetr.data.batches import LabelledBatch, UnlabelledBatch, labelled_batch, unlabelled_batch
from mtdetr.data.copies import Lookalikes, thumbnail
from mtdetr.data.images import read_image
from mtdetr.data.library import Library
from mtdetr.data.prefetch import MAX_THREADS, prefetch
from mtdetr.errors import ImageError
from mtdetr.training.record import StageName
from mtdetr.training.selection import TrainingData


class Step(NamedTuple):
    labelled: LabelledBatch
    unlabelled: UnlabelledBatch | None
    seed: int


def _thumbnail(path: Path) -> NDArray[np.int16] | None:
    with suppress(ImageError):  # evaluation names it
        return thumbnail(read_image(path))
    return None


def feed(
    config: Config, data: TrainingData, stage: StageName, index: int, first: int, ahead: bool
) -> Generator[Step, None, None]:
    """From step `first` of the run's `index`th stage, without end."""
    schedule, both = config.schedule, stage == "student-teacher"
    validation = sorted(data.validation.paths()) if both and data.validation else []
    banned = Lookalikes(found for found in prefetch(_thumbnail, validation, MAX_THREADS) if found is not None)
    labelled = Library([example.path for example in data.labelled.examples], config.image, [config.seed, index, 1])
    unlabelled = Library(data.unlabelled, config.image, [config.seed, index, 2], banned)

    def make(step: int) -> Step:
        def numbers(size: int) -> range:
            return range(step * size, (step + 1) * size)

        random = np.random.default_rng([config.seed, index, 0, step])
        size = schedule.labelled_batch if both else schedule.supervised_batch
        return Step(
            labelled_batch(data.labelled, labelled, numbers(size), config, random),
            unlabelled_batch(unlabelled, numbers(schedule.unlabeled_batch), config, random) if both else None,
            int(random.integers(2**63)),
        )

    # On a CPU another thread would only take a core from the network, whose threads then wait for each other.
    yield from prefetch(make, count(first), MAX_THREADS) if ahead else map(make, count(first))
