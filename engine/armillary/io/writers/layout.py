"""Which columns an exported table has, and what they are called."""

import warnings
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from armillary.errors import ArmillaryError
from armillary.features.schema import Schema
from armillary.io.projections import attach, model_of
from armillary.io.writers.stream import OutputColumn
from armillary.store.columns import block_rows, source_name
from armillary.store.sparse import columns_at

MAX_NAMED_ELEMENTS = 900  # a wider matrix stays one vector column, since FITS holds 999 columns


def node_table(source: xr.Dataset) -> xr.Dataset:
    """A map's nodes as a projection: a row each, with its place, hits and features."""
    model = source if source.attrs.get("kind") == "model" else model_of(source)
    if model is None or not {"nodes", "latent"} <= set(model.variables):
        raise ArmillaryError(
            f"{source_name(source)} has no nodes to export. "
            "Give a fitted SOM, GTM or PPS, or a projection that one of them made."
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
    """The Dataset with its map coordinates as plain columns, and at most two axes to a variable."""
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


def plain_coordinates(placed: xr.Dataset, prefix: str) -> dict[str, xr.Variable]:
    """A column for each axis of the map; on a sphere also longitude and latitude."""
    axes = list(placed.variables["coordinates"].data.T)
    letters = "xyz" if len(axes) <= 3 else range(1, len(axes) + 1)
    plain = {
        f"{prefix}_{letter}": xr.Variable("row", axis, {"description": f"Map coordinate {letter}"})
        for letter, axis in zip(letters, axes, strict=False)
    }
    if placed.attrs.get("surface") == "sphere":
        x, y, z = axes
        angles = {"longitude": np.arctan2(y, x), "latitude": np.arctan2(z, np.hypot(x, y))}
        for name, angle in angles.items():
            attrs = {"units": "deg", "description": f"Map {name}, not a position on the sky"}
            plain[f"{prefix}_{name[:3]}"] = xr.Variable("row", np.degrees(angle), attrs)
    return plain


def choose_columns(
    dataset: xr.Dataset, columns: Sequence[str], exclude: Sequence[str], *, vectors: bool
) -> tuple[OutputColumn, ...]:
    """The results, then `columns` (or all), less `exclude`. `vectors`: the format has them."""
    schema = Schema.of(dataset)
    results = [name for name in dataset.attrs["results"] if name in schema.variables]
    columns, exclude = schema.patterns(columns), schema.patterns(exclude)
    unwanted = _matching(schema, exclude)
    wanted = _matching(schema, [*results, *(columns or _usual(dataset, schema, unwanted))])
    picked: dict[str, dict[str, Any]] = {}
    for name in wanted:
        if name not in unwanted:
            variable, index = schema.addresses[name]
            picked.setdefault(variable, {})[name] = index
    if not picked:
        raise ArmillaryError(f"No column of {schema.name} is left to export.")
    rows = block_rows(schema.variables[name].data for name in picked)
    return tuple(_column(dataset, schema, name, picked[name], rows, vectors) for name in picked)


def _usual(dataset: xr.Dataset, schema: Schema, unwanted: Container[str]) -> Iterator[str]:
    """All variables but the wide sparse ones, whose zeros would fill the disk."""
    for name, members in schema.members.items():
        if not dataset.variables[name].attrs.get("sparse") or len(members) <= MAX_NAMED_ELEMENTS:
            yield name
        elif members[0] not in unwanted:
            warnings.warn(
                f"The sparse matrix {name} ({len(members):,} columns) is left out. "
                "To export it or some of its columns, name them with --columns.",
                stacklevel=2,
            )


def _matching(schema: Schema, patterns: Iterable[str]) -> dict[str, None]:
    """The columns that these names or globs mean, in order."""
    return dict.fromkeys(
        match.column
        for pattern in patterns
        for match in schema.matches(pattern) or schema.lacks([pattern])
    )


def _column(
    dataset: xr.Dataset,
    schema: Schema,
    name: str,
    picked: dict[str, Any],
    rows: int,
    vectors: bool,
) -> OutputColumn:
    data, nulls, units, labels = schema.variables[name]
    arrays: list[Any] = [
        array if array is None or isinstance(array, da.Array) else _lazy(array, rows)
        for array in (data, nulls)
    ]
    description = str(dataset.variables[name].attrs.get("description") or "")
    column = OutputColumn(name, arrays[0], arrays[1], units, description)
    if data.ndim == 1:
        return column
    if len(picked) < data.shape[1]:
        indices, variable = list(picked.values()), dataset.variables[name]
        if variable.attrs.get("sparse"):
            return replace(column, values=columns_at(variable, indices).data, parts=tuple(picked))
        null = None if column.null is None else _elements(column.null, indices)
        return replace(
            column, values=_elements(column.values, indices), null=null, parts=tuple(picked)
        )
    if not vectors or (labels and len(labels) <= MAX_NAMED_ELEMENTS):
        return replace(column, parts=tuple(schema.members[name]))
    listing = f" Elements: {', '.join(labels)}" if labels else ""
    return replace(column, description=(description + listing).strip())


def _lazy(array: np.ndarray, rows: int) -> da.Array:
    return da.from_array(array, (rows, *array.shape[1:]), name=False)


def _elements(matrix: da.Array, indices: list[Any]) -> da.Array:
    chunks = (matrix.chunks[0], (len(indices),))
    whole_rows = matrix.rechunk({1: -1})
    return whole_rows.map_blocks(np.take, indices, axis=1, chunks=chunks, meta=matrix._meta)


def _two_axes(name: str, variable: xr.Variable) -> xr.Variable:
    return variable.stack({f"{name}_element": variable.dims[1:]}) if variable.ndim > 2 else variable
