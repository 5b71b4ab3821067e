"""A projection's results back into an AnnData, in memory or on disk."""

import shutil
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr
from numpy.typing import NDArray

from armillary.errors import ArmillaryError, preview
from armillary.io.pairing import check_index
from armillary.io.readers.anndata import is_current, read_whole
from armillary.io.writers import OutputTable, flat_values
from armillary.store.columns import source_name
from armillary.store.files import read_errors

# The columns in which the readers keep the names of cells and of genes.
NAME_COLUMNS = {"obs_names": "obs", "barcode": "obs", "var_names": "var"}


def names_column(dataset: xr.Dataset) -> str | None:
    return next((name for name in NAME_COLUMNS if name in dataset.variables), None)


def annotate(
    adata: anndata.AnnData, dataset: xr.Dataset, output: OutputTable, prefix: str, overwrite: bool
) -> int:
    """Add the output's columns to `obs` and `obsm`; to `var` and `varm` if its rows are genes."""
    axis = _axis(dataset)
    frame, held = getattr(adata, axis), getattr(adata, f"{axis}m")
    new = _additions(dataset, output, prefix, frame.index, () if overwrite else {*frame, *held})
    # Fetched anew each time, since a view of an AnnData becomes a copy when it is first changed.
    for slot, values in (axis, new.columns), (f"{axis}m", new.matrices):
        for key, value in values.items():
            getattr(adata, slot)[key] = value
    return new.n_rows


def write(
    original: Path,
    path: Path,
    dataset: xr.Dataset,
    output: OutputTable,
    prefix: str,
    overwrite: bool,
) -> int:
    """Write a copy of the file `original` with the results in it. Its matrix is not loaded."""
    axis = _axis(dataset)
    with read_errors(original), h5py.File(original) as file:
        old = None if is_current(file) else read_whole(original)
        if old is None:
            frame, held = anndata.io.read_elem(file[axis]), list(file.get(f"{axis}m", ()))
    with anndata.settings.override(allow_write_nullable_strings=True):
        if old is not None:
            n_rows = annotate(old, dataset, output, prefix, overwrite)
            old.write_h5ad(path)
            return n_rows
        new = _additions(dataset, output, prefix, frame.index, () if overwrite else {*frame, *held})
        shutil.copyfile(original, path)
        with h5py.File(path, "r+") as file:
            anndata.io.write_elem(file, axis, frame.assign(**new.columns))
            if f"{axis}m" not in file:
                anndata.io.write_elem(file, f"{axis}m", {})
            for key, matrix in new.matrices.items():
                anndata.io.write_elem(file[f"{axis}m"], key, matrix)
    return new.n_rows


class _Additions(NamedTuple):
    columns: Mapping[str, Any]
    matrices: Mapping[str, Any]
    n_rows: int  # that were matched


def _axis(dataset: xr.Dataset) -> str:
    return NAME_COLUMNS.get(names_column(dataset) or "", "obs")


def _additions(
    dataset: xr.Dataset,
    output: OutputTable,
    prefix: str,
    names: pd.Index,
    protected: Container[str],
) -> _Additions:
    """The output's values in the order of `names`, under keys that are not `protected`."""
    named_by = names_column(dataset)
    if named_by is None and (output.keep is not None or dataset.sizes["row"] != len(names)):
        raise ArmillaryError(
            f"{source_name(dataset)} has no column of cell names ({preview(NAME_COLUMNS)}), so "
            f"only all {len(names):,} cells of the AnnData, in its order, can be matched."
        )
    if named_by is None:
        # An AnnData without names of its own has the row numbers as text.
        counting = pd.RangeIndex(len(names))
        index = counting if names.equals(counting.astype(str)) else names
        check_index(dataset, index, "the AnnData", source_name(dataset))
    table = pa.Table.from_batches(output.batches("Exporting"), output.schema)
    n_rows = table.num_rows
    if named_by:
        own = pd.Index(table[named_by].cast(pa.string()).to_numpy())
        positions = _positions(own, names, source_name(dataset))
        table = table.drop_columns(named_by).take(pa.array(positions, mask=positions < 0))
        n_rows = int((positions >= 0).sum())
    columns, matrices = _columns_and_matrices(table, dataset, prefix)
    if held := [key for key in (*columns, *matrices) if key in protected]:
        raise ArmillaryError(
            f"The AnnData already has {preview(held)}. "
            "Choose another --prefix, or pass --overwrite."
        )
    return _Additions(columns, matrices, n_rows)


def _positions(own: pd.Index, theirs: pd.Index, source: str) -> NDArray[np.intp]:
    """For each of their names, its row among ours, or -1. One set must contain the other."""
    if own.equals(theirs):
        return np.arange(len(own))
    if repeated := [*own[own.duplicated()], *theirs[theirs.duplicated()]]:
        raise ArmillaryError(
            f"The rows of {source} cannot be matched with the AnnData's: they differ in order or "
            f"number, and names repeat ({preview(repeated, 3)}). Make the names unique."
        )
    positions = own.get_indexer(theirs)
    if (positions >= 0).sum() < min(len(own), len(theirs)):
        raise ArmillaryError(
            f"The AnnData lacks {preview(own.difference(theirs), 3)}, which {source} has. "
            "Give the AnnData that was projected."
        )
    return positions


def _columns_and_matrices(
    table: pa.Table, dataset: xr.Dataset, prefix: str
) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Split a table into columns and matrices. Coordinates become `X_map`, which scanpy plots."""
    results = dataset.attrs["results"]
    coordinates = [n for n in table.column_names if n in dataset.attrs.get("coordinates", ())]
    angles = [name for name in coordinates if dataset[name].attrs.get("units") == "deg"]
    groups = {
        f"X_{prefix}": [name for name in coordinates if name not in angles],
        f"X_{prefix}_lonlat": angles,
    }
    matrices = {key: np.column_stack(table.select(n).columns) for key, n in groups.items() if n}
    columns = {}
    for name in table.drop_columns(coordinates).column_names:
        key = f"{prefix}_{name}" if name in results else name
        column = table[name].combine_chunks()
        if pa.types.is_fixed_size_list(column.type):
            matrices[key] = _matrix(column)
        elif name == "cluster" and name in results:
            columns[key] = _clusters(column)
        else:
            columns[key] = _annotation(column)
    return columns, matrices


def _matrix(column: pa.FixedSizeListArray) -> NDArray[Any]:
    held = flat_values(column).to_numpy(zero_copy_only=False).reshape(-1, column.type.list_size)
    present = column.is_valid().to_numpy(zero_copy_only=False)
    return pd.DataFrame(held, np.flatnonzero(present)).reindex(range(len(column))).to_numpy()


def _clusters(column: pa.Array) -> pd.Categorical:
    """Convert cluster numbers to categories of text in numeric order, as scanpy's own are."""
    codes = column.fill_null(-1).to_numpy()
    labels = pd.Index([*map(str, range(codes.max(initial=-1) + 1))])
    return pd.Categorical.from_codes(codes, labels).remove_unused_categories()


def _annotation(column: pa.Array) -> Any:
    """Convert text to categories, and integers and booleans with nulls to nullable types."""
    if pa.types.is_string(column.type):
        return pd.Categorical(column.to_pandas().replace("", None))
    if column.null_count and not pa.types.is_floating(column.type):
        return pd.array(column.to_pylist())
    return column.to_numpy(zero_copy_only=False)
