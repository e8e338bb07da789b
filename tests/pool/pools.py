"""Images, models and pools for the tests of pools and of review."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image

from mtdetr.locations import Stamp
from mtdetr.model.result import Result
from mtdetr.pool.manifest import Manifest
from mtdetr.pool.rows import Row
from mtdetr.pool.store import open_pool
from mtdetr.pool.writer import writing

CLASSES = ("cat", "$dog <b>")
MANIFEST = {"classes": CLASSES, "category_ids": (7, 90), "thresholds": (0.5, 0.7), "fingerprint": "f", "keep": None}


def tiny_model(seed=0):
    from mtdetr.runtimes.model import Model
    from mtdetr.runtimes.torch_runtime import TorchRuntime
    from tests.tiny import tiny_detector

    return Model(TorchRuntime(tiny_detector(seed=seed), torch.device("cpu")))


def write_image(path, seed=0, size=(80, 40)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)).resize(size).save(path)
    return path


def write_frame(path, object_row):
    """A fixed camera's: those of any `object_row` from 8 to 30 have the same size, start, middle and end."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", (320, 160), "grey")
    image.paste("red", (40, object_row, 80, object_row + 20))
    image.save(path, "BMP")
    return path


def write_images(folder, count):
    for index in range(count):
        write_image(folder / f"{index:02}.png", index)
    return folder


def names(pool, **options):
    """As a reader that knows nothing of mtdetr sees them."""
    table = pq.read_table(pool, **options)
    return sorted(Path(path).name for path in table["path"].to_pylist()) if len(table) else []


def assert_same_rows(pool, other):
    """Whichever process or batch an image fell into, and wherever it was read from."""
    rows, expected = (sorted(open_pool(each).rows(), key=lambda row: row.path) for each in (pool, other))
    assert [Path(row.path).name for row in rows] == [Path(row.path).name for row in expected] != []
    for row, wanted in zip(rows, expected, strict=True):
        for column in ("boxes", "probs", "embedding"):
            np.testing.assert_allclose(getattr(row.result, column), getattr(wanted.result, column), atol=1e-3)


def made_up_row(path, uncertainty=0.5, embedding=(1, 0), size=(80, 40)):
    """A dog and a cat above their thresholds, and a dog that only the cat's threshold would let through."""
    boxes = np.float32([[8, 4, 24, 20], [20, 10, 40, 40], [0, 0, 8, 8]])
    probs = np.float32([[0.6, 0.1, 0.3], [0.05, 0.9, 0.05], [0.1, 0.6, 0.3]])
    result = Result(boxes, probs, np.float32(embedding), CLASSES, MANIFEST["thresholds"], *size, str(path))
    return Row(str(path), Stamp.of(str(path)) or Stamp(0, 0), uncertainty, result)


def write_pool(folder, rows):
    with writing(folder, Manifest(**MANIFEST)) as writer:
        missing = {row.path: row.stamp for row in rows}
        writer.make_room(missing)
        for row in rows:
            if row.path in missing:
                writer.add(row)
    return folder
