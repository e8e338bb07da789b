"""Holds an export to what torch computes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from mtdetr.config import ImageConfig
from mtdetr.console import progress
from mtdetr.data.resizing import prepare
from mtdetr.errors import UserError
from mtdetr.runtimes.model import Runtime, fixed_batch_size

Precision = Literal["fp32", "fp16"]

TIE_RETRIES = 2
TIE_NOISE = 4
"""Grey levels."""
BANNER_SIZE = (1200, 150)


class Difference(NamedTuple):
    """The largest over all images."""

    box: float
    """Of a centre or a size, as a share of the image's side."""
    score: float
    """Of any class probability."""
    embedding: float
    """The distance between two vectors of length 1."""
    strays: float = 0
    """The share of an image's queries that `box` and `score` leave out: by number or by confidence, whichever is more.

    In 16 bits, near ties often fall the other way: for the last queries, or between two rivals.
    """
    median_box: float = 0
    """Of an image's median query, which ties don't move. It shows a fault that shifts every box a little."""

    def within(self, limits: "Difference") -> bool:
        return all(found <= limit for found, limit in zip(self, limits, strict=True))


TOLERANCES: dict[Precision, Difference] = {
    "fp32": Difference(box=1e-3, score=1e-3, embedding=1e-3, strays=0, median_box=1e-3),
    "fp16": Difference(box=0.01, score=0.02, embedding=0.02, strays=0.25, median_box=0.002),
}


class MismatchError(UserError):
    """An export does not compute what torch does."""


def verify(
    candidate: Runtime, reference: Runtime, pictures: Sequence[Image.Image], precision: Precision = "fp32"
) -> Difference:
    """Raises a `MismatchError` unless every picture is within the tolerance."""
    differences, limits = [], TOLERANCES[precision]
    batches = list(_batches(pictures, reference.card.image))
    with progress("Verifying", sum(map(len, batches)), "images") as bar:
        for batch in batches:
            differences.append(found := _compare_past_ties(candidate, reference, batch, precision))
            if not found.within(limits):
                raise MismatchError(f"It differs from torch on input {list(batch.shape)}: {_excess(found, limits)}.")
            bar.advance(len(batch))
    return _largest(differences)


def _excess(found: Difference, limits: Difference) -> str:
    if math.inf in found:
        return "its output is misshapen or not finite"
    parts = (
        "by {:.2g} in boxes",
        "by {:.2g} in scores",
        "by {:.2g} in the embedding",
        "in {:.0%} of the queries",
        "by {:.2g} in the median box",
    )
    return next(
        f"{part.format(error)}, where {limit:{'.0%' if '%' in part else 'g'}} is allowed"
        for part, error, limit in zip(parts, found, limits, strict=True)
        if error > limit
    )


def _batches(pictures: Sequence[Image.Image], config: ImageConfig) -> Iterator[Tensor]:
    """One batch of three banners, then each picture alone: batch sizes and shapes that were not traced."""
    banners = [pictures[0].rotate(angle, expand=True).resize(BANNER_SIZE) for angle in (0, 90, 180)]
    yield torch.stack([prepare(banner, config) for banner in banners])
    yield from (prepare(picture, config)[None] for picture in pictures)


def _compare_past_ties(candidate: Runtime, reference: Runtime, images: Tensor, precision: Precision) -> Difference:
    """A two-stage model keeps its best tokens, and where two tie for the last place, rounding decides.

    The other choice is as right, yet it replaces a query and moves the rest. A tolerance wide enough for that would
    hide faults. Faint noise breaks a tie and leaves a fault, so a batch that differs is tried again with noise.
    """
    found, model = compare(candidate, reference, images, precision), reference.card.model
    generator = torch.Generator().manual_seed(0)
    for _ in range(TIE_RETRIES if model.two_stage or model.rivalry else 0):
        if found.within(TOLERANCES[precision]) or math.inf in found:
            break
        noise = torch.randint(-TIE_NOISE, TIE_NOISE + 1, images.shape, generator=generator)
        found = compare(candidate, reference, (images + noise).clamp(0, 255).to(torch.uint8), precision)
    return found


def compare(candidate: Runtime, reference: Runtime, images: Tensor, precision: Precision = "fp32") -> Difference:
    """How far two runtimes are apart on one batch. Infinite if the candidate's output is misshapen or not finite."""
    # An engine computes a whole batch in any case, and copies put every place in it to the test.
    copies = math.ceil((fixed_batch_size(candidate) or 1) / len(images))
    found = candidate(torch.cat([images] * copies))
    expected = [torch.cat([output] * copies) for output in reference(images)]
    if not all(output.isfinite().all() for output in expected):
        raise UserError("The model's predictions are not finite numbers, even in torch. Train it again.")
    return difference(found, expected, precision)


def difference(found: Sequence[Tensor], expected: Sequence[Tensor], precision: Precision) -> Difference:
    """Between two sets of outputs for one batch."""
    if not all(
        ours.shape == theirs.shape and ours.isfinite().all() for ours, theirs in zip(found, expected, strict=True)
    ):
        return Difference(math.inf, math.inf, math.inf)
    pairs = zip(zip(*found, strict=True), zip(*expected, strict=True), strict=True)
    return _largest(_matched_difference(ours, theirs, TOLERANCES[precision]) for ours, theirs in pairs)


def _matched_difference(found: Sequence[Tensor], expected: Sequence[Tensor], limits: Difference) -> Difference:
    """For one image. Queries are paired one to one, because top-k may put them in another order."""
    from scipy.optimize import linear_sum_assignment  # on demand, because every command that loads a model imports this

    boxes = torch.cdist(found[0], expected[0], p=math.inf)
    scores = torch.cdist(found[1], expected[1], p=math.inf)
    # With the root, one query that has no partner does not pull a chain of good pairs apart.
    ours, theirs = linear_sum_assignment(torch.maximum(boxes, scores).sqrt().numpy())
    boxes, scores = boxes[ours, theirs], scores[ours, theirs]
    stray = ((boxes > limits.box) | (scores > limits.score)) & (limits.strays > 0)
    confidence = (1 - torch.minimum(found[1][ours, -1], expected[1][theirs, -1])).square()
    share = max(stray.float().mean(), confidence[stray].sum() / confidence.sum().clamp(min=1))
    embedding = (found[2] - expected[2]).norm()
    return Difference(*map(float, ((boxes * ~stray).max(), (scores * ~stray).max(), embedding, share, boxes.median())))


def _largest(differences: Iterable[Difference]) -> Difference:
    return Difference(*map(max, zip(*differences, strict=True)))
