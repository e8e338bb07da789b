from itertools import islice

import pytest
import torch
import torch.nn.functional as F

from mtdetr.data.targets import Targets
from mtdetr.model.heads import class_distribution
from mtdetr.settings import merge
from mtdetr.training.class_means import ClassMeans, box_features, class_moments
from mtdetr.training.feed import feed
from mtdetr.training.job import completed, resolve_job
from mtdetr.training.learner import Learner
from mtdetr.training.start import starting_detector
from mtdetr.training.team import Team
from tests.tiny import TINY_TRAINING

CPU = torch.device("cpu")
CENTRES = 3 * torch.eye(3, 8)


def labelled(labels, classes=3):
    """One image's features around `CENTRES`, and its targets."""
    labels = torch.tensor([labels])
    features = CENTRES[labels] + 0.5 * torch.randn(*labels.shape, 8, generator=torch.Generator().manual_seed(0))
    probs = F.one_hot(labels, classes + 1).float()
    return features, Targets(torch.zeros(*labels.shape, 4), probs, torch.ones_like(labels, dtype=torch.bool))


def means_of(labels, classes=3):
    means = ClassMeans(classes, 8, CPU)
    means.add(class_moments(*labelled(labels, classes)))
    return means


def test_a_box_reads_the_cells_under_its_middle_with_or_without_padding():
    features = torch.arange(32.0).view(1, 1, 4, 8)
    boxes = torch.tensor([[[2.5 / 8, 1.5 / 4, 0.01, 0.01], [0.5, 0.5, 1, 1], [0.75, 0.25, 0.25 / 0.7, 0.5 / 0.7]]])
    expected = [10, 15.5, (5 + 6 + 13 + 14) / 4]
    assert box_features(features, boxes, None).flatten().tolist() == pytest.approx(expected)

    mask = F.pad(torch.ones(1, 8, 16, dtype=torch.bool), (0, 4, 0, 8))
    padded = F.pad(features, (0, 2, 0, 4), value=1000)
    assert box_features(padded, boxes, mask).flatten().tolist() == pytest.approx(expected)


def test_one_box_of_a_rare_class_outweighs_a_head_that_prefers_the_common_one():
    means = means_of([0] * 200 + [1] * 20 + [2])
    logits = torch.tensor([1.0, -3, -4]).expand(1, 3, 3)
    corrected = means.corrected(logits, CENTRES[None], 0.5)
    assert corrected.argmax(-1).tolist() == [[0, 1, 2]]
    torch.testing.assert_close(class_distribution(corrected)[..., -1], class_distribution(logits)[..., -1])


@pytest.mark.parametrize(("seen", "classes"), [([], 3), ([0, 0, 0], 1)])
def test_with_no_box_seen_or_one_class_nothing_changes(seen, classes):
    means = means_of(seen, classes) if seen else ClassMeans(classes, 8, CPU)
    logits = torch.randn(1, 3, classes, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(means.corrected(logits, CENTRES[None], 0.5), logits)


def test_the_head_alone_speaks_for_a_class_with_no_box_yet():
    corrected = means_of([0, 0, 1, 1]).corrected(torch.tensor([[[-5.0, -5, 2]]]), CENTRES[None, :1], 0.5)
    assert corrected.isfinite().all()
    assert corrected.argmax(-1).item() == 2


def test_padding_and_steps_that_are_not_finite_leave_the_means_alone():
    means = means_of([0, 0, 1, 2])
    before = means.moments.clone()
    features, targets = labelled([0, 1])
    means.add(class_moments(features * torch.nan, targets))
    assert torch.equal(means.moments, before)
    assert not class_moments(features, targets._replace(present=~targets.present)).any()


def test_the_labelled_boxes_of_each_step_reach_the_pseudo_labels(shapes):
    given = {"data": str(shapes / "data"), "unlabeled": str(shapes / "unlabeled"), "precision": "fp32"}
    losses = {}
    for weight in (0, 0.5):
        settings = merge(TINY_TRAINING, given, {"teacher.pivot": 0.01, "teacher.class_means": weight})
        job = resolve_job(completed(settings), Team(CPU))
        learner = Learner(starting_detector(job.config, job.data.labelled, None), job.config, Team(CPU))
        steps = islice(feed(learner, job.data, "student-teacher", 0, 0), 2)
        losses[weight] = [learner.step(step, 1e-5, 0.9)["unlabeled_loss"] for step in steps]
    assert losses[0.5][0] == pytest.approx(losses[0][0], rel=1e-4)
    assert losses[0.5][1] != pytest.approx(losses[0][1], rel=1e-2)
