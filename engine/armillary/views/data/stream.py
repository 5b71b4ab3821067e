"""A table that holds nothing per row, and does the scans of many jobs in a few shared passes."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from operator import add, iadd
from typing import Any, NamedTuple, Self

import dask
import dask.array as da
import numpy as np
import xarray as xr

from armillary.errors import ArmillaryError
from armillary.parallel.lazy import chunks_in_memory
from armillary.views.data.cache import Memory
from armillary.views.data.table import Result, Table

SAMPLED_ROWS = 10_000
MAX_SHARED_PASSES = 4


class _PostponedError(Exception):
    """The job needs a scan, which the next pass will make."""


class _Scan(NamedTuple):
    function: Callable[..., Any]  # of the first row's position, and a block of each array
    arrays: Sequence[da.Array | None]


class Stream(Table):
    """In `each`, a job that needs a new scan is set aside, and tried again after the next pass.

    So views are written as if each had the table to itself. A report takes two passes: one for
    ranges, classes and a sample, and one for all its pictures.
    """

    def __init__(
        self,
        dataset: xr.Dataset,
        extras: Mapping[str, Any],
        features: Callable[[Sequence[str]], list[Any]],
    ) -> None:
        super().__init__(dataset, extras, features)
        self.chunks, self.memory = self.stored, Memory(0)
        self._found: dict[str, Any] = {}
        self._wanted: dict[str, _Scan] | None = None  # None: a scan is made at once

    def each(self, jobs: Iterable[Callable[[], Result]]) -> list[Result]:
        if self._wanted is not None:
            return _all_or_postponed(jobs)
        jobs = list(jobs)
        try:
            for _ in range(MAX_SHARED_PASSES):
                self._wanted = {}
                with suppress(_PostponedError):
                    results = _all_or_postponed(jobs)
                if not self._wanted:
                    return results
                try:
                    self._scan(self._wanted)
                except ArmillaryError:  # only the job whose scan it was can answer for it
                    break
        finally:
            self._wanted = None
        return super().each(jobs)

    def reduce(
        self, function: Callable[..., Result], arrays: Sequence[da.Array | None], *shared: Any
    ) -> Result:
        if all(array is None or chunks_in_memory(array) for array in arrays):
            return super().reduce(function, arrays, *shared)
        scan = _Scan(partial(function, *shared), arrays)
        key = dask.base.tokenize(scan.function, [getattr(array, "name", "") for array in arrays])
        if key not in self._found and self._wanted is not None:
            self._wanted[key] = scan
            raise _PostponedError
        if key not in self._found:
            self._scan({key: scan})
        return deepcopy(self._found[key])  # views shade their totals in place

    def derive(self, function: Callable[..., Any], arrays: Sequence[Any], dtype: Any) -> da.Array:
        """Named by its making, so that a job asks for the same scan when it is tried again."""
        return da.map_blocks(function, *arrays, meta=np.empty(0, dtype))

    def stride(self, row_bytes: int) -> int:
        return max(self.n_rows // SAMPLED_ROWS, 1)

    def pinned(self, key: Hashable, make: Callable[[], list[da.Array]]) -> list[da.Array]:
        def gather() -> list[da.Array]:
            lazy = self.fact(("lazy", key), make)
            parts = zip(*self.reduce(_listed, lazy), strict=True)
            return [
                da.from_array(np.concatenate(blocks), array.chunks)
                for blocks, array in zip(parts, lazy, strict=True)
            ]

        return self.fact(("pinned", key), gather)

    def _over_blocks(self, work: Callable[..., Result], arrays: Mapping[str, Any]) -> Result:
        whole_rows = [array.rechunk((self.chunks, *array.shape[1:])) for array in arrays.values()]
        return self.reduce(_by_name, whole_rows, work, tuple(arrays))

    def _checked(self, name: str) -> xr.DataArray:
        # The check shares a pass with the column's first use, and is judged before its result is.
        with suppress(_PostponedError):
            super()._checked(name)
        return self._evaluated(name)

    def _scan(self, scans: Mapping[str, _Scan]) -> None:
        lazy = {a.name: a for scan in scans.values() for a in scan.arrays if a is not None}
        plan = [(work, [getattr(a, "name", None) for a in used]) for work, used in scans.values()]
        on_block = partial(_on_block, plan, tuple(lazy))
        found = super().reduce(on_block, list(lazy.values()))
        self._found |= zip(scans, found.parts, strict=True)


@dataclass
class _Results:
    """One for each scan of a pass."""

    parts: list[Any]

    def __add__(self, other: Self) -> Self:
        return type(self)([*map(add, self.parts, other.parts)])

    def __iadd__(self, other: Self) -> Self:
        self.parts = [*map(iadd, self.parts, other.parts)]
        return self


def _all_or_postponed(jobs: Iterable[Callable[[], Result]]) -> list[Result]:
    """Every job gets to ask for its scan, whether or not those before it must wait."""
    jobs, results = list(jobs), []
    for job in jobs:
        with suppress(_PostponedError):
            results.append(job())
    if len(results) < len(jobs):
        raise _PostponedError
    return results


def _on_block(plan: list[Any], names: tuple[str, ...], first_row: int, *blocks: Any) -> _Results:
    named = dict(zip(names, blocks, strict=True))
    return _Results([work(first_row, *map(named.get, used)) for work, used in plan])


def _by_name(work: Callable[..., Result], names: tuple[str, ...], _: int, *blocks: Any) -> Result:
    return work(dict(zip(names, blocks, strict=True)))


def _listed(first_row: int, *blocks: Any) -> list[tuple[Any, ...]]:
    return [blocks]
