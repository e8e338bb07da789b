"""Does the next pieces of work on other threads while the caller uses this one."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Done = TypeVar("Done")

MAX_THREADS = 16


def prefetch(
    work: Callable[[Item], Done], items: Iterable[Item], ahead: int, *, waits: bool = False
) -> Generator[Done, None, None]:
    """`map`, in order, with at most `ahead` results waiting. Decoding releases the GIL, so threads suffice.

    Work that mostly `waits` for the network may have more threads than there are cores.
    """
    pool = ThreadPoolExecutor(min(ahead, MAX_THREADS, MAX_THREADS if waits else os.cpu_count() or 1))
    return map_ahead(pool, work, items, ahead, join=not waits)


def map_ahead(
    pool: ThreadPoolExecutor, work: Callable[[Item], Done], items: Iterable[Item], ahead: int, *, join: bool = True
) -> Generator[Done, None, None]:
    """The same on the threads of `pool`, which it shuts down."""
    waiting: deque[Future[Done]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=join, cancel_futures=True)
