"""Two CPU ranks against one."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

import mtdetr
from mtdetr.errors import UserError
from mtdetr.runs import RunFolder
from mtdetr.settings import read_settings
from mtdetr.training.feed import feed
from mtdetr.training.job import completed, resolve_job
from mtdetr.training.metrics import read_metrics
from mtdetr.training.state import State
from mtdetr.training.team import Team
from tests.tiny import TINY_TRAINING

COMMAND = ["-m", "mtdetr_cli", "train", "--json", "--out"]


@pytest.fixture
def project(shapes, workdir):
    """Half of the labelled images have no boxes. An untrained teacher finds objects at this pivot."""
    labels = json.loads((shapes / "data" / "train.json").read_text())
    labels["annotations"] = [box for box in labels["annotations"] if box["image_id"] % 2]
    for image in labels["images"]:
        image["file_name"] = str(shapes / "data" / "images" / Path(image["file_name"]).name)
    (workdir / "train.json").write_text(json.dumps(labels))
    settings = TINY_TRAINING | {"data": "train.json", "unlabeled": str(shapes / "unlabeled"), "holdout": 0, "steps": 10}
    settings |= {"precision": "fp32", "optimizer.soap_rate": 0, "optimizer.backbone_rate": 0.1, "teacher.pivot": 0.01}
    settings |= {"schedule.supervised_batch": 2, "schedule.labelled_batch": 3, "views.labelled.mosaic": 0.2}
    (workdir / "mtdetr.yaml").write_text(yaml.safe_dump(settings))


def assert_same_training(one, other):
    ours, theirs = (next(row for row in read_metrics(run) if "keep_rate" in row) for run in (one, other))
    assert ours["pseudo_objects"] > 0
    for figure in ("supervised_loss", "unlabeled_loss", "pseudo_objects", "gradient_norm"):
        assert ours[figure] == pytest.approx(theirs[figure], rel=1e-2)
    weights = [
        torch.cat([t.flatten() for n, t in load_file(run.state).items() if "student/" in n]) for run in (one, other)
    ]
    assert (weights[0] - weights[1]).abs().quantile(0.99) < 1e-6


def test_two_ranks_train_as_one_does_even_when_one_has_no_boxes(project):
    children = psutil.Process().children()
    alone, together = (RunFolder(mtdetr.train(devices=count, out=f"run-{count}").path) for count in (1, 2))
    assert_same_training(alone, together)
    assert psutil.Process().children() == children

    second = Team(torch.device("cpu"), 1, 2)
    job = resolve_job(completed(read_settings()), second)
    steps = feed(State.read(alone.state).learner(job.config, second), job.data, "supervised", 0, 0)
    assert not all(next(steps).labelled.targets.present.any() for _ in range(4))


def test_torchrun_gives_the_same_run_and_one_answer(project, workdir):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, "--rdzv-endpoint=127.0.0.1:0", *COMMAND, "launched"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.run(command, env=loopback, stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(printed)["run"] == "launched"
    assert_same_training(RunFolder(mtdetr.train(out="alone").path), RunFolder(workdir / "launched"))


def test_a_killed_rank_ends_the_run_with_a_message_and_one_device_finishes_it(project, workdir):
    run, options = RunFolder(workdir / "run"), ["--steps", "16", "--set", "schedule.evaluations=4", "--devices", "2"]
    with subprocess.Popen([sys.executable, *COMMAND, "run", *options], stderr=subprocess.PIPE, text=True) as leader:
        while not run.state.exists():
            assert leader.poll() is None
            time.sleep(0.005)
        [follower] = psutil.Process(leader.pid).children()
        follower.send_signal(signal.SIGKILL)
        assert "Another process of this run has stopped" in leader.stderr.read()
    assert leader.returncode == 2
    assert 0 < State.read(run.state).record.step < 16
    mtdetr.train(out="run", steps=16, settings={"schedule.evaluations": 4})
    assert State.read(run.state).record.step == 16


def test_a_batch_too_small_to_share_is_refused(project):
    with pytest.raises(UserError, match=r"Raise schedule\.supervised_batch"):
        resolve_job(completed(read_settings()), Team(torch.device("cpu"), 0, 3))


@pytest.mark.gpu
def test_two_gpus_train_as_one_does(project):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    runs = [RunFolder(mtdetr.train(device="cuda", devices=count, out=f"run-{count}").path) for count in (1, 2)]
    ours, theirs = (next(row for row in read_metrics(run) if "keep_rate" in row) for run in runs)
    assert ours["supervised_loss"] == pytest.approx(theirs["supervised_loss"], rel=0.05)
