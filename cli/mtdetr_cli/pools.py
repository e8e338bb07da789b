"""`pseudolabel`: the command that makes a pool."""

import atexit
import gc
import shlex
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import mtdetr
from mtdetr_cli.options import AsJson, ModelName, RuntimeName, show


def pseudolabel(
    images: Annotated[str, Argument(metavar="IMAGES", help="A folder, a quoted glob or a list file; local or s3://.")],
    model: ModelName = None,
    out: Annotated[
        str | None, Option(metavar="POOL", help="The pool folder; local or s3://. Default: one under ./pools.")
    ] = None,
    keep: Annotated[int | None, Option(metavar="K", help="Store only the K likeliest queries of each image.")] = None,
    runtime: RuntimeName = None,
    device: Annotated[
        str | None, Option(metavar="cpu|cuda|cuda:N", help="One, or a list such as cuda:0,cuda:2. Default: every GPU.")
    ] = None,
    ray: Annotated[bool, Option("--ray", help="Run on the Ray cluster at RAY_ADDRESS, or else a local one.")] = False,
    batch_size: Annotated[int | None, Option(metavar="N", help="Default: by device and image size.")] = None,
    as_json: AsJson = False,
) -> None:
    """Soft-label images into a pool. The same command again resumes, and picks up new and changed images."""
    atexit.register(gc.freeze)  # Or Python spends a second searching torch for garbage on its way out.
    done = mtdetr.pseudolabel(
        images, model, out, keep=keep, runtime=runtime, device=device, batch_size=batch_size, ray=ray
    )
    show(
        as_json,
        asdict(done) | {"pool": done.pool},
        f"Labelled {done.labelled} images into {done.pool}"
        + (f", {done.images_per_second:.1f} a second ({done.runtime} on {done.device})." if done.labelled else "."),
        *[f"{done.unchanged} were there already."] * (done.unchanged > 0),
        *[f"{done.failed} failed; {done.failures_file} says why."] * (done.failed > 0),
        "Next: mtdetr review" + ("" if out is None else f" {shlex.quote(str(done.pool))}"),
    )
