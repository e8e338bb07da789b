"""Messages and progress bars. Both go to stderr, so that stdout is left to results."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from mtdetr.text import printable, printable_lines

# No markup, emoji codes or highlighting: class and file names are shown as they are.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

SECONDS_BETWEEN_LOG_LINES = 30


def say(message: str) -> None:
    console.print(printable_lines(message))


class Bar:
    """Progress through `total`, with a rate and the time left. In a log file it is a line now and then."""

    def __init__(self, display: Progress, title: str, total: float, unit: str, completed: float) -> None:
        self._display = display
        self._task = display.add_task(printable(title), total=total, status="")
        display.tasks[0].completed = completed
        self._unit = unit
        self._count = 0
        self._started = self._logged = monotonic()

    def advance(self, count: int = 1, *, completed: float | None = None, note: str = "") -> None:
        """Counts `count` more units. Pass `completed` when the total is not in those units."""
        self._count += count
        now = monotonic()
        status = f"{self._count / max(now - self._started, 1e-9):.1f} {self._unit}/s {printable(note)}".strip()
        self._display.update(self._task, advance=count, completed=completed, status=status)
        if not console.is_terminal and now - self._logged > SECONDS_BETWEEN_LOG_LINES:
            self._logged = now
            task = self._display.tasks[0]
            say(f"{task.description}: {task.percentage:.0f}%, {status}, {task.time_remaining or 0:.0f} s left")


@contextmanager
def progress(title: str, total: float, unit: str, completed: float = 0) -> Iterator[Bar]:
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
        refresh_per_second=2,
    )
    with display:
        yield Bar(display, title, total, unit, completed)
