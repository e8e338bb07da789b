"""The rule: each pick is the image with the most new coverage times worth. docs/planning.md has the evidence for it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtdetr.model.result import Floats
from mtdetr.pool.candidates import Summaries
from mtdetr.pool.duplicates import Copies, duplicate_radius, nearest, typical_distance

REACH = 0.6
"""The distance at which a labelled image covers another by 1 / e, as a share of the typical distance."""
SHARPNESS = 3
"""A weak model gives every image some score for every class, and only the highest mean anything."""
LEAST_WORTH = 0.1
"""Of an image in which the model sees nothing: it may hold just what the model is blind to."""
LEAST_UNCERTAINTY = 0.05
STRONGEST_CLASS_WEIGHT = 0.25
MOST_SIMILARITIES = 2**27
REFRESHED_AT_ONCE = 64


@dataclass(frozen=True)
class Knowledge:
    """What there is already."""

    labelled: Summaries
    validation: Summaries
    """No model learns from these, so they cover nothing. Their near-duplicates are left out all the same."""
    images_with: Floats
    """[classes]: how many labelled images show each."""
    ap: Floats
    """[classes], NaN where it is not known."""


class Choice(NamedTuple):
    row: int
    sought: int
    """The class that added most to its worth."""
    is_near_duplicate: bool


class Coverage:
    """How far each image is from having a labelled one like it, and how much of that gap one more would close.

    Taking the greatest gain each time is the MaxHerding rule. It prefers images that are typical of many, where taking
    the farthest image would prefer the odd ones.
    """

    def __init__(self, vectors: Floats, distance: Floats, typical: float) -> None:
        self._scale = 1 / max(REACH * typical, 1e-4)
        # With a large budget only the first images are counted, and each of the others counts itself.
        self._counted = MOST_SIMILARITIES // len(vectors)
        self._similarity = vectors @ vectors[: self._counted].T
        self._similarity -= 1
        self._similarity *= self._scale
        np.exp(self._similarity, out=self._similarity)
        self._covered = np.exp(-self._scale * distance)
        self._gains = np.full(len(vectors), len(vectors), np.float32)

    def add(self, distance: Floats) -> None:
        self._covered = np.maximum(self._covered, np.exp(-self._scale * distance))

    def best(self, rows: NDArray[np.intp], worth: Floats) -> int:
        """The one of `rows` with the greatest gain times worth. Gains only fall, so few need computing again."""
        fresh = np.zeros(len(rows), bool)
        while True:
            bounds = self._gains[rows] * worth[rows]
            if fresh[leader := bounds.argmax()]:
                return int(rows[leader])
            bounds[fresh] = -1
            due = np.argpartition(-bounds, min(REFRESHED_AT_ONCE, len(rows)) - 1)[:REFRESHED_AT_ONCE]
            self._refresh(rows[due])
            fresh[due] = True

    def _refresh(self, rows: NDArray[np.intp]) -> None:
        gaps = self._similarity[rows]
        gaps -= self._covered[: self._counted]
        own = (rows >= self._counted) * (1 - self._covered[rows]).clip(min=0)
        self._gains[rows] = np.maximum(gaps, 0, out=gaps).sum(1) + own


def class_evidence(scores: Floats) -> Floats:
    """[N, classes], 0 to 1. Relative to each class's best score, because a rare class scores low everywhere."""
    return (scores / scores.max(0, initial=1e-6)) ** SHARPNESS


def class_weakness(ap: Floats) -> Floats:
    """From 1 for a class with no AP, or an AP of 0, down to the weight of the strongest."""
    ap = np.nan_to_num(ap)
    return 1 - (1 - STRONGEST_CLASS_WEIGHT) * ap / max(ap.max(), 1)


def choose(images: Summaries, knowledge: Knowledge) -> Iterator[Choice]:
    """Best first, until only copies are left.

    Near-duplicates that are no copies come after all others. They can't be dropped: the frames of a fixed camera are
    all near each other, whatever small thing passes through them.
    """
    if not len(images):
        return
    vectors, typical = images.embeddings, typical_distance(images.embeddings)
    radius = duplicate_radius(typical)
    _, distance = nearest(vectors, knowledge.labelled.embeddings)
    coverage = Coverage(vectors, distance, typical)
    distance = np.minimum(distance, nearest(vectors, knowledge.validation.embeddings)[1])
    taken = Summaries.joined([knowledge.labelled, knowledge.validation])
    copies = Copies(taken.paths.tolist(), taken.embeddings, radius)

    evidence, weakness = class_evidence(images.scores), class_weakness(knowledge.ap)
    images_with, doubt = knowledge.images_with, images.uncertainty.clip(min=LEAST_UNCERTAINTY)
    waiting = np.ones(len(images), bool)
    while waiting.any():
        need = weakness / (1 + images_with)
        distinct = waiting & (distance > radius)
        rows = np.flatnonzero(distinct if distinct.any() else waiting)
        row = coverage.best(rows, (LEAST_WORTH + evidence @ need) * doubt)
        waiting[row] = False
        if not distinct[row] and copies.holds(images.paths[row], vectors[row]):
            continue
        yield Choice(row, int((evidence[row] * need).argmax()), not distinct[row])
        copies.add(images.paths[row], vectors[row])
        coverage.add(own := 1 - vectors @ vectors[row])
        distance = np.minimum(distance, own)
        images_with = images_with + evidence[row]
