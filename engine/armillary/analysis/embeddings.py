"""Reads embeddings made elsewhere, as by UMAP or t-SNE, and flattens a sphere onto a plane."""

from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from armillary.errors import ArmillaryError, preview
from armillary.estimators.inputs import index_of
from armillary.features.options import listed
from armillary.features.reader import ColumnReader
from armillary.features.schema import Schema
from armillary.io import opener
from armillary.io.pairing import check_index, check_rows
from armillary.kernels.compiler import compiled
from armillary.store.columns import source_name

HALF_HEIGHT = float(np.sqrt(2))  # of Hammer's ellipse, which is twice as wide
SCANPY_EMBEDDINGS = ("X_umap", "X_tsne", "X_draw_graph_fa", "X_draw_graph_fr", "spatial", "X_pca")


def embedding_in(catalogue: xr.Dataset) -> list[str]:
    """The columns of the embedding that an AnnData file holds, if it has one."""
    for name in filter(catalogue.variables.__contains__, SCANPY_EMBEDDINGS):
        if len(axes := Schema.of(catalogue).members[name]) > 1:
            return axes if len(axes) == 3 else axes[:2]
    return []


def axes_of(catalogue: xr.Dataset, embedding: Any) -> dict[str, Any]:
    """The axes of an embedding by name. It is an array, a table, a file or some column names."""
    if isinstance(embedding, list | tuple) and any(map(np.ndim, embedding[:1])):
        embedding = np.asarray(embedding)
    if (index := index_of(embedding)) is not None:
        check_index(catalogue, index, "the embedding", source_name(catalogue))
    if hasattr(embedding, "shape") and not hasattr(embedding, "columns"):
        axes = _columns_of(embedding.data if isinstance(embedding, xr.DataArray) else embedding)
    elif hasattr(embedding, "columns") or isinstance(embedding, xr.Dataset | Path):
        axes = _from_table(catalogue, opener.open(embedding))
    else:
        axes = _from_names(catalogue, list(map(str, listed(embedding))))
    if len(axes) not in (2, 3):
        raise ArmillaryError(
            f"An embedding has 2 or 3 axes, and this one has {len(axes)}: {preview(axes)}."
        )
    if (n_rows := len(next(iter(axes.values())))) != catalogue.sizes["row"]:
        raise ArmillaryError(
            f"The embedding has {n_rows:,} rows, and {source_name(catalogue)} has "
            f"{catalogue.sizes['row']:,}. It needs one for each, in the same order."
        )
    return axes


def attrs_of(embedding: Any) -> dict[str, Any]:
    """The attributes of an embedding. Only a Dataset or an Isomap result from MATLAB has any."""
    first = embedding[0] if isinstance(embedding, list | tuple) else embedding
    is_matlab = isinstance(first, str | Path) and Path(first).suffix.lower() == ".mat"
    return opener.open(first).attrs if is_matlab or isinstance(first, xr.Dataset) else {}


def _columns_of(array: Any) -> dict[str, Any]:
    if array.ndim != 2 or array.dtype.kind not in "fiu":
        raise ArmillaryError(f"An embedding is (rows, axes) numbers, not {array.shape} of them.")
    return {f"axis {number + 1}": array[:, number] for number in range(array.shape[1])}


def _from_names(catalogue: xr.Dataset, names: list[str]) -> dict[str, Any]:
    if len(names) == 1:
        if matches := Schema.of(catalogue).matches(names[0]):
            names = [match.column for match in matches]
        else:
            return _from_table(catalogue, opener.open(names[0]))
    reader = ColumnReader(catalogue)
    return {name: reader.evaluate(name) for name in names}


def _from_table(catalogue: xr.Dataset, table: xr.Dataset) -> dict[str, Any]:
    """The table's float columns, or the coordinates in an Isomap result from MATLAB."""
    if "isomap" in table.attrs:
        return _columns_of(_scattered(catalogue, table))
    check_rows(table, catalogue)
    reader = ColumnReader(table)
    schema = reader.schema
    names = [name for name in schema.addresses if schema.variable(name).data.dtype.kind == "f"]
    if not names:
        raise ArmillaryError(
            f"{source_name(table)} has no column of floats, and whole numbers are taken for ids. "
            "Write the places with decimals."
        )
    return {name: reader.evaluate(name) for name in names}


def _scattered(catalogue: xr.Dataset, result: xr.Dataset) -> Any:
    numbers, n_rows = result["index"].values, catalogue.sizes["row"]
    if numbers.max() > n_rows:
        raise ArmillaryError(
            f"{source_name(result)} embeds row {numbers.max():,}, and {source_name(catalogue)} has "
            f"only {n_rows:,}. Give the table that Isomap was run on."
        )
    places = np.full((n_rows, result.sizes["axis"]), np.nan)
    places[numbers - 1] = result["coordinates"].values
    return places


@compiled
def hammer(x: Any, y: Any, z: Any) -> tuple[Any, Any]:
    """The positions of unit vectors in Hammer's equal-area projection."""
    across, up = np.empty(len(x), np.float32), np.empty(len(x), np.float32)
    one, half, height = np.float32(1), np.float32(0.5), np.float32(HALF_HEIGHT)
    for i in range(len(x)):
        # Half-angle identities give cos(lat) cos(lon/2) and cos(lat) sin(lon/2) with no
        # trigonometry. The smaller follows from their product, which avoids cancellation.
        radius = np.sqrt(x[i] * x[i] + y[i] * y[i])
        larger = np.sqrt(half * radius * (radius + abs(x[i])))
        smaller = half * radius * abs(y[i]) / (larger + np.float32(1e-30))
        cosine, sine = (larger, smaller) if x[i] >= 0 else (smaller, larger)
        scale = height / np.sqrt(one + cosine)
        across[i] = np.copysign((sine + sine) * scale, y[i])
        up[i] = z[i] * scale
    return across, up
