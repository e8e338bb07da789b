"""Users' text on its way to a terminal."""

import re

# Control codes, line separators, marks that reverse the writing direction, and the undecodable bytes of a file name.
STEERING = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(line: str) -> str:
    """Spells out whatever would steer the terminal, line breaks included. Every script stays as it is."""
    return STEERING.sub(lambda match: ascii(match[0])[1:-1], line)


def printable_lines(message: str) -> str:
    return "\n".join(map(printable, message.split("\n")))


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"1 {singular}" if count == 1 else f"{count:,} {plural or singular + 's'}"
