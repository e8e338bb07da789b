"""The processes that train one student together, each on its share of every batch.

The first one leads: it alone reads the clock, scores the teacher and writes files, and it tells the others what to do.
"""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as distributed
from torch import Tensor

from mtdetr.children import start_module
from mtdetr.errors import UserError
from mtdetr.text import one_line

LONGEST_WAIT = timedelta(days=1)
"""For the leader's next order, which comes after reading the data or scoring the teacher."""
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class StepError(UserError):
    """Raised in the middle of a step, when the other processes can't be told of it."""


class BrokenTeamError(StepError):
    def __init__(self, cause: object) -> None:
        super().__init__(
            "Another process of this run has stopped or can't be reached. The same command continues from the last "
            f"save.\n{one_line(cause)}"
        )


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo has no narrower one for a closed connection
        raise BrokenTeamError(error) from error


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1
    orders: Any = None
    """The process group that carries orders, on the CPU."""

    def share(self, count: int) -> range:
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def total(self, tensor: Tensor) -> Tensor:
        """Sums over the processes, in place."""
        if self.size > 1:
            with _together():
                if tensor.is_cuda:  # gloo notices a dead process at once, and NCCL would wait for it
                    distributed.barrier(self.orders)
                distributed.all_reduce(tensor)
        return tensor

    def announce(self, order: Any = None) -> Any:
        """Returns the leader's `order` in every process."""
        held = [order]
        if self.size > 1:
            with _together():
                distributed.broadcast_object_list(held, 0, self.orders)
        return held[0]


def join(device: torch.device, rank: int, local_rank: int, size: int, meeting: str) -> Team:
    if device.type == "cuda":
        if local_rank >= torch.cuda.device_count():
            raise UserError(f"There are more processes than this machine's {torch.cuda.device_count()} GPUs.")
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", meeting, rank=rank, world_size=size)
    return Team(device, rank, size, distributed.new_group(backend="gloo", timeout=LONGEST_WAIT))


def _leave(device: torch.device) -> None:
    if distributed.is_initialized():
        # NCCL's orderly end would wait for a process that is still in a step.
        abort = distributed.distributed_c10d._abort_process_group
        (abort if device.type == "cuda" else distributed.destroy_process_group)()


@cache
def _launched(device: torch.device) -> Team:
    """torchrun's team lasts as long as the process, since its ranks can meet only once."""
    rank, local_rank, size = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
    team = join(device, rank, local_rank, size, "env://")
    atexit.register(_leave, device)
    return team


@contextmanager
def _started(device: torch.device, size: int) -> Iterator[Team]:
    """This process leads, and the others end with the block."""
    threads = torch.get_num_threads()
    each = max(1, threads // size)
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK))
        meeting = (Path(stack.enter_context(TemporaryDirectory())) / "meeting").as_uri()
        others = []
        for rank in range(1, size):
            others.append(start_module("mtdetr.training.following", device.type, meeting, size, each, rank))
            stack.enter_context(others[-1])
            stack.callback(others[-1].kill)
        if not all(process.stdout and process.stdout.readline() for process in others):
            raise BrokenTeamError("It failed while it was starting.")
        stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(each)
        stack.callback(_leave, device)
        yield join(device, 0, 0, size, meeting)


@contextmanager
def assembled(device: torch.device, devices: int | None) -> Iterator[Team]:
    """torchrun's processes, or else `devices` of them on this machine."""
    launched = distributed.is_available() and distributed.is_torchelastic_launched()
    size = int(os.environ["WORLD_SIZE"]) if launched else devices or 1
    if launched and devices not in (None, size):
        raise UserError(f"torchrun started {size} processes, so leave out --devices {devices}.")
    if size > 1 and device.index is not None:
        raise UserError(f"{device} is one GPU. For several, use --device cuda, and CUDA_VISIBLE_DEVICES to pick them.")
    if size == 1:
        yield Team(device)
    elif launched:
        yield _launched(device)
    elif device.type == "cuda" and size > torch.cuda.device_count():
        raise UserError(f"--devices is {size}, but torch sees {torch.cuda.device_count()} GPUs.")
    else:
        with _started(device, size) as team:
            yield team
