"""The program that labels on one device for `workers.py`. They exchange pickles over its stdin and stdout."""

import os
import pickle
import sys
from collections.abc import Iterator

import torch

from mtdetr.errors import UserError
from mtdetr.pool.worklist import Job

MORE = "more"
"""Asks for a list of jobs. An empty one is the end."""


def main() -> None:
    # Whatever a library prints must stay out of the pickles.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def send(message: object) -> None:
        replies.write(pickle.dumps(message))
        replies.flush()

    def jobs() -> Iterator[Job]:
        while True:
            send(MORE)
            if not (given := pickle.load(sys.stdin.buffer)):
                return
            yield from given

    order, device, threads = pickle.load(sys.stdin.buffer)
    torch.set_num_threads(threads)
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)  # Or every worker would take memory on the first GPU as well.
    try:
        for outcome in order.label(order.load(device), jobs()):
            send(outcome)
    except UserError as error:
        send(UserError(str(error)))


if __name__ == "__main__":
    try:
        main()
    except (EOFError, BrokenPipeError):  # The writer was killed, and nobody is left to tell.
        os._exit(1)
