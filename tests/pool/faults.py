"""A program that labels a pool with a fault at each step in turn, and prints how each attempt ended."""

import json
import sys
from functools import partial
from pathlib import Path

import torch

from mtdetr.errors import UserError
from mtdetr.pool import writer
from mtdetr.pool.labelling import pseudolabel
from mtdetr.runtimes.loading import load
from tests.faults import CRASHED, DONE, INTERRUPTED, REFUSED, harm


def label(images, model, pool):
    try:
        pseudolabel(images, model, pool)
    except UserError as error:
        return REFUSED if "the same command" in str(error) else CRASHED
    except KeyboardInterrupt:
        return INTERRUPTED
    return DONE


def main(images, model_file, folder, *cases):
    torch.set_num_threads(1)
    model = load(model_file, device="cpu")
    pseudolabel(images, model, Path(folder, "warm-up"))
    writer.BYTES_PER_PART = 2000  # two rows
    print(json.dumps({case: dict(harm(partial(label, images, model), folder, case)) for case in cases}))


if __name__ == "__main__":
    main(*sys.argv[1:])
