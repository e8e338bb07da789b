"""`mtdetr.send` and `mtdetr.receive`: the plan goes to CVAT or Label Studio, and what is finished there comes back."""

import hashlib
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from mtdetr.console import say
from mtdetr.data.formats.fiftyone_schema import LABELS, RECHECK, REVIEWED, SENT, boxes_in, declared_classes
from mtdetr.database import Document, connected, samples_of
from mtdetr.errors import UserError
from mtdetr.pool.store import PoolSource, open_filled_pool
from mtdetr.review.lookup import datasets_of
from mtdetr.review.previews import fetch_preview
from mtdetr.review.tools import TOOLS, Tool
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
    """Images that were edited or marked in FiftyOne too, and keep those boxes."""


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
            _take_back_unsent(dataset)
            query = {"plan_rank": {"$gt": 0}, "tags": {"$nin": [REVIEWED, SENT]}}
            samples = list(samples_of(dataset).find(query).sort("plan_rank"))
            if not samples:
                raise UserError("No planned image is left that is neither reviewed nor sent. Run `mtdetr plan`.")
            samples = _first_upload(samples, tool)
            key = f"mtdetr_{datetime.now(UTC):%Y%m%d_%H%M%S_%f}"
            results = _upload(dataset, samples, key, tool, url)
    return Sent(len(samples), url + tool.page(results), key)


def _first_upload(samples: list[Document], tool: Tool) -> list[Document]:
    """As many as the tool takes at once, with their files in place."""
    size = 0
    for count, sample in enumerate(samples):
        fetch_preview(sample)
        size += Path(sample["filepath"]).stat().st_size
        if count and (count >= tool.most_images or size > tool.most_bytes):
            say(f"{tool.name} takes only {count:,} of the {len(samples):,} images at once. Send again for the rest.")
            return samples[:count]
    return samples


def _upload(dataset: "fo.Dataset", samples: list[Document], key: str, tool: Tool, url: str) -> Any:
    """The images are tagged first, so that whenever FiftyOne has stored the run's results, `receive` finds them."""
    # FiftyOne would leave out a box of any other class, which would then come home as deleted.
    drawn = [box["label"] for sample in samples for box in boxes_in(sample, LABELS) if box.get("label")]
    if not (classes := list(dict.fromkeys([*declared_classes(dataset, LABELS), *drawn]))):
        raise UserError("There are no classes to annotate. Name them once with `mtdetr review --classes`.")
    say(f"Sending {counted(len(samples), 'image')} to {urlsplit(url).netloc}.")
    view = dataset.select([str(sample["_id"]) for sample in samples], ordered=True)
    try:
        for sample in samples:
            update = {"$addToSet": {"tags": SENT}, "$set": {SENT: _ticket(key, sample)}}
            samples_of(dataset).update_one({"_id": sample["_id"]}, update)
        with tool.talking_to(url):
            return view.annotate(
                key,
                backend=tool.backend,
                url=url,
                label_field=LABELS,
                classes=classes,
                attributes=False,
                **tool.options,
            )
    except BaseException:
        _take_back_unsent(dataset)
        raise


def _waiting_runs(dataset: "fo.Dataset") -> list[str]:
    tickets = samples_of(dataset).distinct(SENT, {"tags": SENT})
    return sorted({ticket.split()[0] for ticket in tickets if ticket})


def _results(dataset: "fo.Dataset", key: str) -> Any:
    """None until the upload is complete. The server is not asked."""
    if not dataset.has_annotation_run(key):
        return None
    # Unless it is told the address again, FiftyOne sends the credentials to its makers' default one.
    return dataset.load_annotation_results(key, cache=False, url=dataset.get_annotation_info(key).config.url)


def _take_back_unsent(dataset: "fo.Dataset") -> None:
    """The images of an upload that failed or was killed. Nothing can come home from that."""
    dataset.reload()  # Another command's run must not be taken for a missing one.
    for key in _waiting_runs(dataset):
        if _results(dataset, key) is None:
            if dataset.has_annotation_run(key):
                dataset.delete_annotation_run(key)
            taken = samples_of(dataset).update_many(_sent_with(key), {"$pull": {"tags": SENT}}).modified_count
            say(f"An upload of {counted(taken, 'image')} did not finish. Delete whatever it left on the server.")


def receive(pool: PoolSource | None = None) -> Received:
    """Takes the boxes of the images that are finished where they were sent, and marks those reviewed."""
    opened = open_filled_pool(pool)
    with connected():
        from mtdetr.review.preparing import taking_turns

        with taking_turns():
            datasets = datasets_of(opened)
            for dataset in datasets:
                _take_back_unsent(dataset)
            runs = [(dataset, key) for dataset in datasets for key in _waiting_runs(dataset)]
            if not runs:
                raise UserError(f"No image of {opened.path} is waiting for an annotator. `mtdetr send` sends the plan.")
            parts = [_receive(dataset, key) for dataset, key in runs]
    conflicts = [path for part in parts for path in part.conflicts]
    return Received(sum(part.images for part in parts), sum(part.waiting for part in parts), conflicts)


def _sent_with(key: str) -> Document:
    return {"tags": SENT, SENT: {"$regex": f"^{re.escape(key)} "}}


def _receive(dataset: "fo.Dataset", key: str) -> Received:
    """Not by `load_annotations`, which takes unfinished images too, and overwrites what was edited here since."""
    import fiftyone as fo

    results = _results(dataset, key)
    tool = TOOLS[results.config.method]
    tool.check_credentials()
    with tool.talking_to(results.config.url):
        finished = tool.finished(results)
    collection, taken, waiting, conflicts = samples_of(dataset), 0, 0, []
    for sample in list(collection.find(_sent_with(key))):
        if str(sample["_id"]) not in finished:
            waiting += 1
            continue
        size = sample["metadata"]["width"], sample["metadata"]["height"]
        boxes = [tool.upright(box, size) for box in finished[str(sample["_id"])]]
        fields = {LABELS: fo.Detections(detections=boxes).to_dict(), "last_modified_at": datetime.now(UTC)}
        fields["tags"] = [*(tag for tag in sample["tags"] if tag not in (SENT, RECHECK)), REVIEWED]
        as_read = {name: sample[name] for name in ("_id", "tags", "last_modified_at")}
        untouched = sample[SENT] == _ticket(key, sample) and REVIEWED not in sample["tags"]
        if untouched and collection.update_one(as_read, {"$set": fields}).modified_count:
            taken += 1
        else:
            conflicts.append(sample["path"])
    dataset.reload()
    return Received(taken, waiting, conflicts)
