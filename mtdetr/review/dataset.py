"""The FiftyOne dataset that a pool opens in: its name, fields and classes."""

from collections.abc import Sequence
from pathlib import Path

import fiftyone as fo

from mtdetr.console import say
from mtdetr.data.formats.fiftyone_schema import FORMAT_VERSION, INFO_KEY, LABELS, REVIEWED, declared_classes
from mtdetr.data.labels import LabelSet
from mtdetr.database import samples_of
from mtdetr.locations import Location
from mtdetr.pool.store import Pool
from mtdetr.review.lookup import datasets_of, model_classes, opened_pools, our_datasets, shares_an_image
from mtdetr.text import counted, printable, slug

FIELDS = {
    "path": (fo.StringField, "The image, as the pool names it"),
    "stamp": (fo.StringField, "The image's size and time"),
    "digest": (fo.StringField, "Recognises the image if its time or its folder changes"),
    "pool_id": (fo.StringField, "Set for the images of the pool that was opened last"),
    "uncertainty": (fo.FloatField, "From 0 to 1"),
    "plan_rank": (fo.IntField, "Its place in the latest plan"),
    "plan_reason": (fo.StringField, "Why the plan chose it"),
    "duplicate_group": (fo.IntField, "Near-duplicates share a number"),
    "carried_from": (fo.StringField, "The dataset that its boxes and tags were copied from"),
    "sent": (fo.StringField, "The annotation run that has it, and a digest of its boxes there"),
}
BOX_FIELDS = {
    "predictions": "The model's boxes",
    LABELS: "The boxes to correct",
    "proposed": "An earlier model's boxes, from which the corrections started",
}
INDEXES = ("path", "tags", "uncertainty", "plan_rank", "duplicate_group")


def _absolute(pool: Pool) -> Location:
    return pool.path.resolve() if isinstance(pool.path, Path) else pool.path


def open_dataset(pool: Pool, classes: Sequence[str] = ()) -> fo.Dataset:
    """`classes` are offered beside the model's. Every step can be repeated, so a kill in between does no harm."""
    if found := datasets_of(pool, classes):
        dataset = found[0]
        _mention_new_classes(dataset, [*model_classes(pool), *classes])
    else:
        for other in our_datasets():
            if shares_an_image(other, pool):
                say(f"The dataset {other.name} has some of these images, but other classes. It stays as it is.")
        title = slug(_absolute(pool).name, "A-Za-z0-9")[:60] or "pool"
        name = f"{title}-{pool.manifest.id}"
        dataset = fo.load_dataset(name) if fo.dataset_exists(name) else fo.Dataset(name, persistent=True)
    _add_fields(dataset)
    _describe(dataset, pool, classes)
    _offer_classes(dataset, classes)
    dataset.save()
    return dataset


def _mention_new_classes(dataset: fo.Dataset, classes: Sequence[str]) -> None:
    """Only people know whether the images that they have finished show any."""
    known = declared_classes(dataset, LABELS)
    new = ", ".join(name for name in dict.fromkeys(classes) if name not in known)
    if known and new and (marked := samples_of(dataset).count_documents({"tags": REVIEWED})):
        images = counted(marked, "reviewed image")
        say(printable(f"New classes: {new}. Where the {images} so far show any, add boxes, or they are background."))


def _add_fields(dataset: fo.Dataset) -> None:
    """Those that are missing: a dataset of an earlier release has only some."""
    if dataset.media_type is None:
        dataset.media_type = "image"
    present = dataset.get_field_schema(flat=True)

    def add(name: str, kind: type, **options: object) -> None:
        if name not in present:
            dataset.add_sample_field(name, kind, **options)

    for name, (kind, description) in FIELDS.items():
        add(name, kind, description=description, read_only=True)
    add("confused", fo.ListField, subfield=fo.StringField, description="Pairs of classes that a box is torn between")
    add("image_changed", fo.BooleanField, description="The boxes are for an earlier file")
    # None is read-only: the App's Annotate tab never loads if a field of boxes is.
    for name, description in BOX_FIELDS.items():
        add(name, fo.EmbeddedDocumentField, embedded_doc_type=fo.Detections, description=description)
    add("predictions.detections.top_classes", fo.ListField, subfield=fo.StringField)
    add("predictions.detections.top_scores", fo.ListField, subfield=fo.FloatField)
    add("predictions.detections.entropy", fo.FloatField)
    add("predictions.detections.margin", fo.FloatField)
    for name in set(INDEXES) - set(dataset.list_indexes()):
        dataset.create_index(name)


def _describe(dataset: fo.Dataset, pool: Pool, named: Sequence[str]) -> None:
    record = dataset.info.get(INFO_KEY, {})
    earlier = LabelSet(tuple(record.get("classes", ())), tuple(record.get("category_ids", ())), [])
    if not (own := model_classes(pool)) and not earlier.classes:
        own = {name: number for number, name in enumerate(dict.fromkeys(named), 1)}
    # The model's ids are those of the user's label files, so they win.
    known = earlier.with_classes(list(own), list(own.values()))
    dataset.info[INFO_KEY] = record | {
        "format_version": FORMAT_VERSION,
        "pool": str(_absolute(pool)),
        "pool_id": pool.manifest.id,
        "earlier_pool_ids": [each for each in opened_pools(record) if each != pool.manifest.id],
        "fingerprint": pool.manifest.fingerprint,
        "classes": list(known.classes),
        "category_ids": list(known.category_ids),
    }
    dataset.save()


def _offer_classes(dataset: fo.Dataset, named: Sequence[str]) -> None:
    """Adds to the App's list of classes. What people have set up there stays."""
    classes = list(dict.fromkeys([*declared_classes(dataset, LABELS), *named]))
    dataset.default_classes = classes
    schema = dataset.label_schemas.get(LABELS) or {"type": "detections", "attributes": []}
    if LABELS not in dataset.label_schemas or schema.get("classes", []) != classes:
        choice = {"component": "dropdown", "classes": classes} if classes else {"component": "text"}
        dataset.update_label_schema(LABELS, schema | choice)
    dataset.activate_label_schemas(LABELS)
    if not classes:
        say("There is no model yet, so there are no classes to choose from. Name them with --classes cat,dog.")
