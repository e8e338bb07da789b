"""Copies people's work from other datasets: of images that were reviewed apart, have moved, or had other classes."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import fiftyone as fo

from mtdetr.console import say
from mtdetr.data.formats.fiftyone_schema import (
    INFO_KEY,
    IS_WORKED_ON,
    LABELS,
    RECHECK,
    REVIEWED,
    SENT,
    WORKED_ON,
    boxes_in,
    is_same_image,
)
from mtdetr.data.identity import has_digest
from mtdetr.database import Document, samples_of
from mtdetr.review.lookup import our_datasets, reviewed_classes, same_task, task_classes
from mtdetr.text import counted, printable


def _with_twins(dataset: fo.Dataset, work: list[Document]) -> Iterator[tuple[Document, Document, bool]]:
    """Each piece of work, this dataset's sample of its image, and whether the file is as it was for that work.

    An image is at the same path, or has moved with its name and its bytes.
    """
    by_path, moved = {each["path"]: each for each in work}, defaultdict(list)
    for each in work:
        if each.get("digest") and not Path(each["path"]).exists():
            moved[Path(each["path"]).name, each["metadata"]["size_bytes"]].append(each)
    sizes = list({size for _, size in moved})
    query = {"$or": [{"path": {"$in": list(by_path)}}, {"metadata.size_bytes": {"$in": sizes}, "path": {"$ne": None}}]}
    for ours in samples_of(dataset).find(query) if work else ():
        path = Path(ours["path"])
        if (theirs := by_path.get(ours["path"])) is None:
            namesakes = moved.get((path.name, ours["metadata"]["size_bytes"]), ())
            yield from ((each, ours, True) for each in namesakes if has_digest(path, each["digest"]))
        elif theirs["_dataset_id"] != ours["_dataset_id"] and theirs.get("carried_from") != dataset.name:
            yield theirs, ours, is_same_image(theirs, ours["stamp"])


def _carried(theirs: Document, ours: Document, added: set[str], dropped: set[str]) -> Document:
    """Nobody has looked for the `added` classes, so they start from the model's boxes, and a mark no longer holds."""

    def merged(their_field: str, our_field: str) -> Document:
        kept = [box for box in boxes_in(theirs, their_field) if box.get("label") not in dropped]
        found = [box for box in boxes_in(ours, our_field) if box.get("label") in added]
        return {"_cls": "Detections", "detections": kept + found}

    return {
        LABELS: merged(LABELS, LABELS),
        "proposed": merged("proposed" if theirs.get("proposed") else "predictions", "predictions"),
        "tags": [RECHECK if added and tag == REVIEWED else tag for tag in theirs.get("tags") or [] if tag != SENT],
        "last_modified_at": datetime.now(UTC),
    }


def _carry(other: fo.Dataset, dataset: fo.Dataset) -> None:
    classes, checked = task_classes(dataset), reviewed_classes(other)
    added, dropped = classes - checked, set() if same_task(other, classes) else checked - reviewed_classes(dataset)
    carried = away = 0
    # An image that has moved twice has two pieces of work, and the first that is copied stays.
    work = list(samples_of(other).find({"path": {"$ne": None}} | WORKED_ON).sort("last_modified_at", -1))
    for theirs, ours, same in list(_with_twins(dataset, work)):
        # What an annotator has yet to hand in arrives in the dataset that sent it, and a copy made now would hide it.
        # Nothing arrives for an image that has been marked there since.
        if SENT in (tags := theirs.get("tags") or ()) and REVIEWED not in tags:
            away += 1
            continue
        fields = {"image_changed": bool(theirs.get("image_changed")) or not same, "carried_from": other.name}
        # Once only, so that a mark that was taken off here doesn't come back.
        untouched = {"_id": ours["_id"], "carried_from": None, "$expr": {"$not": IS_WORKED_ON}}
        update = {"$set": _carried(theirs, ours, added, dropped) | fields}
        carried += samples_of(dataset).update_one(untouched, update).modified_count
    if carried:
        say(f"Carried over the work on {counted(carried, 'image')} from the dataset {other.name}.")
    if carried and added:
        names = printable(", ".join(sorted(added)))
        say(f"Nobody has looked for {names} there. Images that were reviewed have the tag {RECHECK}: mark them again.")
    if away:
        command = shlex.join(["mtdetr", "receive", other.info[INFO_KEY]["pool"]])
        say(f"{counted(away, 'image is', 'images are')} with an annotator, and not carried over.")
        say(f"Run `{command}`, or remove the tag {SENT} in the dataset {other.name}. Then review again.")


def carry_work(dataset: fo.Dataset) -> None:
    """Only to images that nobody has worked on here. The other dataset stays as it is."""
    classes = task_classes(dataset)
    related = [other for other in our_datasets() if task_classes(other) <= classes or task_classes(other) >= classes]
    for other in sorted(related, key=lambda other: not same_task(other, classes)):
        _carry(other, dataset)
