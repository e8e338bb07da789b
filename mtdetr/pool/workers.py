"""Labels with one process for each device. Each takes more images when it is ready, and none writes to the pool."""

import math
import pickle
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from queue import Empty, Queue

import torch

from mtdetr.children import start_module
from mtdetr.console import say
from mtdetr.devices import choose_device
from mtdetr.errors import UserError
from mtdetr.locations import is_address
from mtdetr.pool.outcomes import Order, Outcome, Started
from mtdetr.pool.worker import MORE
from mtdetr.pool.worklist import Job
from mtdetr.runtimes.model import Model

IMAGES_WORTH_A_WORKER = 1000
"""A process takes seconds to start, in which the first GPU would have labelled about as many."""
JOBS_PER_REQUEST = 16
WAITING_ROWS = 1024
"""Keeps the workers busy while a part is being written."""
SECONDS_BETWEEN_LOOKS = 0.1


def named_devices(device: str | None) -> list[str]:
    """Those in a list such as cuda:0,cuda:2, or none if it is no list."""
    return [str(choose_device(name.strip())) for name in device.split(",")] if device and "," in device else []


def default_devices(model: Model, device: str | None, images: int) -> list[str]:
    """Every GPU that there is work for, or none if the loaded model should do it all."""
    if device not in (None, "cuda") or model.runtime.device.type != "cuda" or is_address(model.source):
        return []
    count = min(torch.cuda.device_count(), math.ceil(images / IMAGES_WORTH_A_WORKER))
    return [f"cuda:{index}" for index in range(count)] if count > 1 else []


class _Worker:
    def __init__(self, device: str) -> None:
        self.device = device
        self.unfinished: dict[str, Job] = {}
        self.problem: str | None = None
        self.process = start_module("mtdetr.pool.worker")

    def attend(self, order: Order, threads: int, take: Callable[[], list[Job]], outcomes: Queue[Outcome]) -> None:
        """Returns when the process has ended."""
        requests, replies = self.process.stdin, self.process.stdout
        assert requests and replies
        with suppress(EOFError, pickle.UnpicklingError, BrokenPipeError), self.process:
            pickle.dump((order, self.device, threads), requests)
            while True:
                requests.flush()
                message = pickle.load(replies)
                if isinstance(message, UserError):
                    self.problem = str(message)
                elif message == MORE:
                    jobs = take()
                    self.unfinished |= {job[0]: job for job in jobs}
                    pickle.dump(jobs, requests)
                else:
                    outcomes.put(message)
                    if not isinstance(message, Started):
                        del self.unfinished[message.path]
        if self.process.returncode and not self.problem:
            self.problem = f"Its process ended with code {self.process.returncode}."


def _round(order: Order, devices: list[str], jobs: Iterator[Job]) -> Generator[Outcome, None, list[_Worker]]:
    outcomes: Queue[Outcome] = Queue(WAITING_ROWS)
    taking = threading.Lock()
    threads = max(1, torch.get_num_threads() // len(devices))

    def take() -> list[Job]:
        with taking:
            return list(islice(jobs, JOBS_PER_REQUEST))

    def arriving() -> Iterator[Outcome]:
        while not all(attendant.done() for attendant in attendants) or not outcomes.empty():
            with suppress(Empty):
                yield outcomes.get(timeout=SECONDS_BETWEEN_LOOKS)

    workers = [_Worker(device) for device in devices]
    with ThreadPoolExecutor(len(workers)) as pool:
        attendants = [pool.submit(worker.attend, order, threads, take, outcomes) for worker in workers]
        try:
            yield from arriving()
        finally:
            for worker in workers:
                worker.process.kill()
            for _ in arriving():  # An attendant may be waiting for room in the queue.
                pass
    for attendant in attendants:
        attendant.result()
    return workers


def label_on(devices: list[str], order: Order, jobs: Iterable[Job]) -> Generator[Outcome, None, None]:
    """If a worker dies or its GPU is full, the others label its images."""
    remaining = iter(jobs)
    while True:
        workers = yield from _round(order, devices, remaining)
        lost = [worker for worker in workers if worker.problem]
        devices = [worker.device for worker in workers if not worker.problem]
        if not devices:
            raise UserError(
                f"Every worker stopped; on {lost[-1].device}: {lost[-1].problem}\n"
                "What was labelled is saved, and the same command labels the rest."
            )
        for worker in lost:
            say(f"The worker on {worker.device} stopped, and the others take its images. {worker.problem}")
        if not any(worker.unfinished for worker in lost):
            return
        remaining = chain.from_iterable([worker.unfinished.values() for worker in lost])
