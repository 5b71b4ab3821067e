"""A catalogue's columns: which ones users see, their nulls, and how they are made lazy."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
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

from armillary.errors import ArmillaryError, preview

BLOCK_ROWS = 2**18
MOST_BLOCK_BYTES = 2**27
TEXT_BYTES = 64  # a short string in memory


def visible(dataset: xr.Dataset) -> list[str]:
    """The names of the columns, without the masks of nullable ones."""
    masks = {variable.attrs.get("mask") for variable in dataset.variables.values()}
    return [
        str(name)
        for name, variable in dataset.variables.items()
        if "row" in variable.dims and name != "row" and name not in masks
    ]


def as_float(dataset: xr.Dataset, name: str) -> xr.DataArray:
    """A numeric column with its nulls as NaN. Floats keep their precision; others are float64."""
    if name not in dataset.variables:
        raise ArmillaryError(
            f"{source_name(dataset)} has no column {name!r}. "
            f"Its columns: {preview(visible(dataset))}."
        )
    column = dataset[name]
    if column.dtype.kind not in "biuf":
        held = "dates" if column.dtype.kind in "Mm" else "text"
        raise ArmillaryError(
            f"Column {name!r} of {source_name(dataset)} holds {held}, not numbers."
        )
    if column.dtype.kind == "f":
        return column
    numbers = column.astype(np.float64)
    if mask := column.attrs.get("mask"):
        numbers = numbers.where(~dataset[mask])
    numbers.attrs = {key: value for key, value in column.attrs.items() if key != "mask"}
    return numbers


def source_name(dataset: xr.Dataset) -> str:
    """What to call a dataset in a message."""
    return str(dataset.encoding.get("source", "the data"))


def mask_name(column: str) -> str:
    return f"{column}__null"


def block_rows(variables: Iterable[Any]) -> int:
    """Rows in a block of these arrays: BLOCK_ROWS, or a smaller power of two if they are wide."""
    row_bytes = sum(
        (TEXT_BYTES if array.dtype.kind in "OTU" else array.dtype.itemsize)
        * int(np.prod(array.shape[1:]))
        for array in variables
    )
    fitting = max(MOST_BLOCK_BYTES // max(row_bytes, 1), 1)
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
    function: Callable[[dict[str, Any]], Any],
    variables: Mapping[str, xr.Variable],
    sizes: tuple[int, ...],
) -> da.Array:
    """One task per block for all the columns, so that Dask fuses it with their making."""
    indexed: list[Any] = []
    for number, variable in enumerate(variables.values()):
        chunks = (sizes, *((size,) for size in variable.shape[1:]))
        if variable.chunks is None:
            values = da.from_array(variable.values, chunks, name=False)
        else:
            values = variable.data if variable.chunks == chunks else variable.data.rechunk(chunks)
        indexed += [values, ("row", *(f"{number}.{axis}" for axis in range(1, variable.ndim)))]
    return da.blockwise(
        partial(_on_named, function, tuple(variables)),
        ("row",),
        *indexed,
        name=f"block-{uuid4().hex}",
        adjust_chunks={"row": 1},
        align_arrays=False,
        meta=np.empty(0, object),
    )


def _on_named(function: Callable[..., Any], names: tuple[str, ...], *chunks: Any) -> Any:
    # Dask wraps a chunk in one list per further axis.
    bare = [next(flatten([chunk])) for chunk in chunks]
    return function(dict(zip(names, bare, strict=True)))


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
