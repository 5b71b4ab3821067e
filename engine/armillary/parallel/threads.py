"""One BLAS thread: it gives the same bits on any machine, and leaves the cores to the blocks."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from threading import Lock, current_thread, main_thread

from threadpoolctl import ThreadpoolController

_lock, _shared, _holders = Lock(), ExitStack(), 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so it is lifted when its last holder leaves."""
    global _holders
    with ExitStack() as own:
        with _lock:
            if current_thread() is main_thread():
                own.enter_context(_limit())
            elif not _holders:
                # Only the thread that set a limit can lift it, and this one may not be the last.
                keeper = _shared.enter_context(ThreadPoolExecutor(1))
                held = ExitStack()
                keeper.submit(lambda: held.enter_context(_limit())).result()
                _shared.callback(keeper.submit, held.close)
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
    """Finding the libraries takes milliseconds, which a small fit would notice."""
    import scipy.linalg  # noqa: F401 - it brings a BLAS of its own, which must be found too

    return ThreadpoolController().select(user_api="blas")
