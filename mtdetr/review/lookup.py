"""Finds the datasets that hold people's work on a pool's images.

Work belongs to the images and the classes. So a retrained model's pool opens the dataset that its images are in
already, and only the model's part of it is replaced.
"""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from mtdetr.data.formats.fiftyone_schema import (
    INFO_KEY,
    LABELS,
    REVIEWED,
    SENT,
    WORKED_ON,
    declared_classes,
    own_record,
)
from mtdetr.database import Document, samples_of
from mtdetr.pool.store import Pool
from mtdetr.pool.survey import is_survey

if TYPE_CHECKING:
    import fiftyone as fo


def model_classes(pool: Pool) -> dict[str, int]:
    """With their ids. A first batch is planned with no model, and has none."""
    manifest = pool.manifest
    return {} if is_survey(manifest) else dict(zip(manifest.classes, manifest.category_ids, strict=True))


def opened_pools(record: Document) -> list[str]:
    """The ids of those that a dataset has shown, from what `review` noted in it."""
    return [each for each in (*record.get("earlier_pool_ids", ()), record.get("pool_id")) if each]


def our_datasets() -> list["fo.Dataset"]:
    """The one that was made last comes first. People's clones are left out for as long as their original is there."""
    import fiftyone as fo
    from fiftyone.core.odm import get_db_conn

    found = get_db_conn().datasets.find({f"info.{INFO_KEY}": {"$exists": True}}, ["name", f"info.{INFO_KEY}"])
    names: list[str] = []
    claimed: set[str] = set()
    for document in found.sort("created_at"):
        # A pool only ever opens one dataset, so a later one that names it is a copy.
        if claimed.isdisjoint(pools := opened_pools(document["info"][INFO_KEY])):
            names.append(document["name"])
            claimed.update(pools)
    return [fo.load_dataset(name, reload=True) for name in reversed(names)]


def task_classes(dataset: "fo.Dataset") -> set[str]:
    """Those of the models that it has shown, or those that were named for its first batch."""
    return set(dataset.info[INFO_KEY].get("classes", ()))


def reviewed_classes(dataset: "fo.Dataset") -> set[str]:
    """What its marks speak for: the classes that the App offers, and any others that people have drawn."""
    drawn = samples_of(dataset).distinct(f"{LABELS}.detections.label", {"tags": REVIEWED})
    return {*declared_classes(dataset, LABELS), *filter(None, drawn)}


def same_task(dataset: "fo.Dataset", classes: Collection[str]) -> bool:
    """An image that was reviewed for cats is no truth about dogs, so a class must have been added in review itself."""
    return not classes or task_classes(dataset) <= set(classes) <= reviewed_classes(dataset)


def shares_an_image(dataset: "fo.Dataset", pool: Pool) -> bool:
    queries = ({"path": {"$in": batch["path"].to_pylist()}} for batch in pool.batches(["path"]))
    return any(samples_of(dataset).find_one(query, ["_id"]) for query in queries)


def datasets_of(pool: Pool, named_classes: Sequence[str] = ()) -> list["fo.Dataset"]:
    """The first is the one to open. There are more if the pool joins images that were reviewed apart."""
    datasets = our_datasets()
    found = [dataset for dataset in datasets if pool.manifest.id in opened_pools(dataset.info[INFO_KEY])][:1]
    classes = (found and task_classes(found[0])) or model_classes(pool) or named_classes
    others = (dataset for dataset in datasets if dataset not in found and same_task(dataset, classes))
    found += [dataset for dataset in others if shares_an_image(dataset, pool)]
    for dataset in found:
        own_record(dataset)  # refuses a newer format
    return found


def reviewed_samples(datasets: Sequence["fo.Dataset"], fields: list[str] | None = None) -> list[Document]:
    """Where people have worked on an image in two of the datasets, the earlier in the list counts."""
    found: list[Document] = []
    for place, dataset in enumerate(datasets):
        samples = list(samples_of(dataset).find({"tags": REVIEWED}, fields).sort("last_modified_at"))
        paths = [sample["path"] for sample in samples if "path" in sample]
        query = {"path": {"$in": paths}, "$or": [WORKED_ON, {"carried_from": {"$ne": None}}]}
        settled = {path for earlier in datasets[:place] for path in samples_of(earlier).distinct("path", query)}
        found += [sample for sample in samples if sample.get("path") not in settled]
    return found


def taken_paths(datasets: Sequence["fo.Dataset"]) -> set[str]:
    """Of the images that need no annotator: those that have one, and reviewed ones unless their file has changed."""
    samples = reviewed_samples(datasets, ["path", "image_changed"])
    sent = {path for dataset in datasets for path in samples_of(dataset).distinct("path", {"tags": SENT})}
    return sent | {sample["path"] for sample in samples if "path" in sample and not sample.get("image_changed")}
