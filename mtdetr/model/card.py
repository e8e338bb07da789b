"""What every model file says about itself, whatever runs it."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from mtdetr.config import ImageConfig, ModelConfig, Section, Share
from mtdetr.errors import UserError
from mtdetr.stored import parse_stored

FORMAT_VERSION = 1
METADATA_KEY = "mtdetr"
UNFITTED_THRESHOLD = 0.3


class ModelCard(Section):
    format_version: int = FORMAT_VERSION
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]
    """The id that each class had in the user's label files."""
    thresholds: tuple[Share, ...]
    """For each class, the score from which a query is shown as a detection."""
    model: ModelConfig
    image: ImageConfig
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    fingerprint: str = ""
    """Digest of everything that decides the predictions. Exports carry that of the weights they came from."""

    @model_validator(mode="after")
    def _one_entry_per_class(self) -> Self:
        if not 0 < len(self.classes) == len(self.category_ids) == len(self.thresholds):
            raise ValueError("classes, category_ids and thresholds must have one entry per class")
        return self

    def to_metadata(self) -> dict[str, str]:
        return {METADATA_KEY: self.model_dump_json()}

    @classmethod
    def from_metadata(cls, metadata: dict[str, str], source: Path) -> Self:
        if METADATA_KEY not in metadata:
            raise UserError(f"{source} was not written by mtdetr. For a transformers model, name its folder.")
        return parse_stored(metadata[METADATA_KEY], cls.model_validate, FORMAT_VERSION, source, "Write the file again.")
