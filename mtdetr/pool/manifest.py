"""What a pool says about itself."""

from typing import Self
from uuid import uuid4

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from mtdetr.errors import UserError
from mtdetr.locations import Location
from mtdetr.model.card import ModelCard
from mtdetr.stored import parse_stored

FORMAT_VERSION = 1
# Parquet readers pass over names that start with an underscore or a dot.
MANIFEST_NAME = "_manifest.json"


class Manifest(BaseModel):
    # A later release may add keys without a new format version, and they must outlive a rewrite by this one.
    model_config = ConfigDict(extra="allow", frozen=True)

    format_version: int = FORMAT_VERSION
    id: str = Field(default_factory=lambda: uuid4().hex[:12])
    """Ties the pool to people's reviews of it, wherever its folder is moved."""
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]
    thresholds: tuple[float, ...]
    fingerprint: str
    keep: PositiveInt | None
    model: str | None = None
    """The absolute path that the model was last loaded from, if it was a file or a folder."""

    @classmethod
    def for_model(cls, card: ModelCard, keep: int | None, source: str | None = None) -> Self:
        return cls(
            classes=card.classes,
            category_ids=card.category_ids,
            thresholds=card.thresholds,
            fingerprint=card.fingerprint,
            keep=keep,
            model=source,
        )

    @classmethod
    def read(cls, folder: Location) -> Self:
        path = folder / MANIFEST_NAME
        if not path.is_file():
            problem = "is not a pool" if folder.exists() else "does not exist"
            raise UserError(
                f"{folder} {problem}. Name a folder that `mtdetr pseudolabel` wrote, or none for the newest."
            )
        fix = "Label the images again into another --out."
        return parse_stored(path.read_bytes(), cls.model_validate, FORMAT_VERSION, path, fix)
