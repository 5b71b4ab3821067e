"""Settings under which glibc reuses a block's memory for the next, instead of paging it in anew."""

import ctypes
import platform

KEPT_BYTES = 2**29
HEAP_BYTES = 2**26  # each thread allocates from heaps of this size
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3

WORKER_ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": KEPT_BYTES,
    "MALLOC_MMAP_MAX_": 0,
    "MALLOC_ARENA_MAX": 1,
}


def keep_freed_memory() -> None:
    """For the threads of a process that is ours alone: it cannot be undone."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    # An old glibc refuses so high a threshold, without which the other two do harm.
    if mallopt(_M_MMAP_THRESHOLD, HEAP_BYTES):
        mallopt(_M_TRIM_THRESHOLD, KEPT_BYTES)
        mallopt(_M_TOP_PAD, HEAP_BYTES)
