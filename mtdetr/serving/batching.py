"""Gathers the images of separate requests into batches."""

import asyncio
import logging
import math
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from PIL import Image

from mtdetr.data.prefetch import MAX_THREADS
from mtdetr.errors import ImageError
from mtdetr.model.result import Result
from mtdetr.runtimes.lanes import lane_threads
from mtdetr.runtimes.model import Model, Prepared, fixed_batch_size
from mtdetr.serving.metrics import Metrics

_logger = logging.getLogger(__name__)


class _Waiting(NamedTuple):
    image: Prepared
    answer: asyncio.Future[Result | None]


class Batcher:
    """A batch is whatever arrived while the lanes were busy. So a lone request never waits for company."""

    def __init__(self, model: Model, batch_size: int, metrics: Metrics) -> None:
        self._model, self._batch_size, self._metrics = model, batch_size, metrics
        self._waiting: list[_Waiting] = []
        self._decoders = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS))
        self._network = ThreadPoolExecutor(1)
        self._lane_count = self._free_lanes = model.lanes
        self._lanes = lane_threads(model.lanes) if model.lanes > 1 else self._network
        self._last_failed = False
        # Kernels are compiled on first use, and a model that can't run should stop the server before it starts.
        self._network.submit(self._run_on_a_blank).result()

    async def predict(self, file: bytes) -> Result | None:
        """None if the network fails on this image. Raises `ImageError` if it can't be read."""
        loop = asyncio.get_running_loop()
        image = await loop.run_in_executor(self._decoders, self._model.prepare, file)
        if isinstance(image, ImageError):
            raise image
        self._waiting.append(request := _Waiting(image, loop.create_future()))
        self._start_batches()
        return await asyncio.shield(request.answer)

    async def is_healthy(self) -> bool:
        """After a failure, a blank image tells whether the fault was the last image's or is the model's."""
        if self._last_failed:
            trial = asyncio.wrap_future(self._network.submit(self._run_on_a_blank))
            (error,) = await asyncio.gather(trial, return_exceptions=True)
            self._last_failed = error is not None
        return not self._last_failed

    def _start_batches(self) -> None:
        while self._waiting and self._free_lanes:
            # Too few images to fill the lanes get their answers sooner with all the cores.
            together = self._free_lanes == self._lane_count and len(self._waiting) < self._lane_count
            lanes, threads = (self._lane_count, self._network) if together else (1, self._lanes)
            # An engine takes as long for a share of the images as for a full batch.
            share = fixed_batch_size(self._model.runtime) or math.ceil(len(self._waiting) * lanes / self._free_lanes)
            batch = self._take(min(self._batch_size, share))
            self._free_lanes -= lanes
            running = asyncio.wrap_future(threads.submit(self._run, [request.image for request in batch]))
            running.add_done_callback(partial(self._answer, batch, lanes))

    def _take(self, most: int) -> list[_Waiting]:
        # The oldest image sets the size, so that a rare one is not passed over for ever.
        shape = self._waiting[0].image.pixels.shape
        places = [place for place, request in enumerate(self._waiting) if request.image.pixels.shape == shape]
        return [self._waiting.pop(place) for place in reversed(places[:most])]

    def _answer(self, batch: list[_Waiting], lanes: int, running: asyncio.Future[list[Result | None]]) -> None:
        self._free_lanes += lanes
        self._start_batches()
        for request, result in zip(batch, running.result(), strict=True):
            request.answer.set_result(result)

    def _run(self, images: list[Prepared]) -> list[Result | None]:
        self._metrics.batch_size.observe(len(images))
        try:
            with self._metrics.batch_seconds.time():
                results = self._model.run(images)
            self._last_failed = False
            return list(results)
        except Exception as error:  # whatever it was, it must reach only the request that caused it
            if len(images) == 1:
                _logger.error("The model failed on an image: %s", error)
                self._last_failed = True
                return [None]
        return [result for image in images for result in self._run([image])]

    def _run_on_a_blank(self) -> None:
        self._model.predict(Image.new("RGB", (640, 480)))
