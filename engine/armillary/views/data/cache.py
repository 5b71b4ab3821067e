"""The views' caches: columns held within a memory budget, and the results of recent passes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from threading import Lock, RLock
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import dask
import dask.array as da
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from armillary import progress

Result = TypeVar("Result")

LOCAL_BUDGET = "2.45 GB"
SHARE_OF_WORKERS = 0.35
MAX_ARRAYS = 64


def capacity() -> tuple[int, int]:
    """The number of threads that will read columns, and the bytes of memory to keep those in."""
    threads, budget = CPU_COUNT, parse_bytes(LOCAL_BUDGET)
    if client := progress.current_client():
        client.wait_for_workers(1)
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        threads = sum(worker["nthreads"] for worker in workers)
        budget = int(SHARE_OF_WORKERS * sum(w["memory_limit"] for w in workers)) or budget
    return threads, parse_bytes(dask.config.get("armillary.explorer_memory", budget))


class ArrayCache:
    """Persists the most recently used arrays, here or on the workers. Larger ones stay lazy."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._room: float = budget
        self._pinned: dict[Hashable, list[da.Array]] = {}
        self._recent: OrderedDict[Hashable, da.Array] = OrderedDict()
        self._lock = Lock()
        self._key_locks: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._recent

    def pinned(self, key: Hashable, make: Callable[[], list[da.Array]]) -> list[da.Array]:
        """Arrays that are computed together, and never dropped for others."""
        with self._lock_of(key):
            if key not in self._pinned:
                arrays = make()
                n_bytes = sum(array.nbytes for array in arrays)
                with self._lock:
                    fits = self._make_room(n_bytes)
                    self._room -= n_bytes * fits
                self._pinned[key] = list(dask.persist(*arrays)) if fits else arrays
            return self._pinned[key]

    def reserve(self, n_bytes: int) -> None:
        """Give up part of the budget to data that is held elsewhere."""
        with self._lock:
            if self._make_room(n_bytes):
                self._room -= n_bytes

    def get(self, key: Hashable, make: Callable[[], da.Array]) -> da.Array:
        with self._lock_of(key):
            with self._lock:
                if key in self._recent:
                    self._recent.move_to_end(key)
                    return self._recent[key]
            array = make()
            with self._lock:
                if not self._make_room(array.nbytes):
                    return array
                self._recent[key] = array  # holds its room meanwhile
            kept = array.persist()
            with self._lock:
                if key in self._recent:
                    self._recent[key] = kept
            return kept

    def _lock_of(self, key: Hashable) -> Any:
        """An array is made once, and holds up only the visitors who want the same one."""
        with self._lock:
            return self._key_locks.setdefault(key, RLock())

    def _make_room(self, n_bytes: float) -> bool:
        if n_bytes > self._room:
            return False
        while len(self._recent) >= MAX_ARRAYS or (
            sum(array.nbytes for array in self._recent.values()) + n_bytes > self._room
        ):
            self._recent.popitem(last=False)
        return True


class ResultCache:
    """The last few results of passes."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._known: OrderedDict[Hashable, Any] = OrderedDict()
        self._lock = Lock()

    def get(self, key: Hashable, find: Callable[[], Result]) -> Result:
        with self._lock:
            if key in self._known:
                self._known.move_to_end(key)
                return self._known[key]
        fact = find()  # outside the lock, so that one visitor's long pass holds up no other
        with self._lock:
            self._known[key] = fact
            if len(self._known) > self._size:
                self._known.popitem(last=False)
        return fact
