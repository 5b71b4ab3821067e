"""The command line: parse, call a step, print."""

from collections.abc import Sequence

from armillary.cli.application import application
from armillary.cli.terminal import plain_endings


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_endings():
        application()(arguments, prog_name="armillary")
