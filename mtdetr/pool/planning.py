"""Chooses the images to annotate next: the uncertain ones, and among those the ones that differ."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mtdetr.errors import UserError
from mtdetr.pool.rows import embeddings
from mtdetr.pool.store import Pool, PoolSource, open_filled_pool

CANDIDATES_PER_PICK = 5


@dataclass(frozen=True)
class Pick:
    path: str
    reason: str


def plan(pool: PoolSource | None = None, *, budget: int) -> list[Pick]:
    """`budget` images, best first, or the whole pool if it is smaller."""
    if budget < 1:
        raise UserError(f"--budget must be 1 or more, not {budget}.")
    candidates, total = _most_uncertain(open_filled_pool(pool), CANDIDATES_PER_PICK * budget)
    paths = candidates["path"].to_pylist()
    uncertainty = candidates["uncertainty"].to_numpy()
    vectors = embeddings(candidates["embedding"].combine_chunks())

    picks = [Pick(paths[0], f"the most uncertain of {total:,} images (uncertainty {uncertainty[0]:.2f})")]
    waiting = np.ones(len(paths), bool)
    distance = np.full(len(paths), np.inf, np.float32)
    chosen = 0
    while len(picks) < min(budget, len(paths)):
        waiting[chosen] = False
        distance = np.minimum(distance, (1 - vectors @ vectors[chosen]).clip(min=0))
        chosen = int(np.where(waiting, uncertainty * distance, -1).argmax())
        reason = (
            f"number {chosen + 1:,} of {total:,} by uncertainty ({uncertainty[chosen]:.2f}), "
            f"at distance {distance[chosen]:.3f} from the most similar earlier pick"
        )
        picks.append(Pick(paths[chosen], reason))
    return picks


def _most_uncertain(pool: Pool, count: int) -> tuple[pa.Table, int]:
    """The first `count` rows by uncertainty, however the parts are cut, and the number of rows in the pool."""

    def first(batches: list[pa.RecordBatch]) -> pa.Table:
        table = pa.Table.from_batches(batches).sort_by([("uncertainty", "descending"), ("path", "ascending")])
        return table.slice(0, min(count, len(table)))

    held: list[pa.RecordBatch] = []
    total = 0
    for batch in pool.batches(["path", "uncertainty", "embedding"]):
        held.append(batch)
        total += len(batch)
        if sum(map(len, held)) >= 2 * count:
            held = first(held).to_batches()
    return first(held), total
