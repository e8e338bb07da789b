"""Finds TensorRT, or TensorRT for RTX, which has nearly the same API but no plugins."""

import importlib
import logging
from collections import deque
from functools import cache
from types import ModuleType
from typing import Any, Literal
from unittest.mock import patch

import torch

from mtdetr.errors import UserError
from mtdetr.text import one_line

LibraryName = Literal["TensorRT", "TensorRT for RTX"]
FULL: LibraryName = "TensorRT"
RTX: LibraryName = "TensorRT for RTX"
OLDEST_VERSION = (10, 9)
"""The first with ahead-of-time plugins."""

# The package that users import only passes on the names of the bindings, which also work without it.
_MODULES = {FULL: ("tensorrt",), RTX: ("tensorrt_rtx", "tensorrt_rtx_bindings")}
_logger = logging.getLogger(__name__)


class Library:
    def __init__(self, name: LibraryName, api: ModuleType) -> None:
        self.name, self.api, self.version = name, api, str(api.__version__)
        self.has_plugins = name == FULL
        self._errors: deque[str] = deque(maxlen=100)
        # TensorRT keeps the first logger that it is given, for the life of the process.
        self.logger = _error_keeper(api, self._errors)

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    def builder(self) -> Any:
        self.forget_errors()
        try:
            return self.api.Builder(self.logger)
        except TypeError:  # how the bindings report that they got none
            raise UserError(f"{self} can't start: {self.reason()}\nRun: {install_command(self.name)}") from None

    def forget_errors(self) -> None:
        self._errors.clear()

    def reason(self) -> str:
        """TensorRT reports a failure by returning nothing. The first error that it logged is the cause."""
        return one_line(self._errors[0]) if self._errors else "it gave no reason"


def _error_keeper(api: Any, errors: deque[str]) -> Any:
    class Keeper(api.ILogger):
        def log(self, severity: Any, message: str) -> None:
            _logger.debug("%s", message)
            if int(severity) <= int(api.ILogger.Severity.ERROR):
                errors.append(message)

    return Keeper()


def import_plugins(api: Any) -> ModuleType:
    """`tensorrt.plugin`, without the line about being experimental that it prints on stdout, where results go."""

    class Quiet(api.Logger):
        def log(self, *_: object) -> None:
            pass

    with patch.object(api, "Logger", Quiet):
        return importlib.import_module(f"{api.__name__}.plugin")


def install_command(name: LibraryName) -> str:
    """For torch's CUDA version, because both use one CUDA context."""
    package = "tensorrt" if name == FULL else "tensorrt-rtx"
    return f"pip install -U {package}-cu{(torch.version.cuda or '13').partition('.')[0]}"


@cache
def find_library(name: LibraryName) -> Library | None:
    """None if it is not installed."""
    for module in _MODULES[name]:
        try:
            library = Library(name, importlib.import_module(module))
        except (ImportError, OSError) as error:
            if isinstance(error, ModuleNotFoundError) and error.name == module:
                continue
            raise UserError(f"{name} is installed but does not load: {error}\nRun: {install_command(name)}") from None
        if name == FULL and tuple(map(int, library.version.split(".")[:2])) < OLDEST_VERSION:
            raise UserError(f"{library} is too old; mtdetr needs 10.9 or later.\nRun: {install_command(name)}")
        return library
    return None


def library_to_build_with(device: torch.device) -> Library:
    """TensorRT times its kernels on the GPU as it builds. TensorRT for RTX leaves that until the engine is loaded."""
    library = (find_library(FULL) if device.type == "cuda" else None) or find_library(RTX)
    if library is not None:
        return library
    if device.type == "cuda":
        raise UserError(
            "--trt needs TensorRT 10.9 or later, which is not installed.\n"
            f"Run `{install_command(FULL)}`, or leave out --trt for the ONNX file alone."
        )
    raise UserError(
        "Without a GPU, --trt needs TensorRT for RTX, which is not installed.\n"
        f"Run `{install_command(RTX)}`, export on the machine with the GPU, or leave out --trt for the ONNX file alone."
    )
