"""A program that labels a pool again and again, each time in a fork of itself that meets a fault at another step.

A step is a call that creates, writes, renames or removes a file in the pool.
"""

import json
import os
import resource
import shutil
import signal
import sys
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


def harm(images, model, start, out, fault):
    """How the process ended, for each pool that it left."""
    for step in range(1, 200):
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
            return
        yield str(pool), ending


def main(images, model_file, folder, *cases):
    """A case is the name of a pool in `folder` to start from, a colon, and a fault."""
    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
    model = load(model_file, device="cpu")
    pseudolabel(images, model, Path(folder, "warm-up"))
    writer.BYTES_PER_PART = 2000  # two rows
    endings = {}
    for case in cases:
        start, fault = case.split(":")
        endings[case] = dict(harm(images, model, Path(folder, start), Path(folder, f"after-{start}"), fault))
    print(json.dumps(endings))


if __name__ == "__main__":
    main(*sys.argv[1:])
