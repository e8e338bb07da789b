import io
import threading
import time

import numpy as np
import urllib3
from PIL import Image

from mtdetr.runtimes.model import Model
from mtdetr.runtimes.torch_runtime import TorchRuntime
from tests.export.exported import CPU
from tests.tiny import tiny_detector


class Watched(TorchRuntime):
    """A tiny model that notes its batches, can be held up, and fails on a white image or once it is broken."""

    def __init__(self, seed=0):
        super().__init__(tiny_detector("refined", seed=seed), CPU)
        self.batches, self.free, self.broken = [], threading.Event(), False
        self.free.set()

    def __call__(self, images):
        self.batches.append(tuple(images.shape))
        assert self.free.wait(60)
        if self.broken or (images == 255).flatten(1).all(1).any():
            raise RuntimeError("a secret path")
        return super().__call__(images)


def watched_model(seed=0):
    return Model(Watched(seed))


def photo(width=90, height=60, seed=0, kind="PNG", **options):
    file = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels if seed is not None else np.full_like(pixels, 255)).save(file, kind, **options)
    return file.getvalue()


def ask(server, route, body=None, **options):
    method = "GET" if body is None and "fields" not in options else "POST"
    with urllib3.PoolManager(retries=False, timeout=60) as connections:
        return connections.request(
            method, server.url + route, **options, **({"body": body} if body is not None else {})
        )


def metric(server, name):
    lines = ask(server, "/metrics").data.decode().splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"{name} "))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
