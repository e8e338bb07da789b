"""A pool's folder in the hands of its one writer, on a disk or on S3."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from mtdetr.files import LOCK_NAME, PARTIAL_SUFFIX, sole_writer, write_bytes
from mtdetr.locations import Location
from mtdetr.pool import lease
from mtdetr.pool.manifest import MANIFEST_NAME


@dataclass(frozen=True)
class Locked:
    path: Path

    def write(self, name: str, content: bytes) -> None:
        write_bytes(self.path / name, content)

    def remove(self, name: str) -> None:
        (self.path / name).unlink()


HeldFolder = Locked | lease.Lease
"""Each `write` and `remove` is one step to a reader."""


def is_vacant(folder: Location) -> bool:
    """Whether it holds no more than a writer leaves that is killed before it has written the manifest."""
    ours = (LOCK_NAME, lease.PREFIX, f".{MANIFEST_NAME}.")
    return not folder.is_file() and all(entry.name.startswith(ours) for entry in folder.glob("*"))


@contextmanager
def holding(folder: Location) -> Iterator[HeldFolder]:
    """Refuses a second writer, and clears what an earlier one has left half done."""
    with ExitStack() as stack:
        held: HeldFolder
        if isinstance(folder, Path):
            stack.enter_context(sole_writer(folder))
            held = Locked(folder)
        else:
            held = stack.enter_context(lease.Lease(folder).held())
        for name in [partial.name for partial in folder.glob(f".*{PARTIAL_SUFFIX}*")]:
            held.remove(name)
        yield held
