"""Errors that a user can fix. The CLI prints them without a traceback and exits with code 2."""

from typing import TYPE_CHECKING

from mtdetr.text import printable_lines

if TYPE_CHECKING:
    from pydantic import ValidationError


class UserError(Exception):
    """The message names the cause and the fix, in one or two lines."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class ImageError(UserError):
    """One image can't be used."""

    def __init__(self, source: str, reason: str) -> None:
        super().__init__(f"Can't read the image {source}: {reason}.")
        self.source = source
        self.reason = reason

    def __reduce__(self) -> tuple[type["ImageError"], tuple[str, str]]:
        """So that it can be sent back from a worker process."""
        return type(self), (self.source, self.reason)


def first_problem(error: "ValidationError") -> str:
    """One line from pydantic's list: where the first fault is, and what it is."""
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message


def refuse_newer_format(what: str, found: int, supported: int) -> None:
    if found > supported:
        raise UserError(
            f"{what} has format version {found}, and this mtdetr reads up to version {supported}. Upgrade mtdetr."
        )
