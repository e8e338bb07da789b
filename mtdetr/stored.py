"""Reads the JSON of a stored format, which says its own version."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import ValidationError

from mtdetr.errors import UserError, first_problem, refuse_newer_format

Parsed = TypeVar("Parsed")


def parse_stored(text: str | bytes, build: Callable[[Any], Parsed], version: int, name: object, fix: str) -> Parsed:
    """The version is checked first: what a later one holds would otherwise pass for damage."""
    try:
        fields = json.loads(text)
        refuse_newer_format(str(name), fields["format_version"], version)
        return build(fields)
    except (ValueError, KeyError, TypeError) as error:
        reason = first_problem(error) if isinstance(error, ValidationError) else error
        reason = f"it has no {error}" if isinstance(error, KeyError) else reason
        raise UserError(f"{name} is damaged ({reason}). {fix}") from None
