"""`check`: what was read from a user's labels."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import mtdetr
from mtdetr.errors import UserError
from mtdetr.text import counted, printable
from mtdetr_cli.options import AsJson, Data, show, table

if TYPE_CHECKING:
    from mtdetr.data.dataset import Dataset
    from mtdetr.data.labels import Skipped

MAX_SKIPPED_LINES = 50
SHEET = "runs/check.jpg"


def check(
    data: Data = None,
    sheet: Annotated[
        str | None, Option(metavar="FILE", help=f"Where to draw the contact sheet: .jpg or .png. Default: {SHEET}.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Read labels, and say what was found and what was skipped.

    It gives the format, the splits and the boxes of each class, and draws some of the images with their boxes.
    """
    from mtdetr.data.labels import first_few, tally
    from mtdetr.settings import default_data, read_settings

    if sheet is not None and Path(sheet).suffix.lower() not in (".jpg", ".jpeg", ".png"):
        raise UserError(f"--sheet is {sheet}. Name a file that ends in .jpg or .png.")
    dataset = mtdetr.read_dataset(data or default_data(read_settings()))
    skipped = dataset.skipped
    drawn = _draw(dataset, sheet, skipped)
    counts = {name: labels.box_counts(crowd=True) for name, labels in dataset.splits.items()}
    splits = {name: {"images": len(dataset.splits[name].examples), "boxes": sum(counts[name])} for name in counts}
    images, boxes = (sum(split[key] for split in splits.values()) for key in ("images", "boxes"))
    per_class = {name: row for name, *row in zip(dataset.classes, *counts.values(), strict=True)}
    ignored = boxes - sum(sum(labels.box_counts()) for labels in dataset.splits.values())
    ids = next(iter(dataset.splits.values())).category_ids
    facts = {
        "format": dataset.format,
        "images": images,
        "boxes": boxes,
        "ignored_boxes": ignored,
        "classes": dataset.classes,
        "category_ids": ids,
        "splits": splits,
        "boxes_per_class": {name: sum(row) for name, row in per_class.items()},
        "skipped": [{"path": item.path, "reason": item.reason} for item in skipped],
        "notes": [{"text": note.text, "paths": note.paths} for note in dataset.notes],
        "sheet": drawn,
    }
    rows = [["images", "", *(split["images"] for split in splits.values())]]
    rows += [[f"{printable(name)} boxes", id_, *row] for id_, (name, row) in zip(ids, per_class.items(), strict=True)]
    totals = counted(images, "image"), counted(boxes, "box", "boxes"), counted(len(ids), "class", "classes")
    shown = first_few(skipped, MAX_SKIPPED_LINES)
    show(
        as_json,
        facts,
        f"{dataset.source}: {dataset.format.upper()} format, {', '.join(totals)}.",
        *table(["", "id", *splits], rows),
        f"Training and AP leave out the {counted(ignored, 'box', 'boxes')} marked crowd, ignore or difficult."
        if ignored
        else None,
        *map(str, dataset.notes),
        f"Skipped: {tally(skipped)}." if skipped else "Nothing was skipped.",
        *(f"  {item.path}: {item.reason}" for item in shown),
        "  --json lists the rest." if len(shown) < len(skipped) else None,
        f"Contact sheet: {drawn}" if drawn else None,
    )


def _draw(dataset: "Dataset", named: str | None, skipped: list["Skipped"]) -> Path | None:
    from mtdetr.console import say
    from mtdetr.data.listing import absolute
    from mtdetr.data.sheet import write_sheet

    file = Path(named or SHEET).expanduser()
    if file.exists() and any(absolute(file) in labels.paths() for labels in dataset.splits.values()):
        raise UserError(f"{file} is one of the labelled images. Name another file for --sheet.")
    try:
        return file if write_sheet(dataset, file, skipped) else None
    except OSError as error:
        if named is not None:
            raise
        # Labels are often checked in a folder that can only be read.
        say(f"There is no contact sheet, since {file} can't be written ({error.strerror}). Name a file with --sheet.")
        return None
