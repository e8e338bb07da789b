"""What people and retrained models do to a dataset."""

from dataclasses import replace

import numpy as np

from mtdetr.pool.manifest import Manifest
from mtdetr.pool.store import open_pool
from mtdetr.pool.writer import writing
from mtdetr.review.lookup import datasets_of, taken_paths
from tests.pool.pools import CLASSES, MANIFEST, made_up_row


def retrained_pool(folder, images, **manifest):
    """Its model finds the boxes of `made_up_row` 8 pixels further right."""
    with writing(folder, Manifest(**MANIFEST | {"fingerprint": folder.name} | manifest)) as writer:
        rows = list(map(made_up_row, images))
        writer.make_room({row.path: row.stamp for row in rows})
        for row in rows:
            probs = row.result.probs[:, [*range(len(manifest.get("classes", CLASSES))), -1]]
            boxes = row.result.boxes + np.float32([8, 0, 8, 0])
            writer.add(replace(row, result=replace(row.result, boxes=boxes, probs=probs)))
    return folder


def taken(pool):
    return taken_paths(datasets_of(open_pool(pool)))


def correct(fo, dataset, images):
    """Marks three images reviewed, and edits a fourth without marking it."""
    moved, emptied, relabelled, unmarked = (dataset[str(path)] for path in images[:4])
    moved.labels.detections[0].bounding_box = [0.0, 0.0, 0.5, 0.5]
    emptied.labels.detections = []
    relabelled.labels.detections[0].label = "cat"
    relabelled.labels.detections.append(fo.Detection(label="bird", bounding_box=[0.5, 0.5, 0.25, 0.25]))
    del unmarked.labels.detections[0]
    for sample in (moved, emptied, relabelled):
        sample.tags.append("reviewed")
    for sample in (moved, emptied, relabelled, unmarked):
        sample.save()


CORRECTED = {
    "00.png": [("$dog <b>", [0, 0, 40, 20]), ("cat", [8, 4, 24, 20])],
    "01.png": [],
    "02.png": [("cat", [20, 10, 40, 40]), ("cat", [8, 4, 24, 20]), ("bird", [40, 20, 60, 30])],
}


def boxes_by_name(labels):
    return {
        example.path.name: [
            (labels.classes[label], box)
            for label, box in zip(example.labels, example.boxes.astype(float).round(2).tolist(), strict=True)
        ]
        for example in labels.examples
    }
