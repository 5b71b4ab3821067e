"""The selected rows as a lazy Dataset."""

from collections.abc import Callable
from functools import partial
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from armillary.analysis.row_list import ROW_NUMBER as ROW_NUMBER
from armillary.parallel.blocks import Blocks, Part
from armillary.parallel.lazy import lazy_column, reader_of
from armillary.views.data.selection import Selection
from armillary.views.data.table import Table

MAX_LISTED_ROWS = 2**18  # the list goes with every task


def subset(table: Table, selection: Selection) -> xr.Dataset:
    """The selected rows, with their positions in the catalogue as `row_number`.

    Stored blocks that hold none of them are never read.
    """
    dataset = table.dataset.drop_vars("row", errors="ignore")
    if ROW_NUMBER not in dataset.variables:
        numbers = da.arange(table.n_rows, chunks=(table.stored,))
        about = {"description": "Position in the catalogue, from 0"}
        dataset = dataset.assign({ROW_NUMBER: ("row", numbers, about)})
    if (mask := selection.mask(table)) is None:
        return dataset
    mask = mask.rechunk((table.stored,), method="tasks")
    counts = np.array(Blocks.of({"mask": mask}).reduce(_count))
    used = np.flatnonzero(counts).tolist() or [0]
    sizes, is_small = tuple(counts[used].tolist()), 0 < counts.sum() <= MAX_LISTED_ROWS
    listed = selection.first_rows(table, MAX_LISTED_ROWS) if is_small else None

    def compressed(variable: xr.Variable) -> da.Array:
        # A writer reads such columns itself, which spares Dask three tasks for each block of each.
        if listed is not None and (read := reader_of(variable.data)):
            like = np.empty((0, *variable.shape[1:]), variable.dtype)
            return lazy_column(partial(_take, read, table.stored, listed), sizes, like, uuid4().hex)
        values = variable.chunk({"row": table.stored}).data.blocks[used]
        axes = tuple(range(values.ndim))
        inputs = (values, axes, mask.blocks[used], (0,))
        return da.blockwise(_compress, axes, *inputs, adjust_chunks={0: sizes}, meta=values._meta)

    def cut(variable: xr.Variable) -> xr.Variable:
        if "row" not in variable.dims:
            return variable
        variable = variable.transpose("row", ...)
        attrs = {key: value for key, value in variable.attrs.items() if key != "sparse"}
        return xr.Variable(variable.dims, compressed(variable), attrs)

    attrs = {key: value for key, value in dataset.attrs.items() if key != "id"}
    chosen = xr.Dataset({name: cut(v) for name, v in dataset.variables.items()}, attrs=attrs)
    chosen.encoding = dict(dataset.encoding)
    return chosen.set_coords(list(dataset.coords))


def _take(
    read: Callable[[int, int], Any], stored: tuple[int, ...], rows: NDArray[np.int64], *span: int
) -> Any:
    """A span of the listed rows, read with one stored block in memory at a time."""
    rows = rows[slice(*span)]
    runs = (run for run in np.split(rows, np.searchsorted(rows, np.cumsum(stored))) if len(run))
    parts = [read(int(run[0]), int(run[-1]) + 1)[run - run[0]] for run in runs]
    return np.concatenate(parts) if parts else read(0, 0)


def _count(part: Part) -> list[int]:
    return [int(np.count_nonzero(part.columns["mask"]))]


def _compress(values: Any, mask: NDArray[np.bool_]) -> Any:
    return values[mask]
