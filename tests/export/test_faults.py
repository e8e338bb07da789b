import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.export.exported import exported_run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")

CASES = ["older:SIGKILL", "older:SIGTERM", "older:full"]
FILES = ONNX, ENGINE, RECORD = "a.onnx", "a.engine", "a.engine.json"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    pytest.importorskip("tensorrt_rtx_bindings")
    root = tmp_path_factory.mktemp("faults")
    run = exported_run(root / "run")
    (root / "older").mkdir()
    for name in FILES:
        (root / "older" / name).write_text(f"an older {name}")
    command = [sys.executable, "-m", "tests.export.faults", run.path, run.onnx, root, *CASES]
    # Into pipes, which a full disk leaves alone.
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    shutil.rmtree(root)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("case", CASES)
def test_after_a_fault_at_any_step_each_file_is_whole_and_the_same_command_finishes(report, case):
    from tests.faults import DONE, IGNORED, INTERRUPTED, REFUSED

    fault, before, wanted = case.partition(":")[2], report["older"], report["unbroken"]
    expected = {"SIGKILL": {-signal.SIGKILL}, "SIGTERM": {INTERRUPTED}, "full": {REFUSED, IGNORED}}
    assert set(wanted) == set(FILES)
    assert {ending for ending, *_ in report[case]} == expected[fault] and len(report[case]) > 20
    for _, left, again, finished in report[case]:
        assert left[ONNX] in (before[ONNX], wanted[ONNX])
        if ENGINE in left or fault != "SIGKILL":
            assert (left[ENGINE], left[RECORD]) in [(each[ENGINE], each[RECORD]) for each in (before, wanted)]
        assert fault == "SIGKILL" or not any(name.endswith(".partial") for name in left)
        assert (again, finished) == (DONE, wanted)
