"""The score from which a detection is worth showing. Few-label models are under-confident, so it is fitted."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtdetr.model.card import UNFITTED_THRESHOLD

ENOUGH_BOXES = 20


class Ranking(NamedTuple):
    scores: NDArray[np.float64]
    right: NDArray[np.bool_]
    """Whether each detection found a true box, at IoU 0.5."""
    truths: int


def best_f1_threshold(ranking: Ranking, fallback: float) -> float:
    if not ranking.right.any():
        return fallback
    order = np.argsort(-ranking.scores, kind="stable")
    scores = ranking.scores[order]
    f1 = 2 * ranking.right[order].cumsum() / (np.arange(1, len(order) + 1) + ranking.truths)
    last = f1.argmax()
    return float(scores[last : last + 2].mean())


def fit_thresholds(classes: list[Ranking]) -> tuple[float, ...]:
    """A class with enough boxes gets its own; the others share that of all classes together."""
    scores, right, truths = zip(*classes, strict=True)
    shared = best_f1_threshold(Ranking(np.concatenate(scores), np.concatenate(right), sum(truths)), UNFITTED_THRESHOLD)
    return tuple(
        best_f1_threshold(ranking, shared) if ranking.truths >= ENOUGH_BOXES else shared for ranking in classes
    )
