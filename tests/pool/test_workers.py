"""Several devices. With no GPU, the same code runs with several workers on the CPU."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from mtdetr.errors import UserError
from mtdetr.pool.labelling import pseudolabel
from mtdetr.pool.outcomes import Order
from mtdetr.pool.workers import default_devices
from mtdetr.pool.writer import PoolWriter
from tests.pool.pools import assert_same_rows, names, write_images
from tests.pool.processes import has_ended, labelling, wait_for


@pytest.fixture(scope="module")
def many(tmp_path_factory, model):
    """Images, and their pool from one process."""
    folder = tmp_path_factory.mktemp("many")
    return write_images(folder / "images", 300), pseudolabel(folder / "images", model, folder / "pool")


def test_the_images_of_a_killed_worker_go_to_the_other(many, model_file, tmp_path, monkeypatch, capsys):
    others, add = set(psutil.Process().children()), PoolWriter.add

    def kill_a_worker_first(*arguments):
        monkeypatch.setattr(PoolWriter, "add", add)
        workers = set(psutil.Process().children()) - others
        assert len(workers) == 2
        # The one that has sent most is certainly in the middle of its work.
        max(workers, key=lambda worker: worker.io_counters().write_chars).kill()
        add(*arguments)

    monkeypatch.setattr(PoolWriter, "add", kill_a_worker_first)
    done = pseudolabel(many[0], model_file, tmp_path / "pool", device="cpu,cpu")
    assert "the others take its images" in capsys.readouterr().err
    assert (done.labelled, done.runtime, done.device) == (300, "torch", "cpu")
    assert_same_rows(done, many[1])


def test_a_second_writer_is_refused_and_no_worker_outlives_a_killed_first(many, model, model_file, tmp_path):
    pool = tmp_path / "pool"
    with labelling(many[0], "--model", model_file, "--out", pool, "--device", "cpu,cpu") as process:
        wait_for(lambda: list(pool.glob("part-*")), process)
        workers = process.children()
        process.suspend()
        with pytest.raises(UserError, match="Another mtdetr command"):
            pseudolabel(many[0], model, pool)
        process.kill()
        assert "Traceback" not in process.communicate()[1]
        wait_for(lambda: all(map(has_ended, workers)))
    saved = len(names(pool))
    assert 0 < saved < 300
    assert pseudolabel(many[0], model, pool).labelled == 300 - saved
    assert_same_rows(pool, many[1])


def test_a_worker_refuses_weights_that_have_changed(model_file):
    with pytest.raises(UserError, match="has changed since labelling began"):
        Order(str(model_file), None, "earlier", None, None).load("cpu")


@pytest.mark.parametrize(
    ("source", "loaded_on", "asked", "images", "expected"),
    [
        ("run", "cuda", None, 10**6, ["cuda:0", "cuda:1", "cuda:2"]),
        ("run", "cuda", "cuda", 1500, ["cuda:0", "cuda:1"]),
        ("run", "cuda", None, 50, []),
        ("run", "cuda:1", "cuda:1", 10**6, []),
        ("run", "cpu", None, 10**6, []),
        ("http://127.0.0.1:8000", "cuda", None, 10**6, []),
    ],
)
def test_every_gpu_that_has_work_is_used_by_default(monkeypatch, source, loaded_on, asked, images, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    model = SimpleNamespace(source=source, runtime=SimpleNamespace(device=torch.device(loaded_on)))
    assert default_devices(model, asked, images) == expected


def test_a_device_that_is_not_there_leaves_no_pool(images, model_file, tmp_path):
    with pytest.raises(UserError, match="cuda:99 is not available"):
        pseudolabel(images, model_file, tmp_path / "pool", device="cpu,cuda:99")
    assert not (tmp_path / "pool").exists()


@pytest.mark.gpu
def test_workers_on_a_gpu(many, model_file, tmp_path):
    done = pseudolabel(many[0], model_file, tmp_path / "pool", device="cuda:0,cuda:0")
    assert (done.device, names(done.pool)) == ("cuda:0", names(many[1].pool))
