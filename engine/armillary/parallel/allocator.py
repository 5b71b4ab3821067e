"""Settings that make glibc's malloc reuse one block's memory for the next, which is faster."""

import ctypes
import platform
from functools import cache

KEPT_BYTES = 2**29
HEAP_BYTES = 2**26  # each thread allocates from heaps of this size
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3

WORKER_ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": KEPT_BYTES,
    "MALLOC_MMAP_MAX_": 0,
    "MALLOC_ARENA_MAX": 1,
}


def keep_freed_memory() -> None:
    """Stop malloc from returning freed memory. This cannot be undone, so only the CLI calls it."""
    if not (glibc := _glibc()):
        return
    mallopt = glibc.mallopt
    # An old glibc refuses so high a threshold, without which the other two do harm.
    if mallopt(_M_MMAP_THRESHOLD, HEAP_BYTES):
        mallopt(_M_TRIM_THRESHOLD, KEPT_BYTES)
        mallopt(_M_TOP_PAD, HEAP_BYTES)


def release_freed_memory() -> None:
    """Return to the system the freed memory that malloc has kept."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
