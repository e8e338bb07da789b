"""Brings a pool's dataset up to date, from its samples to its plot."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import fiftyone as fo
from filelock import Timeout
from platformdirs import user_cache_path

from mtdetr.console import say
from mtdetr.data.formats.fiftyone_schema import INFO_KEY
from mtdetr.files import locked
from mtdetr.pool.store import Pool
from mtdetr.review.carrying import carry_work
from mtdetr.review.dataset import open_dataset
from mtdetr.review.importing import import_pool
from mtdetr.review.workspace import arrange, save_views, show_duplicates, show_plan


@contextmanager
def taking_turns() -> Iterator[None]:
    """One lock for all pools: two that share images must not both find that those have no dataset yet."""
    path = user_cache_path("mtdetr") / "review.lock"
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(path, wait=False))
        except Timeout:
            say("Waiting for another mtdetr command, which is writing to FiftyOne.")
            stack.enter_context(locked(path))
        yield


def prepare(pool: Pool, classes: Sequence[str] = ()) -> tuple[fo.Dataset, int]:
    """With the number of images that were added or renewed."""
    with taking_turns():
        dataset = open_dataset(pool, classes)
        contents = hashlib.sha256(repr([pool.manifest.id, *(part.name for part in pool.parts())]).encode()).hexdigest()
        imported = import_pool(pool, dataset)
        carry_work(dataset)
        if imported or dataset.info[INFO_KEY].get("prepared") != contents:
            from mtdetr.review.plot import show_embeddings  # scikit-learn takes a second to import.

            say("Looking for near-duplicates, and plotting the embeddings.")
            show_duplicates(pool, dataset)
            show_embeddings(pool, dataset)
            dataset.info[INFO_KEY]["prepared"] = contents
            dataset.save()
        show_plan(pool, dataset)
        arrange(dataset)
        save_views(dataset)
        dataset.reload()
    return dataset, imported
