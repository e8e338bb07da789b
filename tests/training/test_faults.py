import json
import signal
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from mtdetr.runs import RunFolder
from mtdetr.training.metrics import read_metrics
from tests.faults import REFUSED


def test_after_a_kill_or_a_full_disk_the_same_command_gives_the_unbroken_run(tmp_path):
    command = [sys.executable, "-m", "tests.training.faults", tmp_path, "new:SIGKILL", "new:full"]
    # Not into pytest's files, which a full disk would cut off too.
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "Traceback" not in done.stderr, done.stderr[done.stderr.find("Traceback") :][:3000]
    killed, full = json.loads((tmp_path / "endings.json").read_text()).values()
    assert set(killed.values()) == {-signal.SIGKILL}
    assert set(list(full.values())[:-1]) == {REFUSED}  # the last steps only remove locks, which needs no space
    assert min(len(killed), len(full)) > 5

    whole = RunFolder(tmp_path / "unbroken")
    for run in (RunFolder(Path(folder)) for folder in killed | full):
        assert run.teacher.read_bytes() == whole.teacher.read_bytes()
        torch.testing.assert_close(load_file(run.state), load_file(whole.state), rtol=0, atol=0)
        assert read_metrics(run) == read_metrics(whole)
        assert run.report.exists()
        assert not list(run.path.rglob("*.partial"))
