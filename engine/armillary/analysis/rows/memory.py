"""Columns held in memory, here or on a cluster's workers, within a budget."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from threading import Lock, RLock
from typing import Any, TypeVar

import dask
import dask.array as da
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from armillary import progress

Fact = TypeVar("Fact")

LOCAL_BUDGET = "2.45 GB"
SHARE_OF_WORKERS = 0.35
MOST_ARRAYS = 64


def capacity() -> tuple[int, int]:
    """The threads that will scan columns, and the bytes to hold for them."""
    threads, budget = CPU_COUNT, parse_bytes(LOCAL_BUDGET)
    if client := progress.current_client():
        client.wait_for_workers(1)
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        threads = sum(worker["nthreads"] for worker in workers)
        budget = int(SHARE_OF_WORKERS * sum(w["memory_limit"] for w in workers)) or budget
    return threads, parse_bytes(dask.config.get("armillary.explorer_memory", budget))


class Memory:
    """Keeps the arrays used last. What does not fit stays lazy, and is read again when needed."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._room: float = budget
        self._pinned: dict[Hashable, list[da.Array]] = {}
        self._recent: OrderedDict[Hashable, da.Array] = OrderedDict()
        self._lock = RLock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._recent

    def pinned(self, key: Hashable, make: Callable[[], list[da.Array]]) -> list[da.Array]:
        """Arrays that are computed together, and never dropped for others."""
        with self._lock:
            if key not in self._pinned:
                arrays = make()
                if (n_bytes := sum(array.nbytes for array in arrays)) <= self._room:
                    self._make_room(n_bytes)
                    arrays = list(dask.persist(*arrays))
                    self._room -= n_bytes
                self._pinned[key] = arrays
            return self._pinned[key]

    def get(self, key: Hashable, make: Callable[[], da.Array]) -> da.Array:
        with self._lock:
            if key in self._recent:
                self._recent.move_to_end(key)
                return self._recent[key]
            array = make()
            if array.nbytes > self._room:
                return array
            self._make_room(array.nbytes)
            kept = self._recent[key] = array.persist()
            return kept

    def _make_room(self, n_bytes: float) -> None:
        while len(self._recent) >= MOST_ARRAYS or (
            sum(array.nbytes for array in self._recent.values()) + n_bytes > self._room
        ):
            self._recent.popitem(last=False)


class Facts:
    """The last few results of passes."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._known: OrderedDict[Hashable, Any] = OrderedDict()
        self._lock = Lock()

    def get(self, key: Hashable, find: Callable[[], Fact]) -> Fact:
        with self._lock:
            if key in self._known:
                self._known.move_to_end(key)
                return self._known[key]
        fact = find()  # outside the lock, so that one visitor's long pass holds up no other
        with self._lock:
            self._known[key] = fact
            if len(self._known) > self._most:
                self._known.popitem(last=False)
        return fact
