"""An mtdetr model in the form that FiftyOne's `apply_model` takes."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import fiftyone as fo
from fiftyone.core.models import SupportsGetItem, TorchModelMixin
from fiftyone.utils.torch import GetItem

from mtdetr.console import say
from mtdetr.data.images import ImageSource
from mtdetr.errors import ImageError
from mtdetr.model.result import Result
from mtdetr.model.sources import ModelSource
from mtdetr.review.documents import model_fields
from mtdetr.runtimes.loading import load
from mtdetr.runtimes.model import Model


class _FilePath(GetItem):
    """Keeps FiftyOne from decoding: it ignores EXIF rotation, and one bad file would lose its whole batch."""

    @property
    def required_keys(self) -> list[str]:
        return ["filepath"]

    def __call__(self, sample: dict[str, str]) -> str:
        return sample["filepath"]


class FiftyOneModel(fo.Model, SupportsGetItem, TorchModelMixin):
    media_type = "image"
    ragged_batches = False
    has_collate_fn = True
    transforms = None
    preprocess = False

    def __init__(self, model: Model | ModelSource | None = None) -> None:
        """Takes whatever `mtdetr.load` takes or gives."""
        self.model = model if isinstance(model, Model) else load(model)
        # `apply_model` sets this from its argument of the same name.
        self.config = SimpleNamespace(confidence_thresh=None)

    @property
    def classes(self) -> list[str]:
        return list(self.model.classes)

    def build_get_item(self, field_mapping: dict[str, str] | None = None) -> GetItem:
        return _FilePath(field_mapping)

    def predict(self, image: ImageSource) -> fo.Detections:
        return self._detections(self.model.predict([image])[0])

    def predict_all(self, images: Sequence[ImageSource]) -> list[fo.Detections | None]:
        """None for an image that can't be read."""
        found: list[Any] = [None] * len(images)
        for position, outcome in self.model.stream(images):
            if isinstance(outcome, ImageError):
                say(str(outcome))
            else:
                found[position] = self._detections(outcome)
        return found

    def _detections(self, result: Result) -> fo.Detections:
        return fo.Detections.from_dict(model_fields(result, self.config.confidence_thresh)["predictions"])
