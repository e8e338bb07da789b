"""Object detection from few labels. Names are imported on first use, so that `mtdetr --help` doesn't wait for torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mtdetr.errors import ImageError, UserError
    from mtdetr.model.result import Detections, Result
    from mtdetr.pool.labelling import pseudolabel
    from mtdetr.runtimes.loading import load
    from mtdetr.runtimes.model import Model

_HOMES = {
    "Detections": "model.result",
    "ImageError": "errors",
    "Model": "runtimes.model",
    "Result": "model.result",
    "UserError": "errors",
    "load": "runtimes.loading",
    "pseudolabel": "pool.labelling",
}
__all__ = ["Detections", "ImageError", "Model", "Result", "UserError", "load", "pseudolabel"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mtdetr' has no attribute {name!r}")
    return getattr(import_module(f"mtdetr.{_HOMES[name]}"), name)
