"""Brings a pool's rows into its dataset without touching what people did there.

Samples go to MongoDB as raw documents, because building FiftyOne's objects takes over ten times as long. Each is
written whole in one operation, whose filter holds the condition for it: neither a kill nor an edit made at the same
moment can come between a check and its write.
"""

import mimetypes
import random
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import fiftyone as fo
import numpy as np
from bson import ObjectId
from pymongo import UpdateOne

from mtdetr.console import progress, say
from mtdetr.data.prefetch import prefetch
from mtdetr.errors import ImageError
from mtdetr.locations import Stamp
from mtdetr.model.result import Result
from mtdetr.pool.rows import Row, from_batch
from mtdetr.pool.store import Pool
from mtdetr.review.previews import file_to_show, preview_path

Document = dict[str, Any]

PREVIEWS_AHEAD = 4
UNTOUCHED = {
    "$expr": {"$eq": ["$labels", "$predictions"]},
    "tags.0": {"$exists": False},
    "labels.detections.tags.0": {"$exists": False},
}


def import_pool(pool: Pool, dataset: fo.Dataset) -> int:
    """Adds new images and renews changed ones. Returns how many of both there were."""
    samples = dataset._sample_collection
    imported = left_out = 0
    with progress("Importing", pool.count(), "images") as bar:
        for batch in pool.batches():
            query = {"path": {"$in": batch["path"].to_pylist()}}
            known = {sample["path"]: sample for sample in samples.find(query, ["path", "stamp", "filepath"])}
            rows = [row for row in from_batch(batch, pool.manifest) if not _is_current(pool, row, known.get(row.path))]
            writes: list[UpdateOne] = []
            for row, shown in prefetch(lambda row: (row, _reachable(pool, row)), rows, PREVIEWS_AHEAD, waits=True):
                if shown is None:
                    left_out += 1
                    continue
                imported += 1
                writes += _renewal(row, shown) if row.path in known else [_insertion(row, shown, dataset._doc.id)]
            if writes:
                samples.bulk_write(writes)
            bar.advance(len(batch))
    dataset.reload()
    if left_out:
        say(f"Left out {left_out:,} images that are gone or have changed since. Run `mtdetr pseudolabel` again.")
    return imported


def _stamp(row: Row) -> str:
    return f"{row.stamp.size_bytes}:{row.stamp.modified_ns}"


def _is_current(pool: Pool, row: Row, sample: Document | None) -> bool:
    if sample is None or sample.get("stamp") != _stamp(row):
        return False
    if sample["filepath"] == row.path:
        return True
    preview = preview_path(pool.path, row)
    return sample["filepath"] == str(preview) and preview.exists()


def _reachable(pool: Pool, row: Row) -> Path | None:
    """The file to show, unless the image is no longer the one that the row describes."""
    try:
        return file_to_show(pool.path, row) if Stamp.of(row.path) == row.stamp else None
    except ImageError:
        return None


def _detections(result: Result) -> Document:
    found = result.detections()
    corners = found.boxes.astype(np.float64) / ([result.width, result.height] * 2)
    boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    detections = [
        {
            "_id": ObjectId(),
            "_cls": "Detection",
            "attributes": {},
            "tags": [],
            "label": name,
            "bounding_box": box,
            "confidence": score,
        }
        for name, box, score in zip(found.names, boxes.tolist(), found.scores.tolist(), strict=True)
    ]
    return {"_cls": "Detections", "detections": detections}


def _picture_fields(row: Row, shown: Path) -> Document:
    metadata = {
        "_cls": "ImageMetadata",
        "size_bytes": shown.stat().st_size,
        "mime_type": mimetypes.guess_type(shown.name)[0],
        "width": row.result.width,
        "height": row.result.height,
    }
    return {
        "filepath": str(shown),
        "metadata": metadata,
        "stamp": _stamp(row),
        "uncertainty": row.uncertainty,
        "last_modified_at": datetime.now(UTC),
    }


def _box_fields(row: Row) -> Document:
    # A box has the same id in both, which ties a correction to the prediction that it started from.
    detections = _detections(row.result)
    return {"predictions": detections, "labels": detections, "image_changed": False}


def _insertion(row: Row, shown: Path, dataset_id: ObjectId) -> UpdateOne:
    sample = _picture_fields(row, shown) | _box_fields(row)
    sample |= {
        "tags": [],
        "created_at": sample["last_modified_at"],
        "_media_type": "image",
        "_rand": random.Random(row.path).uniform(0.999, 1),  # FiftyOne shuffles by this, and draws it from this range.
        "_dataset_id": dataset_id,
    }
    return UpdateOne({"path": row.path}, {"$setOnInsert": sample}, upsert=True)


def _renewal(row: Row, shown: Path) -> Iterator[UpdateOne]:
    """In this order: each write sets the stamp, and so keeps the next from matching."""
    picture = _picture_fields(row, shown)
    changed = {"path": row.path, "stamp": {"$ne": _stamp(row)}}
    yield UpdateOne(changed | UNTOUCHED, {"$set": picture | _box_fields(row)})
    yield UpdateOne(changed, {"$set": picture | {"image_changed": True}})
    # The image is the same, and its preview has moved with the pool.
    yield UpdateOne({"path": row.path, "filepath": {"$ne": str(shown)}}, {"$set": picture})
