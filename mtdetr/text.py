"""Users' text on its way to a terminal, or into a name."""

import re

# Control codes, line separators, marks that reverse the writing direction, and the undecodable bytes of a file name.
STEERING = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
QUOTED_CHARACTERS = 300


def printable(line: str) -> str:
    """Spells out whatever would steer the terminal, line breaks included. Every script stays as it is."""
    return STEERING.sub(lambda match: ascii(match[0])[1:-1], line)


def printable_lines(message: str) -> str:
    return "\n".join(map(printable, message.split("\n")))


def one_line(error: object, *, end: bool = False) -> str:
    """Another library's error, to quote in a message of ours. Of a long one, its start or its `end`."""
    text = " ".join(str(error).split())
    return text[-QUOTED_CHARACTERS:] if end else text[:QUOTED_CHARACTERS]


def first_line(error: object) -> str:
    """The same, for an error that goes on with a trace, or with advice that is not for our users."""
    return one_line(str(error).strip().partition("\n")[0])


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"1 {singular}" if count == 1 else f"{count:,} {plural or singular + 's'}"


def slug(name: str, letters: str) -> str:
    """With a dash for each run of other characters than `letters`, a class as regular expressions write it."""
    return re.sub(f"[^{letters}]+", "-", name).strip("-")
