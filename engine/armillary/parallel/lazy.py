"""Lazy columns: Dask arrays whose rows can also be read directly, without a task graph."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import getitem
from typing import Any

import dask.array as da
import numpy as np
from dask.blockwise import blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.layers import ArraySliceDep
from numpy.typing import NDArray


def even_chunks(n_rows: int, size: int) -> tuple[int, ...]:
    """The lengths of blocks of `size` rows. The last may be shorter, and there is at least one."""
    full, rest = divmod(n_rows, size)
    return (size,) * full + ((rest,) if rest or not full else ())


def lazy_column(
    read: Callable[[int, int], NDArray[Any]],
    chunks: tuple[int, ...],
    like: NDArray[Any],
    token: str,
) -> da.Array:
    """The rows that `read(start, stop)` gives, with the type and trailing shape of `like`.

    Dask fuses the reading into the task that uses it. `token` must identify the values and chunks.
    """
    # This is `da.from_array` less the checks that take most of the time to open a wide table.
    name, shape = f"read-{token}", (chunks, *((size,) for size in like.shape[1:]))
    rows = _Rows(read, (sum(chunks), *like.shape[1:]), like.dtype, like.ndim)
    axes = tuple(range(like.ndim))
    layer = blockwise(
        getitem,
        name,
        axes,
        rows,
        None,
        ArraySliceDep(shape),
        axes,
        numblocks={},
        _data_producer=True,
    )
    graph = HighLevelGraph({name: layer}, {name: set()})
    return da.Array(graph, name, shape, meta=np.empty((0,) * like.ndim, like.dtype))


def reader_of(column: Any) -> Callable[[int, int], NDArray[Any]] | None:
    """The `read` behind a `lazy_column`, unless the column has since been changed or persisted."""
    if not (isinstance(column, da.Array) and column.name.startswith("read-")):
        return None
    inputs = getattr(column.dask.layers[column.name], "indices", ())
    return next((rows.read for rows, _ in inputs if isinstance(rows, _Rows)), None)


def chunks_in_memory(array: da.Array) -> list[NDArray[Any]]:
    """The chunks of an array that was persisted in this process, or else an empty list."""
    layer = array.dask.layers[array.name]
    if not isinstance(layer, MaterializedLayer):
        return []
    chunks = [layer[array.name, at, *[0] * (array.ndim - 1)] for at in range(array.numblocks[0])]
    return chunks if all(isinstance(chunk, np.ndarray) for chunk in chunks) else []


@dataclass(frozen=True)
class _Rows:
    read: Callable[[int, int], NDArray[Any]]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    ndim: int

    def __getitem__(self, key: Any) -> NDArray[Any]:
        rows, *rest = key if isinstance(key, tuple) else (key,)
        wanted = range(self.shape[0])[rows]
        if isinstance(wanted, int):
            return self.read(wanted, wanted + 1)[0, *rest]
        low, high = sorted((wanted[0], wanted[-1])) if wanted else (0, -1)
        return self.read(low, high + 1)[:: wanted.step, *rest]
