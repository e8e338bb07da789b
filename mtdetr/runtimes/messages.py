"""What a server and its clients say to each other."""

from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from mtdetr.model.card import ModelCard
from mtdetr.model.result import Result

TOKEN_VARIABLE = "MTDETR_TOKEN"
MEGABYTE = 10**6

Box = tuple[float, float, float, float]


def too_large(limit: int) -> str:
    return f"it is larger than the server's --max-upload of {limit / MEGABYTE:g} MB"


class Message(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Problem(Message):
    detail: str
    """What went wrong, in words."""


class Description(Message):
    card: ModelCard
    runtime: str
    device: str
    batch_size: int
    max_queue: int
    max_upload_bytes: int


class Answer(Message):
    fingerprint: str
    """Of the weights that answered."""
    width: int
    """Of the upright image, after EXIF rotation. Boxes are x0, y0, x1, y1 in its pixels."""
    height: int


class SoftLabels(Answer):
    classes: tuple[str, ...]
    boxes: list[Box]
    """Of every query: no NMS and no threshold."""
    probs: list[list[float]]
    """For each query, the probability of each class and, last, of no object."""
    embedding: list[float]

    @classmethod
    def of(cls, result: Result, card: ModelCard) -> Self:
        return cls(
            fingerprint=card.fingerprint,
            width=result.width,
            height=result.height,
            classes=result.classes,
            boxes=result.boxes.tolist(),
            probs=result.probs.tolist(),
            embedding=result.embedding.tolist(),
        )

    def to_result(self, card: ModelCard, path: str | None) -> Result:
        boxes, probs, embedding = (np.array(values, np.float32) for values in (self.boxes, self.probs, self.embedding))
        return Result(boxes, probs, embedding, card.classes, card.thresholds, self.width, self.height, path)


class Detection(Message):
    box: Box
    name: str
    label: int
    """The index of the class."""
    category_id: int
    """Its id in the label files that the model was trained on."""
    score: float


class Prediction(Answer):
    detections: list[Detection]
    """Best first."""

    @classmethod
    def of(cls, result: Result, card: ModelCard, threshold: float | None) -> Self:
        found = result.detections(threshold)
        detections = [
            Detection(box=box, name=card.classes[label], label=label, category_id=card.category_ids[label], score=score)
            for box, label, score in zip(
                found.boxes.tolist(), found.labels.tolist(), found.scores.tolist(), strict=True
            )
        ]
        return cls(fingerprint=card.fingerprint, width=result.width, height=result.height, detections=detections)
