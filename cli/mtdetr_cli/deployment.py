"""`export`: the commands that put a model to work elsewhere."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

import mtdetr
import mtdetr_export
from mtdetr_cli.options import AsJson, ModelName, show


def export(
    model: ModelName = None,
    out: Annotated[str | None, Option(metavar="FILE", help="Default: exports/teacher.onnx in the run.")] = None,
    images: Annotated[str | None, Option(metavar="IMAGES", help="Verify on these. Default: the run's samples.")] = None,
    trt: Annotated[bool, Option("--trt", hidden=True)] = False,
    as_json: AsJson = False,
) -> None:
    """Write the teacher as ONNX, verify it against torch, and print its path."""
    if trt:
        raise mtdetr.UserError("This version builds no TensorRT engines. Leave out --trt to write the ONNX file.")
    exported = mtdetr_export.export(model, out=out, images=images)
    show(as_json, asdict(exported), str(exported.path))
