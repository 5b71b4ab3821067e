"""`Blocks`, the one way to make a pass over rows: on threads, or on a Dask cluster.

Results are added in a fixed tree, so a sum has the same bits whatever the number of workers.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, chain, pairwise, starmap
from operator import add, iadd
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.optimization import cull
from dask.system import CPU_COUNT
from dask.utils import parse_bytes
from toolz import compose_left, identity, partition_all

from armillary import progress
from armillary.parallel import graphs
from armillary.parallel.lazy import even_chunks, lazy_column, reader_of
from armillary.parallel.threads import is_nested, pool, working_on_block

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_BLOCK_VALUES = 2**22  # for data in memory; lazy data keeps its own chunks
MIN_SHARED_VALUES = 2**20  # so many are worth two threads, however few rows hold them
FAN_IN = 8
MAX_DRIVER_RESULTS = 32
MAX_BULKY_RESULTS = 4
MAX_BLOCKS_AHEAD = 4
MIN_RUNS = 128
MIN_RUNS_PER_THREAD = 4


class Part(NamedTuple):
    """Consecutive rows of some columns."""

    first_row: int
    columns: dict[str, Any]


@dataclass(frozen=True)
class Blocks(ABC, Generic[Item]):
    """A sequence of blocks, made on demand. Their bounds never depend on the workers.

    To get several results from one read, `reduce` a function that returns a `SumDict`. A pass
    that starts inside the work on a block runs in that block's thread.
    """

    source: Any
    sizes: tuple[int, ...]
    stages: tuple[Callable[[Any], Any], ...] = ()

    @staticmethod
    def of(
        columns: Mapping[str, Any], sizes: tuple[int, ...] | None = None, *, sparsity: int = 1
    ) -> "Blocks[Part]":
        """Cut equally long arrays along their first axis, lazily if any is a Dask array.

        `sizes` gives the rows in each block; by default, those of the first Dask array's chunks.
        Blocks of data in memory are `sparsity` times longer, for work that keeps them sparse.
        """
        if lazy := [column for column in columns.values() if isinstance(column, da.Array)]:
            return LazyBlocks.cut(columns, sizes or lazy[0].chunks[0])
        if sizes is None:
            n_rows = next(iter(columns.values())).shape[0]
            width = sum(math.prod(column.shape[1:]) for column in columns.values())
            sizes = tuple(span.stop - span.start for span in split_rows(n_rows, width // sparsity))
        parts = [
            Part(start, {name: array[start:stop, ...] for name, array in columns.items()})
            for start, stop in pairwise(accumulate(sizes, initial=0))
        ]
        return MemoryBlocks(parts, sizes)

    @property
    def n_rows(self) -> int:
        return sum(self.sizes)

    def map(self, function: Callable[[Item], Result]) -> "Blocks[Result]":
        """Apply `function` to each block whenever it is read, in the task that reads it."""
        return replace(self, stages=(*self.stages, function))  # type: ignore[return-value]

    @abstractmethod
    def reduce(
        self, function: Callable[..., Result], *shared: Any, description: str | None = None
    ) -> Result:
        """Add up `function(*shared, block)`. Workers receive `shared` once, not per block."""

    def reduce_bulky(self, function: Callable[..., Result], *shared: Any) -> Result:
        """Like `reduce`, for results as large as images: only a few exist at any time.

        They may be added in place, and in an order that depends on the number of threads.
        """
        return self.reduce(function, *shared)

    def take(self, numbers: Sequence[int]) -> list[Item]:
        """Compute only the blocks with these numbers."""
        return list(self._fetcher()(numbers))

    def __iter__(self) -> Iterator[Item]:
        return self.in_order()

    def in_order(self, description: str | None = None) -> Iterator[Item]:
        """Yield the blocks in row order. The next few are computed while the caller uses these."""
        waves = partition_all(min(CPU_COUNT, MAX_BLOCKS_AHEAD), range(len(self.sizes)))
        run = map if is_nested() else _one_ahead
        return self._with_bar(chain.from_iterable(run(self._fetcher(), waves)), description)

    @abstractmethod
    def joined(self, join: Callable[[list[Item]], Item], count: int) -> "Blocks[Item]":
        """Longer blocks, each made of `count` consecutive ones."""

    @abstractmethod
    def keep(self, n_bytes: int, budget: int | None = None) -> "Blocks[Item]":
        """Hold the blocks in memory for repeated passes, if `n_bytes` fit in the budget."""

    @abstractmethod
    def per_row(
        self,
        function: Callable[..., Mapping[str, Any]],
        *shared: Any,
        like: Mapping[str, Any],
        description: str | None = None,
    ) -> dict[str, Any]:
        """Join the named arrays of `function(*shared, block)` along rows; lazily if the blocks are.

        `like` gives each array's type and trailing shape.
        """

    @abstractmethod
    def _fetcher(self) -> Callable[[Sequence[int]], Iterable[Item]]:
        """A function that computes the blocks with the given numbers."""

    def _with_bar(self, results: Iterable[Result], description: str | None) -> Iterator[Result]:
        if description is None or len(self.sizes) == 1 or is_nested():
            yield from results
            return
        with progress.bar(description, self.n_rows) as bar:
            for size, result in zip(self.sizes, results, strict=True):
                bar.update(size)
                yield result

    def _after_stages(self, function: Callable[..., Result]) -> Callable[..., Result]:
        return partial(_apply, compose_left(*self.stages), function)


def split_rows(n_rows: int, width: int) -> list[slice]:
    """Even spans of rows: enough for the threads, yet each worth a task and small in memory."""
    for_threads = 2 ** round(math.log2(max(n_rows / 1500, 1)) / 2)
    if n_rows * width >= MIN_SHARED_VALUES:
        for_threads = max(for_threads, min(n_rows, 2))
    count = max(for_threads, min(math.ceil(n_rows * width / MAX_BLOCK_VALUES), n_rows))
    bounds = [n_rows * index // count for index in range(count + 1)]
    return [slice(*pair) for pair in pairwise(bounds)]


class MemoryBlocks(Blocks[Item]):
    """Blocks of data in this process, worked on by threads."""

    @classmethod
    def split(cls, block: Any) -> "MemoryBlocks[Any]":
        parts = [block[span] for span in split_rows(*block.values.shape)]
        return cls(parts, tuple(map(len, parts)))

    def reduce(
        self, function: Callable[..., Result], *shared: Any, description: str | None = None
    ) -> Result:
        results = self._each(function, shared, description)
        return reduce(add, _branches(results, len(self.sizes), _total))

    def joined(self, join: Callable[[list[Item]], Item], count: int) -> Blocks[Item]:
        stages = partial(map, compose_left(*self.stages)), list, join
        return MemoryBlocks([*partition_all(count, self.source)], _sums(self.sizes, count), stages)

    def keep(self, n_bytes: int, budget: int | None = None) -> Blocks[Item]:
        if n_bytes > (budget or _local_budget()):
            return self
        return MemoryBlocks(list(self._each(identity, (), None)), self.sizes)

    def per_row(
        self,
        function: Callable[..., Mapping[str, Any]],
        *shared: Any,
        like: Mapping[str, Any],
        description: str | None = None,
    ) -> dict[str, Any]:
        # Each block's results are freed as they come, since fresh memory costs more than a copy.
        joined: dict[str, Any] = {}
        stop = 0
        for results in self._each(function, shared, description):
            start = stop
            for name in like:
                part = results[name]
                if name not in joined:
                    joined[name] = np.empty((self.n_rows, *part.shape[1:]), part.dtype)
                joined[name] = joined[name].astype(np.result_type(joined[name], part), copy=False)
                joined[name][start : (stop := start + len(part))] = part
        return {name: column[:stop] for name, column in joined.items()}

    def _fetcher(self) -> Callable[[Sequence[int]], Iterable[Item]]:
        work = partial(self._after_stages(identity), ())
        return lambda numbers: list(on_threads(work, [self.source[at] for at in numbers]))

    def _each(
        self, function: Callable[..., Result], shared: tuple[Any, ...], description: str | None
    ) -> Iterator[Result]:
        work = partial(self._after_stages(function), shared)
        return self._with_bar(on_threads(work, self.source), description)


class LazyBlocks(Blocks[Item]):
    """Blocks as the chunks of a Dask array of objects, so that one task reads and works on each."""

    @staticmethod
    def cut(columns: Mapping[str, Any], sizes: tuple[int, ...]) -> "LazyBlocks[Part]":
        readers = {name: reader_of(column) for name, column in columns.items()}
        if all(readers.values()):
            return _stored(partial(_read_part, readers, np.cumsum((0, *sizes))), sizes)
        return LazyBlocks(graphs.zip_columns(Part, columns, sizes), sizes)

    def reduce(
        self, function: Callable[..., Result], *shared: Any, description: str | None = None
    ) -> Result:
        leaves = graphs.block_tasks(self._each(function, shared))
        tasks = list(_branches(leaves, len(self.sizes), dask.delayed(_total)))
        rows = list(_branches(self.sizes, len(self.sizes), _total))
        return _total(*_compute(tasks, rows, description))

    def reduce_bulky(self, function: Callable[..., Result], *shared: Any) -> Result:
        results = self._each(function, shared)
        if graphs.are_independent(results):
            # One task for each thread, because a scheduler may keep any number of results waiting.
            keys, threads = results.__dask_keys__(), _cluster_threads() or CPU_COUNT
            runs = partition_all(math.ceil(len(keys) / threads), keys)
            works = (partial(_add_in_place, results.dask.cull(set(run)), run) for run in runs)
            leaves = [dask.delayed(work, name=f"run-{uuid4().hex}")() for work in works]
        else:
            leaves = graphs.block_tasks(results)
        tasks = list(_branches(leaves, len(leaves), dask.delayed(_total), MAX_BULKY_RESULTS))
        return _total(*_compute(tasks, [0] * len(tasks), None))

    def joined(self, join: Callable[[list[Item]], Item], count: int) -> Blocks[Item]:
        runs = partition_all(count, graphs.block_tasks(self._each(identity, ())))
        chunks = [da.from_delayed(dask.delayed(join)(list(run)), (1,), object) for run in runs]
        return LazyBlocks(da.concatenate(chunks), _sums(self.sizes, count))

    def keep(self, n_bytes: int, budget: int | None = None) -> Blocks[Item]:
        if not is_nested() and (client := progress.current_client()):
            workers = client.scheduler_info(n_workers=-1)["workers"].values()
            if n_bytes > (budget or sum(worker["memory_limit"] or 0 for worker in workers) / 4):
                return self
            return LazyBlocks(self._each(identity, ()).persist(), self.sizes)
        if n_bytes > (budget or _local_budget()):
            return self
        tasks = graphs.block_tasks(self._each(identity, ()))
        return MemoryBlocks(_compute(tasks, self.sizes, "Reading"), self.sizes)

    def per_row(
        self,
        function: Callable[..., Mapping[str, Any]],
        *shared: Any,
        like: Mapping[str, Any],
        description: str | None = None,
    ) -> dict[str, Any]:
        results = self._each(function, shared)
        return {
            name: results.map_blocks(
                _pick,
                name,
                chunks=(self.sizes, *example.shape[1:]),
                new_axis=list(range(1, example.ndim)),
                meta=example[:0],
            )
            for name, example in like.items()
        }

    def _fetcher(self) -> Callable[[Sequence[int]], Iterable[Item]]:
        blocks = self._each(identity, ())
        get: Any = dask.get if is_nested() else dask.base.get_scheduler(collections=[blocks])
        graph, keys = graphs.expand(blocks)

        def fetch(numbers: Sequence[int]) -> Iterable[Item]:
            wanted = [keys[at] for at in numbers]
            return get(cull(graph, wanted)[0], wanted)

        return fetch

    def _each(self, function: Callable[..., Any], shared: tuple[Any, ...]) -> da.Array:
        # A delayed value is one key that a lost worker can fetch again; a scattered one is not.
        work = _Opaque(partial(self._after_stages(function), shared))
        one_key = dask.delayed(work, name=f"shared-{uuid4().hex}", traverse=False)
        return graphs.blockwise(_Opaque.run, one_key, None, self.source, ("row",))


@dataclass(frozen=True, kw_only=True)
class RunBlocks(LazyBlocks[Item]):
    """So many blocks that scheduling each would take longer than a large cluster's work on them.

    One task takes a run of them in turn. A run is a lowest branch of the tree, so no sum changes.
    """

    runs: Blocks[Iterable[Any]]  # of the blocks before their stages

    def reduce(
        self, function: Callable[..., Result], *shared: Any, description: str | None = None
    ) -> Result:
        if not self._fills_all_threads():
            return super().reduce(function, *shared, description=description)
        work = partial(self._after_stages(function), shared)
        return self.runs.reduce(_add_run, work, description=description)

    def keep(self, n_bytes: int, budget: int | None = None) -> Blocks[Item]:
        if not self._fills_all_threads():
            return super().keep(n_bytes, budget)
        staged = self.runs.map(compose_left(partial(map, compose_left(*self.stages)), list))
        kept = staged.keep(n_bytes, budget)
        return (
            self if kept is staged else RunBlocks(self._each(identity, ()), self.sizes, runs=kept)
        )

    def _fills_all_threads(self) -> bool:
        return len(self.runs.sizes) >= MIN_RUNS_PER_THREAD * _cluster_threads()


@dataclass(frozen=True)
class _Opaque:
    """Work that Dask must not search for tasks or keys."""

    work: Callable[[Any], Any]

    def run(self, item: Any) -> Any:
        return self.work(item)


def _stored(read: Callable[[Any], Part], sizes: tuple[int, ...]) -> LazyBlocks[Part]:
    """Blocks that their tasks read by number, so that the graph does not grow with the columns."""
    singly = _numbers(len(sizes), 1)
    if len(sizes) < FAN_IN * MIN_RUNS:
        return LazyBlocks(singly, sizes, (read,))
    runs: Blocks[Any] = LazyBlocks(_numbers(len(sizes), FAN_IN), _sums(sizes, FAN_IN))
    return RunBlocks(singly, sizes, (read,), runs=runs)


def _sums(sizes: tuple[int, ...], count: int) -> tuple[int, ...]:
    return tuple(map(sum, partition_all(count, sizes)))


def _numbers(count: int, per_chunk: int) -> da.Array:
    """The numbers from 0, which are made inside the tasks that use them."""
    return lazy_column(np.arange, even_chunks(count, per_chunk), np.empty(0, int), uuid4().hex)


def _read_part(readers: Mapping[str, Any], bounds: Any, number: Any) -> Part:
    start, stop = int(bounds[number.item()]), int(bounds[number.item() + 1])
    return Part(start, {name: read(start, stop) for name, read in readers.items()})


def _apply(
    prepare: Callable[[Any], Any], function: Callable[..., Result], shared: Any, item: Any
) -> Result:
    with working_on_block():
        return function(*shared, prepare(item))


def on_threads(work: Callable[[Any], Result], items: Sequence[Any]) -> Iterator[Result]:
    """The results in order, from as many of this process's threads as Dask may use."""
    threads = 1 if is_nested() else dask.config.get("num_workers", None) or CPU_COUNT
    return map(work, items) if min(threads, len(items)) == 1 else pool(threads).map(work, items)


def _one_ahead(work: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
    """Like `map`, but the next result is computed in the background."""
    ready: list[Result] = []
    with ThreadPoolExecutor(1) as background:
        for item in items:
            coming = background.submit(work, item)
            yield from ready
            ready = [coming.result()]
    yield from ready


def _compute(tasks: Sequence[Delayed], rows: Sequence[int], description: str | None) -> list[Any]:
    if is_nested():
        return list(dask.compute(*tasks, optimize_graph=False, scheduler="sync"))
    return progress.compute(tasks, rows, description)


def _cluster_threads() -> int:
    """The number of threads on the current cluster, or 0 if the work stays in this process."""
    client = None if is_nested() else progress.current_client()
    return sum(client.nthreads().values()) if client else 0


def _add_in_place(graph: Any, keys: Sequence[Any]) -> Any:
    return reduce(iadd, graphs.compute_in_turn(graph, keys))


def _add_run(work: Callable[[Any], Result], run: Iterable[Any]) -> Result:
    return reduce(add, map(work, run))


def _pick(results: Mapping[str, Any], name: str) -> Any:
    return results[name]


def _branches(
    leaves: Iterable[Any], count: int, join: Callable[..., Any], most: int = MAX_DRIVER_RESULTS
) -> Iterable[Any]:
    """Join the leaves in the fixed tree, until at most `most` branches remain."""
    while count > most:
        leaves, count = starmap(join, partition_all(FAN_IN, leaves)), math.ceil(count / FAN_IN)
    return leaves


def _total(*results: Result) -> Result:
    return reduce(add, results)


def _local_budget() -> int:
    return parse_bytes(dask.config.get("armillary.keep", "1 GB"))
