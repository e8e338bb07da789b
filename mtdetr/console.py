"""Messages and progress bars. Both go to stderr, so that stdout is left to results."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from mtdetr.text import printable, printable_lines

# No markup, emoji codes or highlighting: class and file names are shown as they are.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

SECONDS_TO_FIRST_LOG_LINE, SECONDS_BETWEEN_LOG_LINES = 5, 30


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
        self._started = monotonic()
        self._next_log_line = self._started + SECONDS_TO_FIRST_LOG_LINE

    def advance(self, count: int = 1, *, completed: float | None = None, note: str = "") -> None:
        """Counts `count` more units. Pass `completed` when the total is not in those units."""
        self._count += count
        now = monotonic()
        rate = f"{self._count / max(now - self._started, 1e-9):.1f} {self._unit}/s"
        status = f"{rate}, {printable(note)}" if note else rate
        self._display.update(self._task, advance=count, completed=completed, status=status)
        if not console.is_terminal and now > self._next_log_line:
            self._next_log_line = now + SECONDS_BETWEEN_LOG_LINES
            task = self._display.tasks[0]
            left = f", {timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
            say(f"{task.description}: {task.percentage:.0f}%, {status}{left}")


@contextmanager
def progress(title: str, total: float, unit: str, completed: float = 0) -> Iterator[Bar]:
    status = TextColumn("{task.fields[status]}", markup=False)
    with _display(TaskProgressColumn(), status, TimeRemainingColumn()) as display:
        yield Bar(display, title, total, unit, completed)


@contextmanager
def working(title: str) -> Iterator[None]:
    """For seconds of work that can't be counted: a terminal shows the time so far, and a log file nothing."""
    # Libraries are imported in such blocks, and their loggers would keep rich's stand-in for stderr.
    with _display(TimeElapsedColumn(), redirect_stderr=False) as display:
        display.add_task(printable(title), total=None)
        yield


def _display(*columns: ProgressColumn, redirect_stderr: bool = True) -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=redirect_stderr,
        disable=not console.is_terminal,
        refresh_per_second=2,
    )
