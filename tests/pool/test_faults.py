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


@pytest.mark.parametrize("continued", [False, True], ids=["new", "continued"])
def test_after_a_fault_at_any_step_the_pool_is_whole_and_the_same_call_finishes_it(
    tmp_path, model, model_file, continued
):
    from tests.pool import faults

    images, start, out = write_images(tmp_path / "images", 3), tmp_path / "start", tmp_path / "out"
    if continued:  # One part will be removed, and one will lose a row.
        pseudolabel(images / "00.png", model, start)
        pseudolabel(images, model, start)
        for name in ("00.png", "01.png"):
            write_image(images / name, size=(33, 44))
    kinds = ["SIGKILL", "full"] if continued else ["SIGKILL", "SIGTERM"]
    command = [sys.executable, "-m", faults.__name__, images, model_file, start, out, *kinds]
    endings = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))

    allowed = {"SIGKILL": {-signal.SIGKILL}, "SIGTERM": {faults.INTERRUPTED}, "full": {faults.REFUSED, faults.IGNORED}}
    for kind in kinds:
        assert {ending for name, ending in endings.items() if name.startswith(kind)} == allowed[kind]
    assert len(endings) > 40
    for name in endings:
        pool = out / name
        saved = names(pool) if pool.exists() else []
        assert len(saved) == len(set(saved))
        assert all(json.loads(file.read_text()) is not None for file in pool.glob("*.json"))
        assert name.startswith("SIGKILL") or not list(pool.glob("*.partial"))
        done = pseudolabel(images, model, pool)
        widths = sorted((Path(row.path).name, row.result.width) for row in open_pool(done).rows())
        assert widths == [("00.png", 33 if continued else 80), ("01.png", 33 if continued else 80), ("02.png", 80)]
        assert continued or done.unchanged == len(saved)
        assert not list(pool.glob(".*"))
