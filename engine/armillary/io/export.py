"""`armillary.export`: which rows and columns go into a table file or an AnnData."""

import json
import os
import warnings
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from armillary.checks import takes
from armillary.errors import ArmillaryError, preview
from armillary.features.options import Names, Rules, listed
from armillary.features.reader import ColumnReader, with_limits
from armillary.features.schema import Schema
from armillary.io import opener
from armillary.io.projections import attach, model_of, refuse_rounded_ids, require_catalogue
from armillary.io.sources import is_path, linked_paths
from armillary.io.writers import WRITERS, OutputColumn, OutputTable
from armillary.options.data import ExportOptions, Provenance
from armillary.options.spelling import spell
from armillary.store.atomic import PathLike, replacing
from armillary.store.columns import block_rows, source_name
from armillary.store.sparse import columns_at
from armillary.version import __version__

MAX_NAMED_ELEMENTS = 900  # a wider matrix stays one vector column, since FITS holds 999 columns


@takes(ExportOptions)
def export(
    source: Any,
    output: Any,
    *,
    columns: Names = None,
    exclude: Names = None,
    where: str | None = None,
    missing: Rules = None,
    undetected: Rules = None,
    limit_flags: Rules = None,
    limit: Rules = None,
    nodes: bool = False,
    into: PathLike | None = None,
    prefix: str = ExportOptions.prefix,
    overwrite: bool = False,
    provenance: Provenance = None,
) -> int:
    """Write a projection, a catalogue or a map's nodes to a table file or an AnnData.

    Parameters
    ----------
    source : str, path-like, xarray.Dataset, table or estimator
        A projection, a catalogue, a table or a fitted map.
    output : str, path-like or anndata.AnnData
        A file whose suffix gives the format: .parquet, .fits, .vot, .hdf5, .ecsv, .csv, .tsv
        (those three also with .gz), .h5ad, or .qp.hdf5 for distributions that `qp.read` opens. Or
        an AnnData object, to which the results are added.

    Returns
    -------
    int
        The number of rows written.

    Examples
    --------
    >>> import tempfile
    >>> import armillary as arm
    >>> catalogue = arm.simulate(rows=500)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     arm.export(catalogue, f"{folder}/first.csv", columns="mag_*", where="id <= 100")
    100
    """
    writer = writer_of(output, into)
    opened = source.to_dataset() if hasattr(source, "fit") else opener.open(source)
    wants_nodes = nodes or opened.attrs.get("kind") == "model"
    if not (wants_nodes or (columns and writer != "h5ad")):
        require_catalogue(opened, ", or name the results to write with --columns")
    dataset = flattened(node_table(opened) if wants_nodes else opened, prefix)
    dataset = with_limits(dataset, undetected=undetected, limit_flags=limit_flags, limit=limit)
    module = import_module(f"armillary.io.writers.{writer}")
    chosen = listed(columns)
    if writer == "h5ad":
        chosen = _annotations(dataset, chosen, module.names_column(dataset))
    table = OutputTable(
        choose_columns(dataset, chosen, listed(exclude), vectors=writer not in ("text", "ecsv")),
        ColumnReader(dataset, missing).read(where=where) if where else None,
        json.dumps(
            {"armillary": __version__, "source": opened.attrs.get("id"), "step": provenance}
        ),
    )
    refuse_rounded_ids(opened, (column.name for column in table.columns))
    if not is_path(output):
        return module.annotate(output, dataset, table, prefix, overwrite)
    with replacing(output, overwrite, linked_paths(source, opened, into)) as draft:
        if into is None:
            return module.write(table, draft)
        original = Path(into).expanduser().resolve()
        return module.write(original, draft, dataset, table, prefix, overwrite)


def writer_of(output: Any, into: PathLike | None) -> str:
    """Return the name of the module in `writers` for this output, or refuse the output."""
    if not is_path(output):
        if not hasattr(output, "obsm"):
            raise ArmillaryError(f"Export to a path or an AnnData, not a {type(output).__name__}.")
        return "h5ad"
    name = os.fspath(output).lower()
    writer = next((WRITERS[suffix] for suffix in WRITERS if name.endswith(suffix)), None)
    if writer is None:
        raise ArmillaryError(f"{output} names no format. End it in one of {preview(WRITERS)}.")
    if (writer == "h5ad") != (into is not None):
        raise ArmillaryError(
            f"Cannot write {output}: an .h5ad output and --into go together, as in "
            "`-o mapped.h5ad --into cells.h5ad`, which copies cells.h5ad and adds the results."
        )
    if into is not None and not Path(into).expanduser().is_file():
        raise ArmillaryError(f"--into {into}: there is no such file.")
    return writer


def _annotations(dataset: xr.Dataset, chosen: Sequence[str], named_by: str | None) -> list[str]:
    """Return the columns to add to an AnnData, and the one by which its rows are matched."""
    wanted = [*dataset.attrs["results"], *chosen]
    if not wanted:
        raise ArmillaryError(
            f"{dataset.encoding['source']} holds no results for an AnnData. "
            "Export a projection, or name columns with --columns."
        )
    return [*wanted, named_by] if named_by else wanted


def node_table(source: xr.Dataset) -> xr.Dataset:
    """Describe a map's nodes as a projection: a row each, with coordinates, hits and features."""
    model = source if source.attrs.get("kind") == "model" else model_of(source)
    if model is None or not {"nodes", "latent"} <= set(model.variables):
        raise ArmillaryError(
            f"{source_name(source)} has no nodes to export. "
            "Give a fitted SOM, GTM, PPS or embedding, or a projection that one of them made."
        )
    results = xr.Dataset(
        {
            "node": ("row", np.arange(model.sizes["node"], dtype=np.int32)),
            "coordinates": (("row", "axis"), model["latent"].values),
            "hits": ("row", model["hits"].values, {"description": "Rows placed on this node"}),
        },
        attrs={"surface": model.attrs["surface"]},
    )
    nodes, names = model["nodes"].values, model["feature"].values
    if len(names) > MAX_NAMED_ELEMENTS:
        features = xr.Dataset({"features": (("row", "feature"), nodes)}, {"feature": names})
    else:
        columns = zip(names, nodes.T, model["units"].values, strict=True)
        features = xr.Dataset({name: ("row", v, {"units": unit}) for name, v, unit in columns})
    return attach(results, features, model)


def flattened(dataset: xr.Dataset, prefix: str) -> xr.Dataset:
    """Split the map coordinates into plain columns, and give each variable at most two axes."""
    if "row" not in dataset.dims:
        raise ArmillaryError(f"{source_name(dataset)} has no rows to export.")
    variables = {
        str(name): _two_axes(str(name), variable.transpose("row", ...))
        if "row" in variable.dims
        else variable
        for name, variable in dataset.variables.items()
    }
    results = [name for name in dataset.attrs.get("results", ()) if name in variables]
    plain = {}
    if "coordinates" in results:
        plain = plain_coordinates(dataset, prefix)
        results = [*plain, *(name for name in results if name != "coordinates")]
        del variables["coordinates"]
        for name in plain:
            if name in variables:
                raise ArmillaryError(
                    f"{source_name(dataset)} already has a column {name}. "
                    "Name the map's coordinates otherwise, with --prefix."
                )
        variables = plain | variables
    attrs = dataset.attrs | {"results": results, "coordinates": list(plain)}
    flat = xr.Dataset(variables, attrs=attrs)
    flat.encoding["source"] = source_name(dataset)
    return flat


def plain_coordinates(projection: xr.Dataset, prefix: str) -> dict[str, xr.Variable]:
    """Return a column for each axis of the map, and on a sphere longitude and latitude too."""
    axes = list(projection.variables["coordinates"].data.T)
    letters = "xyz" if len(axes) <= 3 else range(1, len(axes) + 1)
    plain = {
        f"{prefix}_{letter}": xr.Variable("row", axis, {"description": f"Map coordinate {letter}"})
        for letter, axis in zip(letters, axes, strict=False)
    }
    if projection.attrs.get("surface") == "sphere":
        x, y, z = axes
        angles = {"longitude": np.arctan2(y, x), "latitude": np.arctan2(z, np.hypot(x, y))}
        for name, angle in angles.items():
            attrs = {"units": "deg", "description": f"Map {name}, not a position on the sky"}
            plain[f"{prefix}_{name[:3]}"] = xr.Variable("row", np.degrees(angle), attrs)
    return plain


def choose_columns(
    dataset: xr.Dataset, columns: Sequence[str], exclude: Sequence[str], *, vectors: bool
) -> tuple[OutputColumn, ...]:
    """Choose the results, then `columns` (or all), without those in `exclude`.

    `vectors` says whether the format can hold a vector in one column.
    """
    schema = Schema.of(dataset)
    results = [name for name in dataset.attrs["results"] if name in schema.variables]
    results = [name for name in results if not dataset.variables[name].attrs.get("sparse")]
    columns, exclude = schema.patterns(columns), schema.patterns(exclude)
    unwanted = schema.matching(exclude)
    wanted = schema.matching([*results, *(columns or _usual(dataset, schema, unwanted))])
    picked: dict[str, dict[str, Any]] = {}
    flags = ColumnReader(dataset).flags_of(name for name in wanted if name not in unwanted)
    for name in [*wanted, *flags]:  # without its flags, a limit would pass for a measurement
        if name not in unwanted:
            variable, index = schema.addresses[name]
            picked.setdefault(variable, {})[name] = index
    if not picked:
        raise ArmillaryError(f"No column of {schema.name} is left to export.")
    rows = block_rows(schema.variables[name].data for name in picked)
    return tuple(
        _output_column(dataset, schema, name, picked[name], rows, vectors) for name in picked
    )


def _usual(dataset: xr.Dataset, schema: Schema, unwanted: Container[str]) -> Iterator[str]:
    """List all but sparse results and wide sparse matrices, whose zeros would fill the disk."""
    for name, members in schema.members.items():
        is_bulky = len(members) > MAX_NAMED_ELEMENTS or name in dataset.attrs["results"]
        if not (is_bulky and dataset.variables[name].attrs.get("sparse")):
            yield name
        elif members[0] not in unwanted:
            warnings.warn(
                spell(
                    f"The sparse matrix {name} ({len(members):,} columns) is left out. "
                    "To export it or some of its columns, name them with --columns."
                ),
                stacklevel=2,
            )


def _output_column(
    dataset: xr.Dataset,
    schema: Schema,
    name: str,
    picked: dict[str, Any],
    rows: int,
    vectors: bool,
) -> OutputColumn:
    data, nulls, units, labels, *_ = schema.variables[name]
    arrays: list[Any] = [
        array if array is None or isinstance(array, da.Array) else _chunked(array, rows)
        for array in (data, nulls)
    ]
    attrs = dataset.variables[name].attrs
    description = str(attrs.get("description") or "")
    ucd, qp = schema.variables[name].ucd, attrs.get("qp", {})
    column = OutputColumn(name, arrays[0], arrays[1], units, description, ucd, qp=qp)
    if data.ndim == 1:
        return column
    if len(picked) < data.shape[1]:
        indices, variable = list(picked.values()), dataset.variables[name]
        if variable.attrs.get("sparse"):
            return replace(column, values=columns_at(variable, indices).data, parts=tuple(picked))
        null = None if column.null is None else _take_columns(column.null, indices)
        return replace(
            column, values=_take_columns(column.values, indices), null=null, parts=tuple(picked)
        )
    if not vectors or (labels and len(labels) <= MAX_NAMED_ELEMENTS and not column.qp):
        return replace(column, parts=tuple(schema.members[name]))
    listing = f" Elements: {', '.join(labels)}" if labels else ""
    return replace(column, description=(description + listing).strip())


def _chunked(array: np.ndarray, rows: int) -> da.Array:
    return da.from_array(array, (rows, *array.shape[1:]), name=False)


def _take_columns(matrix: da.Array, indices: list[Any]) -> da.Array:
    chunks = (matrix.chunks[0], (len(indices),))
    whole_rows = matrix.rechunk({1: -1})
    return whole_rows.map_blocks(np.take, indices, axis=1, chunks=chunks, meta=matrix._meta)


def _two_axes(name: str, variable: xr.Variable) -> xr.Variable:
    return variable.stack({f"{name}_element": variable.dims[1:]}) if variable.ndim > 2 else variable
