"""The threads that work on blocks, and the limit that keeps BLAS from starting its own."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Lock, current_thread, main_thread

from threadpoolctl import ThreadpoolController

_in_block = ContextVar("in_block", default=False)
_lock, _shared, _holders = Lock(), ExitStack(), 0


def pool(threads: int, name: str = "armillary") -> ThreadPoolExecutor:
    """A lasting pool. Each process has its own, because threads do not survive a fork."""
    return _pool(threads, name, os.getpid())


def is_nested() -> bool:
    """Whether this thread is working on a block. If it waited for the pool, it could deadlock."""
    return _in_block.get()


@contextmanager
def working_on_block() -> Iterator[None]:
    token = _in_block.set(True)
    try:
        with one_blas_thread():
            yield
    finally:
        _in_block.reset(token)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread, which gives the same bits on any number of cores.

    The limit applies to the whole process, so it is lifted when its last holder leaves.
    """
    global _holders
    with ExitStack() as own:
        with _lock:
            if current_thread() is main_thread():
                own.enter_context(_limit())
            elif not _holders and any(lib.num_threads != 1 for lib in _blas().lib_controllers):
                # Only the thread that set a limit can lift it, and this one may not be the last.
                keeper, held = pool(1, "armillary-blas"), ExitStack()
                keeper.submit(lambda: held.enter_context(_limit())).result()
                _shared.callback(lambda: keeper.submit(held.close).result())
            _holders += 1
        try:
            yield
        finally:
            with _lock:
                own.close()
                _holders -= 1
                if not _holders:
                    _shared.close()


def _limit() -> AbstractContextManager[object]:
    return _blas().limit(limits=1)


@cache
def _blas() -> ThreadpoolController:
    """Cached, because finding the libraries takes milliseconds."""
    import scipy.linalg  # noqa: F401 - it brings a BLAS of its own, which must be found too

    return ThreadpoolController().select(user_api="blas")


@cache
def _pool(threads: int, name: str, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix=name)
