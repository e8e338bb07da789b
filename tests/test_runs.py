import os
from pathlib import Path

import pytest

from mtdetr.errors import UserError
from mtdetr.runs import RunFolder, newest_run


def started(name, when):
    run = RunFolder(Path("runs", name))
    run.path.mkdir(parents=True)
    run.record.touch()
    os.utime(run.record, (when, when))
    return run


def test_a_run_with_no_model_yet_is_named(workdir, capfd):
    stopped = started("stopped", 200)
    with pytest.raises(UserError, match="stopped has no model yet"):
        newest_run()
    older = started("older", 100)
    older.teacher.touch()
    assert newest_run() == older
    assert "stopped has no model yet" in capfd.readouterr().err
    stopped.teacher.touch()
    assert newest_run() == stopped
    assert capfd.readouterr().err == ""
