import math

import pytest
import torch
from PIL import Image

from mtdetr.errors import UserError
from mtdetr.runtimes.parity import compare, verify
from mtdetr.runtimes.torch_runtime import TorchRuntime
from mtdetr_export.graph import TRACED_BATCH
from tests.export.exported import CPU, pixels
from tests.tiny import tiny_detector

PICTURES = [Image.fromarray(pixels(1, 96, 96)[0].permute(1, 2, 0).numpy())]


class Altered(TorchRuntime):
    """A tiny model whose outputs `alter(images, boxes, probs, embedding)` changes in place."""

    def __init__(self, alter=lambda *tensors: None, variant="vit"):
        super().__init__(tiny_detector(variant), CPU)
        self.alter = alter

    def __call__(self, images):
        outputs = super().__call__(images)
        self.alter(images, *outputs)
        return outputs


def test_the_order_of_queries_does_not_matter():
    def reverse(images, boxes, probs, embedding):
        boxes[:], probs[:] = boxes.flip(1), probs.flip(1)

    assert max(verify(Altered(reverse), Altered(), PICTURES)) < 1e-6


@pytest.mark.parametrize("output", range(3))
def test_the_error_of_each_output_is_reported(output):
    def nudge(images, *outputs):
        outputs[output].view(-1)[-1] += 5e-4

    expected = [5e-4 * (index == output) for index in range(4)]
    assert list(verify(Altered(nudge), Altered(), PICTURES)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("error", [2e-3, math.nan])
@pytest.mark.parametrize("output", range(3))
def test_one_wrong_number_fails(output, error):
    def spoil(images, *outputs):
        outputs[output].view(-1)[-1] += error

    with pytest.raises(UserError, match="differs from torch"):
        verify(Altered(spoil), Altered(), PICTURES)


def test_boxes_must_stay_with_their_scores():
    def shuffle(images, boxes, probs, embedding):
        boxes[:] = boxes.flip(1)

    assert max(compare(Altered(shuffle), Altered(), pixels(1, 96, 96))) > 1e-2


def test_a_fault_that_needs_a_batch_is_found_with_a_single_picture():
    def repeat_first(images, boxes, probs, embedding):
        boxes[TRACED_BATCH:] = boxes[0]

    with pytest.raises(UserError, match="differs from torch"):
        verify(Altered(repeat_first), Altered(), PICTURES)


def test_a_query_swapped_by_a_tie_is_excused_only_where_there_is_a_top_k():
    def swap_on_exactly_this_picture(images, boxes, probs, embedding):
        if torch.equal(images, pixels(1, 96, 96)):
            boxes[:, -1] = 0.5

    assert max(verify(Altered(swap_on_exactly_this_picture), Altered(), PICTURES)) < 1e-6
    with pytest.raises(UserError, match="differs from torch"):
        verify(Altered(swap_on_exactly_this_picture, "plain"), Altered(variant="plain"), PICTURES)


def test_a_diverged_model_is_not_blamed_on_the_export():
    diverged = Altered(lambda images, boxes, probs, embedding: probs.fill_(math.nan))
    with pytest.raises(UserError, match="even in torch"):
        verify(diverged, diverged, PICTURES)
