"""Runs `mtdetr pseudolabel` as a real process, which a test can watch and harm."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

PATIENCE = 300


def wait_for(condition, process=None):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.05)
    return found


@contextmanager
def labelling(*arguments, **variables):
    """A part is written for every 20 rows of the tiny model or so, which shows how far it has come."""
    program = (
        "import sys; from mtdetr.pool import writer; from mtdetr_cli.main import main;"
        "writer.BYTES_PER_PART = 20_000; sys.exit(main())"
    )
    command = [sys.executable, "-c", program, "pseudolabel", "--json", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with psutil.Popen(command, text=True, env=os.environ | variables, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for own in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        own.kill()


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
