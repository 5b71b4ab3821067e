"""One BLAS thread: it gives the same bits on any machine, and leaves the cores to the blocks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock

from threadpoolctl import ThreadpoolController

_lock, _limit, _holders = Lock(), ExitStack(), 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so it is lifted when its last holder leaves."""
    global _holders
    with _lock:
        if not _holders:
            _limit.enter_context(_blas().limit(limits=1))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()


@cache
def _blas() -> ThreadpoolController:
    """Finding the libraries takes milliseconds, which a small fit would notice."""
    return ThreadpoolController().select(user_api="blas")
