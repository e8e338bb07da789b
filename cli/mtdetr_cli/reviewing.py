"""`review`, `labels`, `send` and `receive`: the commands that take a pool to people, and bring their work home."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

import mtdetr
from mtdetr.text import counted
from mtdetr_cli.options import AsJson, Pool, command, show


def review(
    pool: Pool = None,
    classes: Annotated[
        str, Option(metavar="NAME,NAME", help="Classes to offer beside the model's.", show_default=False)
    ] = "",
    port: Annotated[int, Option(metavar="N", help="The App's port on 127.0.0.1; 0 takes any free one.")] = 5151,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the address.")] = False,
    as_json: AsJson = False,
) -> None:
    """Open a pool in FiftyOne, to correct its boxes and mark images reviewed."""
    from mtdetr.review.app import review

    names = [name for name in map(str.strip, classes.split(",")) if name]
    running = review(pool, classes=names, port=port, open_browser=not no_browser, wait=False)
    show(
        as_json,
        {"url": running.url, "pool": running.pool, "dataset": running.dataset, "images": running.images},
        f"{counted(running.images, 'image is', 'images are')} open at {running.url}",
        "Edits are saved as you make them. Use Mark reviewed on each finished image. Ctrl-C stops the App.",
        f"Next: {_export_command(pool)}",
    )
    running.wait()


def _export_command(pool: str | None) -> str:
    return command("labels", pool, "--reviewed", "--out", "reviewed")


def labels(
    out: Annotated[str, Option(metavar="DIR", help="A new folder, or one that this command wrote.")],
    pool: Pool = None,
    format: Annotated[str, Option(metavar="coco|yolo|voc", help="The format to write.")] = "coco",
    reviewed: Annotated[bool, Option("--reviewed", help="Write what people confirmed, not the predictions.")] = False,
    threshold: Annotated[
        float | None, Option(metavar="SCORE", help="The least score of a prediction. Default: the model's own.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write label files: thresholded predictions, or with --reviewed what people confirmed."""
    done = mtdetr.labels(pool, out=out, format=format, reviewed=reviewed, threshold=threshold)
    facts = asdict(done) | {"skipped": [{"path": item.path, "reason": item.reason} for item in done.skipped]}
    wrote = f"{counted(done.images, 'image')} and {counted(done.boxes, 'box', 'boxes')}"
    lines = [f"Wrote {wrote} to {done.path}, as {done.format.upper()}."]
    if done.corrections:
        lines += [f"{done.corrections}.", f"Next: {_training_command(pool, done.path)}"]
    show(as_json, facts, *lines)


def _training_command(pool: str | None, reviewed: Path) -> str:
    """With the reviewed labels after those of the run that made the pool, and that run's other images."""
    from mtdetr.locations import from_here
    from mtdetr.pool.history import run_of
    from mtdetr.pool.store import newest_pool, open_pool
    from mtdetr.settings import label_sources, read_settings

    run = run_of(open_pool(pool or newest_pool()))
    try:
        settings = read_settings(run.config if run else None)
        earlier = [source for source in label_sources(settings) if Path(source).resolve() != reviewed.resolve()]
    except mtdetr.UserError:  # These are the first labels.
        return command("train", reviewed)
    words = [*earlier, str(reviewed)]
    if run:
        words += [word for images in settings["unlabeled"] for word in ("--unlabeled", images)]
        words += ["--val", settings["val"]] if settings["val"] else []
    return command("train", *map(from_here, words))


def send(
    to: Annotated[str, Option(metavar="cvat|labelstudio", help="The annotation tool.")],
    url: Annotated[str, Option("--url", metavar="URL", help="Its address. There is no default.")],
    pool: Pool = None,
    as_json: AsJson = False,
) -> None:
    """Upload the planned images and their boxes to CVAT or Label Studio."""
    done = mtdetr.send(pool, to=to, url=url)
    show(
        as_json,
        asdict(done),
        f"Sent {counted(done.images, 'image')} to {done.url}",
        f"Next, once they are done: {command('receive', pool)}",
    )


def receive(pool: Pool = None, as_json: AsJson = False) -> None:
    """Fetch what is finished in CVAT or Label Studio, and mark it reviewed."""
    done = mtdetr.receive(pool)
    show(
        as_json,
        asdict(done),
        f"Received {counted(done.images, 'image')}; {done.waiting:,} not finished yet.",
        *(f"{path} was edited or marked in FiftyOne too, and keeps those boxes." for path in done.conflicts),
        f"Next: {_export_command(pool)}" if done.images else None,
    )
