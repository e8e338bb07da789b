"""`review` and `labels`: the commands that take a pool to people, and bring their corrections home."""

from typing import Annotated

from typer import Option

from mtdetr_cli.options import AsJson, Pool, show


def review(
    pool: Pool = None,
    port: Annotated[int, Option(metavar="N", help="The App's port on 127.0.0.1; 0 takes any free one.")] = 5151,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the address.")] = False,
    as_json: AsJson = False,
) -> None:
    """Open a pool in FiftyOne."""
    from mtdetr.review.app import review

    running = review(pool, port=port, open_browser=not no_browser, wait=False)
    show(
        as_json,
        {"url": running.url, "pool": running.pool, "dataset": running.dataset, "images": running.images},
        f"{running.images} images are open at {running.url}",
        "Edits are saved as you make them. Ctrl-C stops the App.",
    )
    running.wait()
