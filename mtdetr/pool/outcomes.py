"""From images to rows. This process, a GPU's worker and a Ray actor all do it with this code."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from mtdetr.errors import ImageError, UserError
from mtdetr.pool.rows import Row
from mtdetr.pool.worklist import Job
from mtdetr.runtimes.loading import load_fastest
from mtdetr.runtimes.model import Model


@dataclass(frozen=True)
class Failure:
    path: str
    reason: str


@dataclass(frozen=True)
class Started:
    """What the rows that follow were computed with."""

    runtime: str
    device: str

    @classmethod
    def of(cls, model: Model) -> "Started":
        return cls(model.runtime.name, str(model.runtime.device))


Outcome = Started | Row | Failure


@dataclass(frozen=True)
class Order:
    """All that another process needs to make rows for one pool."""

    source: str
    runtime: str | None
    fingerprint: str
    keep: int | None
    batch_size: int | None
    share: int = 0
    """About how many images each process will get."""

    def load(self, device: str) -> Model:
        model = load_fastest(self.source, runtime=self.runtime, device=device)
        if model.card.fingerprint != self.fingerprint:
            raise UserError(f"{self.source} has changed since labelling began. Wait until its training has ended.")
        model.expect(self.share)
        return model

    def label(self, model: Model, jobs: Iterable[Job]) -> Iterator[Outcome]:
        """One row or one failure for each job, not in order."""
        running: dict[int, Job] = {}

        def paths() -> Iterator[str]:
            for index, job in enumerate(jobs):
                running[index] = job
                yield job[0]

        yield Started.of(model)
        for index, result in model.stream(paths(), self.batch_size):
            path, stamp = running.pop(index)
            if isinstance(result, ImageError):
                yield Failure(path, result.reason)
            elif stamp is None:
                yield Failure(path, "it appeared only after labelling had started")
            elif path.encode(errors="replace").decode() != path:
                yield Failure(path, "its path is not UTF-8, which Parquet needs; rename it")
            elif not result.is_finite():
                yield Failure(path, "the model's output is not finite")
            else:
                yield Row.from_result(path, stamp, result, self.keep)
