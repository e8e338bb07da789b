"""`mtdetr.plan`: planning that knows which images people have reviewed."""

from collections.abc import Iterable, Mapping
from typing import Any

from mtdetr.locations import AnyPath
from mtdetr.pool import planning
from mtdetr.pool.store import PoolSource, open_pool
from mtdetr.review.lookup import reviewed_paths, show_latest_plan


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
    picks = planning.plan(
        pool, budget=budget, exclude=exclude, out=out, device=device, settings=settings, reviewed=reviewed_paths
    )
    show_latest_plan(open_pool(picks.pool))
    return picks
