"""Arguments that several commands share, and how a command prints its result."""

import json
import shlex
from typing import Annotated, Any

import typer
from typer import Argument, Option

from mtdetr.text import printable

Data = Annotated[
    str | None, Argument(metavar="DATA", help="A label file or a folder. Default: `data` in ./mtdetr.yaml, or ./data.")
]
Pool = Annotated[
    str | None, Argument(metavar="POOL", help="A folder that `pseudolabel` wrote. Default: the newest one.")
]
ModelName = Annotated[
    str | None,
    Option(
        "--model",
        metavar="MODEL",
        help="A run folder, a model file, an .onnx or .engine, a server's http:// address, or a transformers folder "
        "or hub name. Default: the newest run.",
    ),
]
Device = Annotated[str | None, Option(metavar="cpu|cuda|cuda:N", help="Default: a GPU if there is one.")]
RuntimeName = Annotated[
    str | None,
    Option("--runtime", metavar="torch|onnx|tensorrt", help="Default: the fastest that is verified and runs here."),
]
Assignments = Annotated[
    list[str] | None,
    Option(
        "--set", metavar="KEY=VALUE", help="Any setting of docs/configuration.md, such as image.size=336. Repeatable."
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object on stdout, and nothing else.")]


def show(as_json: bool, facts: dict[str, Any], *lines: str | None) -> None:
    typer.echo(json.dumps(facts, default=str) if as_json else "\n".join(map(printable, filter(None, lines))))


def command(*words: object) -> str:
    """A command line for the user to paste. None stands for no word."""
    return shlex.join(["mtdetr", *(str(word) for word in words if word is not None)])


def table(header: list[str], rows: list[list[Any]]) -> list[str]:
    """The first column is aligned left, the others right."""
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells]


def percent(ap: float | None) -> str:
    return "-" if ap is None else f"{ap:.1f}"
