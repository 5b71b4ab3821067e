"""`SharedPass`: many reductions of a table, declared first and then made in a single read."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from armillary.stats.additive import SumDict
from armillary.views.data.table import Result, Table, reduction_key


class SharedPass:
    """Stands in for a table, and notes each `reduce` that it is asked for without making it.

    After `run`, the table answers the same calls without reading any rows.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._arrays: dict[str, da.Array] = {}
        self._reductions: dict[str, tuple[Callable[..., Any], list[str | None]]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)

    def reduce(
        self, function: Callable[..., Result], arrays: Sequence[da.Array | None], *shared: Any
    ) -> Result:
        """Declare a reduction. The value returned is that of a table with no rows."""
        work = partial(function, *shared)
        self._arrays |= {array.name: array for array in arrays if array is not None}
        names = [getattr(array, "name", None) for array in arrays]
        self._reductions[reduction_key(work, arrays)] = work, names
        return work(0, *(a if a is None else np.empty((0, *a.shape[1:]), a.dtype) for a in arrays))

    def fact(self, key: Hashable, find: Callable[[], Result]) -> Result:
        """A result for no rows must not be remembered."""
        return find()

    def run(self) -> None:
        if self._reductions:
            names, arrays = list(self._arrays), list(self._arrays.values())
            self._table.prefetched |= self._table.reduce(_all, arrays, self._reductions, names)


def _all(reductions: dict[str, Any], names: list[str], first_row: int, *blocks: Any) -> SumDict:
    named = dict(zip(names, blocks, strict=True))
    return SumDict(
        (key, work(first_row, *map(named.get, used))) for key, (work, used) in reductions.items()
    )
