import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mtdetr.pool.labelling import pseudolabel
from mtdetr.pool.store import open_pool
from tests.pool.pools import names, write_image, write_images

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")

CASES = ["new:SIGKILL", "new:SIGTERM", "continued:SIGKILL", "continued:full"]


@pytest.fixture(scope="module")
def harmed(tmp_path_factory, model, model_file):
    folder = tmp_path_factory.mktemp("faults")
    images = write_images(folder / "images", 3)
    # To continue this pool, one part must be removed and one must lose a row.
    pseudolabel(images / "00.png", model, folder / "continued")
    pseudolabel(images, model, folder / "continued")
    for name in ("00.png", "01.png"):
        write_image(images / name, size=(33, 44))
    command = [sys.executable, "-m", "tests.pool.faults", images, model_file, folder, *CASES]
    endings = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    return images, endings, sum(not list(Path(pool).glob("part-*")) for pool in endings["new:SIGKILL"])


@pytest.mark.parametrize("case", CASES)
def test_after_a_fault_at_any_step_the_pool_is_whole_and_the_same_call_finishes_it(harmed, model, case):
    from tests.faults import IGNORED, INTERRUPTED, REFUSED

    images, by_case, emptied_by_kills = harmed
    endings = by_case[case]
    start, fault = case.split(":")
    expected = {"SIGKILL": {-signal.SIGKILL}, "SIGTERM": {INTERRUPTED}, "full": {REFUSED, IGNORED}}
    assert set(endings.values()) == expected[fault] and len(endings) > 20
    counts = []
    for pool in map(Path, endings):
        saved = names(pool) if pool.exists() else []
        counts.append(len(saved))
        assert len(saved) == len(set(saved))
        assert all(json.loads(file.read_text()) is not None for file in pool.glob("*.json"))
        assert fault == "SIGKILL" or not list(pool.glob("*.partial"))
        done = pseudolabel(images, model, pool)
        widths = sorted((Path(row.path).name, row.result.width) for row in open_pool(done).rows())
        assert widths == [("00.png", 33), ("01.png", 33), ("02.png", 80)]
        assert start == "continued" or done.unchanged == len(saved)
        assert not list(pool.glob(".*"))
    if fault == "SIGTERM":  # It saves first, so it keeps rows at steps where a kill has none yet.
        assert counts.count(0) < emptied_by_kills
