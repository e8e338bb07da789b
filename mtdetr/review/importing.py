"""Brings a pool's rows into its dataset without touching what people did there.

Samples go to MongoDB as raw documents, because building FiftyOne's objects takes over ten times as long. Each is
written whole in one operation, which itself tests for people's work: neither a kill nor an edit made at the same
moment can come between a check and its write.
"""

import hashlib
import mimetypes
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import fiftyone as fo
import pyarrow as pa
from bson import ObjectId, encode
from bson.raw_bson import RawBSONDocument
from pymongo import InsertOne, UpdateOne
from pymongo.collection import Collection
from pymongo.errors import BulkWriteError

from mtdetr.console import progress, say
from mtdetr.data.formats.fiftyone_schema import IS_WORKED_ON, STARTING_POINT, copy_of, is_same_image, stamp_text
from mtdetr.data.identity import file_digest, is_quick
from mtdetr.data.prefetch import prefetch
from mtdetr.database import Document, id_of, samples_of
from mtdetr.errors import ImageError
from mtdetr.locations import Stamp, is_address
from mtdetr.pool.rows import Row, from_batch
from mtdetr.pool.store import Pool
from mtdetr.review.documents import model_fields
from mtdetr.review.previews import file_to_show, preview_path
from mtdetr.text import counted

Write = InsertOne | UpdateOne

KNOWN_FIELDS = ["path", "stamp", "digest", "filepath", "pool_id"]
DUPLICATE_KEY = 11000
BATCHES_AHEAD = 1
"""It is read and prepared while the database takes the one before."""


def import_pool(pool: Pool, dataset: fo.Dataset) -> int:
    """Adds new images, and renews those whose file or model has changed. Returns how many of both there were."""
    samples, dataset_id = samples_of(dataset), id_of(dataset)
    imported = left_out = 0

    def writes_for(batch: pa.RecordBatch) -> tuple[int, list[Write | None]]:
        query = {"path": {"$in": batch["path"].to_pylist()}}
        known = {each["path"]: each for each in samples.find(query, KNOWN_FIELDS)}
        return len(batch), list(_writes(pool, batch, known, dataset_id))

    with progress("Importing", pool.count(), "images") as bar:
        for count, prepared in prefetch(writes_for, pool.batches(), BATCHES_AHEAD):
            if writes := [write for write in prepared if write is not None]:
                _write(samples, writes)
            imported += len(writes)
            left_out += len(prepared) - len(writes)
            bar.advance(count)
    # Images of earlier pools stay for the work on them, and leave the views of this one.
    earlier = {"uncertainty": {"$ne": None}, "pool_id": {"$ne": pool.manifest.id}}
    samples.update_many(earlier, {"$unset": {"pool_id": "", "uncertainty": "", "confused": ""}})
    dataset.reload()
    if left_out:
        say(f"Left out {counted(left_out, 'image')}, gone or changed since. Run `mtdetr pseudolabel` again.")
    return imported


def _write(samples: Collection, writes: list[Write]) -> None:
    try:
        samples.bulk_write(writes, ordered=False)
    except BulkWriteError as error:
        # Another machine has just added the same image, and its sample stays.
        if {problem["code"] for problem in error.details["writeErrors"]} != {DUPLICATE_KEY}:
            raise


def _writes(
    pool: Pool, batch: pa.RecordBatch, known: dict[str, Document], dataset_id: ObjectId
) -> Iterator[Write | None]:
    """None for an image that is no longer the one that its row describes."""
    for row in from_batch(batch, pool.manifest):
        sample = known.get(row.path, {})
        if _is_current(pool, row, sample):
            continue
        if (picture := _picture_fields(pool, row, _valid_digest(row, sample))) is None:
            yield None
        else:
            fields = picture | model_fields(row.result)
            # Encoded at once: as a batch of Python objects, they would keep the garbage collector as busy as all else.
            fields |= {name: RawBSONDocument(encode(fields[name])) for name in ("predictions", "labels")}
            yield _renewal(sample, fields) if sample else _insertion(row, fields, dataset_id)


def _valid_digest(row: Row, sample: Document) -> str | None:
    """The one that the sample has, if it saves reading the file again."""
    digest = sample.get("digest")
    return digest if sample.get("stamp") == stamp_text(row.stamp) and not is_quick(digest) else None


def _is_current(pool: Pool, row: Row, sample: Document) -> bool:
    if sample.get("stamp") != stamp_text(row.stamp) or sample.get("pool_id") != pool.manifest.id:
        return False
    if is_quick(sample.get("digest")):
        return False
    if sample["filepath"] == row.path:
        return True
    preview = preview_path(pool.path, row)
    return sample["filepath"] == str(preview) and (is_address(row.path) or preview.exists())


def _picture_fields(pool: Pool, row: Row, digest: str | None) -> Document | None:
    if is_address(row.path):  # The App's server fetches it when it is first looked at.
        shown = preview_path(pool.path, row)
    elif Stamp.of(row.path) != row.stamp:
        return None
    else:
        try:
            shown, digest = file_to_show(pool.path, row), digest or file_digest(Path(row.path))
        except ImageError:
            return None
    metadata = {
        "_cls": "ImageMetadata",
        "size_bytes": row.stamp.size_bytes,
        "mime_type": mimetypes.types_map.get(shown.suffix.lower()),
        "width": row.result.width,
        "height": row.result.height,
    }
    return {
        "filepath": str(shown),
        "metadata": metadata,
        "stamp": stamp_text(row.stamp),
        "digest": digest,
        "pool_id": pool.manifest.id,
        "uncertainty": row.uncertainty,
        "last_modified_at": datetime.now(UTC),
    }


def _insertion(row: Row, fields: Document, dataset_id: ObjectId) -> InsertOne:
    """An id that follows from the path keeps an image from being added twice, at a fraction of an upsert's cost."""
    digest = hashlib.sha256(row.path.encode()).digest()
    own = {
        "_id": ObjectId(digest[:12]),
        "path": row.path,
        "tags": [],
        "image_changed": False,
        "created_at": fields["last_modified_at"],
        "_media_type": "image",
        "_rand": 0.999 + 0.001 * int.from_bytes(digest[-6:]) / 2**48,  # FiftyOne shuffles by this, and has this range.
        "_dataset_id": dataset_id,
    }
    return InsertOne(own | fields)


def _renewal(sample: Document, fields: Document) -> UpdateOne:
    changed = {"$or": ["$image_changed", not is_same_image(sample, fields["stamp"])]}
    # `proposed` is set for the images that people have worked on, and tells the later steps to leave them.
    remember = {"proposed": {"$cond": [IS_WORKED_ON, STARTING_POINT, "$$REMOVE"]}}
    renew = {name: {"$literal": value} for name, value in fields.items() if name != "labels"}
    flag = {"image_changed": {"$and": ["$proposed", changed]}}
    restart = {"labels": {"$cond": ["$proposed", "$labels", copy_of("$predictions")]}}
    return UpdateOne({"path": sample["path"]}, [{"$set": remember}, {"$set": renew | flag}, {"$set": restart}])
