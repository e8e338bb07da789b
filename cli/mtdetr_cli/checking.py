"""`check`: what was read from a user's labels."""

from dataclasses import asdict

import mtdetr
from mtdetr_cli.options import AsJson, Data, show, table

MAX_SKIPPED_LINES = 50


def check(data: Data = None, as_json: AsJson = False) -> None:
    """Say what was read: format, splits, images, boxes per class, and what was skipped."""
    from mtdetr.settings import default_data, read_settings

    dataset = mtdetr.read_dataset(data or default_data(read_settings()))
    counts = {name: labels.box_counts(crowd=True) for name, labels in dataset.splits.items()}
    splits = {name: {"images": len(dataset.splits[name].examples), "boxes": sum(counts[name])} for name in counts}
    images, boxes = (sum(split[key] for split in splits.values()) for key in ("images", "boxes"))
    per_class = {name: row for name, *row in zip(dataset.classes, *counts.values(), strict=True)}
    crowd = boxes - sum(sum(labels.box_counts()) for labels in dataset.splits.values())
    skipped = dataset.skipped
    facts = {"format": dataset.format, "images": images, "boxes": boxes, "classes": dataset.classes, "splits": splits}
    facts |= {"boxes_per_class": {name: sum(row) for name, row in per_class.items()}}
    rows = [["images", *(split["images"] for split in splits.values())]]
    rows += [[f"{name} boxes", *row] for name, row in per_class.items()]
    show(
        as_json,
        facts | {"skipped": [asdict(item) for item in skipped]},
        f"{dataset.source}: {dataset.format.upper()} format, {images} images, {boxes} boxes, {len(per_class)} classes.",
        *table(["", *splits], rows),
        *[f"{crowd} boxes are marked crowd or ignore: training and AP leave them out."] * (crowd > 0),
        f"{len(skipped)} skipped:" if skipped else "Nothing was skipped.",
        *(f"  {item.path}: {item.reason}" for item in skipped[:MAX_SKIPPED_LINES]),
        *["  --json lists the rest."] * (len(skipped) > MAX_SKIPPED_LINES),
    )
