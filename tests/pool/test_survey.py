import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from mtdetr.model.detector import Inference
from mtdetr.pool import survey
from mtdetr.pool.planning import plan
from mtdetr.pool.store import open_pool
from mtdetr_cli.main import main
from tests.pool.pools import names, write_image
from tests.tiny import VARIANTS

SETTINGS = {"backbone_weights": "random", "model": VARIANTS["vit"], "image.size": 96}

pytestmark = pytest.mark.usefixtures("workdir")


def first_batch(source, budget, **options):
    return plan(source, budget=budget, settings=SETTINGS, device="cpu", **options)


def test_a_folder_gives_a_first_batch_and_a_pool_with_no_detections(images, capsys):
    shutil.copy(images / "00.png", images / "copy.png")
    (images / "broken.png").write_text("no picture")
    picks = first_batch(images, 10)
    assert len(picks) == 6
    assert all(pick.boxes is None and "may show" not in pick.reason for pick in picks)
    assert "1 image can't be read" in capsys.readouterr().err
    pool = open_pool()
    assert survey.is_survey(pool.manifest)
    assert [len(row.result.detections()) for row in pool.rows()] == [0] * 7
    parts = pool.parts()
    assert first_batch(images, 10) == plan(budget=10) == picks
    assert pool.parts() == parts


def test_its_embeddings_are_those_of_a_detector():
    runtime = survey.survey_model(SETTINGS, "cpu").runtime
    pixels = torch.randint(256, (2, 3, 96, 96), dtype=torch.uint8)
    expected = Inference(runtime._network.detector)(pixels)[2]
    np.testing.assert_allclose(runtime(pixels)[2], expected.detach(), atol=1e-6)


def test_copies_of_images_labelled_elsewhere_are_left_out(images, tmp_path):
    write_image(tmp_path / "done" / "renamed.png", 3)
    picks = first_batch(images, 6, exclude=tmp_path / "done")
    assert {pick.path for pick in picks} == {str(path) for path in images.iterdir() if path.name != "03.png"}


def test_only_a_part_of_a_large_folder_is_read(images, monkeypatch):
    monkeypatch.setattr(survey, "SURVEYED_IMAGES", 4)
    assert len(names(first_batch(images, 1).pool)) == 4
    assert len(names(first_batch(images, 2).pool)) == 6


def test_an_image_taken_off_the_list_is_not_chosen_again(images, tmp_path):
    for listed in (["00.png", "01.png"], ["01.png", "02.png"]):
        (tmp_path / "list.txt").write_text("\n".join(f"images/{name}" for name in listed))
        assert {pick.path for pick in first_batch("list.txt", 3)} == {str(images / name) for name in listed}


def test_the_command_prints_a_line_for_each_image(images, capsys):
    command = [
        "plan",
        "images",
        "--budget",
        "2",
        *(f"--set={key}={json.dumps(value)}" for key, value in SETTINGS.items()),
    ]
    assert main(command) == 0
    printed = capsys.readouterr()
    assert "--classes" in printed.err
    assert main([*command, "--json", "--out", "next.txt"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert printed.out.splitlines() == [f"{pick['path']}  {pick['reason']}" for pick in answer["images"]]
    assert [pick["path"] for pick in answer["images"]] == Path(answer["list"]).read_text().splitlines()
