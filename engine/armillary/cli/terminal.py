"""How a command speaks and ends: short lines on standard error, and a telling exit status."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from armillary.errors import ArmillaryError, DriftError

FAILED, DRIFTED, SIGNALLED = 1, 3, 128
STOPS = ("SIGINT", "SIGTERM", "SIGHUP")


class Stopped(SystemExit):
    """A signal, as an exception that unwinds the stack, and that no library takes for its own."""


@contextmanager
def plain_endings() -> Iterator[None]:
    try:
        with _logging(), _catching_signals(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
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
