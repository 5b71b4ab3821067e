"""The command line: parse, call a step, print."""

import atexit
import gc
import sys
from collections.abc import Sequence

from armillary.cli.terminal import plain_endings
from armillary.fitting.allocator import keep_freed_memory


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
        _spare_the_collector()
        if "--on" not in arguments:  # the blocks will pass through this process
            keep_freed_memory()
    with plain_endings():
        from armillary.cli.application import application  # here, an early Ctrl-C is caught too

        application(arguments)(arguments, prog_name="armillary")


def _spare_the_collector() -> None:
    """A quarter of a short command's time went on searching the libraries for garbage."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
