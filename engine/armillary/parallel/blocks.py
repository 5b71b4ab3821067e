"""One pass: map a function over blocks where they live, and add the results in a fixed order."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from itertools import pairwise, starmap
from operator import add
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
from dask.system import CPU_COUNT
from dask.utils import parse_bytes
from toolz import compose_left, identity, partition_all

from armillary import progress
from armillary.parallel.graphs import has_runs_for_all
from armillary.parallel.threads import one_blas_thread
from armillary.store.columns import even_chunks, lazy_column, per_block, reader_of

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_BLOCK_VALUES = 2**22  # of data in memory; lazy data brings its own chunks
FAN_IN = 8
MAX_DRIVER_RESULTS = 32
MIN_RUNS = 128


class Part(NamedTuple):
    """Consecutive rows of some columns."""

    first_row: int
    columns: dict[str, Any]


@dataclass(frozen=True)
class Blocks(ABC, Generic[Item]):
    """A sequence of blocks, made on demand. Their bounds never depend on the workers."""

    source: Any
    sizes: tuple[int, ...]
    stages: tuple[Callable[[Any], Any], ...] = ()

    @staticmethod
    def of(columns: Mapping[str, Any], *, sparsity: int = 1) -> "Blocks[Part]":
        """Cut equally long arrays along their first axis: lazily, if any is a Dask array.

        Blocks of data in memory are `sparsity` times longer, for work that keeps them sparse.
        """
        if any(isinstance(column, da.Array) for column in columns.values()):
            return LazyBlocks.cut(columns)
        n_rows = next(iter(columns.values())).shape[0]
        width = sum(math.prod(column.shape[1:]) for column in columns.values())
        spans = split_rows(n_rows, width // sparsity)
        parts = [Part(s.start, {name: a[s, ...] for name, a in columns.items()}) for s in spans]
        return MemoryBlocks(parts, tuple(span.stop - span.start for span in spans))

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

    @abstractmethod
    def joined(self, join: Callable[[list[Item]], Item], count: int) -> "Blocks[Item]":
        """Longer blocks, each made of `count` consecutive ones."""

    @abstractmethod
    def keep(self, n_bytes: int, budget: int | None = None) -> "Blocks[Item]":
        """Hold the blocks in memory for repeated passes, if they fit with ease or in `budget`."""

    @abstractmethod
    def per_row(
        self,
        function: Callable[..., Mapping[str, Any]],
        *shared: Any,
        like: Mapping[str, Any],
        description: str | None = None,
    ) -> dict[str, Any]:
        """Join the named arrays of `function(*shared, block)` along rows: lazy in, lazy out.

        `like` gives each array's type and trailing shape.
        """

    def _after_stages(self, function: Callable[..., Result]) -> Callable[..., Result]:
        return partial(_apply, compose_left(*self.stages), function)


def split_rows(n_rows: int, width: int) -> list[slice]:
    """Even spans: enough to share among threads, long enough to repay a task, small in memory."""
    for_threads = 2 ** round(math.log2(max(n_rows / 1500, 1)) / 2)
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

    def _each(
        self, function: Callable[..., Result], shared: tuple[Any, ...], description: str | None
    ) -> Iterator[Result]:
        work = partial(self._after_stages(function), shared)
        threads = dask.config.get("num_workers", None) or CPU_COUNT
        run = map if min(threads, len(self.source)) == 1 else _pool(threads, os.getpid()).map
        results = run(work, self.source)
        if description is None or len(self.source) == 1:
            yield from results
            return
        with progress.bar(description, self.n_rows) as bar:
            for size, result in zip(self.sizes, results, strict=True):
                bar.update(size)
                yield result


class LazyBlocks(Blocks[Item]):
    """Blocks as the chunks of a Dask array of objects, so that Dask fuses reading and working."""

    @staticmethod
    def cut(columns: Mapping[str, Any]) -> "LazyBlocks[Part]":
        lazy = next(column for column in columns.values() if isinstance(column, da.Array))
        sizes = lazy.chunks[0]
        readers = {name: reader_of(column) for name, column in columns.items()}
        if all(readers.values()):
            return _stored(partial(_read_part, readers, np.cumsum((0, *sizes))), sizes)
        return LazyBlocks(per_block(Part, columns, sizes), sizes)

    def reduce(
        self, function: Callable[..., Result], *shared: Any, description: str | None = None
    ) -> Result:
        leaves = self._each(function, shared).to_delayed()
        tasks = list(_branches(leaves, len(self.sizes), dask.delayed(_total)))
        rows = list(_branches(self.sizes, len(self.sizes), _total))
        return _total(*progress.compute(tasks, rows, description))

    def joined(self, join: Callable[[list[Item]], Item], count: int) -> Blocks[Item]:
        runs = partition_all(count, self._each(identity, ()).to_delayed())
        chunks = [da.from_delayed(dask.delayed(join)(list(run)), (1,), object) for run in runs]
        return LazyBlocks(da.concatenate(chunks), _sums(self.sizes, count))

    def keep(self, n_bytes: int, budget: int | None = None) -> Blocks[Item]:
        if client := progress.current_client():
            workers = client.scheduler_info(n_workers=-1)["workers"].values()
            if n_bytes > (budget or sum(worker["memory_limit"] or 0 for worker in workers) / 4):
                return self
            return LazyBlocks(self._each(identity, ()).persist(), self.sizes)
        if n_bytes > (budget or _local_budget()):
            return self
        tasks = self._each(identity, ()).to_delayed()
        return MemoryBlocks(progress.compute(tasks, self.sizes, "Reading"), self.sizes)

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

    def _each(self, function: Callable[..., Any], shared: tuple[Any, ...]) -> da.Array:
        # A delayed value is one key that a lost worker can fetch again; a scattered one is not.
        work = _Opaque(partial(self._after_stages(function), shared))
        one_key = dask.delayed(work, name=f"shared-{uuid4().hex}", traverse=False)
        return _blockwise(_Opaque.run, one_key, None, self.source, ("row",))


@dataclass(frozen=True, kw_only=True)
class RunBlocks(LazyBlocks[Item]):
    """So many blocks that scheduling each would take longer than a large cluster's work on them.

    One task takes a run of them in turn: a lowest branch of the tree, so every sum is as it was.
    """

    runs: Blocks[Iterable[Any]]  # of the blocks before their stages

    def reduce(
        self, function: Callable[..., Result], *shared: Any, description: str | None = None
    ) -> Result:
        if not has_runs_for_all(len(self.runs.sizes)):
            return super().reduce(function, *shared, description=description)
        work = partial(self._after_stages(function), shared)
        return self.runs.reduce(_add_run, work, description=description)

    def keep(self, n_bytes: int, budget: int | None = None) -> Blocks[Item]:
        if not has_runs_for_all(len(self.runs.sizes)):
            return super().keep(n_bytes, budget)
        staged = self.runs.map(compose_left(partial(map, compose_left(*self.stages)), list))
        kept = staged.keep(n_bytes, budget)
        return (
            self if kept is staged else RunBlocks(self._each(identity, ()), self.sizes, runs=kept)
        )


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
    """Counting from 0, within the tasks that use the numbers."""
    return lazy_column(np.arange, even_chunks(count, per_chunk), np.empty(0, int), uuid4().hex)


def _blockwise(function: Callable[..., Any], *indexed: Any) -> da.Array:
    return da.blockwise(
        function,
        ("row",),
        *indexed,
        name=f"block-{uuid4().hex}",
        adjust_chunks={"row": 1},
        align_arrays=False,
        meta=np.empty(0, object),
    )


def _read_part(readers: Mapping[str, Any], bounds: Any, number: Any) -> Part:
    start, stop = int(bounds[number.item()]), int(bounds[number.item() + 1])
    return Part(start, {name: read(start, stop) for name, read in readers.items()})


def _apply(
    prepare: Callable[[Any], Any], function: Callable[..., Result], shared: Any, item: Any
) -> Result:
    with one_blas_thread():
        return function(*shared, prepare(item))


def _add_run(work: Callable[[Any], Result], run: Iterable[Any]) -> Result:
    return reduce(add, map(work, run))


def _pick(results: Mapping[str, Any], name: str) -> Any:
    return results[name]


def _branches(leaves: Iterable[Any], count: int, join: Callable[..., Any]) -> Iterable[Any]:
    """The top of the one tree in which results are added, wherever they were made."""
    while count > MAX_DRIVER_RESULTS:
        leaves, count = starmap(join, partition_all(FAN_IN, leaves)), math.ceil(count / FAN_IN)
    return leaves


def _total(*results: Result) -> Result:
    return reduce(add, results)


def _local_budget() -> int:
    return parse_bytes(dask.config.get("armillary.keep", "1 GB"))


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """One pool per process, since threads do not survive a fork."""
    return ThreadPoolExecutor(threads, thread_name_prefix="armillary")
