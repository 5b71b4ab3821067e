"""A layout made elsewhere, by UMAP or t-SNE say, set beside its catalogue."""

from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from armillary.catalogue import opening
from armillary.catalogue.columns import source_name, visible
from armillary.catalogue.features.columns import evaluate
from armillary.catalogue.features.options import listed
from armillary.catalogue.features.schema import Schema
from armillary.errors import ArmillaryError, preview


def axes_of(catalogue: xr.Dataset, embedding: Any) -> dict[str, Any]:
    """The named axes of an embedding: an array, a table or its file, or the catalogue's columns."""
    if hasattr(embedding, "shape") and not hasattr(embedding, "columns"):
        array = (
            getattr(embedding, "data", None) if isinstance(embedding, xr.DataArray) else embedding
        )
        axes = _columns_of(array)
    elif hasattr(embedding, "columns") or isinstance(embedding, xr.Dataset | Path):
        axes = _from_table(catalogue, opening.open(embedding))
    else:
        axes = _from_names(catalogue, list(map(str, listed(embedding))))
    if len(axes) not in (2, 3):
        raise ArmillaryError(
            f"An embedding has 2 or 3 axes, and this one has {len(axes)}: {preview(axes)}."
        )
    n_rows = len(next(iter(axes.values())))
    if n_rows != catalogue.sizes["row"]:
        raise ArmillaryError(
            f"The embedding has {n_rows:,} rows, and {source_name(catalogue)} has "
            f"{catalogue.sizes['row']:,}. It needs one for each, in the same order."
        )
    return axes


def _columns_of(array: Any) -> dict[str, Any]:
    if array.ndim != 2 or array.dtype.kind not in "fiu":
        raise ArmillaryError(f"An embedding is (rows, axes) numbers, not {array.shape} of them.")
    return {f"axis {number + 1}": array[:, number] for number in range(array.shape[1])}


def _from_names(catalogue: xr.Dataset, names: list[str]) -> dict[str, Any]:
    if len(names) == 1:
        if matches := Schema.of(catalogue).matches(names[0]):
            names = [match.column for match in matches]
        else:
            return _from_table(catalogue, opening.open(names[0]))
    return {name: evaluate(catalogue, name).data for name in names}


def _from_table(catalogue: xr.Dataset, table: xr.Dataset) -> dict[str, Any]:
    """Its columns of floats. Any other that the catalogue shares must agree with it."""
    schema = Schema.of(table)
    names = [name for name in schema.addresses if schema.variable(name).data.dtype.kind == "f"]
    if table.sizes["row"] == catalogue.sizes["row"]:
        for name in set(visible(table)) & set(visible(catalogue)) - set(names):
            if not np.asarray((da.asarray(table[name].data) == catalogue[name].data).all()):
                raise ArmillaryError(
                    f"{source_name(table)} and {source_name(catalogue)} differ in {name!r}, so "
                    "their rows do not match. Join them with `armillary ingest --join`."
                )
    return {name: evaluate(table, name).data for name in names}
