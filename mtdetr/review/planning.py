"""`mtdetr.plan`: planning that knows which images people have reviewed."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from mtdetr.console import say
from mtdetr.data.formats.fiftyone_schema import INFO_KEY
from mtdetr.database import connected, may_exist
from mtdetr.errors import UserError
from mtdetr.locations import AnyPath
from mtdetr.pool import planning
from mtdetr.pool.store import Pool, PoolSource, open_pool
from mtdetr.review.lookup import datasets_of, taken_paths

if TYPE_CHECKING:
    import fiftyone as fo


def plan(
    pool: PoolSource | None = None,
    *,
    budget: int,
    exclude: AnyPath | Iterable[AnyPath] = (),
    out: AnyPath | None = None,
    device: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> planning.Plan:
    """The `budget` images to annotate next, best first; fewer if the rest are labelled or are copies.

    `pool` is a pool, by default the newest; or, before there is a model, a folder, glob or list file of images, for
    which `settings` can name another backbone. Left out, with their near-duplicates, are the images of the model's run,
    those marked reviewed, and `exclude`: images, folders, list files or labels. `out` gets a plain list of the paths.
    """
    datasets: list[fo.Dataset] = []

    def reviewed(opened: Pool) -> set[str]:
        datasets.extend(_datasets_if_any(opened))
        return taken_paths(datasets)

    picks = planning.plan(
        pool, budget=budget, exclude=exclude, out=out, device=device, settings=settings, reviewed=reviewed
    )
    # For an App that has this pool open already. Any other gets the plan when `review` starts it.
    if datasets and datasets[0].info[INFO_KEY].get("pool_id") == (opened := open_pool(picks.pool)).manifest.id:
        from mtdetr.review.workspace import show_plan

        show_plan(opened, datasets[0])
    return picks


def _datasets_if_any(pool: Pool) -> list["fo.Dataset"]:
    """Those who have never used FiftyOne must not wait for it, or need it."""
    if not may_exist():
        return []
    try:
        with connected():
            return datasets_of(pool)
    except UserError as error:
        say(f"Images that were reviewed can't be looked up, and may be chosen again. {error}")
        return []
