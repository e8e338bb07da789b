"""Copies people's work from other datasets: of a pool's images that were reviewed apart, or before they were moved."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import fiftyone as fo

from mtdetr.console import say
from mtdetr.data.formats.fiftyone_samples import INFO_KEY
from mtdetr.database import Document
from mtdetr.review.documents import IS_WORKED_ON, SENT, WORKED_ON
from mtdetr.review.lookup import our_datasets, same_task
from mtdetr.text import counted

NO_BOXES = {"_cls": "Detections", "detections": []}


def _with_namesakes(dataset: fo.Dataset, work: list[Document]) -> Iterator[tuple[Document, Document]]:
    """Each piece of work with the sample of the same image: at the same path, or moved with its name and its bytes."""
    moved = {
        (each["digest"], Path(each["path"]).name): each
        for each in work
        if each.get("digest") and not Path(each["path"]).exists()
    }
    by_path = {each["path"]: each for each in work}
    query = {"$or": [{"path": {"$in": list(by_path)}}, {"digest": {"$in": [digest for digest, _ in moved]}}]}
    for sample in dataset._sample_collection.find(query, ["path", "stamp", "digest"]) if work else ():
        theirs = by_path.get(sample["path"]) or moved.get((sample.get("digest"), Path(sample["path"]).name))
        if theirs and (theirs["_dataset_id"], theirs["_id"]) != (dataset._doc.id, sample["_id"]):
            yield theirs, sample


def carry_work(dataset: fo.Dataset) -> None:
    """Only to images that nobody has worked on here. The other dataset stays as it is."""
    for other in our_datasets():
        if not same_task(other, dataset.info[INFO_KEY]["classes"]):
            continue
        carried = 0
        # What an annotator has yet to hand in arrives in the dataset that sent it, and a copy made now would hide it.
        work = list(other._sample_collection.find({"path": {"$ne": None}, "tags": {"$ne": SENT}} | WORKED_ON))
        for theirs, ours in list(_with_namesakes(dataset, work)):
            same = theirs["stamp"] == ours["stamp"] or (ours.get("digest") or "unknown") == theirs.get("digest")
            fields = {
                "labels": theirs.get("labels") or NO_BOXES,
                "proposed": theirs.get("proposed") or theirs.get("predictions") or NO_BOXES,
                "tags": theirs.get("tags") or [],
                "image_changed": bool(theirs.get("image_changed")) or not same,
                "last_modified_at": datetime.now(UTC),
            }
            # Once only, so that a mark that was taken off here doesn't come back.
            untouched = {"_id": ours["_id"], "carried_from": None, "$expr": {"$not": IS_WORKED_ON}}
            update = {"$set": fields | {"carried_from": other.name}}
            carried += dataset._sample_collection.update_one(untouched, update).modified_count
        if carried:
            say(f"Carried over the work on {counted(carried, 'image')} from the dataset {other.name}.")
