"""Opens a pool in the FiftyOne App. FiftyOne is imported only then: it is optional, and slow to import."""

import webbrowser
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from mtdetr.console import say, working
from mtdetr.database import connected, require_fiftyone
from mtdetr.errors import UserError
from mtdetr.locations import Location
from mtdetr.pool.store import PoolSource, open_filled_pool
from mtdetr.review.ports import LOOPBACK, free_port

if TYPE_CHECKING:
    from mtdetr.review.server import AppServer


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


def review(
    pool: PoolSource | None = None,
    *,
    classes: Sequence[str] = (),
    port: int = 5151,
    open_browser: bool = True,
    wait: bool = True,
) -> Review:
    """Imports what is new in the pool and serves the App on loopback. Port 0 takes any free one.

    `classes` are offered beside the model's, from now on.
    """
    require_fiftyone()
    opened = open_filled_pool(pool)
    port = free_port(port)
    with connected():
        from mtdetr.review.preparing import prepare
        from mtdetr.review.server import AppServer, install_plugin
        from mtdetr.review.workspace import address_of

        install_plugin()
        # The server takes seconds to start, and does so during the import.
        server = AppServer(port, opened.manifest.id)
        try:
            dataset, imported = prepare(opened, [classes] if isinstance(classes, str) else classes)
            with working("Starting the App"):
                server.wait_until_listening()
        except BaseException:
            server.stop()
            raise
        url = f"http://{LOOPBACK}:{port}{address_of(dataset)}"
        running = Review(url, opened.path, dataset.name, len(dataset), imported, server)
        if open_browser:
            webbrowser.open(url)
    if wait:
        say(f"{running.images:,} images are open at {url}\nEdits are saved as you make them. Ctrl-C stops the App.")
        running.wait()
    return running
