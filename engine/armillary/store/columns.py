"""A catalogue's columns: which ones users see, their null masks, and their block sizes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from armillary.parallel.lazy import even_chunks

FILE = "file"  # the column that names the file from which each row came
ID_ENDINGS = ("id", "name", "names", "barcode", "orf", "gene", "symbol", "probe")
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
    """The name by which messages refer to a Dataset."""
    return str(dataset.encoding.get("source", NAMELESS))


def array_of(variable: xr.Variable) -> Any:
    """A variable's Dask array if it has one, or else its values as a NumPy array."""
    return variable.data if variable.chunks else variable.values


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


def row_chunks(dataset: xr.Dataset) -> tuple[int, ...]:
    """The blocks of its lazy columns, or those that it would have in a store."""
    on_rows = [variable for variable in dataset.variables.values() if "row" in variable.dims]
    lazy = (variable.chunksizes["row"] for variable in on_rows if variable.chunks)
    return next(lazy, None) or even_chunks(dataset.sizes["row"], block_rows(on_rows))
