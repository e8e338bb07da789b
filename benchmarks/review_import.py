"""Images a second that `mtdetr review` imports with 20 boxes each, against FiftyOne's `add_samples`.

    python benchmarks/review_import.py [IMAGES]

It starts a MongoDB of its own from PATH.
"""

import io
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from mtdetr.database import connected
from mtdetr.locations import Stamp
from mtdetr.model.result import Result
from mtdetr.pool.manifest import Manifest
from mtdetr.pool.rows import Row
from mtdetr.pool.store import Pool, open_pool
from mtdetr.pool.writer import writing
from mtdetr.review.ports import LOOPBACK, free_port

BOXES, QUERIES, FEATURES, PEER_IMAGES = 20, 100, 384, 200
CLASSES = tuple(f"class {number}" for number in range(20))
THRESHOLDS = (0.3,) * len(CLASSES)


def write_images(folder: Path, count: int) -> list[Path]:
    noise = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
    Image.fromarray(noise).resize((640, 480)).save(content := io.BytesIO(), "JPEG")
    paths = [folder / f"{number}.jpg" for number in range(count)]
    for path in paths:
        path.write_bytes(content.getvalue())
    return paths


def write_pool(folder: Path, images: list[Path], seed: int) -> Pool:
    random = np.random.default_rng(seed)
    ids = tuple(range(len(CLASSES)))
    manifest = Manifest(classes=CLASSES, category_ids=ids, thresholds=THRESHOLDS, fingerprint=str(seed), keep=None)
    with writing(folder, manifest) as writer:
        for path in images:
            probs = random.dirichlet(np.ones(len(CLASSES) + 1), QUERIES).astype(np.float32) / 2
            probs[np.arange(QUERIES), np.where(np.arange(QUERIES) < BOXES, random.choice(ids, QUERIES), -1)] += 0.5
            corners = random.uniform(0, 240, (QUERIES, 4)).astype(np.float32) + np.float32([0, 0, 240, 240])
            embedding = random.standard_normal(FEATURES, np.float32) / FEATURES**0.5
            result = Result(corners, probs, embedding, CLASSES, THRESHOLDS, 640, 480, str(path))
            writer.add(Row.from_result(str(path), Stamp.of(path), result, None))
    return open_pool(folder)


def usual_route(pool: Pool):
    import fiftyone as fo

    def samples():
        for row in islice(pool.rows(), PEER_IMAGES):
            found, labels, predictions = row.result.detections(), [], []
            for name, (x0, y0, x1, y1), probs in zip(
                found.names, found.boxes / [640, 480, 640, 480], row.result.probs[found.queries], strict=True
            ):
                top = np.argsort(-probs[:-1])[:3]
                box = {"label": name, "bounding_box": [x0, y0, x1 - x0, y1 - y0], "confidence": float(probs[top[0]])}
                extras = {"top_classes": [CLASSES[index] for index in top], "top_scores": probs[top].tolist()}
                doubt = {"entropy": float(-(probs * np.log(probs)).sum()), "margin": float(np.ptp(np.sort(probs)[-2:]))}
                labels.append(fo.Detection(**box))
                predictions.append(fo.Detection(**box, **extras, **doubt))
            fields = {"labels": fo.Detections(detections=labels), "predictions": fo.Detections(detections=predictions)}
            yield fo.Sample(row.path, uncertainty=row.uncertainty, **fields)

    dataset = fo.Dataset()
    dataset.add_samples(samples(), progress=False)
    return dataset


def main(count: int, folder: Path, mongod: psutil.Process) -> None:
    def clocks():
        return np.array([time.perf_counter(), time.process_time(), sum(mongod.cpu_times()[:2])])

    def timed(title: str, images: int, work):
        started = clocks()
        outcome = work()
        wall, python, database = (clocks() - started) / images * 1000
        print(f"{title:<33} {1000 / wall:6.0f} images/s; CPU ms each: Python {python:.2f}, MongoDB {database:.2f}")
        return outcome, 1000 / wall

    images = write_images(folder, count)
    first, second = (write_pool(folder / f"pool-{seed}", images, seed) for seed in (1, 2))
    with connected():
        from fiftyone.core.odm.database import _disconnect

        from mtdetr.review.dataset import open_dataset
        from mtdetr.review.importing import import_pool

        dataset = open_dataset(first)
        try:
            imported, ours = timed("mtdetr, a new pool", count, lambda: import_pool(first, dataset))
            theirs, peer = timed("add_samples", min(count, PEER_IMAGES), lambda: usual_route(first))
            same = dataset.select_by("filepath", theirs.values("filepath"), ordered=True)
            for field in ("bounding_box", "confidence", "top_scores", "entropy", "margin"):
                column = f"predictions.detections.{field}"
                np.testing.assert_allclose(same.values(column), theirs.values(column), atol=1e-5)
            assert (imported, dataset.count("labels.detections")) == (count, BOXES * count)
            timed("mtdetr, the same pool again", count, lambda: import_pool(first, dataset))
            renewed, _ = timed("mtdetr, a retrained model's pool", count, lambda: import_pool(second, dataset))
            assert renewed == count
        finally:
            _disconnect()  # Or FiftyOne would wait for the stopped database as Python ends.
    print(f"Ratio: {ours / peer:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        port = free_port(0)
        os.environ["FIFTYONE_DATABASE_URI"] = f"mongodb://{LOOPBACK}:{port}"
        command = ["mongod", "--dbpath", scratch, "--port", str(port), "--bind_ip", LOOPBACK, "--nounixsocket"]
        (work := Path(scratch, "work")).mkdir()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as mongod:
            try:
                main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000, work, psutil.Process(mongod.pid))
            finally:
                mongod.terminate()
