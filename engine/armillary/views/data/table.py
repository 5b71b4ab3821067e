"""A catalogue made ready for many quick passes: the columns in use stay in memory."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple, Self, TypeVar
from uuid import uuid4

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.features.options import FeatureOptions, Rules
from armillary.features.reader import check_sentinels, evaluate, select
from armillary.features.schema import Schema
from armillary.parallel.blocks import Blocks, MemoryBlocks, Part
from armillary.parallel.lazy import chunks_in_memory, even_chunks, reader_of
from armillary.stats import categories
from armillary.stats.categories import Categories
from armillary.store.columns import BLOCK_ROWS
from armillary.views.data.cache import Facts, Memory, capacity
from armillary.views.data.spaces import FEATURE, Bounds

Result = TypeVar("Result")

TILE_ROWS = 2**15  # so that the steps of a scan meet in the cache
# Each task of a scan fills a canvas of its own, so tasks are far longer than stored blocks.
MIN_TASK_ROWS, MAX_TASK_ROWS = 2**18, 2**23
QUANTILE_ROWS = 200_000
MAX_HELD_TOGETHER = 3
SAMPLED_ROWS, SAMPLE_SHARE = 10**6, 0.1  # of the memory; a long table needs the rest for its map
MAX_NUMBERED_CLASSES = 24


class Summary(NamedTuple):
    """The finite values of a column: their count, their range, and sorted samples of them."""

    n_values: int
    least: float
    most: float
    sample: NDArray[np.float64]

    def bounds(self, tail: float = 0.001) -> Bounds:
        """A range worth drawing. It leaves out far outliers, and is never empty."""
        if not self.n_values:
            return 0.0, 1.0
        low, high = self.least, self.most
        if tail and len(self.sample) > 100:
            skipped = round(tail * len(self.sample))
            inner = self.sample[[skipped, -1 - skipped]]
            if slack := float(inner[1] - inner[0]) / 10:
                low, high = max(low, inner[0] - slack), min(high, inner[1] + slack)
        margin = 0 if low < high else abs(low) / 2 or 0.5
        return float(low - margin), float(high + margin)


class Table:
    """Columns, expressions and `extras` (arrays under names of their own), as Dask arrays.

    `features` gives the values for names that start with `feature:`. Arrays come in `chunks`,
    each a run of the catalogue's `stored` blocks.
    """

    def __init__(
        self,
        dataset: xr.Dataset,
        extras: Mapping[str, Any],
        features: Callable[[Sequence[str]], list[Any]],
    ) -> None:
        self.n_rows = dataset.sizes["row"]
        self.stored = dataset.chunksizes.get("row") or even_chunks(self.n_rows, BLOCK_ROWS)
        self.given = dataset
        self.missing: tuple[str, ...] = ()
        self._extras, self._features = extras, features
        self.threads, budget = capacity()
        self.chunks = _task_sizes(self.stored, self.threads)
        self.memory, self._facts = Memory(budget), Facts(256)
        self.rasters = Facts(12)

    def declaring(self, missing: Rules) -> Self:
        """The same table and memory, with more codes for values that were not observed."""
        table = copy(self)
        table.missing += tuple(r.text for r in FeatureOptions(missing=missing).rules("missing"))
        return table

    @cached_property
    def dataset(self) -> xr.Dataset:
        """As `given`, but with every column lazy, which is slow to arrange for thousands."""
        columns = (v for v in self.given.data_vars.variables.values() if "row" in v.dims)
        return self.given if all(v.chunks for v in columns) else self.given.chunk(row=self.stored)

    @cached_property
    def schema(self) -> Schema:
        return Schema.of(self.given)

    def hold(self, key: Hashable, make: Callable[[], da.Array]) -> da.Array:
        return self.memory.get((self.missing, key), make)

    def pinned(self, key: Hashable, make: Callable[[], list[da.Array]]) -> list[da.Array]:
        """Arrays of one row in `stride`, which stay in memory."""
        return self.memory.pinned(key, make)

    def stride(self, row_bytes: int) -> int:
        """Of rows so wide, one in this many can be held."""
        share = self.n_rows * row_bytes / max(self.memory.budget, 1)
        return max(math.ceil(share / SAMPLE_SHARE), self.n_rows // SAMPLED_ROWS, 1)

    def each(self, jobs: Iterable[Callable[[], Result]]) -> list[Result]:
        """The results of jobs that do not depend on one another, and so may share their passes."""
        return [job() for job in jobs]

    def holds(self, key: Hashable) -> bool:
        return (self.missing, key) in self.memory

    def fact(self, key: Hashable, find: Callable[[], Result]) -> Result:
        return self._facts.get((self.missing, key), find)

    def numbers(self, name: str) -> da.Array:
        """The values of a column or expression, with NaN for what is not a measurement."""
        if name in self._extras:
            held = self.memory.pinned("extras", lambda: [*map(self.aligned, self._extras.values())])
            return held[list(self._extras).index(name)]
        return self.hold(name, lambda: self.aligned(self._stored_numbers(name)))

    def passing(self, name: str) -> da.Array:
        """For a pass or two. A column so long that it would push out others stays in its blocks."""
        is_short = 16 * 4 * self.n_rows < self.memory.budget
        keeps = is_short or name in self._extras or self.holds(name)
        return self.numbers(name) if keeps else self._stored_numbers(name)

    def several(self, names: Sequence[str]) -> list[da.Array]:
        """Many columns are read as they are needed, lest they push everything else out."""
        if len(names) <= MAX_HELD_TOGETHER:
            return [*map(self.numbers, names)]
        return [*map(self.aligned, self._stored_together(names))]

    def per_row(self, function: Callable[..., Any], names: Sequence[str], dtype: Any) -> da.Array:
        """A lazy column from the blocks of others. Many are never joined into long chunks."""
        read = self.several if len(names) <= MAX_HELD_TOGETHER else self._stored_together
        return self.aligned(self.derive(function, read(names), dtype))

    def places_of(self, rows: Any) -> tuple[Any, Any]:
        """The stored block of each row, and its position in that."""
        starts = np.cumsum((0, *self.stored))
        numbers = np.searchsorted(starts, rows, "right") - 1
        return numbers, rows - starts[numbers]

    def take(self, column: Any, rows: NDArray[np.int64]) -> Any:
        """A few rows of one of the catalogue's arrays; lazily, unless it can be read directly."""
        if not (len(rows) and (read := reader_of(column))):
            return column[rows]
        order = np.argsort(rows)
        return read_rows(read, self.stored, rows[order])[np.argsort(order)]

    def label(self, name: str) -> str:
        """A name with its unit, for an axis."""
        if name in self._extras or name.startswith(FEATURE):
            return name.partition(":")[2]
        units = self._evaluated(name).attrs.get("units")
        return f"{name} [{units}]" if units else name

    def is_classes(self, name: str) -> bool:
        """Text and conditions name classes, and so do a few whole numbers."""
        if name in self._extras or name.startswith(FEATURE):
            return False
        kind = self._evaluated(name).dtype.kind
        if name in self.schema.addresses and self.schema.variable(name).data.dtype.kind in "iu":
            summary = self.summary(name, keep=False)
            return summary.most - summary.least < MAX_NUMBERED_CLASSES
        return kind != "f" and kind not in "iu"

    def classes(self, name: str) -> Categories:
        def count() -> Categories:
            values = {name: self._checked(name).data}
            return categories.census(name, self._over_blocks(_count_values, values))

        return self.fact(("classes", name), count)

    def codes(self, name: str) -> da.Array:
        """Each row's position among the classes of a column."""
        encode = partial(categories.encode, self.classes(name).labels)
        return self.hold(
            ("codes", name),
            lambda: self.aligned(self.derive(encode, [self._evaluated(name).data], np.uint16)),
        )

    def condition(self, expression: str) -> da.Array:
        chosen = select(self.dataset, expression, missing=self.missing)
        self._checked(expression)
        return self.aligned(chosen.data)

    def summary(self, name: str, *, keep: bool = True) -> Summary:
        def summarize() -> Summary:
            values = self.numbers(name) if keep else self.aligned(self.passing(name))
            parts = self.reduce(_summarize, [values], self.n_rows // QUANTILE_ROWS + 1)
            if not parts:
                return Summary(0, math.nan, math.nan, np.empty(0))
            counts, lows, highs, samples = zip(*parts, strict=True)
            return Summary(sum(counts), min(lows), max(highs), np.sort(np.concatenate(samples)))

        return self.fact(("summary", name), summarize)

    def marking(self, rows: NDArray[np.int64]) -> da.Array:
        """True at these rows."""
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
        given = {str(at): array for at, array in enumerate(arrays) if array is not None}
        here = [*map(chunks_in_memory, given.values())]
        blocks: Blocks[Part]
        if all(here):  # building a task graph would take longer than drawing a close-up
            starts = accumulate(self.chunks[:-1], initial=0)
            parts = (dict(zip(given, one, strict=True)) for one in zip(*here, strict=True))
            blocks = MemoryBlocks([*map(Part, starts, parts)], self.chunks)
        else:
            blocks = Blocks.of(given, self.chunks)
        return blocks.reduce_bulky(_by_position, partial(function, *shared), len(arrays))

    def aligned(self, values: Any) -> da.Array:
        """Any column, in this table's chunks."""
        if isinstance(values, da.Array):
            return values.rechunk({0: self.chunks}, method="tasks")
        return da.from_array(values, (self.chunks,), name=False)

    def _over_blocks(self, work: Callable[..., Result], arrays: Mapping[str, Any]) -> Result:
        """Add up `work(blocks by name)` over the stored blocks, for columns too bulky to join."""
        return Blocks.of(arrays).reduce(lambda part: work(part.columns))

    def _evaluated(self, name: str) -> xr.DataArray:
        return self.fact(("lazy", name), lambda: evaluate(self.dataset, name, missing=self.missing))

    def _checked(self, name: str) -> xr.DataArray:
        check = partial(check_sentinels, missing=self.missing, total=self._over_blocks)
        self.fact(("checked", name), lambda: check(self.dataset, name))
        return self._evaluated(name)

    def _stored_together(self, names: Sequence[str]) -> list[da.Array]:
        if all(name.startswith(FEATURE) for name in names):
            return self._features([name.removeprefix(FEATURE) for name in names])
        return [*map(self._stored_numbers, names)]

    def _stored_numbers(self, name: str) -> da.Array:
        if name.startswith(FEATURE):
            (values,) = self._stored_together([name])
        elif (values := self._checked(name).data).dtype.kind not in "fiub":
            raise ArmillaryError(f"{name!r} holds no numbers, so it cannot be an axis.")
        exact = np.float32 if np.can_cast(values.dtype, np.float32) else np.float64
        return da.asarray(values.astype(exact))


def _by_position(function: Callable[..., Result], count: int, part: Part) -> Result:
    return function(part.first_row, *(part.columns.get(str(at)) for at in range(count)))


def read_rows(
    read: Callable[[int, int], Any], stored: Sequence[int], rows: NDArray[np.int64]
) -> Any:
    """Rows in rising order, with one stored block in memory at a time."""
    runs = (run for run in np.split(rows, np.searchsorted(rows, np.cumsum(stored))) if len(run))
    parts = [read(int(run[0]), int(run[-1]) + 1)[run - run[0]] for run in runs]
    return np.concatenate(parts) if parts else read(0, 0)


def tiles(n_rows: int) -> Iterator[slice]:
    return (slice(start, start + TILE_ROWS) for start in range(0, n_rows, TILE_ROWS))


def one_in(stride: int, first_row: int, n_rows: int) -> NDArray[np.int64]:
    """A random position in each run of `stride`, since a fixed one may keep step with the rows."""
    starts = np.arange(0, n_rows, stride)
    if stride == 1:
        return starts
    return starts + np.random.default_rng(first_row).integers(np.minimum(stride, n_rows - starts))


def _task_sizes(stored: tuple[int, ...], threads: int) -> tuple[int, ...]:
    """Runs of stored blocks, as many for each thread."""
    n_rows = sum(stored)
    rounds = math.ceil(n_rows / MAX_TASK_ROWS / threads)
    count = max(min(rounds * threads, n_rows // MIN_TASK_ROWS, len(stored)), 1)
    return tuple(int(group.sum()) for group in np.array_split(np.array(stored), count))


def _count_values(blocks: Mapping[str, Any]) -> Any:
    ((name, values),) = blocks.items()
    return categories.count_values(name, values)


def _summarize(stride: int, first_row: int, values: NDArray[Any]) -> list[tuple[Any, ...]]:
    parts = []
    for tile in tiles(len(values)):
        finite = values[tile][np.isfinite(values[tile])]
        if len(finite):
            sample = finite[one_in(stride, first_row + tile.start, len(finite))].astype(np.float64)
            parts.append((len(finite), float(finite.min()), float(finite.max()), sample))
    return parts
