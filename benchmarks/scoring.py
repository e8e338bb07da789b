"""Times the scoring of `mtdetr eval`, apart from the network, against pycocotools on the same generated guesses.

python benchmarks/scoring.py --images 5000 --classes 80
"""

import argparse
import io
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mtdetr.data.labels import Example
from mtdetr.model.result import Result
from mtdetr.training.average_precision import MAX_DETECTIONS, average_precisions, by_class, judge

QUERIES, SIDE, TRIES = 300, 640, 4


def generated(classes: int, random: np.random.Generator) -> tuple[Result, Example]:
    """About 7 boxes, as in COCO. A few queries lie near each, and the rest anywhere."""
    corners = random.uniform(0, SIDE / 2, (QUERIES, 2))
    boxes = np.hstack([corners, corners + random.uniform(40, SIDE / 2, (QUERIES, 2))]).astype(np.float32)
    count = min(int(random.geometric(1 / 7)), QUERIES // TRIES)
    labels = random.integers(classes, size=count)
    example = Example(Path(), SIDE, SIDE, boxes[:count].copy(), labels, random.random(count) < 0.01)
    boxes[: TRIES * count] = np.tile(example.boxes, (TRIES, 1)) + random.normal(0, 8, (TRIES * count, 4))
    probs = 0.2 * random.random((QUERIES, classes + 1), np.float32) ** 8
    probs[np.arange(TRIES * count), np.tile(labels, TRIES)] = random.random(TRIES * count)
    return Result(boxes, probs, boxes[0], (), (), SIDE, SIDE), example


def ours(images: list[tuple[Result, Example]], classes: int) -> float:
    truths = np.bincount(np.concatenate([example.labels[~example.crowd] for _, example in images]), minlength=classes)
    guesses = by_class([judge(*image) for image in images], classes)
    return float(np.mean([average_precisions(*pair) for pair in zip(guesses, truths, strict=True) if pair[1]]))


def stock(images: list[tuple[Result, Example]], classes: int) -> float:
    """With one range of areas and one number of detections, which are all that we report."""

    def indexed(rows: list[tuple]) -> COCO:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": number} for number in range(len(images))],
            "categories": [{"id": number} for number in range(classes)],
            "annotations": [
                {"id": number, "image_id": image, "category_id": label, "bbox": [x0, y0, x1 - x0, y1 - y0], "area": 1}
                | more
                for number, (image, label, (x0, y0, x1, y1), more) in enumerate(rows, 1)
            ],
        }
        coco.createIndex()
        return coco

    truths, guesses = [], []
    for image, (result, example) in enumerate(images):
        for label, box, crowd in zip(example.labels.tolist(), example.boxes.tolist(), example.crowd, strict=True):
            truths.append((image, label, box, {"iscrowd": crowd}))
        for pair in np.argpartition(-result.probs[:, :-1], MAX_DETECTIONS, axis=None)[:MAX_DETECTIONS].tolist():
            query, label = divmod(pair, classes)
            guesses.append((image, label, result.boxes[query].tolist(), {"score": float(result.probs[query, label])}))
    with redirect_stdout(io.StringIO()):
        scorer = COCOeval(indexed(truths), indexed(guesses), "bbox")
        scorer.params.areaRng, scorer.params.maxDets = scorer.params.areaRng[:1], [MAX_DETECTIONS]
        scorer.evaluate()
        scorer.accumulate()
    return float(scorer.eval["precision"][scorer.eval["precision"] >= 0].mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--classes", type=int, default=80)
    options = parser.parse_args()
    random = np.random.default_rng(0)
    images = [generated(options.classes, random) for _ in range(options.images)]
    for name, scorer in (("mtdetr", ours), ("pycocotools", stock)):
        started = time.process_time()
        ap = scorer(images, options.classes)
        print(f"{name}: AP {100 * ap:.6f} in {time.process_time() - started:.1f} s of CPU time")


if __name__ == "__main__":
    main()
