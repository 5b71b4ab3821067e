"""`Table`: a catalogue's columns as the views use them, with those in use kept in memory."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Self, TypeVar
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray
from toolz import identity

from armillary.analysis.projection import Projection
from armillary.errors import ArmillaryError
from armillary.features.algebra import plain_values
from armillary.features.reader import ColumnBlock, ColumnBlocks, ColumnReader
from armillary.parallel.blocks import Blocks, MemoryBlocks, Part
from armillary.parallel.lazy import chunks_in_memory, even_chunks, lazy_column
from armillary.stats import categories
from armillary.stats.additive import SumDict
from armillary.stats.categories import Categories
from armillary.stats.sampling import KeyedSample, cutoff_for, keys_of
from armillary.stats.summary import ColumnSummary
from armillary.store.columns import BLOCK_ROWS
from armillary.views.data.cache import ArrayCache, ResultCache, capacity
from armillary.views.data.limits import bounded_values, limit_sides
from armillary.views.data.spaces import BOUNDED, FEATURE, Bounds

Result = TypeVar("Result")

TILE_ROWS = 2**15  # so that consecutive steps find their rows in the processor's cache
# Each task of a pass fills a canvas of its own, so tasks are far longer than stored blocks.
MIN_TASK_ROWS, MAX_TASK_ROWS = 2**18, 2**23
QUANTILE_ROWS = 200_000
MAX_HELD_TOGETHER = 3
MAX_NUMBERED_CLASSES = 24


class AxisSummary(ColumnSummary):
    """The summary of a column's finite values, which also chooses the range of an axis."""

    def bounds(self, tail: float = 0.001) -> Bounds:
        """A range that is never empty. It leaves out far outliers among the `tail` at each end."""
        if not self.count:
            return 0.0, 1.0
        low, high = self.low, self.high
        if tail and len(self.sample) > 100:
            skipped = round(tail * len(self.sample))
            inner = self.sample[[skipped, -1 - skipped]]
            if slack := float(inner[1] - inner[0]) / 10:
                low, high = max(low, inner[0] - slack), min(high, inner[1] + slack)
        margin = 0 if low < high else abs(low) / 2 or 0.5
        return float(low - margin), float(high + margin)


class Table:
    """The columns and expressions of a `ColumnReader`, and some `extras`, as Dask arrays.

    `extras` are arrays with names of their own, such as the map's axes. `features` gives the
    values for names that start with `feature:`. All arrays have the same `chunks`, each of which
    is a run of the catalogue's `stored` blocks. Unless `hold` is true, none stays in memory.
    """

    def __init__(
        self,
        reader: ColumnReader,
        extras: Mapping[str, Any],
        features: Callable[[Sequence[str]], list[Any]],
        hold: bool = True,
    ) -> None:
        self.reader, self.schema, self.n_rows = reader, reader.schema, reader.dataset.sizes["row"]
        self.stored = reader.dataset.chunksizes.get("row") or even_chunks(self.n_rows, BLOCK_ROWS)
        self._extras, self._features = extras, features
        threads, budget = capacity()
        self.chunks = _task_sizes(self.stored, threads) if hold else self.stored
        self.memory = ArrayCache(budget if hold else 0)
        self._facts, self.rasters = ResultCache(256), ResultCache(12)
        self.prefetched: dict[str, Any] = {}  # the results of a `SharedPass`, by `reduction_key`
        self.scoped: Callable[[Hashable], Hashable] = identity  # as `Projection.scoped`

    @property
    def missing(self) -> tuple[str, ...]:
        """The codes for missing values that the user has declared."""
        return tuple(rule.text for rule in self.reader.missing)

    def reading(self, projection: Projection, features: Callable[..., list[Any]]) -> Self:
        """The same extras and caches, over a projection with other columns or missing codes."""
        table = copy(self)
        table.reader, table.schema = projection.reader, projection.schema
        table.scoped, table._features = projection.scoped, features
        vars(table).pop("dataset", None)
        return table

    @cached_property
    def dataset(self) -> xr.Dataset:
        """The catalogue with every column lazy, which is slow to arrange for thousands."""
        return self.chunked(self.reader.dataset)

    def chunked(self, dataset: xr.Dataset) -> xr.Dataset:
        """Columns of these rows, with any that are in memory cut into the `stored` blocks."""
        columns = (v for v in dataset.data_vars.variables.values() if "row" in v.dims)
        return dataset if all(v.chunks for v in columns) else dataset.chunk(row=self.stored)

    def hold(self, key: Hashable, make: Callable[[], da.Array]) -> da.Array:
        """The array for this key, kept in memory if it fits."""
        if not self.memory.budget:  # the same lazy array each time, so that passes can be shared
            return self.fact(("lazy", key), make)
        return self.memory.get(self.scoped(key), make)

    def holds(self, key: Hashable) -> bool:
        return self.scoped(key) in self.memory

    def fact(self, key: Hashable, find: Callable[[], Result]) -> Result:
        """A small result of a pass, which is remembered for later views."""
        return self._facts.get(self.scoped(key), find)

    def numbers(self, name: str) -> da.Array:
        """The values of a column or expression, with NaN for missing values and limits."""
        if name in self._extras:
            held = self.memory.pinned("extras", lambda: [*map(self.aligned, self._extras.values())])
            return held[list(self._extras).index(name)]
        return self.hold(name, lambda: self.aligned(self._stored_numbers(name)))

    def has_limits(self, name: str) -> bool:
        """Whether a column or expression may hold upper or lower limits."""
        return not self._is_internal(name) and self.fact(
            ("has limits", name),
            lambda: self.reader.is_numeric(name) and self.reader.query([name]).has_limits,
        )

    def sides(self, name: str) -> da.Array | None:
        """1 where the truth lies above a limit, −1 where below, and else 0. None without limits."""
        if not self.has_limits(name):
            return None
        return self.hold(("sides", name), lambda: self.aligned(self._evaluated(name, limit_sides)))

    def passing(self, name: str) -> da.Array:
        """Like `numbers`, for a pass or two: a column that would evict others is not held."""
        is_short = 16 * 4 * self.n_rows < self.memory.budget
        keeps = is_short or name in self._extras or self.holds(name)
        return self.numbers(name) if keeps else self._stored_numbers(name)

    def several(self, names: Sequence[str]) -> list[da.Array]:
        """Like `numbers` for each name. Many columns are not held, as they would evict the rest."""
        if len(names) <= MAX_HELD_TOGETHER:
            return [*map(self.numbers, names)]
        return [*map(self.aligned, self._stored_together(names))]

    def per_row(self, function: Callable[..., Any], names: Sequence[str], dtype: Any) -> da.Array:
        """A lazy column from the blocks of others. Many are never joined into long chunks."""
        read = self.several if len(names) <= MAX_HELD_TOGETHER else self._stored_together
        return self.aligned(self.derive(function, read(names), dtype))

    def label(self, name: str) -> str:
        """A name with its unit, for an axis."""
        if self._is_internal(name):
            return name.partition(":")[2]
        return f"{name} [{units}]" if (units := self.reader.units(name)) else name

    def is_classes(self, name: str) -> bool:
        """Whether the values are classes: text, conditions, or a few whole numbers."""
        if self._is_internal(name):
            return False
        if name in self.schema.addresses and self.schema.variable(name).data.dtype.kind in "iu":
            summary = self.summary(name, keep=False)
            is_whole = not (summary.sample % 1).any()  # counts may have been normalised
            return is_whole and summary.high - summary.low < MAX_NUMBERED_CLASSES
        return self._evaluated(name).dtype.kind not in "fiu"

    def classes(self, name: str) -> Categories:
        def count() -> Categories:
            return categories.from_counts(name, self.read([name]).reduce(_count_values, name))

        return self.fact(("classes", name), count)

    def codes(self, name: str) -> da.Array:
        """Each row's position among the classes of a column."""
        encode = partial(categories.encode, self.classes(name).labels)
        return self.hold(
            ("codes", name),
            lambda: self.aligned(self.derive(encode, [self._evaluated(name)], np.uint16)),
        )

    def condition(self, expression: str) -> da.Array:
        self.schema.condition(expression)  # refuses an expression that gives numbers
        return self.aligned(self._checked(expression))

    def summary(self, name: str, *, keep: bool = True) -> AxisSummary:
        """The count, range and quantiles of a column. With `keep`, the column is held too."""

        def summarize() -> AxisSummary:
            values = self.numbers(name) if keep else self.aligned(self.passing(name))
            return self.reduce(_summarize, [values], self.n_rows)

        return self.fact(("summary", name), summarize)

    def describe(self, names: Iterable[str]) -> None:
        """Check many columns, and find each one's `summary` or `classes`, in a single pass."""
        extras = {name: self._lazy(self._extras[name]) for name in names if name in self._extras}
        own = [name for name in dict.fromkeys(names) if not self._is_internal(name)]
        for name, found in self.read(own, extras).reduce(_describe, self.n_rows).items():
            self.fact(("checked", name), lambda: None)
            if isinstance(found, AxisSummary):
                self.fact(("summary", name), partial(identity, found))
            else:
                self.fact(("classes", name), partial(categories.from_counts, name, found))

    def marking(self, rows: NDArray[np.int64]) -> da.Array:
        """A mask that is true at these rows."""
        numbers = da.arange(self.n_rows, chunks=(self.chunks,))
        return self.derive(partial(np.isin, test_elements=rows), [numbers], bool)

    def derive(self, function: Callable[..., Any], arrays: Sequence[Any], dtype: Any) -> da.Array:
        """A lazy column from `function(*blocks)`."""
        name = f"derived-{uuid4().hex}"
        return da.map_blocks(function, *arrays, name=name, meta=np.empty(0, dtype))

    def reduce(
        self, function: Callable[..., Result], arrays: Sequence[da.Array | None], *shared: Any
    ) -> Result:
        """Add up `function(*shared, first_row, *blocks)`. An array of None has blocks of None."""
        work = partial(function, *shared)
        if self.prefetched and (key := reduction_key(work, arrays)) in self.prefetched:
            return deepcopy(self.prefetched[key])  # views may change an aggregate in place
        given = {str(at): array for at, array in enumerate(arrays) if array is not None}
        held = [*map(chunks_in_memory, given.values())]
        blocks: Blocks[Part]
        if all(held):  # building a task graph would take longer than drawing a close-up
            starts = accumulate(self.chunks[:-1], initial=0)
            parts = (dict(zip(given, one, strict=True)) for one in zip(*held, strict=True))
            blocks = MemoryBlocks([*map(Part, starts, parts)], self.chunks)
        else:
            blocks = Blocks.of(given, self.chunks)
        return blocks.reduce_bulky(_by_position, work, len(arrays))

    def aligned(self, values: Any) -> da.Array:
        """Any column, in this table's chunks."""
        if isinstance(values, da.Array):
            return values.rechunk({0: self.chunks}, method="tasks")
        return da.from_array(values, (self.chunks,), name=False)

    def read(self, names: Sequence[str], beside: Mapping[str, Any] | None = None) -> ColumnBlocks:
        """Some expressions and further arrays, lazily and in the `stored` blocks."""
        blocks = self.reader.read(names).beside(beside or {})
        arrays = {key: self._lazy(array) for key, array in blocks.arrays.items()}
        return replace(blocks, arrays=arrays, sizes=self.stored)

    def blocks_with(self, rows: NDArray[np.int64]) -> list[int]:
        """The numbers of the stored blocks that hold these rows; the first block if none does."""
        return np.unique(np.searchsorted(np.cumsum(self.stored), rows, "right")).tolist() or [0]

    def _is_internal(self, name: str) -> bool:
        return name in self._extras or name.startswith((FEATURE, BOUNDED))

    def _lazy(self, array: Any) -> da.Array:
        """Unlike `from_array`, this does not copy a whole matrix for one of its columns."""
        if isinstance(array, da.Array):
            return array
        return lazy_column(partial(_span, array), self.stored, array[:0], uuid4().hex)

    def _evaluated(self, name: str, how: Callable[..., Any] = plain_values) -> da.Array:
        def evaluate() -> da.Array:
            blocks = self.read([name])
            # As tasks of their own, stored columns are read once for all expressions in a pass.
            arrays = {key: a.map_blocks(identity, meta=a._meta) for key, a in blocks.arrays.items()}
            blocks = replace(blocks, query=blocks.query.using(how), arrays=arrays)
            return blocks.array(partial(_values_of, name))

        return self.fact(("evaluated", name, how.__name__), evaluate)

    def _checked(self, name: str, how: Callable[..., Any] = plain_values) -> da.Array:
        self.fact(("checked", name), lambda: self.read([name]).check())
        return self._evaluated(name, how)

    def _stored_together(self, names: Sequence[str]) -> list[da.Array]:
        if all(name.startswith(FEATURE) for name in names):
            return self._features([name.removeprefix(FEATURE) for name in names])
        return [*map(self._stored_numbers, names)]

    def _stored_numbers(self, name: str) -> da.Array:
        if name.startswith(FEATURE):
            (values,) = self._stored_together([name])
        elif name.startswith(BOUNDED):
            values = self._checked(name.removeprefix(BOUNDED), bounded_values)
        elif (values := self._checked(name)).dtype.kind not in "fiub":
            raise ArmillaryError(f"{name!r} holds no numbers, so it cannot be an axis.")
        exact = np.float32 if np.can_cast(values.dtype, np.float32) else np.float64
        return da.asarray(values.astype(exact))


def reduction_key(work: Callable[..., Any], arrays: Sequence[da.Array | None]) -> str:
    """A text that is the same for two calls of `Table.reduce` that do the same work."""
    return dask.base.tokenize(work, [getattr(array, "name", "") for array in arrays])


def tiles(n_rows: int) -> Iterator[slice]:
    return (slice(start, start + TILE_ROWS) for start in range(0, n_rows, TILE_ROWS))


def _task_sizes(stored: tuple[int, ...], threads: int) -> tuple[int, ...]:
    """The lengths of runs of stored blocks, with equally many runs for each thread."""
    n_rows = sum(stored)
    rounds = math.ceil(n_rows / MAX_TASK_ROWS / threads)
    count = max(min(rounds * threads, n_rows // MIN_TASK_ROWS, len(stored)), 1)
    return tuple(int(group.sum()) for group in np.array_split(np.array(stored), count))


def _by_position(work: Callable[..., Result], count: int, part: Part) -> Result:
    return work(part.first_row, *(part.columns.get(str(at)) for at in range(count)))


def _span(array: Any, start: int, stop: int) -> Any:
    return array[start:stop]


def _values_of(name: str, block: ColumnBlock) -> Any:
    return block.values[name]


def _count_values(name: str, block: ColumnBlock) -> Any:
    return categories.count_values(name, block.values[name])


def _summarize(n_rows: int, first_row: int, values: NDArray[Any]) -> AxisSummary:
    """A block keeps only its share of the sample, so that waiting results take little memory."""
    is_finite, keys = np.isfinite(values), keys_of(first_row, len(values), 0)
    likely = np.flatnonzero(is_finite & (keys <= cutoff_for(QUANTILE_ROWS, n_rows)))
    candidates = KeyedSample.of(QUANTILE_ROWS, keys, values, likely)
    return replace(AxisSummary.of(values, is_finite), candidates=candidates)


def _describe(n_rows: int, block: ColumnBlock) -> SumDict:
    return SumDict(
        (name, _summarize(n_rows, block.first_row, values))
        if values.dtype.kind in "fiu"
        else (name, _count_values(name, block))
        for name, values in (block.values | block.columns).items()
    )
