"""What a dataset of `mtdetr review` holds, and the tests for whether anyone has worked on an image.

`predictions` has the current model's boxes. `labels` starts as a copy of them with the same ids, which tie a correction
to the box that it started from. When another model's boxes arrive for an image that someone has worked on, those that
they started from move to `proposed`.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from mtdetr.data.identity import has_digest
from mtdetr.database import Document
from mtdetr.errors import refuse_newer_format
from mtdetr.locations import Stamp, located

if TYPE_CHECKING:
    import fiftyone as fo

FORMAT_VERSION = 1
INFO_KEY = "mtdetr"
LABELS = "labels"
REVIEWED = "reviewed"
"""The tag that makes an image's boxes truth."""
RECHECK = "recheck"
"""Takes its place on an image that was reviewed for only some of the classes."""
SENT = "sent"
"""The tag of an image that is waiting for an annotator in another tool, and the field that says where."""
COPIED = ("_id", "_cls", "attributes", "tags", "label", "bounding_box", "confidence")
"""The rest would be wrong after an edit. In the order in which a box is written, as MongoDB compares key by key."""


def copy_of(boxes: Document | str) -> Document:
    """An expression for the `labels` that start from these."""
    listed = {"$ifNull": [{"$let": {"vars": {"boxes": boxes}, "in": "$$boxes.detections"}}, []]}
    return {"_cls": "Detections", "detections": {"$map": {"input": listed, "in": {k: f"$$this.{k}" for k in COPIED}}}}


STARTING_POINT: Document = {"$ifNull": ["$proposed", "$predictions"]}
IS_EDITED: Document = {
    "$or": [
        {"$ne": ["$labels", copy_of(STARTING_POINT)]},
        # A box that was tagged in both fields at once.
        {"$gt": [{"$max": "$labels.detections.tags"}, []]},
    ]
}
IS_WORKED_ON: Document = {"$or": [{"$ne": [{"$ifNull": ["$tags", []]}, []]}, IS_EDITED]}
WORKED_ON: Document = {"$expr": IS_WORKED_ON}


def own_record(dataset: "fo.Dataset") -> Document | None:
    """What `mtdetr review` noted in a dataset that it made."""
    record = dataset.info.get(INFO_KEY)
    if record is not None:
        refuse_newer_format(f"The dataset {dataset.name}", record["format_version"], FORMAT_VERSION)
    return record


def stamp_text(stamp: Stamp) -> str:
    return f"{stamp.size_bytes}:{stamp.modified_ns}"


def is_same_image(sample: Document, stamp: str) -> bool:
    """Whether the file at the sample's path, which now has `stamp`, is the one that its boxes are for.

    Copying a folder changes the times of its files and nothing else, so where the stamp differs the bytes decide.
    """
    return sample.get("stamp") in (None, stamp) or has_digest(located(sample["path"]), sample.get("digest"))


def boxes_in(sample: Document, field: str) -> list[Document]:
    return (sample.get(field) or {}).get("detections") or []


def declared_classes(dataset: "fo.Dataset", field: str) -> dict[str, int]:
    """With their ids: the model's classes first, then those that people have added."""
    record = own_record(dataset) or {}
    known = dict(zip(record.get("classes", ()), record.get("category_ids", ()), strict=True))
    offered = (dataset.label_schemas.get(field) or {}).get("classes") or []
    return numbered(known, [*(dataset.get_classes(field) or []), *offered])


def numbered(known: Mapping[str, int], names: Iterable[str]) -> dict[str, int]:
    ids = dict(known)
    for name in names:
        ids.setdefault(name, max(ids.values(), default=0) + 1)
    return ids
