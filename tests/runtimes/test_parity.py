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

    expected = [5e-4 * (index == output) for index in range(5)]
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


def test_fp16_excuses_a_few_strays_but_not_many_nor_confident_ones():
    def moving(count, confident):
        def alter(images, boxes, probs, embedding):
            probs[:, :confident] = torch.tensor([0.9, 0, 0, 0.1])
            boxes[:, :count] += 0.05

        return Altered(alter)

    found = verify(moving(2, confident=0), moving(0, confident=0), PICTURES, "fp16")
    assert (found.box, found.strays) == (0, pytest.approx(0.1))
    for count, confident in [(8, 0), (1, 1)]:
        with pytest.raises(UserError, match="of the queries, where 25% is allowed"):
            verify(moving(count, confident), moving(0, confident), PICTURES, "fp16")


def test_every_place_in_an_engines_batch_is_checked():
    def spoil_the_last_place(images, boxes, probs, embedding):
        boxes[15:16] = 0.5

    engine = Altered(spoil_the_last_place)
    engine.batch_size = 16
    with pytest.raises(UserError, match="differs from torch"):
        verify(engine, Altered(), PICTURES, "fp16")


def test_a_diverged_model_is_not_blamed_on_the_export():
    diverged = Altered(lambda images, boxes, probs, embedding: probs.fill_(math.nan))
    with pytest.raises(UserError, match="even in torch"):
        verify(diverged, diverged, PICTURES)
