"""Asks a registered plugin what TensorRT's builder asks it, in the same order, through the real `tensorrt.plugin`.

That package, its native classes and the plugin registry are NVIDIA's own. Only the builder makes shape
expressions, so `Expression` stands in for them: it records arithmetic, and evaluates it for given sizes.
"""

import ctypes
import importlib
import operator
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mtdetr.runtimes.tensorrt_library import import_plugins

BUILDER_ENTRIES = [f"create{name}_INTERNAL" for name in ("InferBuilder", "NvOnnxParser", "NvOnnxParserRefitter")]
BUILDER_ENTRIES += ["getBuilderPluginRegistry", "getNvOnnxParserVersion", "initLibNvInferPlugins"]
OPERATIONS = {"SUM": operator.add, "SUB": operator.sub, "PROD": operator.mul, "FLOOR_DIV": operator.floordiv}


class Expression:
    def __init__(self, evaluate):
        self.evaluate = evaluate


class Expressions:
    def constant(self, value):
        return Expression(lambda tensors: value)

    def operation(self, kind, left, right):
        return Expression(lambda tensors: OPERATIONS[kind.name](left.evaluate(tensors), right.evaluate(tensors)))


class Scalars(dict):
    nbSymExprs = 0


@cache
def tensorrt_bindings():
    """With no TensorRT installed, they load against its lean runtime, and empty functions for the builder's entries."""
    if not find_spec("tensorrt_bindings"):
        pytest.skip("needs TensorRT's bindings")
    if find_spec("tensorrt_libs"):
        return importlib.import_module("tensorrt_bindings")
    if not find_spec("tensorrt_lean_libs") or not shutil.which("g++"):
        pytest.skip("needs TensorRT, or its lean runtime and g++")
    (lean,) = Path(find_spec("tensorrt_lean_libs").origin).parent.glob("libnvinfer_lean.so.*")
    source = "".join(f'extern "C" void* {name}() {{ return nullptr; }}' for name in BUILDER_ENTRIES)
    with tempfile.TemporaryDirectory() as folder:
        for name in (f"lib{library}.so{lean.suffix}" for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser")):
            linking = [f"-Wl,-soname,{name},--no-as-needed,-rpath,{lean.parent}", lean]
            command = ["g++", "-shared", "-fPIC", *linking, "-o", name, "-x", "c++", "-"]
            subprocess.run(command, input=source, text=True, cwd=folder, check=True)
            ctypes.CDLL(str(Path(folder, name)))
        return importlib.import_module("tensorrt_bindings")


def without_a_builder(patch):
    api = tensorrt_bindings()
    with pytest.MonkeyPatch.context() as importing:
        importing.setitem(sys.modules, "tensorrt", api)
        tensors = import_plugins(api)._tensor
    patch.setattr(tensors.trt, "IDimensionExpr", Expression)
    patch.setattr(tensors.trt, "DimsExprs", lambda length: [None] * length)
    patch.setattr(tensors.SymExprImpl, "expr", None, raising=False)
    return api


class BuiltPlugin:
    """Made from an ONNX node as the parser does it. It knows its inputs' types and ranks, but none of their sizes."""

    def __init__(self, api, node, tensors):
        attributes = {attribute.name: attribute for attribute in node.attribute}
        namespace = attributes["plugin_namespace"].s.decode()
        request = getattr(api.QuickPluginCreationRequest, "STRICT_AOT" if attributes["aot"].i else "STRICT_JIT")
        creator = api.get_plugin_registry().get_creator(node.op_type, "1", namespace)
        fields = api.PluginFieldCollection([])
        plugin = creator.create_plugin(node.op_type, namespace, fields, api.TensorRTPhase.BUILD, request).clone()

        kinds = {torch.float32: api.float32, torch.float16: api.float16, torch.int32: api.int32}
        types = [kinds[tensor.dtype] for tensor in tensors]
        (output_type,) = plugin.get_output_data_types(types, [tensor.dim() for tensor in tensors])
        self.dtype = next(dtype for dtype, kind in kinds.items() if kind == output_type)
        sizes = [
            [Expression(lambda given, i=index, a=axis: given[i].shape[a]) for axis in range(tensor.dim())]
            for index, tensor in enumerate(tensors)
        ]
        (self._shape,) = plugin.get_output_shapes(sizes, [], Expressions())

        described = []
        for kind, dimensions in zip([*types, output_type], [*sizes, self._shape], strict=True):
            described.append(description := api.DynamicPluginTensorDesc())
            description.desc.type, description.desc.format = kind, api.TensorFormat.LINEAR
            description.desc.dims = api.Dims([-1] * len(dimensions))
        offered = plugin.get_supported_format_combinations(described, len(tensors))
        assert [(each.type, each.format) for each in offered] == [(d.desc.type, d.desc.format) for d in described]
        plugin.configure_plugin(described[:-1], described[-1:])
        assert plugin.get_valid_tactics() == []
        plugin.set_tactic(0)
        self._geometry, self._scalars = SimpleNamespace(), Scalars()
        plugin.get_launch_params(sizes, described, len(tensors), self._geometry, self._scalars, Expressions())
        self.kernel, self.ptx = plugin.get_kernel(offered[:-1], offered[-1:])

    def run(self, launch, tensors):
        """Arguments go in the order that `tensorrt.plugin.aot_impl` documents: inputs, scalars, outputs."""
        shape = [size.evaluate(tensors) for size in self._shape]
        output = tensors[0].new_full(shape, torch.nan, dtype=self.dtype)
        geometry = {name: size.expr.evaluate(tensors) for name, size in vars(self._geometry).items()}
        blocks, threads = geometry.pop("grid_x"), geometry.pop("block_x")
        assert geometry == {"grid_y": 1, "grid_z": 1, "block_y": 1, "block_z": 1, "shared_mem": 0}
        scalars = [self._scalars[index].expr.evaluate(tensors) for index in range(self._scalars.nbSymExprs)]
        launch(self.kernel, blocks, threads, [*tensors, *scalars, output])
        return output
