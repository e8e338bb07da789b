"""Reads a pool of any size into the few thousand rows that a plan is chosen from."""

import hashlib
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mtdetr.console import progress
from mtdetr.model.result import Floats
from mtdetr.pool.rows import embeddings
from mtdetr.pool.store import Pool

SAMPLE_ROWS = 4096
SHORTLISTED_ROWS = 2048
"""Shared between the classes' likeliest images and the most uncertain ones."""
ROWS_BETWEEN_CUTS = 4096
COLUMNS = ["path", "probs", "embedding", "uncertainty"]

Keys = NDArray[np.uint64]


@dataclass(frozen=True)
class Summaries:
    """What planning needs to know of N images."""

    paths: NDArray[np.object_]
    embeddings: Floats
    uncertainty: Floats
    scores: Floats
    """[N, classes]: the best score of any query."""
    mass: Floats
    """The sum of the queries' scores: how many objects the model expects."""
    detections: NDArray[np.int64]
    """How many queries pass their threshold."""

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(cls)))

    @classmethod
    def of(cls, batch: pa.RecordBatch, thresholds: Sequence[float]) -> Self:
        probs = _probs(batch)[..., :-1]
        best = probs.max(2)
        return cls(
            np.array(batch["path"].to_pylist(), object),
            embeddings(batch["embedding"]),
            batch["uncertainty"].to_numpy(),
            probs.max(1),
            best.sum(1),
            (best >= np.asarray(thresholds, np.float32)[probs.argmax(2)]).sum(1),
        )


@dataclass(frozen=True)
class Candidates:
    images: Summaries
    """The first `sampled` are a random sample of the pool, and the others were shortlisted."""
    sampled: int
    total: int
    """How many images they were taken from."""


def _lots(paths: Sequence[str]) -> Keys:
    """Random numbers that depend on the path alone, so that no plan depends on how the rows are stored."""
    digests = [hashlib.blake2s(os.fsencode(path), digest_size=8).digest() for path in paths]
    return np.frombuffer(b"".join(digests), "<u8")


def drawn(paths: Collection[str], count: int) -> list[str]:
    """Up to `count` at random, the same each time. A larger draw holds every smaller one."""
    listed = list(paths)
    return [listed[index] for index in np.argsort(_lots(listed))[:count]]


def _probs(batch: pa.RecordBatch) -> Floats:
    """[rows, queries, classes + 1]"""
    queries = batch["probs"].flatten()
    return queries.flatten().to_numpy().reshape(len(batch), -1, queries.type.list_size)


def _keys(paths: Sequence[str], uncertainty: Floats, scores: Floats) -> Keys:
    """[rows, lists]: greater for a row that has more claim to be in the sample, and on each shortlist."""
    lots = _lots(paths)[:, None]
    # The bits of floats that are not negative are in the order of their values. The lot breaks ties.
    values = np.column_stack([uncertainty, scores]).clip(min=0).view(np.uint32).astype(np.uint64)
    return np.hstack([lots, values << np.uint64(32) | lots >> np.uint64(32)])


def _cut(held: list[Summaries], lengths: list[int]) -> tuple[Summaries, Keys]:
    """The rows that are on any list, in the order of the sample; and the key that each list now asks for."""
    images = Summaries.joined(held)
    keys = _keys(images.paths.tolist(), images.uncertainty, images.scores)
    bounds = np.zeros(len(lengths), np.uint64)
    for index, (column, length) in enumerate(zip(keys.T, lengths, strict=True)):
        if len(column) > length:
            bounds[index] = np.partition(column, -length)[-length]
    kept = np.flatnonzero((keys >= bounds).any(1))
    return images[kept[np.argsort(~keys[kept, 0])]], bounds


def read_candidates(pool: Pool, budget: int, known: Collection[str]) -> tuple[Candidates, Summaries]:
    """Also returns the rows of the `known` images, which are no candidates."""
    thresholds = pool.manifest.thresholds
    shortlists = 1 + len(thresholds)
    lengths = [max(SAMPLE_ROWS, 2 * budget)] + [max(SHORTLISTED_ROWS, budget // 2) // shortlists + 1] * shortlists
    bounds = np.zeros(len(lengths), np.uint64)
    held: list[Summaries] = []
    known_rows: list[Summaries] = []
    total = waiting = 0
    parts = pool.parts()
    with progress("Reading the pool", len(parts), "images") as bar:
        for done, part in enumerate(parts):
            for batch in pool.read_part(part, COLUMNS):
                paths = batch["path"].to_pylist()
                is_known = np.array([path in known for path in paths])
                keys = _keys(paths, batch["uncertainty"].to_numpy(), _probs(batch).max(1)[:, :-1])
                wanted = is_known | (keys >= bounds).any(1)
                if wanted.any():
                    rows = Summaries.of(batch.filter(wanted), thresholds)
                    held.append(rows[~is_known[wanted]])
                    known_rows.append(rows[is_known[wanted]])
                    waiting += len(held[-1])
                if waiting >= ROWS_BETWEEN_CUTS:
                    images, bounds = _cut(held, lengths)
                    held, waiting = [images], 0
                total += int((~is_known).sum())
                bar.advance(len(batch), completed=done)
    return Candidates(_cut(held, lengths)[0], min(total, lengths[0]), total), Summaries.joined(known_rows)
