"""A pool's latest plan, which is kept in its folder: as a plain list for people, and with its reasons for `review`."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from mtdetr.console import say
from mtdetr.files import write_bytes
from mtdetr.locations import Location
from mtdetr.pool.store import Pool
from mtdetr.stored import parse_stored
from mtdetr.text import printable

FORMAT_VERSION = 1
PLAN_NAME, LIST_NAME = "_plan.json", "_plan.txt"
UNFIT = re.compile("[\r\n\ud800-\udfff]")


@dataclass(frozen=True)
class Pick:
    path: str
    reason: str
    boxes: int | None = None
    """How many the image is likely to need. None before there is a model."""


def write_whole(file: Location, content: bytes) -> None:
    """Without the pool's lock, so that one can plan while more images are being labelled."""
    if isinstance(file, Path):
        write_bytes(file, content)
    else:
        file.write_bytes(content)


def fit_for_a_list(paths: Iterable[str]) -> list[str]:
    fit = []
    for path in paths:
        if UNFIT.search(path):
            say(f"No list can hold {printable(path)}, whose name has a line break or is not UTF-8. Rename it.")
        else:
            fit.append(path)
    return fit


def write_list(picks: list[Pick], file: Location) -> None:
    write_whole(file, "".join(f"{path}\n" for path in fit_for_a_list(pick.path for pick in picks)).encode())


def store_plan(pool: Pool, picks: list[Pick]) -> bool:
    """Returns whether it could: the right to read a pool is enough to plan from it."""
    content = {"format_version": FORMAT_VERSION, "images": [asdict(pick) for pick in picks]}
    try:
        write_whole(pool.path / PLAN_NAME, f"{json.dumps(content, indent=2)}\n".encode())
        write_list(picks, pool.path / LIST_NAME)
    except OSError as error:
        say(f"Can't keep the plan in {pool.path}: {error.strerror}. `mtdetr review` won't show it.")
        return False
    return True


def latest_plan(pool: Pool) -> list[Pick]:
    """Best first; empty if there has been none."""
    path = pool.path / PLAN_NAME
    if not path.exists():
        return []
    return parse_stored(path.read_bytes(), _picks, FORMAT_VERSION, path, "Run `mtdetr plan` again.")


def _picks(fields: dict[str, object]) -> list[Pick]:
    return TypeAdapter(list[Pick]).validate_python(fields["images"])
