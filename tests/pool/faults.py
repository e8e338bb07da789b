"""A program that labels a pool again and again, each time in a fork of itself that meets a fault at another step.

A step is a call that creates, writes, renames or removes a file in the pool.
"""

import json
import os
import resource
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

import torch

from mtdetr.errors import UserError
from mtdetr.pool import writer
from mtdetr.pool.labelling import pseudolabel
from mtdetr.runtimes.loading import load

UNHARMED, REFUSED, INTERRUPTED, IGNORED, CRASHED = 0, 2, 130, 3, 1


def strike(fault):
    if fault == "full":  # From now on, the kernel cuts each file off after a few bytes.
        resource.setrlimit(resource.RLIMIT_FSIZE, (40, 40))
    else:
        os.kill(os.getpid(), getattr(signal, fault))


def label(images, model, pool, fault, step):
    seen = []

    def watch(event, arguments):
        writes = event in ("os.rename", "os.remove") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if writes and str(arguments[0]).startswith(str(pool)):
            seen.append(event)
            if len(seen) == step:
                strike(fault)

    sys.addaudithook(watch)
    try:
        pseudolabel(images, model, pool)
    except UserError as error:
        return REFUSED if "the same command" in str(error) else CRASHED
    except KeyboardInterrupt:
        return INTERRUPTED
    return UNHARMED if len(seen) < step else IGNORED


def main(images, model_file, start, out, *faults):
    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
    model = load(model_file, device="cpu")
    pseudolabel(images, model, Path(out, "warm-up"))
    writer.BYTES_PER_PART = 2 * 4 * 20 * (4 + 4)  # two rows
    endings = {}
    for fault in faults:
        for step in count(1):
            pool = Path(out, f"{fault}-{step}")
            if Path(start).exists():
                shutil.copytree(start, pool)
            if (child := os.fork()) == 0:
                ending = CRASHED
                try:
                    ending = label(images, model, pool, fault, step)
                finally:
                    os._exit(ending)
            if (ending := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == UNHARMED:
                break
            endings[pool.name] = ending
            assert step < 200
    print(json.dumps(endings))


if __name__ == "__main__":
    main(*sys.argv[1:])
