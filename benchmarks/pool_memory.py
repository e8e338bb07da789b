"""The writer's peak memory as a pool grows, with made-up rows in place of a model's. Linux only.

python benchmarks/pool_memory.py 100000 1000000
"""

import resource
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np

from mtdetr.model.result import Result
from mtdetr.pool.manifest import Manifest
from mtdetr.pool.rows import Row
from mtdetr.pool.worklist import worklist
from mtdetr.pool.writer import writing
from mtdetr.s3 import S3Path, Status

MANIFEST = Manifest(classes=("a",), category_ids=(1,), thresholds=(0.5,), fingerprint="made up", keep=20)
SHAPES = (20, 4), (20, 2), (384,)


def update(pool, count):
    images = (S3Path(f"bucket/camera-{index % 100}/{index:012}.jpg", Status(index, 0)) for index in range(count))
    with worklist(images) as todo, writing(pool, MANIFEST) as writer:
        writer.make_room(todo)
        for path, stamp in todo.jobs():
            arrays = (np.ones(shape, np.float32) for shape in SHAPES)
            writer.add(Row(path, stamp, 0.5, Result(*arrays, MANIFEST.classes, MANIFEST.thresholds, 640, 480)))


def main():
    with TemporaryDirectory() as folder:
        for count in map(int, sys.argv[1:]):
            update(Path(folder), count)
            started = process_time()
            update(Path(folder), count)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"{count:,} images: peak {peak:.0f} MiB; {process_time() - started:.1f} s to find that none is new")


if __name__ == "__main__":
    main()
