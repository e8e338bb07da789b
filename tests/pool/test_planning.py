import numpy as np
import pytest

from mtdetr.errors import UserError
from mtdetr.pool import store
from mtdetr.pool.planning import plan
from tests.pool.pools import made_up_row, write_pool


def test_the_most_uncertain_comes_first_and_its_copy_last(tmp_path):
    rows = [
        made_up_row("/sure", 0.1, (0, 0, 1)),
        made_up_row("/copy", 0.89, (1, 0, 0)),
        made_up_row("/different", 0.6, (0, 1, 0)),
        made_up_row("/uncertain", 0.9, (1, 0, 0)),
    ]
    picks = plan(write_pool(tmp_path, rows), budget=10)
    assert [pick.path for pick in picks] == ["/uncertain", "/different", "/sure", "/copy"]
    assert picks[0].reason == "the most uncertain of 4 images (uncertainty 0.90)"
    assert picks[1].reason.startswith("number 3 of 4 by uncertainty (0.60), at distance 1.000")


def test_the_plan_does_not_depend_on_how_the_pool_is_stored(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(200, 8))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    rows = [made_up_row(f"/{index}", random.integers(5) / 4, vector) for index, vector in enumerate(vectors)]
    expected = plan(write_pool(tmp_path / "one", rows), budget=4)
    assert len({pick.path for pick in expected}) == 4
    write_pool(tmp_path / "two", rows[:99:-1])
    monkeypatch.setattr(store, "ROWS_PER_READ", 7)
    assert plan(write_pool(tmp_path / "two", rows[:100]), budget=4) == expected


def test_mistakes_are_named(tmp_path):
    with pytest.raises(UserError, match="is not a pool"):
        plan(tmp_path, budget=1)
    with pytest.raises(UserError, match="no labelled images"):
        plan(write_pool(tmp_path, []), budget=1)
    with pytest.raises(UserError, match="--budget"):
        plan(tmp_path, budget=0)
