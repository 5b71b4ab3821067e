"""The command line: parse, call a step, print."""

import sys
from collections.abc import Sequence

from armillary.cli.terminal import plain_endings


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    with plain_endings():
        from armillary.cli.application import application  # here, an early Ctrl-C is caught too

        application(arguments)(arguments, prog_name="armillary")
