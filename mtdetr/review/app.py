"""Opens a pool in the FiftyOne App. FiftyOne is imported only then: it is optional, and slow to import."""

import os
import sys
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Self
from urllib.parse import quote

from mtdetr.console import say
from mtdetr.errors import UserError
from mtdetr.files import locked
from mtdetr.locations import Location
from mtdetr.pool.store import PoolSource, open_filled_pool
from mtdetr.review.ports import LOOPBACK, free_port
from mtdetr.review.previews import local_folder

if TYPE_CHECKING:
    from mtdetr.review.server import AppServer

IMPORT_LOCK_NAME = ".review.lock"


@dataclass(frozen=True)
class Review:
    """A running App. It stops when this is closed or dropped, and the database stops when Python ends."""

    url: str
    pool: Location
    dataset: str
    """The name to give `fiftyone.load_dataset`."""
    images: int
    imported: int
    """Images that this call added or renewed."""
    _server: "AppServer" = field(repr=False)

    def wait(self) -> None:
        """Blocks until Ctrl-C, then closes."""
        with self, suppress(KeyboardInterrupt):
            if self._server.child.poll() is None:
                self._server.wait()
                raise UserError("The FiftyOne App stopped by itself. Edits are saved; run `mtdetr review` again.")

    def close(self) -> None:
        self._server.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def review(pool: PoolSource | None = None, *, port: int = 5151, open_browser: bool = True, wait: bool = True) -> Review:
    """Imports what is new in the pool and serves the App on loopback. Port 0 takes any free one."""
    if find_spec("fiftyone") is None:
        raise UserError('Review needs FiftyOne. In the mtdetr folder, run: pip install ".[review]"')
    opened = open_filled_pool(pool)
    port = free_port(port)
    os.environ["FIFTYONE_DO_NOT_TRACK"] = "true"
    with _stdout_to_stderr():
        from mtdetr.review.database import connect
        from mtdetr.review.dataset import FIRST_VIEW, open_dataset
        from mtdetr.review.importing import import_pool
        from mtdetr.review.server import AppServer

        connect()
        # The server takes seconds to start, and does so during the import.
        server = AppServer(port)
        try:
            with locked(local_folder(opened.path) / IMPORT_LOCK_NAME):
                dataset = open_dataset(opened)
                imported = import_pool(opened, dataset)
            server.wait_until_listening()
        except BaseException:
            server.stop()
            raise
        url = f"http://{LOOPBACK}:{port}/datasets/{quote(dataset.name)}?view={FIRST_VIEW}"
        running = Review(url, opened.path, dataset.name, len(dataset), imported, server)
        if open_browser:
            webbrowser.open(url)
    if wait:
        say(f"{running.images:,} images are open at {url}\nEdits are saved as you make them. Ctrl-C stops the App.")
        running.wait()
    return running


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """FiftyOne's logger and the processes that it starts keep the stdout that they find, so this outlasts the block."""
    sys.stdout.flush()
    stdout = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
