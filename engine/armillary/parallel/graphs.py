"""The Dask graphs behind `Blocks`: how columns become blocks, and blocks become tasks."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
from dask.blockwise import optimize_blockwise
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.layers import ArraySliceDep
from dask.optimization import cull
from dask.task_spec import Task
from toolz import partition_all

from armillary import progress
from armillary.parallel.lazy import reader_of

MAX_REPEATED_WORK = 4
PLANNED_BLOCKS = 32  # at a time, because a large graph is slow to cull and bulky to expand


def blockwise(function: Callable[..., Any], *indexed: Any) -> da.Array:
    """An array with one object for each block. `indexed` is as in `dask.array.blockwise`."""
    return da.blockwise(
        function,
        ("row",),
        *indexed,
        name=f"block-{uuid4().hex}",
        adjust_chunks={"row": 1},
        align_arrays=False,
        meta=np.empty(0, object),
    )


def zip_columns(
    make: Callable[[int, dict[str, Any]], Any], columns: Mapping[str, Any], sizes: tuple[int, ...]
) -> da.Array:
    """An array that holds `make(first_row, columns)` for each block of the columns.

    Each task reads the stored columns itself, because the time that Dask takes to fuse them
    grows with the square of their number. One that a computed column needs is left to Dask, so
    that it is read only once.
    """
    computed = (c for c in columns.values() if isinstance(c, da.Array) and not reader_of(c))
    needed = set().union(*(column.dask.layers for column in computed))
    readers, indexed = {}, []
    for number, (name, column) in enumerate(columns.items()):
        # A sample or an index has other rows than the table, but one chunk for each of its blocks.
        is_aside = isinstance(column, da.Array) and column.shape[0] != sum(sizes)
        chunks = (column.chunks[0] if is_aside else sizes, *((size,) for size in column.shape[1:]))
        axes = ("row", *(f"{number}.{axis}" for axis in range(1, column.ndim)))
        readers[name] = None if getattr(column, "name", None) in needed else reader_of(column)
        if not isinstance(column, da.Array):
            indexed.append((da.from_array(column, chunks, name=False), axes))
        elif not readers[name]:
            indexed.append((column if column.chunks == chunks else column.rechunk(chunks), axes))
    spans = ArraySliceDep((sizes,))
    return blockwise(partial(_zip_block, make, readers), spans, ("row",), *chain(*indexed))


def block_tasks(blocks: da.Array) -> list[Delayed]:
    """A task for each block. `to_delayed` would spend long on fusing a wide table's columns."""
    graph, keys = expand(blocks)
    layer = HighLevelGraph.from_collections(blocks.name, graph)
    return [Delayed(key, layer, layer=blocks.name) for key in keys]


def expand(blocks: da.Array) -> tuple[dict[Any, Any], list[Any]]:
    """The graph as a dictionary, with one task for each block if possible, and the blocks' keys."""
    keys = list(flatten(blocks.__dask_keys__()))
    graph = dict(optimize_blockwise(blocks.dask, keys).cull(set(keys)))
    fused = _fuse_blocks(graph, keys) if len(graph) > len(keys) + 1 else None
    return cull(graph | fused, keys)[0] if fused else graph, keys


def are_independent(blocks: da.Array) -> bool:
    """Whether a task can compute a block alone: it needs no other block, and no worker's data."""
    first = blocks.dask.cull({(blocks.name, 0)})
    if progress.current_client():
        from distributed import futures_of

        if futures_of(dict(first)):
            return False
    return len(first) * blocks.numblocks[0] <= MAX_REPEATED_WORK * len(blocks.dask)


def compute_in_turn(graph: HighLevelGraph, keys: Sequence[Any]) -> Iterator[Any]:
    """Compute the keys one after another in this thread."""
    for some in partition_all(PLANNED_BLOCKS, keys):
        tasks = dict(graph.cull(set(some)))
        for key in some:
            yield dask.get(cull(tasks, [key])[0], key)


def _zip_block(
    make: Callable[..., Any], readers: Mapping[str, Any], span: tuple[slice], *chunks: Any
) -> Any:
    start, stop = span[0].start, span[0].stop
    # Dask wraps a chunk in one list for each further axis.
    given = (next(flatten([chunk])) for chunk in chunks)
    columns = {name: read(start, stop) if read else next(given) for name, read in readers.items()}
    return make(start, columns)


def _fuse_blocks(graph: Mapping[Any, Any], keys: Sequence[Any]) -> dict[Any, Any] | None:
    """Fuse each block with the tasks that only it needs, so that no inputs wait in memory.

    The result is None unless all blocks depend on the same remaining tasks.
    """
    if not all(isinstance(graph[key], Task) for key in keys):
        return None
    needs, users = dask.core.get_deps(graph)
    fused = {}
    for key in keys:
        own, uses = [key], Counter[Any]()
        for step in own:
            uses.update(needs[step])
            last = (need for need in needs[step] if uses[need] == len(users[need]))
            own += [need for need in last if isinstance(graph[need], Task)]
        fused[key] = Task.fuse(*(graph[step] for step in own), key=key)
    return fused if len({task.dependencies for task in fused.values()}) == 1 else None
