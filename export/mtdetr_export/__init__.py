"""Verified exports of a detector. Names are imported on first use, so that importing this doesn't wait for torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mtdetr_export.exporting import Exported, export

__all__ = ["Exported", "export"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mtdetr_export' has no attribute {name!r}")
    return getattr(import_module("mtdetr_export.exporting"), name)
