import io

import pytest
from rich.console import Console

import mtdetr.console
from mtdetr.console import progress, working


@pytest.mark.parametrize("terminal", [True, False])
def test_uncounted_work_shows_in_a_terminal_only(monkeypatch, terminal):
    screen = io.StringIO()
    monkeypatch.setattr(mtdetr.console, "console", Console(file=screen, force_terminal=terminal, _environ={}))
    with working("Starting [it]"):
        assert ("Starting [it]" in screen.getvalue()) == terminal
    assert bool(screen.getvalue()) == terminal


def test_a_log_file_gets_an_early_line_and_then_few(monkeypatch, capfd):
    now = 0
    monkeypatch.setattr(mtdetr.console, "monotonic", lambda: now)
    with progress("Labelling", 100, "images") as bar:
        for now in range(6, 66, 6):  # noqa: B007
            bar.advance(6, note="going well")
    first, second = capfd.readouterr().err.splitlines()
    assert first == "Labelling: 6%, 1.0 images/s, going well"  # One advance gives no time left.
    assert second.startswith("Labelling: 42%, 1.0 images/s, going well, 0:00:") and second.endswith(" left")
