"""HDF5 tables, and the dense and sparse arrays that AnnData, Cell Ranger and MATLAB store."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array

from armillary.errors import ArmillaryError
from armillary.io.options import ReadOptions, chosen
from armillary.io.readers.arrays import (
    PIECE_VALUES,
    FileArray,
    native,
    native_type,
    spill_sparse,
    table_catalogue,
)
from armillary.io.readers.objects import from_astropy
from armillary.io.table import SourceTable
from armillary.store.files import SourceFile, read_errors
from armillary.store.sparse import PARTS, rows_of

ASTROPY_HEADER = ".__table_column_meta__"  # beside a table: its masks, units and descriptions
ORIGINAL_NAME = "column_name"  # the attribute that keeps a name which HDF5 does not allow
NOTES = {"unit": "units", "units": "units", "description": "description", "ucd": "ucd"}


def variant_of(source: SourceFile) -> str:
    """Return the format of an HDF5 file: AnnData's "h5ad", Cell Ranger's "10x", or "hdf5"."""
    with h5py.File(source.local) as file:
        if {"obs", "var"} <= set(file) - set(_columns(file)):
            return "h5ad"
        groups = [item for item in file.values() if isinstance(item, h5py.Group)]
        return "10x" if any({"barcodes", "indptr"} <= set(group) for group in groups) else "hdf5"


def read(source: SourceFile, options: ReadOptions) -> xr.Dataset | SourceTable:
    """Read a group with a dataset for each column, a dataset of records, or one matrix."""
    with h5py.File(source.local) as file:
        table = _table(file, source, options)
        if "pandas_type" in table.attrs or "pandas_type" in table.parent.attrs:
            raise ArmillaryError(
                f"{source} is a pandas store, whose pickled parts could run code. If you trust "
                "it, use armillary.ingest(pandas.read_hdf(...), ...) in Python."
            )
        if f"{table.name}{ASTROPY_HEADER}" in file:
            from astropy.io.misc.hdf5 import read_table_hdf5

            return from_astropy(
                read_table_hdf5(file, table.name, character_as_bytes=False), str(source)
            )
        if isinstance(table, h5py.Dataset) and table.dtype.names:
            fields = {name: rows_in(table, field=name) for name in table.dtype.names}
            return table_catalogue(fields, source, options)
        datasets = _columns(table) if isinstance(table, h5py.Group) else {_name(table): table}
        arrays = {name: rows_in(dataset, options.transpose) for name, dataset in datasets.items()}
        catalogue = table_catalogue(arrays, source, options)
        names = {}
        for name in set(datasets) & set(catalogue.variables):
            notes, attrs = _notes(datasets[name].attrs), datasets[name].attrs
            mask = datasets.get(str(attrs.get("mask")))
            if mask is not None and mask.dtype == bool and mask.shape == datasets[name].shape:
                notes["mask"] = str(attrs["mask"])
            catalogue.variables[name].attrs |= notes
            if ORIGINAL_NAME in attrs:
                names[name] = str(attrs[ORIGINAL_NAME])
        return catalogue.rename(names)


def rows_in(dataset: h5py.Dataset, transpose: bool = False, field: str | None = None) -> FileArray:
    """A dataset, or one field of its records, to be read a block at a time."""
    stored = dataset.dtype[field] if field else dataset.dtype
    shape = (*dataset.shape, *stored.shape)
    is_text = h5py.check_string_dtype(stored.base)
    what = f"{field or dataset.name} in {dataset.file.filename}"
    dtype = np.dtype(object) if is_text else native_type(stored.base, what)
    read_rows = partial(_rows, Path(dataset.file.filename), dataset.name, field, transpose)
    return FileArray(read_rows, shape[::-1] if transpose else shape, dtype)


def _rows(
    path: Path, key: str, field: str | None, transpose: bool, start: int, stop: int
) -> NDArray[Any]:
    with read_errors(f"{key} in {path}, from row {start + 1:,} on"), h5py.File(path) as file:
        dataset = file[key].fields(field) if field else file[key]
        values = dataset[..., start:stop].T if transpose else dataset[start:stop]
        return native(values.astype(bytes) if values.dtype == object else values)


def _table(file: h5py.File, source: SourceFile, options: ReadOptions) -> h5py.Group | h5py.Dataset:
    """The group or dataset that --table names, or the only one that could be a table."""
    if options.table is not None and str(options.table) in file:
        return file[str(options.table)]
    items = {"/": file}
    file.visititems(items.__setitem__)
    tables = {
        name: item
        for name, item in items.items()
        if (
            _columns(item) if isinstance(item, h5py.Group) else _is_array(item) and item.dtype.names
        )
    }
    return chosen(tables, options.table, source, "table")


def _columns(group: h5py.Group) -> dict[str, h5py.Dataset]:
    return {
        name: item
        for name, item in group.items()
        if _is_array(item) and not item.dtype.names and not name.endswith(ASTROPY_HEADER)
    }


def _is_array(item: Any) -> bool:
    return isinstance(item, h5py.Dataset) and item.ndim > 0


def _name(dataset: h5py.Dataset) -> str:
    return dataset.name.rpartition("/")[2]


def _notes(attrs: Mapping[str, Any]) -> dict[str, str]:
    held = {NOTES[key.lower()]: attrs[key] for key in attrs if key.lower() in NOTES}
    return {
        key: text.decode() if isinstance(text, bytes) else str(text) for key, text in held.items()
    }


def compressed_rows(
    group: Any, shape: tuple[int, int], transpose: bool, names: Sequence[str] = PARTS
) -> FileArray | csr_array:
    """Read the named HDF5 or Zarr arrays as a CSR matrix of this shape, or as its transpose."""
    is_hdf5 = isinstance(group, h5py.Group)
    path = Path(group.file.filename if is_hdf5 else group.store.root)
    values, indices, bounds = parts = [group[name] for name in names]
    if bounds.shape[0] != shape[0] + 1 or bounds[-1] > min(values.shape[0], indices.shape[0]):
        raise ArmillaryError(
            f"{path} is damaged: the arrays of {group.name} do not make a matrix of "
            f"{shape[0]:,} × {shape[1]:,}."
        )
    # An open HDF5 file cannot be sent to a worker, but Zarr's arrays can.
    opened = partial(_in_hdf5, path, group.name, names) if is_hdf5 else partial(nullcontext, parts)
    read = partial(_csr_rows, opened, f"{group.name} in {path}", shape[1])
    rows = FileArray(read, shape, values.dtype, True)
    return spill_sparse(_turned(rows, bounds[:]), shape[::-1]) if transpose else rows


@contextmanager
def _in_hdf5(path: Path, key: str, names: Sequence[str]) -> Iterator[list[h5py.Dataset]]:
    with h5py.File(path) as file:
        yield [file[key][name] for name in names]


def _csr_rows(opened: Any, origin: str, n_columns: int, start: int, stop: int) -> csr_array:
    with read_errors(f"{origin}, from row {start + 1:,} on"), opened() as parts:
        return rows_of(parts, n_columns, start, stop)


def _turned(rows: FileArray, bounds: np.ndarray) -> Iterator[coo_array]:
    """Yield the transpose in pieces, each with a bounded number of values."""
    cuts = np.flatnonzero(np.diff(bounds[:-1] // PIECE_VALUES)) + 1
    for start, stop in pairwise([0, *cuts.tolist(), rows.shape[0]]):
        piece = rows.read(start, stop).tocoo()
        yield coo_array((piece.data, (piece.col, piece.row + start)), shape=rows.shape[::-1])
