"""`plan`: which images to annotate next."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import mtdetr
from mtdetr.text import counted
from mtdetr_cli.options import AsJson, Device, command, show


def plan(
    budget: Annotated[int, Option(metavar="N", help="How many images to choose.")],
    pool: Annotated[
        str | None,
        Argument(
            metavar="POOL|IMAGES",
            help="A pool or, with no model yet, a folder, glob or list file of images. Default: the newest pool.",
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        Option(
            metavar="PATH",
            help="Labels, a folder or a list of images that are annotated already. Repeatable. The model's own images "
            "and reviewed ones are always left out.",
        ),
    ] = None,
    out: Annotated[str | None, Option(metavar="FILE", help="Also write the list of paths to this .txt file.")] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="For IMAGES: a backbone setting, such as backbone_weights=FILE."),
    ] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Choose the next images to annotate, and say why each."""
    from mtdetr.console import say
    from mtdetr.settings import parse_assignments

    settings = parse_assignments(assignments or [])
    picks = mtdetr.plan(pool, budget=budget, exclude=exclude or (), out=out, device=device, settings=settings)
    lines = [
        f"{pick.path}  {pick.reason}" + ("" if pick.boxes is None else f"; about {counted(pick.boxes, 'box', 'boxes')}")
        for pick in picks
    ]
    if lines or as_json:
        show(as_json, {"images": [asdict(pick) for pick in picks], "pool": picks.pool, "list": picks.file}, *lines)
    if picks and not as_json:  # On stderr, so that stdout has one line for each image.
        first_batch = picks[0].boxes is None
        total = counted(sum(pick.boxes or 0 for pick in picks), "box", "boxes")
        boxes = "" if first_batch else f", with very roughly {total}"
        say(f"Chose {counted(len(picks), 'image')}{boxes}." + (f" The list is {picks.file}" if picks.file else ""))
        say(f"Next: {command('review', picks.pool)}" + (" --classes NAME,NAME" if first_batch else ""))
