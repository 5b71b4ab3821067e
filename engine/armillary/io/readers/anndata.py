"""AnnData, in memory, .h5ad or Zarr. Cells are the rows, or with `transpose` genes."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anndata
import dask.array as da
import h5py
import pandas as pd
import xarray as xr
import zarr
from anndata.io import read_elem

from armillary.errors import ArmillaryError
from armillary.io.options import ReadOptions, chosen
from armillary.io.readers.arrays import MATRIX, matrix_catalogue
from armillary.io.readers.hdf5 import compressed_rows, rows_in
from armillary.io.readers.objects import leave_out
from armillary.store.files import SourceFile

RAW = "raw"


def read(source: SourceFile, options: ReadOptions) -> xr.Dataset:
    """Read the annotations now, and the matrices a block at a time."""
    with h5py.File(source.local) as file:
        if not {"obs", "var"} <= set(file):
            raise ArmillaryError(f"{source} is HDF5, but not AnnData: it lacks obs or var.")
        if is_current(file):
            return _catalogue(file.get, _in_file, source, options)
    return from_anndata(read_whole(source.local), options, source)


def from_zarr(group: zarr.Group, options: ReadOptions, source: SourceFile) -> xr.Dataset:
    """Read the annotations now, and the matrices a block at a time."""
    if is_current(group):
        return _catalogue(group.get, _in_file, source, options)
    with warnings.catch_warnings(action="ignore"):  # anndata reports each part that it updates
        return from_anndata(anndata.read_zarr(group), options, source)


def from_anndata(
    adata: anndata.AnnData, options: ReadOptions, source: object = "The AnnData"
) -> xr.Dataset:
    """An AnnData object as a catalogue. It may be a view, be backed, or hold Dask arrays."""

    def element(key: str) -> Any:
        holder = adata.raw if key.startswith(f"{RAW}/") else adata
        return getattr(holder, key.removeprefix(f"{RAW}/"), None)

    return _catalogue(element, _in_memory, source, options)


def is_current(file: h5py.File | zarr.Group) -> bool:
    """Whether the layout is that of anndata 0.8 or later, whose elements can be read one by one."""
    return file.attrs.get("encoding-type") == "anndata"


def read_whole(path: Path) -> anndata.AnnData:
    with warnings.catch_warnings(action="ignore"):  # anndata reports each part that it updates
        return anndata.read_h5ad(path)


def _catalogue(
    element: Callable[[str], Any],
    prepared: Callable[[Any, bool], Any],
    source: object,
    options: ReadOptions,
) -> xr.Dataset:
    """`element` finds a part by its path in a file; `prepared` makes an array or frame of it."""
    matrices = {MATRIX: element("X"), RAW: element(f"{RAW}/X"), **_members(element("layers"))}
    held = {name: matrix for name, matrix in matrices.items() if matrix is not None}
    wanted = MATRIX if options.table is None and MATRIX in held else options.table
    values = chosen(held, wanted, source, "matrix")
    folder = f"{RAW}/" if values is matrices[RAW] else ""
    cells = _with_names(prepared(element("obs"), False), "obs_names")
    genes = _with_names(prepared(element(f"{folder}var"), False), "var_names")
    if 0 in (len(cells), len(genes)):
        raise ArmillaryError(f"{source} is empty: {len(cells):,} cells × {len(genes):,} genes.")
    rows, columns = (genes, cells) if options.transpose else (cells, genes)
    further = _members(element(f"{folder}varm" if options.transpose else "obsm"))
    items = {name: prepared(item, False) for name, item in further.items()}
    frames = {name: item for name, item in items.items() if isinstance(item, pd.DataFrame)}
    notes = [frame.add_prefix(f"{name}_").reset_index(drop=True) for name, frame in frames.items()]
    others = {name: item for name, item in items.items() if name not in frames}
    arrays = {name: item for name, item in others.items() if hasattr(item, "dtype")}
    leave_out([name for name in others if name not in arrays], source)
    beside = {f"{name}_obsm" if name == MATRIX else name: item for name, item in arrays.items()}
    rows = pd.concat([rows, *notes], axis=1)
    return matrix_catalogue(prepared(values, options.transpose), rows, columns, beside)


def _members(group: Any) -> dict[str, Any]:
    """The entries of `layers` or `obsm`. Newer anndata also lists X there, under the key None."""
    names = () if group is None else [name for name in group if name is not None]
    return {name: group[name] for name in names}


def _in_file(item: Any, transpose: bool) -> Any:
    if isinstance(item, zarr.Array):
        return da.from_zarr(item).T if transpose else da.from_zarr(item)
    if isinstance(item, h5py.Dataset):
        return rows_in(item, transpose)
    encoding = item.attrs.get("encoding-type")
    if encoding not in ("csr_matrix", "csc_matrix"):
        return read_elem(item) if encoding == "dataframe" else None
    n_rows, n_columns = map(int, item.attrs["shape"])
    if encoding == "csr_matrix":
        return compressed_rows(item, (n_rows, n_columns), transpose)
    return compressed_rows(item, (n_columns, n_rows), not transpose)


def _in_memory(item: Any, transpose: bool) -> Any:
    if isinstance(stored := getattr(item, "group", item), h5py.HLObject):  # a backed matrix
        return _in_file(stored, transpose)
    return item.T if transpose else item


def _with_names(annotations: pd.DataFrame, name: str) -> pd.DataFrame:
    """The annotations, after a column of their index. One of that name stays if it differs."""
    names = annotations.index.to_series(name=name)
    is_repeat = name in annotations and annotations[name].tolist() == names.tolist()
    others = annotations.drop(columns=name) if is_repeat else annotations
    return pd.concat([part.reset_index(drop=True) for part in (names, others)], axis=1)
