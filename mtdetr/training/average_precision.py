"""COCO's average precision for boxes of all sizes, on arrays. Tests hold it to pycocotools."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtdetr.data.labels import Example
from mtdetr.model.result import Result

MAX_DETECTIONS = 100
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)


class Guesses(NamedTuple):
    """Bit n of `right` and of `ignored` is for the nth of `IOU_THRESHOLDS`."""

    scores: NDArray[np.float64]
    labels: NDArray[np.int64]
    right: NDArray[np.int64]
    ignored: NDArray[np.int64]
    """It found no box, but lies on a crowd."""

    def take(self, index: NDArray[np.int64]) -> "Guesses":
        return Guesses(self.scores[index], self.labels[index], self.right[index], self.ignored[index])

    def counted(self, threshold: int) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """The scores of those that aren't ignored, and whether each is right."""
        counted = (self.ignored >> threshold & 1) == 0
        return self.scores[counted], (self.right[counted] >> threshold & 1) == 1


def _best_pairs(result: Result) -> tuple[NDArray[np.int64], ...]:
    """The queries and classes with the highest scores, best first, as Deformable DETR is scored."""
    table = result.probs[:, :-1]
    scores = np.where(np.isfinite(result.boxes).all(1, keepdims=True) & (table > 0), table, 0).ravel()
    least = np.partition(scores, -MAX_DETECTIONS)[-MAX_DETECTIONS] if len(scores) > MAX_DETECTIONS else 0
    best = np.flatnonzero(scores >= least if least else scores)
    return np.unravel_index(best[np.argsort(-scores[best], kind="stable")[:MAX_DETECTIONS]], table.shape)


def _overlaps(guessed: NDArray[np.float64], true: NDArray[np.float64], crowd: NDArray[np.bool_]) -> NDArray[np.float64]:
    """[guesses, truths]: the IoU or, with a crowd, the share of the guess that lies on it."""
    width, height = (
        np.minimum.outer(guessed[:, axis + 2], true[:, axis + 2]) - np.maximum.outer(guessed[:, axis], true[:, axis])
        for axis in (0, 1)
    )
    shared = np.maximum(width, 0) * np.maximum(height, 0)
    own, other = ((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]) for boxes in (guessed, true))
    union = np.where(crowd, own[:, None], own[:, None] + other - shared)
    return np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)


def judge(result: Result, example: Example) -> Guesses:
    """From the best guess down, each takes the free true box of its class that it overlaps most, or else a crowd."""
    queries, labels = _best_pairs(result)
    overlaps = _overlaps(result.boxes[queries].astype(float), example.boxes.astype(float), example.crowd)
    guesses, truths = np.nonzero((overlaps >= IOU_THRESHOLDS[0]) & (labels[:, None] == example.labels))
    close, crowd = overlaps[guesses, truths], example.crowd[truths]
    reached = (1 << np.searchsorted(IOU_THRESHOLDS, close, side="right")) - 1
    pairs = np.stack([guesses, truths, crowd, reached], 1)[np.lexsort((-truths, -close, crowd, guesses))]
    right, ignored, taken = [0] * len(labels), [0] * len(labels), [0] * len(example.labels)
    for guess, truth, on_crowd, thresholds in pairs.tolist():
        open_to = thresholds & ~right[guess] & ~taken[truth]
        if on_crowd:
            ignored[guess] |= open_to
        else:
            right[guess] |= open_to
            taken[truth] |= open_to
    return Guesses(result.probs[queries, labels].astype(float), labels, np.array(right, int), np.array(ignored, int))


def by_class(images: list[Guesses], classes: int) -> list[Guesses]:
    """Best first. Equal scores stay in the order of `images`."""
    guesses = Guesses(*map(np.concatenate, zip(*images, strict=True)))
    order = np.lexsort((-guesses.scores, guesses.labels))
    return list(map(guesses.take, np.split(order, np.bincount(guesses.labels, minlength=classes).cumsum()[:-1])))


def average_precisions(guesses: Guesses, truths: int) -> NDArray[np.float64]:
    """Of one class at each of `IOU_THRESHOLDS`: the mean, over `RECALLS`, of the best precision at or past it."""
    averages = []
    for threshold in range(len(IOU_THRESHOLDS)):
        found = guesses.counted(threshold)[1].cumsum()
        best_from = np.maximum.accumulate((found / np.arange(1, len(found) + 1))[::-1])[::-1]
        averages.append(np.append(best_from, 0)[np.searchsorted(found / truths, RECALLS)].mean())
    return np.array(averages)
