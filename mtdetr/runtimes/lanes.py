"""Lanes are threads that each run a batch of their own through one network.

On a CPU they share out the cores, which then never wait for each other between operators. On a GPU, one queues its
batch while the other's is running.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from threading import Thread

import torch

from mtdetr.data.prefetch import Done, Item, map_ahead

MAX_CPU_LANES = 4
"""Each holds the activations of a batch."""
GPU_LANES = 2


def lane_count(device: torch.device) -> int:
    if device.type == "cuda":
        return GPU_LANES
    return max(count for count in range(1, MAX_CPU_LANES + 1) if torch.get_num_threads() % count == 0)


def lane_threads(count: int) -> ThreadPoolExecutor:
    total = torch.get_num_threads()

    def take_a_share() -> None:
        torch.get_num_threads()  # A thread's first call gives it the default, which must not come after its share.
        torch.set_num_threads(max(1, total // count))
        # That also changed the default for threads yet to start. Another thread can set it back without affecting this.
        restorer = Thread(target=torch.set_num_threads, args=[total])
        restorer.start()
        restorer.join()

    return ThreadPoolExecutor(count, initializer=take_a_share)


def in_lanes(work: Callable[[Item], Done], batches: Iterator[Item], count: int) -> Iterator[Done]:
    """`map`, in order. Too few batches to fill the lanes run on this thread, with all the cores."""
    first = list(islice(batches, count))
    if count == 1 or len(first) < count:
        return map(work, chain(first, batches))
    return map_ahead(lane_threads(count), work, chain(first, batches), ahead=2 * count)
