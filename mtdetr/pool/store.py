"""Names a pool, finds it and reads it, a few rows at a time."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mtdetr.console import say
from mtdetr.data.listing import absolute
from mtdetr.errors import UserError
from mtdetr.locations import AnyPath, Location, locate
from mtdetr.pool.manifest import MANIFEST_NAME, Manifest
from mtdetr.pool.rows import Row, from_batch
from mtdetr.text import slug

PoolSource = AnyPath

POOLS = Path("pools")
FAILURES_NAME = "_failed.json"
FINGERPRINT_KEY = b"mtdetr.fingerprint"
ROWS_PER_READ = 512


@dataclass(frozen=True)
class Pool:
    path: Location
    manifest: Manifest

    def parts(self) -> list[Location]:
        return sorted(self.path.glob("[!._]*.parquet"))

    def read_part(self, part: Location, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        try:
            with pq.ParquetFile(part if isinstance(part, Path) else part.open("rb")) as file:
                if (file.schema_arrow.metadata or {}).get(FINGERPRINT_KEY) != self.manifest.fingerprint.encode():
                    raise UserError(f"{part} does not come from this pool's model. Move it out of the pool.")
                yield from file.iter_batches(ROWS_PER_READ, columns=columns)
        except FileNotFoundError:
            return  # A writer removed it just now, because all its images had changed.
        except (pa.ArrowInvalid, OSError) as error:
            # For a bad footer or page pyarrow raises an OSError with no number, as it does for an outage of S3.
            if isinstance(error, OSError) and (error.errno or not isinstance(part, Path)):
                raise
            raise UserError(f"{part} is damaged. Delete it and run `mtdetr pseudolabel` again.") from None

    def batches(self, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        for part in self.parts():
            yield from self.read_part(part, columns)

    def rows(self) -> Iterator[Row]:
        for batch in self.batches():
            yield from from_batch(batch, self.manifest)

    def count(self) -> int:
        return sum(map(len, self.batches(["width"])))

    def failures(self) -> dict[str, str]:
        """The reason for each image that has no row."""
        path = self.path / FAILURES_NAME
        try:
            return {failure["path"]: failure["reason"] for failure in json.loads(path.read_bytes())}
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged. Delete it and run `mtdetr pseudolabel` again.") from None


def default_folder(images: AnyPath, fingerprint: str, keep: int | None = None) -> Path:
    """The same for the same images, model and `keep`, so that the same command continues its pool."""
    source = locate(images)
    if isinstance(source, Path):
        source = source.resolve() if source.is_dir() else absolute(source)
    name = slug(source.name, r"\w")[:40] or "images"
    place = hashlib.sha256(os.fsencode(source)).hexdigest()[:6]
    return POOLS / f"{name}-{place}-{fingerprint[:8]}{f'-keep{keep}' if keep else ''}"


def newest_pool() -> Path:
    """The pool that `pseudolabel` worked on last, under ./pools or directly in the current folder."""
    manifests = [*POOLS.glob(f"*/{MANIFEST_NAME}"), *Path().glob(f"*/{MANIFEST_NAME}")]
    if not manifests:
        raise UserError("There is no pool here or under ./pools. Run `mtdetr pseudolabel IMAGES`, or name a pool.")
    return max(manifests, key=lambda manifest: manifest.stat().st_mtime_ns).parent


def open_pool(source: PoolSource | None = None) -> Pool:
    """The named pool, or else the newest, which it names on stderr."""
    if source is None:
        source = newest_pool()
        say(f"Using the newest pool, {source}.")
    path = locate(source)
    return Pool(path, Manifest.read(path))


def open_filled_pool(source: PoolSource | None = None) -> Pool:
    pool = open_pool(source)
    if not pool.parts():
        raise UserError(
            f"The pool {pool.path} has no labelled images. Run `mtdetr pseudolabel` again; "
            f"{FAILURES_NAME} in the pool lists any that failed."
        )
    return pool
