"""Lays a pool's embeddings out in a plane, for the App's Embeddings panel."""

import fiftyone as fo
import fiftyone.brain
import numpy as np
from sklearn.manifold import TSNE

from mtdetr.database import samples_of
from mtdetr.model.result import Floats
from mtdetr.pool.plans import latest_plan
from mtdetr.pool.rows import embeddings
from mtdetr.pool.store import Pool

BRAIN_KEY = "mtdetr_images"
MOST_POINTS = 50_000
LANDMARKS = 600
"""t-SNE places this many in a few seconds. The others go among the landmarks that are most like them."""
NEIGHBOURS = 4
FEWEST_POINTS = 5


def laid_out(vectors: Floats) -> Floats:
    """[N, features] to [N, 2]."""
    vectors = vectors - vectors.mean(0)
    chosen = np.random.default_rng(0).permutation(len(vectors))[:LANDMARKS]
    landmarks = vectors[chosen]
    if not np.ptp(landmarks, axis=0).any():  # t-SNE would divide by their spread.
        return np.zeros((len(vectors), 2), np.float32)
    placed = TSNE(perplexity=min(30, len(chosen) / 4), max_iter=500, random_state=0).fit_transform(landmarks)
    squared = ((vectors**2).sum(1)[:, None] - 2 * vectors @ landmarks.T + (landmarks**2).sum(1)).clip(min=1e-12)
    nearest = np.argpartition(squared, NEIGHBOURS - 1, axis=1)[:, :NEIGHBOURS]
    weights = np.take_along_axis(squared, nearest, 1).astype(np.float64) ** -2
    points: Floats = np.einsum("nk,nkd->nd", weights / weights.sum(1, keepdims=True), placed[nearest])
    return points


def show_embeddings(pool: Pool, dataset: fo.Dataset) -> None:
    """Of a large pool, the plan and a sample of the rest."""
    share, random = MOST_POINTS / pool.count(), np.random.default_rng(0)
    planned = {pick.path for pick in latest_plan(pool)}
    ids, vectors = [], []
    for batch in pool.batches(["path", "embedding"]):
        paths, drawn = batch["path"].to_pylist(), random.random(len(batch)) < share
        rows = {path: row for row, path in enumerate(paths) if drawn[row] or path in planned}
        samples = list(samples_of(dataset).find({"path": {"$in": list(rows)}}, ["path"]))
        ids += [str(sample["_id"]) for sample in samples]
        vectors.append(embeddings(batch["embedding"])[[rows[sample["path"]] for sample in samples]])
    if dataset.has_brain_run(BRAIN_KEY):
        dataset.delete_brain_run(BRAIN_KEY)
    if len(ids) >= FEWEST_POINTS:
        points = dict(zip(ids, laid_out(np.concatenate(vectors)), strict=True))
        fiftyone.brain.compute_visualization(dataset, points=points, brain_key=BRAIN_KEY)
