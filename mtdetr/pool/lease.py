"""One writer at a time in a folder on S3, which has no locks and can't tell that a process has died.

A writer makes a claim, and may go on once it has seen no other. It waits before it removes the claim of a writer whose
pulse has only just stopped. That wait is a courtesy, and safety rests on no clock: an upload gets its real name only
after its claim was seen to stand, and whoever takes a folder over first removes the claim and then the uploads.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic, sleep
from uuid import uuid4

from mtdetr.console import say
from mtdetr.errors import UserError
from mtdetr.files import PARTIAL_SUFFIX, BusyError
from mtdetr.s3 import S3Path

PREFIX = ".writer-"
SECONDS_BETWEEN_PULSES = 5.0
SECONDS_UNTIL_DEAD = 30.0


class Lease:
    def __init__(self, folder: S3Path) -> None:
        self.path = folder
        self._id = uuid4().hex
        self._claim, self._pulse = (folder / f"{PREFIX}{self._id}.{kind}" for kind in ("claim", "pulse"))

    def write(self, name: str, content: bytes) -> None:
        upload = self.path / f".{name}.{self._id}{PARTIAL_SUFFIX}"
        try:
            upload.write_bytes(content)
            self._confirm()
            upload.replace(self.path / name)
        except FileNotFoundError:
            raise BusyError(self.path) from None
        except BaseException:
            with suppress(OSError, UserError):
                upload.unlink()
            raise

    def remove(self, name: str) -> None:
        self._confirm()
        (self.path / name).unlink(missing_ok=True)

    def _confirm(self) -> None:
        if not self._claim.is_file():
            raise BusyError(self.path)

    def _others(self) -> tuple[dict[S3Path, float], float]:
        """What other writers have put in the folder, with its time, and the time of this one's claim."""
        times = {path: path.stat().st_mtime_ns / 1e9 for path in self.path.glob(f"{PREFIX}*")}
        if self._claim not in times:
            raise BusyError(self.path)
        claimed = times.pop(self._claim)
        return times, claimed

    def _take(self) -> None:
        self._claim.write_bytes(b"")
        started = monotonic()
        others, claimed = self._others()
        # Both times are the server's. A claim with no pulse is one of a writer that has not begun.
        while pulses := [time for path, time in others.items() if path.name.endswith(".pulse")]:
            left = SECONDS_UNTIL_DEAD - (claimed - max(pulses)) - (monotonic() - started)
            if left <= 0:
                break
            if monotonic() - started < SECONDS_BETWEEN_PULSES / 5:
                say(f"{self.path} was being written just now. Waiting up to {left:.0f} s to see if that has ended.")
            sleep(SECONDS_BETWEEN_PULSES / 5)
            earlier, (others, _) = others, self._others()
            if others.items() - earlier.items():
                raise BusyError(self.path)
        for path in sorted(others):
            path.unlink(missing_ok=True)
        self._pulse.write_bytes(b"")

    def _beat(self, stop: threading.Event) -> None:
        while not stop.wait(SECONDS_BETWEEN_PULSES):
            with suppress(OSError, UserError):  # If S3 stays away, the next write says so.
                self._confirm()
                self._pulse.write_bytes(b"")

    @contextmanager
    def held(self) -> Iterator["Lease"]:
        stop = threading.Event()
        heart = threading.Thread(target=self._beat, args=[stop], daemon=True)
        try:
            self._take()
            heart.start()
            yield self
        finally:
            stop.set()
            if heart.is_alive():
                heart.join()
            with suppress(OSError, UserError):
                self._pulse.unlink(missing_ok=True)
                self._claim.unlink(missing_ok=True)
