"""`pseudolabel`: the command that makes a pool."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import mtdetr
from mtdetr.text import counted
from mtdetr_cli.options import AsJson, ModelName, RuntimeName, command, show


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
    batch_size: Annotated[int | None, Option(metavar="N", help="Images at once. Default: by device and size.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a model on images, and store all its boxes and scores as a pool of Parquet files.

    The same command again resumes, and picks up new and changed images.
    """
    from mtdetr.console import say

    try:
        done = mtdetr.pseudolabel(
            images, model, out, keep=keep, runtime=runtime, device=device, batch_size=batch_size, ray=ray
        )
    except KeyboardInterrupt:
        say("Stopped. The same command continues with the images that are left.")
        raise
    speed = f", {done.images_per_second:.1f} a second ({done.runtime} on {done.device})" if done.labelled else ""
    show(
        as_json,
        asdict(done) | {"pool": done.pool},
        f"Labelled {counted(done.labelled, 'image')} into {done.pool}{speed}.",
        f"{counted(done.unchanged, 'was', 'were')} there already." if done.unchanged else None,
        f"{done.failed:,} failed; {done.failures_file} says why." if done.failed else None,
        f"Next: {command('plan', out, '--budget', 20)}" if done.labelled or done.unchanged else None,
    )
