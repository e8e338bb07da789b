"""One image's row, and its Arrow form."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from mtdetr.locations import Stamp
from mtdetr.model.result import Floats, Result
from mtdetr.pool.manifest import Manifest

DOUBTFUL_QUERIES = 10


def uncertainty(probs: Floats) -> float:
    """0 to 1, from [queries, classes + 1]: one minus the margin between a query's two likeliest outcomes.

    "No object" is an outcome, so doubt that a thing is there counts like doubt about what it is. Only the most
    doubtful queries are averaged, because the rest are mostly background and would drown them.
    """
    second, first = np.sort(probs, axis=1)[:, -2:].T
    return float(np.sort(1 - (first - second))[-DOUBTFUL_QUERIES:].mean())


@dataclass(frozen=True)
class Row:
    path: str
    stamp: Stamp
    uncertainty: float
    result: Result

    @classmethod
    def from_result(cls, path: str, stamp: Stamp, result: Result, keep: int | None) -> Self:
        kept = slice(None) if keep is None else np.argsort(result.probs[:, -1], kind="stable")[:keep]
        # Copies, so that a waiting row doesn't hold on to its whole batch.
        stored = replace(
            result, boxes=result.boxes[kept].copy(), probs=result.probs[kept].copy(), embedding=result.embedding.copy()
        )
        return cls(path, stamp, uncertainty(result.probs), stored)

    @property
    def nbytes(self) -> int:
        return self.result.boxes.nbytes + self.result.probs.nbytes + self.result.embedding.nbytes


def _matrix_column(matrices: Sequence[Floats]) -> pa.Array:
    lines = pa.FixedSizeListArray.from_arrays(np.concatenate(matrices).ravel(), matrices[0].shape[1])
    return pa.ListArray.from_arrays(np.cumsum([0, *map(len, matrices)], dtype=np.int32), lines)


def _matrices(column: pa.Array) -> list[Floats]:
    lines = column.flatten()
    stacked = lines.flatten().to_numpy().reshape(len(lines), -1)
    return np.split(stacked, np.cumsum(column.value_lengths().to_numpy())[:-1])


def embeddings(column: pa.Array) -> Floats:
    """[rows, features]"""
    return column.flatten().to_numpy().reshape(len(column), -1)


def stamps(batch: pa.RecordBatch) -> list[Stamp]:
    return list(map(Stamp, batch["size_bytes"].to_pylist(), batch["modified_ns"].to_pylist()))


def to_table(rows: Sequence[Row]) -> pa.Table:
    return pa.table(
        {
            "path": pa.array([row.path for row in rows], pa.string()),
            "width": pa.array([row.result.width for row in rows], pa.int32()),
            "height": pa.array([row.result.height for row in rows], pa.int32()),
            "boxes": _matrix_column([row.result.boxes for row in rows]),
            "probs": _matrix_column([row.result.probs for row in rows]),
            "embedding": pa.array([row.result.embedding for row in rows], pa.list_(pa.float32())),
            "uncertainty": pa.array([row.uncertainty for row in rows], pa.float32()),
            "size_bytes": pa.array([row.stamp.size_bytes for row in rows], pa.int64()),
            "modified_ns": pa.array([row.stamp.modified_ns for row in rows], pa.int64()),
        }
    )


def from_batch(batch: pa.RecordBatch, manifest: Manifest) -> Iterator[Row]:
    scalars = batch.select(["path", "width", "height", "uncertainty"]).to_pylist()
    arrays = zip(_matrices(batch["boxes"]), _matrices(batch["probs"]), embeddings(batch["embedding"]), strict=True)
    for row, stamp, (boxes, probs, embedding) in zip(scalars, stamps(batch), arrays, strict=True):
        result = Result(
            boxes, probs, embedding, manifest.classes, manifest.thresholds, row["width"], row["height"], row["path"]
        )
        yield Row(row["path"], stamp, row["uncertainty"], result)
