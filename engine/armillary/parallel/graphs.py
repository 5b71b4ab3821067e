"""The blocks of a Dask array one after another, for files that only one process can write."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask
import dask.array as da
from dask.blockwise import optimize_blockwise
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.system import CPU_COUNT
from dask.task_spec import Task
from toolz import partition_all

from armillary import progress

MAX_BLOCKS_AT_ONCE = 4
MIN_RUNS_PER_THREAD = 4


def has_runs_for_all(n_runs: int) -> bool:
    """Whether tasks that each take a run of blocks in turn would keep all threads busy."""
    client = progress.current_client()
    return n_runs >= MIN_RUNS_PER_THREAD * (sum(client.nthreads().values()) if client else 1)


def block_tasks(blocks: da.Array) -> list[Delayed]:
    """A task for each block. `to_delayed` would spend long on fusing a wide table's columns."""
    graph, keys = _expanded(blocks)
    graph |= _self_contained(graph, keys) or {}
    layer = HighLevelGraph.from_collections(blocks.name, cull(graph, keys)[0])
    return [Delayed(key, layer, layer=blocks.name) for key in keys]


def _expanded(blocks: da.Array) -> tuple[dict[Any, Any], list[Any]]:
    """All the tasks at once: computing `blocks[i]` would walk the whole graph for every block."""
    keys = list(dask.core.flatten(blocks.__dask_keys__()))
    return dict(optimize_blockwise(blocks.dask, keys).cull(set(keys))), keys


def _self_contained(graph: Mapping[Any, Any], keys: Sequence[Any]) -> dict[Any, Any] | None:
    """Each block with all that only it needs, as one task; None unless they share the rest."""
    if not all(isinstance(graph[key], Task) for key in keys):
        return None
    needs, users = dask.core.get_deps(graph)
    whole = {}
    for key in keys:
        own, uses = [key], Counter[Any]()
        for step in own:
            uses.update(needs[step])
            last = (need for need in needs[step] if uses[need] == len(users[need]))
            own += [need for need in last if isinstance(graph[need], Task)]
        whole[key] = Task.fuse(*(graph[step] for step in own), key=key)
    return whole if len({task.dependencies for task in whole.values()}) == 1 else None


def in_order(blocks: da.Array, sizes: tuple[int, ...], description: str) -> Iterator[Any]:
    """Compute a few blocks at a time on the current scheduler. `sizes` counts their rows."""
    with progress.bar(description, sum(sizes)) as bar:
        for size, block in zip(sizes, _one_wave_ahead(blocks), strict=True):
            bar.update(size)
            yield block


def _one_wave_ahead(blocks: da.Array) -> Iterator[Any]:
    """The next blocks are computed while the caller writes these."""
    run: Any = dask.base.get_scheduler(collections=[blocks])
    graph, keys = _expanded(blocks)
    graph |= _self_contained(graph, keys) or {}
    ready: list[Any] = []
    with ThreadPoolExecutor(1) as background:
        for wave in map(list, partition_all(min(CPU_COUNT, MAX_BLOCKS_AT_ONCE), keys)):
            coming = background.submit(run, cull(graph, wave)[0], wave)
            yield from ready
            ready = coming.result()
    yield from ready
