"""Zarr 2 and 3 as other programs write them: AnnData, xarray's Datasets, and plain arrays."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import dask.array as da
import xarray as xr
import zarr

from armillary.errors import ArmillaryError
from armillary.io.concat import from_dataset
from armillary.io.options import ReadOptions, chosen
from armillary.io.readers.arrays import loading, native, native_type, table_catalogue
from armillary.io.table import SourceTable
from armillary.store.columns import mask_name
from armillary.store.files import SourceFile, walk


def read(source: SourceFile, options: ReadOptions) -> SourceTable | xr.Dataset:
    """Read the layout now, and the arrays a block at a time."""
    with loading(source, "Zarr"):
        _refuse_pickles(source)
        # Consolidated metadata may be stale, and is not what was checked for pickles.
        root = zarr.open(source.absolute, mode="r", use_consolidated=False)
        if isinstance(root, zarr.Group) and "obs" in root and "var" in root:
            from armillary.io.readers import anndata

            return anndata.from_zarr(root, options, source)
        table = _table(root, source, options)
        if isinstance(table, zarr.Array):
            return table_catalogue(_columns(table, options.transpose), source, options)
        arrays = dict(sorted(table.arrays()))
        if arrays and all(map(_names_its_axes, arrays.values())):
            return from_dataset(_labelled(source, table.path))
        columns = {
            name: column
            for array in arrays.values()
            for name, column in _columns(array, options.transpose).items()
        }
        return table_catalogue(columns, source, options)


def _refuse_pickles(source: SourceFile) -> None:
    """Zarr would unpickle the chunks of any array that names that codec."""
    for file in walk(source):
        if file.plain_name in (".zarray", "zarr.json"):
            metadata = json.dumps(json.loads(Path(file.absolute).read_bytes()))
            if re.search(r'"(id|name)": "(numcodecs\.)?pickle"', metadata):
                raise ArmillaryError(
                    f"{file} describes pickled Python objects, and loading those could run code. "
                    "Save them as numbers or text."
                )


def _table(root: Any, source: SourceFile, options: ReadOptions) -> Any:
    """The group or array that --table names, or the only group that holds arrays."""
    if isinstance(root, zarr.Array):
        return root
    members = {"/": root, **dict(sorted(root.members(max_depth=None)))}
    if str(options.table) in members:
        return members[str(options.table)]
    groups = {n: m for n, m in members.items() if isinstance(m, zarr.Group) and [*m.array_keys()]}
    return chosen(groups, options.table, source, "table")


def _columns(array: Any, transpose: bool) -> dict[str, da.Array]:
    """The array under its name, or each field of its records. A lone value is no column."""
    if not array.ndim:
        return {}
    values = da.from_zarr(array)
    if array.dtype.names:
        columns = {name: values[name] for name in array.dtype.names}
    else:
        columns = {array.basename or "values": values.T if transpose else values}
    return {
        name: column.map_blocks(native, dtype=native_type(column.dtype, f"The array {name}"))
        for name, column in columns.items()
    }


def _names_its_axes(array: Any) -> bool:
    names = getattr(array.metadata, "dimension_names", None)
    return bool(names) or "_ARRAY_DIMENSIONS" in array.attrs or not array.ndim


def _labelled(source: SourceFile, group: str) -> xr.Dataset:
    """A Dataset that xarray wrote, with its rows on the dimension `row`."""
    stored = xr.open_zarr(source.absolute, group, consolidated=False, decode_cf=False)
    for name, variable in list(stored.variables.items()):
        is_id = variable.dtype.kind in "iu" and variable.dtype.itemsize == 8
        is_coded = variable.attrs.keys() & {"scale_factor", "add_offset", "calendar"}
        if is_id and not is_coded and "_FillValue" in variable.attrs:
            # xarray would round long ids to floats, to give the missing ones NaN.
            nulls = variable == variable.attrs.pop("_FillValue")
            variable.attrs["mask"] = mask_name(str(name))
            stored[variable.attrs["mask"]] = (nulls.dims, nulls.data)
    dataset = xr.decode_cf(stored)
    dataset.encoding["source"] = str(source)
    firsts = Counter(v.dims[0] for v in dataset.data_vars.values() if v.ndim)
    if "row" in dataset.dims or not firsts:
        return dataset
    return dataset.swap_dims({firsts.most_common(1)[0][0]: "row"})
