import pytest
import torch

from mtdetr.config import TeacherConfig
from mtdetr.data.targets import Placement
from mtdetr.model.queries import Predictions
from mtdetr.training.teacher import (
    cosine_keep_rate,
    pseudo_labels,
    starting_keep_rate,
    update_teacher,
    without_background,
)

PREDICTIONS = Predictions(
    torch.tensor([[[2.0, -3], [1, -3], [-3, 0.5], [-4, -4]]]),
    torch.tensor([[[0.2, 0.5, 0.2, 0.2], [0.21, 0.5, 0.2, 0.2], [0.8, 0.5, 0.2, 0.2], [0.5, 0.5, 0.1, 0.1]]]),
)


def test_keep_rate_is_the_papers_at_its_length_and_lets_a_short_run_move():
    assert starting_keep_rate(TeacherConfig(), 123_000) == pytest.approx(0.9996, abs=2e-6)
    assert starting_keep_rate(TeacherConfig(), 2000) ** 2000 < 0.01
    assert starting_keep_rate(TeacherConfig(), 5) == 0.9
    assert starting_keep_rate(TeacherConfig(keep_rate=0.5), 2000) == 0.5
    assert [cosine_keep_rate(0.9996, k) for k in (0, 1 / 3, 0.5, 1)] == pytest.approx(
        [0.9996, 0.9997, 0.9998, 1], abs=1e-9
    )


def test_the_teacher_moves_even_at_the_papers_keep_rate():
    teacher = [torch.ones(3)]
    update_teacher(teacher, [torch.full((3,), 2.0)], 0.9996)
    torch.testing.assert_close(teacher[0], torch.full((3,), 1.0004), atol=1e-6, rtol=0)


def test_raw_labels_keep_every_query_and_its_whole_distribution():
    targets = pseudo_labels(PREDICTIONS, TeacherConfig())
    odds = torch.cat([PREDICTIONS.logits.exp(), torch.ones(1, 4, 1)], -1)
    assert targets.present.all()
    torch.testing.assert_close(targets.probs, odds / odds.sum(-1, keepdim=True))
    torch.testing.assert_close(targets.boxes, PREDICTIONS.boxes)


def test_a_box_that_leaves_the_students_view_is_no_target():
    half_to_the_right = torch.tensor([[[1, 0, 0.4], [0, 1, 0], [0, 0, 1]]])
    placement = Placement(torch.tensor([[0]]), half_to_the_right[None], torch.tensor([[[0.0, 0, 1, 1]]]))
    targets = pseudo_labels(PREDICTIONS, TeacherConfig()).placed(placement)
    assert targets.present.tolist() == [[True, True, False, True]]
    torch.testing.assert_close(targets.boxes[0, 0], torch.tensor([0.6, 0.5, 0.2, 0.2]))


def test_the_ablations_drop_duplicates_and_harden_labels():
    assert pseudo_labels(PREDICTIONS, TeacherConfig(nms=0.5)).present.tolist() == [[True, False, True, True]]
    hard = pseudo_labels(PREDICTIONS, TeacherConfig(threshold=0.7))
    assert hard.present.tolist() == [[True, True, False, False]]
    assert hard.probs[0, 0].tolist() == [1, 0, 0]


def test_sharpening_pushes_scores_away_from_the_pivot_and_background_can_be_dropped():
    scores = torch.tensor([[[0.05], [0.3], [0.4], [0.6]]])
    predictions = PREDICTIONS._replace(logits=scores.logit())
    targets = without_background(pseudo_labels(predictions, TeacherConfig(temperature=0.5, pivot=0.4)))
    torch.testing.assert_close(targets.trimmed().probs[0, :, 0], torch.tensor([81 / 97, 0.5, 81 / 277]))
    torch.testing.assert_close(targets.trimmed(2).boxes, PREDICTIONS.boxes[:, [3, 2]])
