import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw

from mtdetr.data.listing import list_images
from mtdetr.errors import UserError
from mtdetr.pool import candidates, choosing, planning, plans, store
from mtdetr.pool.planning import plan
from mtdetr.pool.plans import latest_plan
from mtdetr.pool.store import open_pool
from tests.pool.pools import write_image, write_pool
from tests.pool.scenes import around, kinds, row, rows, scattered

CENTRES = scattered(8)


def clusters(**sizes):
    return [
        made
        for seed, (name, size) in enumerate(sizes.items())
        for made in rows(name, around(CENTRES[seed], size, 0.15, seed))
    ]


def test_each_kind_of_scene_is_covered_before_an_odd_image_is(tmp_path):
    picks = plan(write_pool(tmp_path, clusters(odd=1, few=10, many=40, some=20)), budget=3)
    assert kinds(picks) == ["many", "some", "few"]
    assert picks[1].reason.startswith(("stands for 20 similar", "stands for 21 similar"))


def test_excluded_images_count_as_covered(tmp_path):
    pool = write_pool(tmp_path, clusters(many=30, some=20))
    assert kinds(plan(pool, budget=1, exclude="/many/0.jpg")) == ["some"]
    picks = plan(pool, budget=99, exclude=["/many/0.jpg"], reviewed=lambda pool: {"/some/3.jpg"})
    assert len(picks) == 48
    assert not {"/many/0.jpg", "/some/3.jpg"} & {pick.path for pick in picks}


def test_uncertain_images_come_before_certain_ones(tmp_path):
    made = rows("sure", scattered(30, 1), uncertainty=0.1) + rows("unsure", scattered(5, 2), uncertainty=0.9)
    picks = plan(write_pool(tmp_path, made), budget=5)
    assert kinds(picks) == ["unsure"] * 5
    assert picks[0].reason.endswith("more uncertain than 85% of the pool")


def test_a_class_that_is_labelled_already_gives_way(tmp_path):
    done = rows("done", scattered(10, 1), cat=0.9)
    made = done + rows("cat", scattered(30, 2), cat=0.9) + rows("dog", scattered(3, 3), dog=0.2)
    picks = plan(write_pool(tmp_path, made), budget=3, exclude=[each.path for each in done])
    assert kinds(picks) == ["dog"] * 3
    assert "may show $dog <b> (score 0.20)" in picks[0].reason


def test_without_a_run_boxes_are_counted_by_the_thresholds(tmp_path):
    made = [row("/two", CENTRES[0], cat=0.6, objects=2), row("/none", CENTRES[1], dog=0.6, objects=3)]
    assert {pick.path: pick.boxes for pick in plan(write_pool(tmp_path, made), budget=2)} == {"/two": 2, "/none": 0}


def test_near_duplicates_of_picks_and_of_labelled_images_are_left_out(tmp_path, capsys):
    made = rows("burst", around(CENTRES[0], 9, 0.01)) + rows("done", around(CENTRES[1], 9, 0.01))
    picks = plan(write_pool(tmp_path, made + rows("other", scattered(20, 1))), budget=30, exclude="/done/0.jpg")
    assert sorted(kinds(picks)) == ["burst"] + ["other"] * 20
    assert "Found 21 images to annotate, not 30" in capsys.readouterr().err


def test_frames_of_a_fixed_camera_are_planned_but_their_copies_are_not(tmp_path):
    made = []
    for index, vector in enumerate(around(CENTRES[0], 8, 0.002)):
        frame = Image.open(write_image(tmp_path / "scene.png", size=(160, 120)))
        ImageDraw.Draw(frame).rectangle([30 * (index // 2), 40, 30 * (index // 2) + 12, 52], "white")
        frame.save(path := tmp_path / f"{index // 2}.{'png' if index % 2 else 'jpg'}", quality=90)
        made.append(row(path, vector))
    picks = plan(write_pool(tmp_path / "pool", made), budget=8)
    assert sorted(Path(pick.path).stem for pick in picks) == ["0", "1", "2", "3"]
    assert "no copy" in picks[1].reason


def test_a_pool_that_is_all_labelled_gives_an_empty_plan(tmp_path):
    made = clusters(many=3)
    picks = plan(write_pool(tmp_path, made), budget=2, exclude=[each.path for each in made])
    assert (picks, picks.file.read_text()) == ([], "")


def test_deleted_images_are_left_out_unless_all_are_gone(tmp_path, capsys):
    paths = [write_image(tmp_path / f"{index}.png") for index in range(3)]
    pool = write_pool(tmp_path / "pool", list(map(row, paths, CENTRES)))
    paths.pop().unlink()
    assert sorted(pick.path for pick in plan(pool, budget=3)) == list(map(str, paths))
    assert "Choosing among 2 images" in capsys.readouterr().err
    for path in paths:
        path.unlink()
    assert len(plan(pool, budget=3)) == 3
    assert "run `mtdetr pseudolabel` on their new place" in capsys.readouterr().err


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(candidates, "SAMPLE_ROWS", 30)
    monkeypatch.setattr(candidates, "SHORTLISTED_ROWS", 9)
    monkeypatch.setattr(candidates, "ROWS_BETWEEN_CUTS", 20)
    monkeypatch.setattr(store, "ROWS_PER_READ", 7)


def test_the_plan_does_not_depend_on_how_the_pool_is_stored(tmp_path, small_sample):
    draws = np.random.default_rng(0).integers(5, size=(200, 2)) / 4
    made = [row(f"/{index}", vector, *draws[index]) for index, vector in enumerate(scattered(200))]
    expected = plan(write_pool(tmp_path / "one", made), budget=8)
    assert len({pick.path for pick in expected}) == 8
    write_pool(tmp_path / "two", made[:99:-1])
    assert plan(write_pool(tmp_path / "two", made[:100]), budget=8) == expected


def test_a_rare_class_is_found_outside_the_sample(tmp_path, small_sample):
    made = rows("empty", scattered(600)) + rows("dog", scattered(2, 1), dog=0.4)
    pool = write_pool(tmp_path, made)
    found, _ = candidates.read_candidates(open_pool(pool), 2, ())
    assert (found.sampled, found.total) == (30, 602)
    assert len(found.images) < 45
    assert not any("dog" in path for path in found.images.paths[: found.sampled])
    assert kinds(plan(pool, budget=2)) == ["dog", "dog"]


@pytest.mark.parametrize("counted", [150, 40])
def test_skipping_gains_that_cannot_win_changes_no_pick(counted, monkeypatch):
    monkeypatch.setattr(choosing, "MOST_SIMILARITIES", 150 * counted)
    monkeypatch.setattr(choosing, "REFRESHED_AT_ONCE", 3)
    vectors, worth = scattered(150), np.random.default_rng(0).uniform(0.8, 1, 150)
    distances = 1 - vectors @ vectors.T
    coverage = choosing.Coverage(vectors, distances[0], typical=1)
    similarity, taken = np.exp(-distances / choosing.REACH), [0]
    counts = np.eye(150, dtype=bool) | (np.arange(150) < counted)
    for _ in range(30):
        gains = ((similarity - similarity[taken].max(0)).clip(min=0) * counts).sum(1)
        taken.append(coverage.best(np.setdiff1d(np.arange(150), taken), worth))
        assert taken[-1] == (gains * worth).argmax()
        coverage.add(distances[taken[-1]])


def test_the_plan_is_kept_with_the_pool_which_stays_readable(tmp_path):
    pool = write_pool(tmp_path / "pool", clusters(many=5, some=4))
    assert latest_plan(open_pool(pool)) == []
    plan(pool, budget=5)
    picks = plan(pool, budget=2, out=tmp_path / "lists" / "next.txt")
    assert latest_plan(open_pool(pool)) == picks
    assert picks.file.read_text() == (pool / "_plan.txt").read_text() == f"{picks[0].path}\n{picks[1].path}\n"
    assert len(list_images(picks.file)) == 2
    assert len(pd.read_parquet(pool)) == 9
    assert not {*picks} & {*plan(pool, budget=7, exclude=picks.file)}


def test_a_pool_that_cannot_be_written_still_gives_a_plan(tmp_path, monkeypatch, capsys):
    def refuse(path, content):
        raise PermissionError(13, "Permission denied")

    pool = write_pool(tmp_path, clusters(many=3))
    monkeypatch.setattr(plans, "write_bytes", refuse)
    picks = plan(pool, budget=2)
    assert (len(picks), picks.file) == (2, None)
    assert "Can't keep the plan" in capsys.readouterr().err


def test_a_name_with_a_line_break_does_not_spoil_the_list(tmp_path):
    picks = plan(write_pool(tmp_path, [row("/a\n/b.jpg", CENTRES[0]), row("/ü 1.jpg", CENTRES[1])]), budget=2)
    assert len(picks) == 2
    assert picks.file.read_text("utf-8") == "/ü 1.jpg\n"


def test_a_pool_of_version_1_is_planned_from(tmp_path):
    pool = shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "pool")
    picks = plan(pool, budget=1)
    assert picks[0].path in pd.read_parquet(pool).path.tolist()


def test_stored_plans_of_version_1_open_and_others_are_refused(tmp_path):
    pool = open_pool(write_pool(tmp_path, []))
    images = [{"path": "/a.jpg", "reason": "why", "boxes": 2}, {"path": "/b.jpg", "reason": "why", "boxes": None}]
    (tmp_path / "_plan.json").write_text(json.dumps({"format_version": 1, "images": images}))
    assert [vars(pick) for pick in latest_plan(pool)] == images
    for content, message in (('{"format_version": 2}', "Upgrade"), ("[", "damaged")):
        (tmp_path / "_plan.json").write_text(content)
        with pytest.raises(UserError, match=message):
            latest_plan(pool)


def test_mistakes_are_named(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"is not a pool\. There are no images"):
        plan(tmp_path, budget=1)
    with pytest.raises(UserError, match="no labelled images"):
        plan(write_pool(tmp_path / "empty", []), budget=1)
    pool = write_pool(tmp_path / "pool", clusters(many=5))
    monkeypatch.setattr(planning, "LARGEST_PLAN", 4)
    for options, message in (
        ({"budget": 0}, "--budget"),
        ({"budget": 5}, "holds up to 4"),
        ({"out": tmp_path / "train.json"}, "--out"),
        ({"out": tmp_path}, "--out"),
        ({"exclude": tmp_path / "missing"}, "does not exist"),
        ({"settings": {"image.size": 448}}, "--set"),
    ):
        with pytest.raises(UserError, match=message):
            plan(pool, **{"budget": 1} | options)
    assert latest_plan(open_pool(pool)) == []
