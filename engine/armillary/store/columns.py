"""A catalogue's columns: which ones users see, their nulls, and how they are made lazy."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import getitem
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
import xarray as xr
from dask.blockwise import blockwise
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.layers import ArraySliceDep
from numpy.typing import NDArray

NAMELESS = "the data"
BLOCK_ROWS = 2**18
MAX_BLOCK_BYTES = 2**27
TEXT_BYTES = 64  # a short string in memory


def visible(dataset: xr.Dataset) -> list[str]:
    """The names of the columns, without the masks of nullable ones."""
    masks = {variable.attrs.get("mask") for variable in dataset.variables.values()}
    return [
        str(name)
        for name, variable in dataset.variables.items()
        if "row" in variable.dims and name != "row" and name not in masks
    ]


def source_name(dataset: xr.Dataset) -> str:
    """What to call a dataset in a message."""
    return str(dataset.encoding.get("source", NAMELESS))


def mask_name(column: str) -> str:
    return f"{column}__null"


def block_rows(variables: Iterable[Any]) -> int:
    """Rows in a block of these arrays: BLOCK_ROWS, or a smaller power of two if they are wide."""
    row_bytes = sum(
        (TEXT_BYTES if array.dtype.kind in "OTU" else array.dtype.itemsize)
        * int(np.prod(array.shape[1:]))
        for array in variables
    )
    fitting = max(MAX_BLOCK_BYTES // max(row_bytes, 1), 1)
    return min(BLOCK_ROWS, 1 << (fitting - 1).bit_length())


def even_chunks(n_rows: int, size: int) -> tuple[int, ...]:
    full, rest = divmod(n_rows, size)
    return (size,) * full + ((rest,) if rest or not full else ())


def row_chunks(dataset: xr.Dataset) -> tuple[int, ...]:
    """The blocks of its lazy columns, or those that it would have in a store."""
    on_rows = [variable for variable in dataset.variables.values() if "row" in variable.dims]
    lazy = (variable.chunksizes["row"] for variable in on_rows if variable.chunks)
    return next(lazy, None) or even_chunks(dataset.sizes["row"], block_rows(on_rows))


def per_block(
    function: Callable[[int, dict[str, Any]], Any],
    columns: Mapping[str, Any],
    sizes: tuple[int, ...],
) -> da.Array:
    """`function(first_row, columns)` of each block of some arrays or variables, as one task.

    It reads stored columns itself, since Dask's work to fuse them grows with their count squared.
    """
    readers, indexed = {}, {}
    for number, (name, column) in enumerate(columns.items()):
        if isinstance(column, xr.Variable):
            column = column.data if column.chunks else column.values
        chunks = (sizes, *((size,) for size in column.shape[1:]))
        axes = ("row", *(f"{number}.{axis}" for axis in range(1, column.ndim)))
        if read := reader_of(column):
            readers[name] = read
        elif isinstance(column, da.Array):
            indexed[name] = column if column.chunks == chunks else column.rechunk(chunks), axes
        else:
            indexed[name] = da.from_array(column, chunks, name=False), axes
    return da.blockwise(
        partial(_on_block, function, dict.fromkeys(columns) | readers),
        ("row",),
        ArraySliceDep((sizes,)),
        ("row",),
        *chain.from_iterable(indexed.values()),
        name=f"block-{uuid4().hex}",
        adjust_chunks={"row": 1},
        align_arrays=False,
        meta=np.empty(0, object),
    )


def _on_block(
    function: Callable[..., Any], readers: Mapping[str, Any], span: tuple[slice], *chunks: Any
) -> Any:
    start, stop = span[0].start, span[0].stop
    # Dask wraps a chunk in one list per further axis.
    given = (next(flatten([chunk])) for chunk in chunks)
    columns = {name: read(start, stop) if read else next(given) for name, read in readers.items()}
    return function(start, columns)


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
