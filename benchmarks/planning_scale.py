"""The time and peak memory of `mtdetr plan`, and of grouping near-duplicates, on a pool of made-up rows. Linux only.

python benchmarks/planning_scale.py 1000000

By default rows are as large as those of the `small` preset with 20 classes: a million take 10 GB under TMPDIR. With
--pool, the pool is kept for the next call.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

FEATURES, SCENES = 384, 300
ROWS_PER_PART = 5000
ROWS_PER_COPY = 100
GROUPING = """
import sys
from mtdetr.pool.duplicates import duplicate_groups
from mtdetr.pool.store import open_pool
groups = duplicate_groups(open_pool(sys.argv[1]))
right = sum(group == [group[0], group[0] + ".copy.jpg"] for group in groups)
print(f"{right:,} planted pairs, and {len(groups) - right:,} other groups")
"""


def write_pool(folder, count, queries, classes):
    import numpy as np
    import pyarrow as pa

    from mtdetr.pool.manifest import Manifest
    from mtdetr.pool.writer import writing

    random = np.random.default_rng(0)

    def unit(vectors):
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def directions(rows):
        return unit(random.standard_normal((rows, FEATURES), np.float32))

    def column(array):
        items = array.ravel() if array.ndim == 2 else pa.FixedSizeListArray.from_arrays(array.ravel(), array.shape[2])
        return pa.ListArray.from_arrays(np.arange(len(array) + 1, dtype=np.int32) * array.shape[1], items)

    scenes = directions(SCENES)
    odds = np.exp(1.5 * random.standard_normal((ROWS_PER_PART, queries, classes + 1), np.float32) - 7)
    boxes = 400 * random.random((ROWS_PER_PART, queries, 4), np.float32)
    names = tuple(f"class {index}" for index in range(classes))
    manifest = Manifest(
        classes=names, category_ids=tuple(range(classes)), thresholds=(0.3,) * classes, fingerprint="made up", keep=None
    )
    with writing(folder, manifest) as writer:
        for first in range(0, count, ROWS_PER_PART):
            rows = min(ROWS_PER_PART, count - first)
            paths = [f"/images/camera-{index % 100}/{index:012}.jpg" for index in range(first, first + rows)]
            vectors = unit(scenes[random.integers(SCENES, size=rows)] + 0.7 * directions(rows))
            copies = rows // ROWS_PER_COPY
            paths[rows - copies :] = [f"{path}.copy.jpg" for path in paths[:copies]]
            vectors[rows - copies :] = unit(vectors[:copies] + 0.14 * directions(copies))  # at a distance of 0.01
            probs = odds[:rows] * (2 * random.random((rows, 1, classes + 1), np.float32))
            probs[..., -1] = 1
            probs /= probs.sum(2, keepdims=True)
            ones = np.ones(rows, np.int64)
            table = {"path": paths, "width": np.int32(ones), "height": np.int32(ones), "boxes": column(boxes[:rows])}
            table |= {"probs": column(probs), "embedding": column(vectors)}
            table |= {"uncertainty": random.random(rows, np.float32), "size_bytes": ones, "modified_ns": ones}
            writer._write(pa.table(table), f"part-{first:012}.parquet")


def measure(work, *arguments):
    """In a process of its own, from its start. Returns the lines that it printed."""
    started = monotonic()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    lines = process.stdout.read().splitlines()
    _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{work} failed.")
    seconds = f"{monotonic() - started:.0f} s by the clock, {used.ru_utime + used.ru_stime:.0f} s of CPU"
    print(f"{work}: {seconds}, peak {used.ru_maxrss / 2**20:.2f} GiB", flush=True)
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=int)
    parser.add_argument("--budgets", type=int, nargs="+", default=[100])
    parser.add_argument("--queries", type=int, default=100)
    parser.add_argument("--classes", type=int, default=20)
    parser.add_argument("--pool", type=Path)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        pool = options.pool or Path(scratch)
        if not any(pool.glob("*.parquet")):
            # Apart, because a child's peak memory starts at that of its parent.
            with ProcessPoolExecutor(1) as apart:
                apart.submit(write_pool, pool, options.rows, options.queries, options.classes).result()
        for budget in options.budgets:
            picks = measure(f"plan --budget {budget}", "-m", "mtdetr_cli", "plan", pool, "--budget", budget)
            assert len(set(picks)) == budget
        print(f"  of {options.rows // ROWS_PER_COPY:,} it found", *measure("near-duplicates", "-c", GROUPING, pool))


if __name__ == "__main__":
    main()
