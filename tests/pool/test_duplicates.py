import numpy as np

from mtdetr.pool import duplicates
from mtdetr.pool.duplicates import duplicate_groups
from mtdetr.pool.store import open_pool
from tests.pool.pools import write_pool
from tests.pool.scenes import around, rows, scattered, unit


def groups_in(folder, made):
    return duplicate_groups(open_pool(write_pool(folder, made)))


def test_groups_come_largest_first(tmp_path):
    first, second = scattered(2, 1)
    made = rows("pair", [first] * 2) + rows("other", scattered(20)) + rows("burst", around(second, 3, 0.01))
    assert groups_in(tmp_path, made) == [
        ["/burst/0.jpg", "/burst/1.jpg", "/burst/2.jpg"],
        ["/pair/0.jpg", "/pair/1.jpg"],
    ]


def test_images_that_all_look_alike_are_no_duplicates_for_that(tmp_path):
    slides = around(scattered(1)[0], 40, 0.028)
    made = rows("slide", slides) + rows("copy", around(slides[7], 1, 0.006, 5))
    assert groups_in(tmp_path, made) == [["/copy/0.jpg", "/slide/7.jpg"]]


def test_the_trees_find_nearly_every_pair_and_no_false_one(tmp_path, monkeypatch):
    monkeypatch.setattr(duplicates, "LEAF_ROWS", 16)
    originals = unit(np.random.default_rng(0).normal(size=(1000, 384)))
    copies = unit(originals[:200] + 0.14 * originals[-200:])  # at a distance of 0.01
    crowd = rows("same", [originals[500]] * 100)
    groups = groups_in(tmp_path, rows("a", originals) + rows("b", copies) + crowd)
    assert len(groups[0]) == 101
    assert len(groups) > 195
    assert all(first.replace("/a/", "/b/") == second for first, second in groups[1:])


def test_pools_with_no_pair(tmp_path):
    assert groups_in(tmp_path / "none", []) == groups_in(tmp_path / "one", rows("a", scattered(1))) == []
