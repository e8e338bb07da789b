"""On a real Ray, which `--ray` starts on loopback."""

import json
import os
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from ipaddress import ip_address

import psutil
import pytest

from mtdetr.errors import UserError
from mtdetr.pool.labelling import pseudolabel
from tests.pool.pools import assert_same_rows, write_images
from tests.pool.processes import has_ended, labelling, wait_for


@pytest.fixture(autouse=True)
def installed():
    if not find_spec("ray"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Ray")


def survey(process):
    """The command line of each process that it has started, and every address that they listen on or talk to."""
    commands, addresses = {}, set()
    for child in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            commands[child] = " ".join(child.cmdline())
            addresses |= {end.ip for link in child.net_connections() for end in (link.laddr, link.raddr) if end}
    return commands, {ip_address(address.removeprefix("::ffff:")) for address in addresses}


def test_each_image_gets_one_row_though_a_worker_is_killed(model, model_file, tmp_path):
    images, pool = write_images(tmp_path / "images", 200), tmp_path / "pool"
    pseudolabel(images / "0*.png", model, pool)
    (images / "broken.png").write_text("text")
    with (
        tempfile.TemporaryDirectory() as short,  # Ray's sockets need a short path.
        labelling(
            *(images, "--model", model_file, "--out", pool, "--ray", "--device", "cpu"),
            RAY_ADDRESS="local",
            RAY_TMPDIR=short,
            HOME=short,
            RAY_OVERRIDE_RESOURCES='{"CPU": 1}',
        ) as process,
    ):
        wait_for(lambda: len(list(pool.glob("part-*"))) > 1, process)
        commands, addresses = survey(process)
        (actor,) = (child for child, command in commands.items() if "MapWorker" in command)
        actor.kill()
        assert len(list(pool.glob("part-*"))) < 8, "killed too late to matter"
        printed, said = process.communicate()
        assert process.returncode == 0, said
        wait_for(lambda: all(map(has_ended, commands)))
    assert addresses and all(address.is_loopback for address in addresses)
    assert not any("dashboard.py" in command for command in commands.values())
    done = json.loads(printed)
    assert [done[key] for key in ("labelled", "unchanged", "failed", "runtime")] == [190, 10, 1, "torch"]
    assert_same_rows(pool, pseudolabel(images, model, tmp_path / "local"))


@pytest.mark.parametrize(
    ("nodes", "device", "expected"),
    [
        ([{"CPU": 2}, {"CPU": 32, "GPU": 4}, {"CPU": 4, "GPU": 1}], None, ("cuda", 5, 4)),
        ([{"CPU": 16, "GPU": 1}, {"CPU": 6}, {}], "cpu", ("cpu", 5, 4)),
        ([{"CPU": 2}], None, ("cpu", 1, 2)),
    ],
)
def test_there_is_an_actor_for_each_gpu_or_else_for_every_few_cores(monkeypatch, nodes, device, expected):
    from mtdetr.pool import cluster

    dead = {"Alive": False, "Resources": {"CPU": 1, "GPU": 8}}
    monkeypatch.setattr(cluster.ray, "nodes", lambda: [dead, *({"Alive": True, "Resources": node} for node in nodes)])
    assert cluster._staffing(device) == expected
    if expected == ("cpu", 1, 2):
        with pytest.raises(UserError, match="no GPU"):
            cluster._staffing("cuda")
