"""Finds images whose embeddings nearly coincide: copies, and frames a moment apart."""

import math
from functools import cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mtdetr.data.copies import Lookalikes, read_thumbnail, read_to_compare
from mtdetr.errors import ImageError
from mtdetr.locations import located
from mtdetr.model.result import Floats
from mtdetr.pool.rows import embeddings
from mtdetr.pool.store import Pool

SHARE_OF_TYPICAL = 0.25
RADIUS_LIMITS = 0.005, 0.03
"""Saving or resizing an image moves it by about the first. Different photos are seldom as close as the second."""
PAIRS = 4096
COMPARED = 32
SKETCH_FEATURES = 128
LEAF_ROWS = 512
TREES = 6

Indices = NDArray[np.intp]


def squared_lengths(vectors: Floats) -> Floats:
    return np.einsum("ij,ij->i", vectors, vectors)


def typical_distance(vectors: Floats) -> float:
    """The median cosine distance between two of these. Photos are near 0.9, and slides of blood near 0.04."""
    if len(vectors) < 2:
        return 0
    random = np.random.default_rng(0)
    first = random.integers(len(vectors), size=PAIRS)
    second = (first + random.integers(1, len(vectors), size=PAIRS)) % len(vectors)
    return float(np.median(squared_lengths(vectors[first] - vectors[second]))) / 2


def duplicate_radius(typical: float) -> float:
    """The cosine distance within which two images are near-duplicates."""
    return float(np.clip(SHARE_OF_TYPICAL * typical, *RADIUS_LIMITS))


def nearest(vectors: Floats, others: Floats) -> tuple[Indices, Floats]:
    """For each of `vectors`, the nearest of `others` and the cosine distance to it, which is infinite with none."""
    indices, distances = np.zeros(len(vectors), np.intp), np.full(len(vectors), np.inf, np.float32)
    for first in range(0, len(others), LEAF_ROWS):
        block = 1 - vectors @ others[first : first + LEAF_ROWS].T
        closer = block.min(1) < distances
        indices[closer], distances[closer] = first + block[closer].argmin(1), block[closer].min(1)
    return indices, distances


class Copies:
    """Images of which no copy is wanted. Embeddings can't tell a copy from a small change, so the pixels decide."""

    def __init__(self, paths: list[str], vectors: Floats, radius: float) -> None:
        self._paths, self._vectors, self._radius = paths, list(vectors), radius
        self._thumbnail = cache(lambda path: read_thumbnail(located(path)))

    def add(self, path: str, vector: Floats) -> None:
        self._paths.append(path)
        self._vectors.append(vector)

    def holds(self, path: str, vector: Floats) -> bool:
        """Where an image can't be read, a near-duplicate counts as a copy."""
        distances = squared_lengths(np.stack(self._vectors) - vector) / 2
        closest = np.argsort(distances, kind="stable")[:COMPARED]
        try:
            near = [self._paths[index] for index in closest if distances[index] <= self._radius]
            return not distances.all() or read_to_compare(located(path)) in Lookalikes(map(self._thumbnail, near))
        except ImageError:
            return True


def duplicate_groups(pool: Pool) -> list[list[str]]:
    """The paths of near-duplicates, largest group first. A chain of them, as in a slow video, is one group.

    Rows are compared within the leaves of a few random trees, not all with all. Exact copies always share a leaf,
    unless there are more than it holds; other pairs nearly always do in one of the trees.
    """
    paths, vectors = _sketches(pool)
    if len(paths) < 2:
        return []
    radius, random = duplicate_radius(typical_distance(vectors)), np.random.default_rng(0)
    group_of = np.arange(len(paths))
    for _ in range(TREES if len(paths) > LEAF_ROWS else 1):
        links = np.hstack([leaf[_links(vectors[leaf], radius)] for leaf in _leaves(vectors, random)])
        group_of = _joined(group_of[links], len(paths))[group_of]
    grouped = np.flatnonzero(np.bincount(group_of)[group_of] > 1)
    groups: dict[int, list[str]] = {}
    for group, path in zip(group_of[grouped].tolist(), paths.take(grouped).to_pylist(), strict=True):
        groups.setdefault(group, []).append(path)
    return sorted(map(sorted, groups.values()), key=lambda group: (-len(group), group))


def _sketches(pool: Pool) -> tuple[pa.ChunkedArray, Floats]:
    """Embeddings in fewer features, which keeps their distances to about a tenth and a million of them in memory."""
    paths, sketches = [], []
    projection = None
    for batch in pool.batches(["path", "embedding"]):
        vectors = embeddings(batch["embedding"])
        if projection is None:
            features = vectors.shape[1]
            axes, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(features, SKETCH_FEATURES)))
            projection = np.asarray(axes * np.sqrt(features / axes.shape[1]), np.float32)
        paths.append(batch["path"])
        sketches.append(vectors @ projection)
    return pa.chunked_array(paths, pa.string()), np.concatenate(sketches or [np.zeros((0, 1), np.float32)])


def _leaves(vectors: Floats, random: np.random.Generator) -> list[Indices]:
    """Halves the rows again and again, at each depth along another direction."""
    depth = max(0, math.ceil(math.log2(len(vectors) / LEAF_ROWS)))
    leaves = [np.arange(len(vectors))]
    for heights in random.standard_normal((depth, vectors.shape[1]), np.float32) @ vectors.T:
        leaves = [half for leaf in leaves for half in np.array_split(leaf[heights[leaf].argsort()], 2)]
    return leaves


def _links(vectors: Floats, radius: float) -> Indices:
    """[2, links] that join near-duplicates: no more than there are rows, however many pairs there are."""
    halves = squared_lengths(vectors) / 2
    closeness = vectors @ vectors.T
    closeness -= halves
    np.fill_diagonal(closeness, -np.inf)
    pairs = np.stack(np.divmod(np.flatnonzero(closeness >= (halves - radius)[:, None]), len(vectors)))
    if pairs.shape[1] <= len(vectors):
        return pairs
    _, firsts, group_of = np.unique(_joined(pairs, len(vectors)), return_index=True, return_inverse=True)
    return np.stack([np.arange(len(vectors)), firsts[group_of]])


def _joined(links: Indices, count: int) -> Indices:
    """A new number for each of `count` groups, the same for those that are linked."""
    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.intp)
