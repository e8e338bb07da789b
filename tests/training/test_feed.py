from collections import Counter
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mtdetr.settings import merge
from mtdetr.training.feed import feed, reused
from mtdetr.training.job import completed, resolve_job
from mtdetr.training.learner import Learner
from mtdetr.training.start import starting_detector
from mtdetr.training.team import Team
from tests.tiny import TINY_TRAINING


@given(uses=st.integers(2, 6), window=st.integers(0, 20), first=st.integers(0, 200))
def test_each_batch_is_made_once_and_a_resumed_feed_gives_the_same_ones(uses, window, first):
    made = []
    order = list(islice(reused(lambda number: made.append(number) or number, 0, uses, window), 300 * uses))
    assert made == list(range(300))
    assert {count for number, count in Counter(order).items() if 150 < number < 270} == {uses}
    assert list(islice(reused(int, first, uses, window), 50)) == order[first : first + 50]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_kept_features_give_the_loss_that_the_pixels_do(shapes, precision):
    figures = []
    for uses in (1, 4):
        given = {"data": str(shapes / "data"), "unlabeled": str(shapes / "unlabeled"), "schedule.uses": uses}
        team = Team(torch.device("cpu"))
        job = resolve_job(completed(merge(TINY_TRAINING, given, {"precision": precision, "teacher.pivot": 0.01})), team)
        learner = Learner(starting_detector(job.config, job.data.labelled, None), job.config, team)
        step = next(feed(learner, job.data, "student-teacher", 0, 0))
        assert (step.unlabelled.strong.maps is None) == (uses == 1)
        figures.append(learner.step(step, 0, 1))
    assert figures[0]["pseudo_objects"] > 0
    for name in ("supervised_loss", "unlabeled_loss", "pseudo_objects"):
        assert figures[1][name] == pytest.approx(figures[0][name], rel=0.05)
