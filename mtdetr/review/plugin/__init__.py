"""The FiftyOne plugin. `mtdetr review` copies this folder to FiftyOne's plugins; the operators stay in the package."""

from typing import Any


def register(plugin: Any) -> None:
    from mtdetr.review.operators import OPERATORS

    for operator in OPERATORS:
        plugin.register(operator)
