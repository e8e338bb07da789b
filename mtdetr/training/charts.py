"""Lays out a line chart for the report's SVG template."""

import math
from dataclasses import dataclass

WIDTH, HEIGHT = 440, 200
LEFT, RIGHT, TOP, BOTTOM = 40, 16, 10, 24
MAX_POINTS = 150

Series = dict[str, list[tuple[float, float]]]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: Series
    """In pixels."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _ticks(largest: float) -> list[float]:
    """Round values from zero to `largest` or just over."""
    largest = largest or 1
    unit = 10 ** math.floor(math.log10(largest / 5))
    unit *= next(factor for factor in (1, 2, 5, 10) if largest / (unit * factor) <= 5)
    return [index * unit for index in range(math.ceil(largest / unit) + 1)]


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    size = math.ceil(len(points) / MAX_POINTS)
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [(group[-1][0], sum(y for _, y in group) / len(group)) for group in groups]


def line_chart(title: str, series: Series, steps: int) -> Chart | None:
    series = {name: _thinned(points) for name, points in series.items() if points}
    if not series:
        return None
    y_ticks = _ticks(max(y for points in series.values() for _, y in points))

    def place(x: float, y: float) -> tuple[float, float]:
        return (
            round(LEFT + x / steps * (WIDTH - LEFT - RIGHT), 1),
            round(HEIGHT - BOTTOM - y / y_ticks[-1] * (HEIGHT - TOP - BOTTOM), 1),
        )

    return Chart(
        title,
        {name: [place(*point) for point in points] for name, points in series.items()},
        [(place(x, 0)[0], f"{x:,.0f}") for x in _ticks(steps) if x <= steps and x == int(x)],
        [(place(0, y)[1], f"{y:g}") for y in y_ticks],
    )
