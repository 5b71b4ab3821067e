"""Faults that the user can mend. The command line prints them without a traceback."""

from collections.abc import Iterable

LONGEST_LINE = 1_500


class ArmillaryError(ValueError):
    """Bad input or settings. The message names the thing, the evidence and the way out."""

    def __str__(self) -> str:
        """Evidence can be as long as the input, so the middle of a vast line is left out."""
        half = LONGEST_LINE // 2
        return "\n".join(
            line if len(line) <= LONGEST_LINE else f"{line[:half]} … {line[-half:]}"
            for line in super().__str__().split("\n")
        )


class NoFilesError(ArmillaryError):
    """A glob or a folder stands for no file."""


class DriftError(ArmillaryError):
    """Nothing went wrong but the data: it has moved further than was allowed."""


def preview(names: Iterable[object], most: int = 12) -> str:
    """List names for a message, cut short when there are many."""
    texts = [str(name) for name in names]
    shown = ", ".join(texts[:most])
    return shown if len(texts) <= most else f"{shown} and {len(texts) - most:,} more"
