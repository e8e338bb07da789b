"""A model's result as the documents that MongoDB holds."""

import numpy as np

from mtdetr.database import Document
from mtdetr.model.result import Result

TOP_CLASSES = 3
CONFUSED_FROM = 0.5
"""The share of a box's score that its second class must reach."""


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
