"""Much of the TensorRT code can't run without a GPU. At least every name that it uses must exist."""

import ast
import inspect
import operator

import pytest

from mtdetr.runtimes import tensorrt_library, tensorrt_runtime
from mtdetr_export import engine
from tests.export.plugin_driver import tensorrt_bindings

CLASSES = {
    "builder": "Builder",
    "config": "IBuilderConfig",
    "context": "IExecutionContext",
    "images": "ITensor",
    "layer": "ILayer",
    "network": "INetworkDefinition",
    "parser": "OnnxParser",
    "profile": "IOptimizationProfile",
    "self._engine": "ICudaEngine",
    "self._runtime": "Runtime",
}


def names_used(module):
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.Attribute):
            text, owner = ast.unparse(node), ast.unparse(node.value)
            if owner in CLASSES and (owner != "images" or module is engine):
                yield f"{CLASSES[owner]}.{node.attr}"
            elif "api." in text and "(" not in text:
                yield text.partition("api.")[2]


@pytest.mark.parametrize("kind", ["full", "rtx"])
def test_every_name_is_in_the_real_bindings(kind):
    api = tensorrt_bindings() if kind == "full" else pytest.importorskip("tensorrt_rtx_bindings")
    names = {name for module in (engine, tensorrt_library, tensorrt_runtime) for name in names_used(module)}
    assert {name.partition(".")[0] for name in names} > {*CLASSES.values(), "BuilderFlag", "LayerType"}
    operator.attrgetter(*names)(api)
