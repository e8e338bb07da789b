"""Finds the datasets that hold people's work on a pool's images.

Work belongs to the images. So a retrained model's pool opens the dataset that its images are in already, and only the
model's part of it is replaced.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from mtdetr.console import say
from mtdetr.data.formats.fiftyone_samples import INFO_KEY, REVIEWED, own_record
from mtdetr.database import Document, connected, may_exist
from mtdetr.errors import UserError
from mtdetr.pool.store import Pool
from mtdetr.pool.survey import is_survey
from mtdetr.review.documents import SENT, WORKED_ON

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


def same_task(dataset: "fo.Dataset", classes: Collection[str]) -> bool:
    """An image that was reviewed for cars is no truth about faces. Classes may only have been added or dropped."""
    theirs = set(dataset.info[INFO_KEY].get("classes", ()))
    return theirs.issubset(classes) or theirs.issuperset(classes)


def shares_an_image(dataset: "fo.Dataset", pool: Pool) -> bool:
    queries = ({"path": {"$in": batch["path"].to_pylist()}} for batch in pool.batches(["path"]))
    return any(dataset._sample_collection.find_one(query, ["_id"]) for query in queries)


def datasets_of(pool: Pool, named_classes: Sequence[str] = ()) -> list["fo.Dataset"]:
    """The first is the one to open. There are more if the pool joins images that were reviewed apart."""
    datasets = our_datasets()
    found = [dataset for dataset in datasets if pool.manifest.id in opened_pools(dataset.info[INFO_KEY])][:1]
    classes = model_classes(pool) or named_classes or [name for own in found for name in own.info[INFO_KEY]["classes"]]
    others = (dataset for dataset in datasets if dataset not in found and same_task(dataset, classes))
    found += [dataset for dataset in others if shares_an_image(dataset, pool)]
    for dataset in found:
        own_record(dataset)  # refuses a newer format
    return found


def reviewed_samples(datasets: Sequence["fo.Dataset"], fields: list[str] | None = None) -> list[Document]:
    """Where people have worked on an image in two of the datasets, the earlier in the list counts."""
    found: list[Document] = []
    for place, dataset in enumerate(datasets):
        samples = list(dataset._sample_collection.find({"tags": REVIEWED}, fields).sort("last_modified_at"))
        paths = [sample["path"] for sample in samples if "path" in sample]
        query = {"path": {"$in": paths}, "$or": [WORKED_ON, {"carried_from": {"$ne": None}}]}
        settled = {path for earlier in datasets[:place] for path in earlier._sample_collection.distinct("path", query)}
        found += [sample for sample in samples if sample.get("path") not in settled]
    return found


def taken_paths(datasets: Sequence["fo.Dataset"]) -> set[str]:
    """Of the images that need no annotator: those that have one, and reviewed ones unless their file has changed."""
    samples = reviewed_samples(datasets, ["path", "image_changed"])
    sent = {path for dataset in datasets for path in dataset._sample_collection.distinct("path", {"tags": SENT})}
    return sent | {sample["path"] for sample in samples if "path" in sample and not sample.get("image_changed")}


def reviewed_paths(pool: Pool) -> set[str]:
    """`taken_paths` for those who may never have used FiftyOne, and must not wait for it or need it."""
    if not may_exist():
        return set()
    try:
        with connected():
            return taken_paths(datasets_of(pool))
    except UserError as error:
        say(f"Images that were reviewed can't be looked up, and may be chosen again. {error}")
        return set()


def show_latest_plan(pool: Pool) -> None:
    """For an App that has this pool open already. Any other gets the plan when `review` starts it."""
    if may_exist():
        with suppress(UserError), connected():  # `reviewed_paths` has said why.
            from mtdetr.review.workspace import show_plan

            for dataset in our_datasets():
                if dataset.info[INFO_KEY].get("pool_id") == pool.manifest.id:
                    show_plan(pool, dataset)
