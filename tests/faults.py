"""Does one piece of work again and again, each time in a fork that meets a fault at another step.

A step is a call that creates, writes, renames or removes a file in the work's folder. Use this from a program of its
own that has set torch to one thread: OpenMP's threads don't survive a fork.
"""

import os
import resource
import shutil
import signal
import sys
from pathlib import Path

DONE, REFUSED, INTERRUPTED, IGNORED, CRASHED = 0, 2, 130, 3, 1


def strike(fault):
    if fault == "full":  # From now on, the kernel cuts each file off after a few bytes.
        resource.setrlimit(resource.RLIMIT_FSIZE, (40, 40))
    else:
        os.kill(os.getpid(), getattr(signal, fault))


def attempt(work, folder, fault, step):
    seen = []

    def watch(event, arguments):
        writes = event in ("os.rename", "os.remove") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if writes and str(arguments[0]).startswith(str(folder)):
            seen.append(event)
            if len(seen) == step:
                strike(fault)

    sys.addaudithook(watch)
    ending = work(folder)
    return IGNORED if ending == DONE and len(seen) >= step else ending


def harm(work, root, case, every=1):
    """Each folder that a fault has left, and how its process ended. `work(folder)` gives an exit code.

    A case is the name of a folder in `root` to start from, if there is one, a colon, and a signal's name or "full".
    """
    start, fault = case.split(":")
    for step in range(1, 200, every):
        folder = Path(root, f"after-{start}", f"{fault}-{step}")
        if Path(root, start).exists():
            shutil.copytree(Path(root, start), folder)
        if (child := os.fork()) == 0:
            ending = CRASHED
            try:
                ending = attempt(work, folder, fault, step)
            finally:
                os._exit(ending)
        if (ending := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == DONE:
            return
        yield str(folder), ending
