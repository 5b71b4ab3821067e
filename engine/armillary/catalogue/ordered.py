"""The blocks of a Dask array one after another, for outputs that only one process can write."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask
import dask.array as da
from dask.optimization import cull
from dask.system import CPU_COUNT
from toolz import partition_all

from armillary import progress

MOST_BLOCKS_AT_ONCE = 4


def in_order(blocks: da.Array, sizes: tuple[int, ...], description: str) -> Iterator[Any]:
    """Compute a few blocks at a time on the current scheduler. `sizes` counts their rows."""
    with progress.bar(description, sum(sizes)) as bar:
        for size, block in zip(sizes, _one_wave_ahead(blocks), strict=True):
            bar.update(size)
            yield block


def _one_wave_ahead(blocks: da.Array) -> Iterator[Any]:
    """The next blocks are computed while the caller writes these."""
    run: Any = dask.base.get_scheduler(collections=[blocks])
    # Expanded once: computing `blocks[i]` would walk the whole graph for every block.
    graph = dict(blocks.__dask_graph__())
    keys = dask.core.flatten(blocks.__dask_keys__())
    ready: list[Any] = []
    with ThreadPoolExecutor(1) as background:
        for wave in map(list, partition_all(min(CPU_COUNT, MOST_BLOCKS_AT_ONCE), keys)):
            coming = background.submit(run, cull(graph, wave)[0], wave)
            yield from ready
            ready = coming.result()
    yield from ready
