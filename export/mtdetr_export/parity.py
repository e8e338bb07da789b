"""Holds an export to what torch computes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from PIL import Image
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from mtdetr.config import ImageConfig
from mtdetr.console import progress
from mtdetr.data.resizing import prepare
from mtdetr.errors import UserError
from mtdetr.runtimes.model import Runtime

FP32_TOLERANCE = 1e-3
TIE_RETRIES = 2
TIE_NOISE = 4
"""Grey levels."""
BANNER_SIZE = (1200, 150)


class Difference(NamedTuple):
    """The largest over all queries of all images."""

    box: float
    """Of a centre or a size, as a share of the image's side."""
    score: float
    """Of any class probability."""
    embedding: float
    """The distance between two vectors of length 1."""


def verify(
    candidate: Runtime, reference: Runtime, pictures: Sequence[Image.Image], tolerance: float = FP32_TOLERANCE
) -> Difference:
    """Raises a `UserError` unless every query of every picture is within the tolerance."""
    differences = []
    batches = list(_batches(pictures, reference.card.image))
    with progress("Verifying", sum(map(len, batches)), "images") as bar:
        for batch in batches:
            differences.append(found := _compare_past_ties(candidate, reference, batch, tolerance))
            if max(found) > tolerance:
                raise UserError(
                    f"The export differs from torch by {found.box:.2g} in boxes, {found.score:.2g} in scores and "
                    f"{found.embedding:.2g} in the embedding on input {list(batch.shape)}; {tolerance:g} is allowed.\n"
                    "It was not kept. Use the model with --runtime torch, or upgrade torch and onnxruntime and retry."
                )
            bar.advance(len(batch))
    return _largest(differences)


def _batches(pictures: Sequence[Image.Image], config: ImageConfig) -> Iterator[Tensor]:
    """One batch of three banners, then each picture alone: batch sizes and shapes that were not traced."""
    banners = [pictures[0].rotate(angle, expand=True).resize(BANNER_SIZE) for angle in (0, 90, 180)]
    yield torch.stack([prepare(banner, config) for banner in banners])
    yield from (prepare(picture, config)[None] for picture in pictures)


def _compare_past_ties(candidate: Runtime, reference: Runtime, images: Tensor, tolerance: float) -> Difference:
    """A two-stage model keeps its best tokens, and where two tie for the last place, rounding decides.

    The other choice is as right, yet it replaces a query and moves the rest. A tolerance wide enough for that would
    hide faults. Faint noise breaks a tie and leaves a fault, so a batch that differs is tried again with noise.
    """
    found = compare(candidate, reference, images)
    generator = torch.Generator().manual_seed(0)
    for _ in range(TIE_RETRIES if reference.card.model.two_stage else 0):
        if not tolerance < max(found) < math.inf:
            break
        noise = torch.randint(-TIE_NOISE, TIE_NOISE + 1, images.shape, generator=generator)
        found = compare(candidate, reference, (images + noise).clamp(0, 255).to(torch.uint8))
    return found


def compare(candidate: Runtime, reference: Runtime, images: Tensor) -> Difference:
    """How far two runtimes are apart on one batch. Infinite if the candidate's output is misshapen or not finite."""
    found, expected = candidate(images), reference(images)
    if not all(output.isfinite().all() for output in expected):
        raise UserError("The model's predictions are not finite numbers, even in torch. Train it again.")
    if not all(
        ours.shape == theirs.shape and ours.isfinite().all() for ours, theirs in zip(found, expected, strict=True)
    ):
        return Difference(math.inf, math.inf, math.inf)
    return _largest(map(_matched_difference, zip(*found, strict=True), zip(*expected, strict=True)))


def _matched_difference(found: Sequence[Tensor], expected: Sequence[Tensor]) -> Difference:
    """For one image. Queries are paired one to one, because top-k may put them in another order."""
    boxes = torch.cdist(found[0], expected[0], p=math.inf)
    scores = torch.cdist(found[1], expected[1], p=math.inf)
    pairs = linear_sum_assignment(torch.maximum(boxes, scores).numpy())
    return Difference(float(boxes[pairs].max()), float(scores[pairs].max()), float((found[2] - expected[2]).norm()))


def _largest(differences: Iterable[Difference]) -> Difference:
    return Difference(*map(max, zip(*differences, strict=True)))
