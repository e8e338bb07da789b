"""Boxes as MongoDB holds them, and the test for whether anyone has worked on an image.

`predictions` has the current model's boxes. `labels` starts as a copy of them with the same ids, which tie a correction
to the box that it started from. When another model's boxes arrive for an image that someone has worked on, those that
they started from move to `proposed`.
"""

import numpy as np

from mtdetr.database import Document
from mtdetr.model.result import Result

SENT = "sent"
"""The tag of an image that is waiting for an annotator in another tool, and the field that says where."""
TOP_CLASSES = 3
CONFUSED_FROM = 0.5
"""The share of a box's score that its second class must reach."""
COPIED = ("_id", "_cls", "attributes", "tags", "label", "bounding_box", "confidence")
"""The rest would be wrong after an edit. In `model_fields`' order, as MongoDB compares key by key."""


def copy_of(boxes: Document | str) -> Document:
    """An expression for the `labels` that start from these."""
    listed = {"$ifNull": [{"$let": {"vars": {"boxes": boxes}, "in": "$$boxes.detections"}}, []]}
    return {"_cls": "Detections", "detections": {"$map": {"input": listed, "in": {k: f"$$this.{k}" for k in COPIED}}}}


STARTING_POINT: Document = {"$ifNull": ["$proposed", "$predictions"]}
IS_EDITED: Document = {
    "$or": [
        {"$ne": ["$labels", copy_of(STARTING_POINT)]},
        # A box that was tagged in both fields at once.
        {"$gt": [{"$max": "$labels.detections.tags"}, []]},
    ]
}
IS_WORKED_ON: Document = {"$or": [{"$ne": [{"$ifNull": ["$tags", []]}, []]}, IS_EDITED]}
WORKED_ON: Document = {"$expr": IS_WORKED_ON}


def model_fields(result: Result, threshold: float | None = None) -> Document:
    """`predictions`, the `labels` that start from them, and the pairs of classes that some box is torn between."""
    from bson import ObjectId  # It comes with FiftyOne, which `plan` doesn't need.

    found = result.detections(threshold)
    corners = found.boxes.astype(np.float64) / ([result.width, result.height] * 2)
    corners[:, 2:] -= corners[:, :2]
    probs = result.probs[found.queries].astype(np.float64)
    top = np.argsort(-probs[:, :-1], axis=1, kind="stable")[:, :TOP_CLASSES]
    second, first = np.sort(probs, axis=1)[:, -2:].T
    entropy = -(probs * np.log(probs.clip(min=1e-12))).sum(1)
    columns = (
        corners,
        np.array(result.classes, object)[top],
        np.take_along_axis(probs, top, 1),
        entropy,
        first - second,
    )
    labels, predictions, confused = [], [], set()
    for box, names, scores, spread, margin in zip(*(column.tolist() for column in columns), strict=True):
        plain = {
            "_id": ObjectId(),
            "_cls": "Detection",
            "attributes": {},
            "tags": [],
            "label": names[0],
            "bounding_box": box,
            "confidence": scores[0],
        }
        labels.append(plain)
        predictions.append(plain | {"top_classes": names, "top_scores": scores, "entropy": spread, "margin": margin})
        if len(scores) > 1 and scores[1] >= CONFUSED_FROM * scores[0]:
            confused.add(" / ".join(sorted(names[:2])))
    return {
        "predictions": {"_cls": "Detections", "detections": predictions},
        "labels": {"_cls": "Detections", "detections": labels},
        "confused": sorted(confused),
    }
