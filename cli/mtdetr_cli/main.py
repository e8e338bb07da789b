"""The entry point. Nothing here imports torch, so that --help is quick."""

import atexit
import gc
import signal
import sys
from collections.abc import Sequence
from textwrap import shorten
from typing import Annotated

import typer

from mtdetr.errors import UserError
from mtdetr.text import printable_lines
from mtdetr_cli import checking, demo, deployment, planning, pools, reviewing, training

USER_MISTAKE, INTERRUPTED = 2, 130

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command()(demo.demo)
app.command()(checking.check)
app.command()(training.train)
app.command("eval")(training.evaluate)
app.command()(deployment.export)
app.command()(pools.pseudolabel)
app.command()(planning.plan)
app.command()(reviewing.review)
app.command()(reviewing.labels)
app.command()(reviewing.send)
app.command()(reviewing.receive)
app.command()(deployment.serve)
app.command()(deployment.doctor)


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Object detection from few labelled images and many unlabelled ones. Start with `mtdetr demo`."""
    if version:
        from importlib import metadata

        typer.echo(f"mtdetr {metadata.version('mtdetr')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    # A scheduler's SIGTERM gets the same care as Ctrl-C: what is done so far is saved.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    atexit.register(gc.freeze)  # Or Python spends a second searching torch for garbage on its way out.
    try:
        return typer.main.get_command(app).main(arguments, "mtdetr", standalone_mode=False) or 0
    except typer.TyperException as error:
        message = _misuse(error)
    except UserError as error:
        message = str(error)
    except OSError as error:  # a full disk, a missing permission
        message = f"{error.strerror}: {error.filename}" if error.filename else str(error)
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    print(f"Error: {printable_lines(message)}", file=sys.stderr)
    return USER_MISTAKE


def _misuse(error: typer.TyperException) -> str:
    problem = error.format_message()
    context = getattr(error, "ctx", None)
    command = context.command_path if context else "mtdetr"
    advice = f"See `{command} --help`."
    if problem.startswith("Got unexpected extra"):
        # The shell makes thousands of arguments of images/*.jpg.
        problem = f"{shorten(problem, 120, placeholder=' ...)')}."
        takes_no_path = command in ("mtdetr export", "mtdetr serve")
        fix = "A model goes after --model." if takes_no_path else "Put quotes around a glob or a path with spaces."
        advice = f"{fix} {advice}"
    return f"{problem}\n{advice}"
