"""Errors that the user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable

from armillary.options.base import flag
from armillary.options.spelling import Spelled

LONGEST_LINE = 1_500


class ArmillaryError(Spelled, ValueError):
    """Bad input or options. The message says what is wrong, where, and how to fix it.

    Examples
    --------
    >>> import armillary as arm
    >>> try:
    ...     arm.simulate(seed=-1)
    ... except arm.ArmillaryError as error:
    ...     print(error)
    seed is -1. Give a whole number of at least 0.
    """

    def __str__(self) -> str:
        # A message may quote input of any length, so the middle of a very long line is left out.
        half = LONGEST_LINE // 2
        return "\n".join(
            line if len(line) <= LONGEST_LINE else f"{line[:half]} … {line[-half:]}"
            for line in super().__str__().split("\n")
        )


class OptionError(ArmillaryError):
    """One option has a wrong value. A recipe reports this under the option's key."""

    def __init__(self, key: str, fault: str) -> None:
        super().__init__(f"{flag(key)} {fault}")
        self.key, self.fault = key, fault

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.key, self.fault), vars(self)


class NoFilesError(ArmillaryError):
    """A glob or a folder matches no file."""


class DriftError(ArmillaryError):
    """New rows differ from the reference rows by more than was allowed."""


def preview(names: Iterable[object], most: int = 12) -> str:
    """List names for a message, cut short when there are many."""
    texts = [str(name) for name in names]
    # Quotes keep a name that looks like a flag from being respelled as an option.
    shown = ", ".join(repr(text) if "--" in text else text for text in texts[:most])
    return shown if len(texts) <= most else f"{shown} and {len(texts) - most:,} more"


def printable(text: object) -> str:
    """Text on one line. Control characters from a file must not reach a terminal or a header."""
    return "".join(letter if letter.isprintable() else " " for letter in str(text))
