"""The entry point of the command line, with its messages and its exit status."""

import atexit
import gc
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NoReturn

from armillary.errors import ArmillaryError, DriftError
from armillary.options.spelling import Caller, called_by
from armillary.parallel.allocator import keep_freed_memory

FAILED, DRIFTED, SIGNALLED = 1, 3, 128
STOPS = ("SIGINT", "SIGTERM", "SIGHUP")


class Stopped(SystemExit):
    """A signal as an exception, which unwinds the stack and which no library catches."""


@contextmanager
def plain_endings() -> Iterator[None]:
    """Turn errors and signals into a short message and an exit status."""
    try:
        with _logging(), _catching_signals(), warnings.catch_warnings():
            say_once = cache(_say)  # a command may open the same input twice
            warnings.showwarning = lambda message, *_, **__: say_once(f"warning: {message}")
            yield
    except Stopped as stop:
        name = signal.Signals(stop.args[0] - SIGNALLED).name
        _say(f"Stopped by {name}. No output is half written, and a repeated fit resumes.")
        raise
    except Exception as error:
        if os.environ.get("ARMILLARY_DEBUG"):
            raise
        _say(f"error: {_explain(error)}")
        sys.exit(DRIFTED if isinstance(error, DriftError) else FAILED)


@contextmanager
def _logging() -> Iterator[None]:
    log, handler = logging.getLogger("armillary"), logging.StreamHandler()
    if not sys.stderr.isatty():
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def _catching_signals() -> Iterator[None]:
    with ExitStack() as stack:
        for stop in signal.Signals:
            # What nohup or a shell has set to be ignored stays so.
            if stop.name in STOPS and signal.getsignal(stop) != signal.SIG_IGN:
                stack.callback(signal.signal, stop, signal.signal(stop, _stop))
        yield


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _stop(number: int, _: Any) -> NoReturn:
    signal.signal(number, signal.SIG_DFL)  # a second one does not wait for the tidying
    raise Stopped(SIGNALLED + number)


def _explain(error: Exception) -> str:
    if isinstance(error, ArmillaryError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
    if isinstance(error, MemoryError):
        return f"Out of memory. Use a smaller map, or fewer threads or workers. {error}"
    return (
        f"unexpected {type(error).__name__}: {error!s:.500}\n"
        "Set ARMILLARY_DEBUG=1 to see where it arose."
    )


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
        _spare_the_collector()
        if "--on" not in arguments:  # the blocks will pass through this process
            keep_freed_memory()
    with called_by(Caller("command")), plain_endings():
        # Imported here, so that Ctrl-C during the imports ends as plainly as a later one.
        from armillary.commands.application import application

        application(arguments)(arguments, prog_name="armillary")


def _spare_the_collector() -> None:
    """Collect garbage less often: searching the libraries takes a quarter of a short command."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
