"""`mtdetr.send` and `mtdetr.receive`: the plan goes to CVAT or Label Studio, and what is finished there comes back."""

import hashlib
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from mtdetr.console import say
from mtdetr.data.formats.fiftyone_samples import LABELS, REVIEWED, boxes_in, declared_classes
from mtdetr.database import Document, connected
from mtdetr.errors import UserError
from mtdetr.pool.store import PoolSource, open_filled_pool
from mtdetr.review.documents import SENT
from mtdetr.review.lookup import datasets_of
from mtdetr.review.previews import fetch_preview
from mtdetr.review.tools import TOOLS
from mtdetr.text import counted

if TYPE_CHECKING:
    import fiftyone as fo


@dataclass(frozen=True)
class Sent:
    images: int
    url: str
    """Of the task or the project."""
    key: str
    """Of FiftyOne's annotation run."""


@dataclass(frozen=True)
class Received:
    images: int
    """That this call brought home."""
    waiting: int
    conflicts: list[str]
    """Images that were edited in FiftyOne too, and keep those boxes."""


def _ticket(key: str, sample: Document) -> str:
    boxes = sorted((box.get("label") or "", box.get("bounding_box")) for box in boxes_in(sample, LABELS))
    return f"{key} {hashlib.sha256(repr(boxes).encode()).hexdigest()[:16]}"


def send(pool: PoolSource | None = None, *, to: str, url: str) -> Sent:
    """Uploads the planned images that are neither reviewed nor sent, with their boxes. `to` is cvat or labelstudio."""
    if to not in TOOLS:
        raise UserError(f"There is no tool {to!r}. Choose from {', '.join(TOOLS)}.")
    if not re.fullmatch(r"https?://[^\s/?#@\[\]]+(/[^\s?#]*)?|https?://\[[\da-fA-F:]+\](:\d+)?/?", url):
        raise UserError(
            "--url must be the server's own address, such as http://localhost:8080, with no password in it."
        )
    tool, url, opened = TOOLS[to], url.rstrip("/"), open_filled_pool(pool)
    with connected():
        from mtdetr.review.preparing import prepare, taking_turns

        tool.check_credentials()
        dataset, _ = prepare(opened)
        with taking_turns():
            collection = dataset._sample_collection
            query = {"plan_rank": {"$gt": 0}, "tags": {"$nin": [REVIEWED, SENT]}}
            samples = list(collection.find(query).sort("plan_rank"))
            if not samples:
                raise UserError("No planned image is left that is neither reviewed nor sent. Run `mtdetr plan`.")
            if not (classes := list(declared_classes(dataset, LABELS))):
                raise UserError("There are no classes to annotate. Name them once with `mtdetr review --classes`.")
            for sample in samples:
                fetch_preview(sample)
            say(f"Sending {counted(len(samples), 'image')} to {urlsplit(url).netloc}.")
            key = f"mtdetr_{datetime.now(UTC):%Y%m%d_%H%M%S_%f}"
            view = dataset.select([str(sample["_id"]) for sample in samples], ordered=True)
            try:
                with tool.talking_to(url):
                    results = view.annotate(
                        key, backend=to, url=url, label_field=LABELS, classes=classes, attributes=False, **tool.options
                    )
            except BaseException:
                if dataset.has_annotation_run(key):
                    dataset.delete_annotation_run(key)
                raise
            for sample in samples:
                update = {"$addToSet": {"tags": SENT}, "$set": {SENT: _ticket(key, sample)}}
                collection.update_one({"_id": sample["_id"]}, update)
    return Sent(len(samples), url + tool.page(results), key)


def receive(pool: PoolSource | None = None) -> Received:
    """Takes the boxes of the images that are finished where they were sent, and marks those reviewed."""
    opened = open_filled_pool(pool)
    with connected():
        from mtdetr.review.preparing import taking_turns

        with taking_turns():
            runs = [
                (dataset, key)
                for dataset in datasets_of(opened)
                for key in dataset.list_annotation_runs()
                if dataset._sample_collection.find_one(_sent_with(key) | {"tags": SENT}, ["_id"])
            ]
            if not runs:
                raise UserError(f"No image of {opened.path} is waiting for an annotator. `mtdetr send` sends the plan.")
            parts = [_receive(dataset, key) for dataset, key in runs]
    conflicts = [path for part in parts for path in part.conflicts]
    return Received(sum(part.images for part in parts), sum(part.waiting for part in parts), conflicts)


def _sent_with(key: str) -> Document:
    return {SENT: {"$regex": f"^{re.escape(key)} "}}


def _receive(dataset: "fo.Dataset", key: str) -> Received:
    """Not by `load_annotations`, which takes unfinished images too, and overwrites what was edited here since."""
    import fiftyone as fo

    # Unless it is told the address again, FiftyOne sends the credentials to its makers' default one.
    stored = dataset._doc.annotation_runs[key].config
    tool = TOOLS[stored["method"]]
    tool.check_credentials()
    with tool.talking_to(stored["url"]):
        results = dataset.load_annotation_results(key, cache=False, url=stored["url"])
        finished = tool.finished(results)
    collection, taken, waiting, conflicts = dataset._sample_collection, 0, 0, []
    for sample in list(collection.find(_sent_with(key) | {"tags": SENT})):
        if str(sample["_id"]) not in finished:
            waiting += 1
            continue
        size = sample["metadata"]["width"], sample["metadata"]["height"]
        boxes = [tool.upright(box, size) for box in finished[str(sample["_id"])]]
        fields = {LABELS: fo.Detections(detections=boxes).to_dict(), "last_modified_at": datetime.now(UTC)}
        fields["tags"] = [*(tag for tag in sample["tags"] if tag not in (SENT, REVIEWED)), REVIEWED]
        as_read = {"_id": sample["_id"], "last_modified_at": sample["last_modified_at"]}
        if sample[SENT] == _ticket(key, sample) and collection.update_one(as_read, {"$set": fields}).modified_count:
            taken += 1
        else:
            conflicts.append(sample["path"])
    dataset.reload()
    return Received(taken, waiting, conflicts)
