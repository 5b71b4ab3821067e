"""NumPy's .npy and .npz. Arrays of Python objects are refused, since loading one runs code."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.lib.format import open_memmap
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray
from scipy.sparse import load_npz

from armillary.io.options import ReadOptions, selected
from armillary.io.readers.arrays import (
    FileArray,
    loading,
    matrix_catalogue,
    native,
    native_type,
    table_catalogue,
)
from armillary.store.files import SourceFile


def read(source: SourceFile, options: ReadOptions) -> xr.Dataset:
    """Read a matrix, a vector, or an array of records, a block at a time."""
    path = source.local
    with loading(source, ".npy"):
        array = open_memmap(path, "r")
    # Workers do not parse the header again, which Python 3.11.7 cannot do in two threads at once.
    order = "F" if np.isfortran(array) else "C"
    mapped = partial(np.memmap, path, array.dtype, "r", array.offset, array.shape, order)
    arrays = {}
    for field in array.dtype.names or [None]:
        view = _view(array, field, options.transpose)
        rows = partial(_rows, mapped, field, options.transpose)
        arrays[field or "x0"] = FileArray(rows, view.shape, native_type(view.dtype, str(source)))
    return table_catalogue(arrays, source, options)


def read_archive(source: SourceFile, options: ReadOptions) -> xr.Dataset:
    """Read all the arrays of an .npz, or the one that --table names, or SciPy's sparse matrix."""
    arrays = {}
    with loading(source, ".npz"), source.local.open("rb") as file:
        archive = NpzFile(file, allow_pickle=False)
        if {"format", "shape", "data"} <= set(archive):
            matrix = load_npz(source.local)
            return matrix_catalogue(matrix.T if options.transpose else matrix)
        for name, array in selected(archive, options.table, source).items():
            for field in (array.dtype.names or [None]) if array.ndim else ():
                view = _view(array, field, options.transpose)
                native_type(view.dtype, f"{field or name} in {source}")
                arrays[field or name] = native(view)
    return table_catalogue(arrays, source, options)


def _view(array: NDArray[Any], field: str | None, transpose: bool) -> NDArray[Any]:
    view = np.atleast_1d(array[field] if field else array)
    return view.T if transpose else view


def _rows(
    mapped: Callable[[], NDArray[Any]], field: str | None, transpose: bool, start: int, stop: int
) -> NDArray[Any]:
    # Mapped for each block, so that the pages of earlier ones are let go.
    return native(np.array(_view(mapped(), field, transpose)[start:stop]))
