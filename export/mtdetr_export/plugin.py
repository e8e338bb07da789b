"""Deformable attention as an ahead-of-time TensorRT plugin, made from the CUDA source that training uses.

The engine holds the kernel, so it runs with no Python and no plugin library. `tensorrt.plugin` reads the annotations
below at run time: they must stay real classes, not strings.
"""

from functools import cache
from types import ModuleType
from typing import Any

import onnx
import torch

from mtdetr.config import ModelConfig
from mtdetr.devices import PRECISIONS
from mtdetr.ops import cuda, cuda_kernels
from mtdetr.ops.arguments import Variant
from mtdetr.runtimes.tensorrt_library import import_plugins
from mtdetr_export import attention

NAMESPACE = "mtdetr"


def attention_variant(model: ModelConfig, precision: str) -> Variant:
    return Variant(PRECISIONS[precision], model.heads, model.width // model.heads, model.levels, model.points)


def plugin_name(variant: Variant) -> str:
    """Each variant is a plugin of its own. An engine keeps no attributes, so all of these are built into the kernel."""
    return f"{attention.NAME}_fp{torch.finfo(variant.dtype).bits}_" + "x".join(map(str, variant[1:]))


def with_plugin_nodes(graph: onnx.ModelProto, variant: Variant) -> onnx.ModelProto:
    """A copy whose attention nodes name the plugin. It lacks their function, which the parser would fall back on."""
    model = onnx.ModelProto()
    model.CopyFrom(graph)
    del model.functions[:], model.graph.node[:]
    for node in graph.graph.node:
        if node.domain != attention.DOMAIN:
            model.graph.node.append(node)
            continue
        *tensors, shapes = node.input
        narrow = f"{node.name}.shapes"
        model.graph.node.append(onnx.helper.make_node("Cast", [shapes], [narrow], narrow, to=onnx.TensorProto.INT32))
        model.graph.node.append(
            onnx.helper.make_node(
                plugin_name(variant),
                [*tensors, narrow],
                node.output,
                node.name,
                domain=node.domain,
                plugin_namespace=NAMESPACE,
                aot=1,
            )
        )
    return model


@cache  # a name can be registered only once in a process
def register(tensorrt: ModuleType, variant: Variant) -> None:
    plugins: Any = import_plugins(tensorrt)
    identifier = f"{NAMESPACE}::{plugin_name(variant)}"
    # Compiled here, because TensorRT only prints what its callbacks raise.
    ptx = cuda.import_nvrtc().ptx(cuda_kernels.source(variant, plugin=True), cuda.OLDEST_ARCHITECTURE)

    @plugins.register(identifier)
    def describe(
        value: plugins.TensorDesc,
        offsets: plugins.TensorDesc,
        logits: plugins.TensorDesc,
        references: plugins.TensorDesc,
        shapes: plugins.TensorDesc,
    ) -> plugins.TensorDesc:
        batch, queries = offsets.shape_expr[0], offsets.shape_expr[1]
        return plugins.from_shape_expr((batch, queries, variant.heads * variant.channels), dtype=value.dtype)

    @plugins.aot_impl(identifier)
    def launch(
        value: plugins.TensorDesc,
        offsets: plugins.TensorDesc,
        logits: plugins.TensorDesc,
        references: plugins.TensorDesc,
        shapes: plugins.TensorDesc,
        outputs: tuple[plugins.TensorDesc],
        tactic: int,
    ) -> tuple[str, bytes, plugins.KernelLaunchParams, plugins.SymExprs]:
        batch, queries, tokens = offsets.shape_expr[0], offsets.shape_expr[1], value.shape_expr[1]
        geometry = plugins.KernelLaunchParams(
            grid_x=cuda_kernels.blocks_for(batch, queries, variant.heads), block_x=cuda_kernels.THREADS
        )
        scalars = plugins.SymIntExprs.from_tuple([plugins.SymInt32(tokens), plugins.SymInt32(queries)])
        return cuda_kernels.PLUGIN_KERNEL, ptx, geometry, scalars
