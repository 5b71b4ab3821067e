"""A projection: per-row results, with their model and their catalogue's columns at hand."""

import os
import warnings
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import xarray as xr

from armillary.errors import ArmillaryError
from armillary.io.readers.source import SourceFile
from armillary.store.atomic import PathLike, replacing
from armillary.store.columns import row_chunks, source_name
from armillary.store.groups import address_of, has_store, read_group
from armillary.store.links import (
    Link,
    is_present,
    linked_paths,
    mark_read,
    origin_of,
    places_of_catalogue,
)
from armillary.store.stores import read_store, stamped, store_attrs, write_group

PREFIX = "catalogue_"


def attach(results: xr.Dataset, catalogue: xr.Dataset | None, model: xr.Dataset) -> xr.Dataset:
    """Put the catalogue's columns beside the results. Clashing names start with `catalogue_`."""
    placed = results.assign_attrs(kind="projection", results=list(results.data_vars))
    if catalogue is not None:
        catalogue = catalogue.drop_vars("row", errors="ignore")
        if catalogue.sizes["row"] != results.sizes["row"]:
            raise ArmillaryError(
                f"{source_name(catalogue)} has {catalogue.sizes['row']:,} rows, "
                f"but there are results for {results.sizes['row']:,}."
            )
        placed = _merged(placed, _renamed(catalogue, _free_names(catalogue, results)))
        placed.encoding["source"] = source_name(catalogue)
    placed.encoding["model"] = model
    return placed


def model_of(placed: xr.Dataset) -> xr.Dataset | None:
    """The model that placed these rows."""
    return placed.encoding.get("model")


def catalogue_of(placed: xr.Dataset) -> xr.Dataset:
    """The columns beside the results, under their own names again."""
    results = placed[placed.attrs["results"]]
    columns, ours = placed.drop_vars(list(results.variables)), {*results.variables, *results.dims}
    columns.attrs, theirs = {}, {*columns.variables, *columns.dims}
    columns = _renamed(columns, {f"{PREFIX}{n}": str(n) for n in ours if f"{PREFIX}{n}" in theirs})
    columns.encoding = {"source": source_name(placed)}
    return columns


def write_projection(placed: xr.Dataset, path: PathLike, *, overwrite: bool = False) -> None:
    """Store the results and the model. Columns that a file still holds unchanged are linked."""
    require_catalogue(placed)
    link, columns = _linkable(placed)
    own = stamped(placed.drop_vars(columns), "projection")
    with replacing(path, overwrite, linked_paths(placed)) as draft:
        if link:
            target, home = link.path, Path(path).expanduser().resolve()
            near = target if "://" in target else os.path.relpath(target, home)
            own.attrs["catalogue"] = link._asdict() | {
                "path": near,
                "absolute_path": target,
                "columns": columns,
            }
        else:
            own.attrs.pop("catalogue", None)
        write_group(own, draft)
        if (model := model_of(placed)) is not None:
            write_group(model if "id" in model.attrs else stamped(model, "model"), draft / "model")


def require_catalogue(placed: xr.Dataset, advice: str = "") -> None:
    """Refuse to pass on results that have lost their rows' ids."""
    if place := placed.attrs.get("lost_catalogue"):
        raise ArmillaryError(
            f"{source_name(placed)} lacks its catalogue, so its rows would have no ids. "
            f"Put the catalogue back at {place}{advice}."
        )


def read_projection(path: PathLike, open_linked: Callable[..., xr.Dataset]) -> xr.Dataset:
    """Open a projection, checking that its catalogue is the one that was placed."""
    link = store_attrs(path).get("catalogue")
    address, name = address_of(path), SourceFile(os.fspath(path))
    places = places_of_catalogue(address)
    found = list(filter(is_present, places))
    columns = _linked_columns(name, link, found, open_linked) if link and found else None
    placed = read_store(path, None if columns is None else row_chunks(columns))
    mark_read(placed, (address,))
    if columns is not None:
        placed = _merged(placed, columns)
    elif link:
        placed.attrs["lost_catalogue"] = places[0]
        warnings.warn(
            f"{name} opens without its catalogue's columns: {places[0]} is not there.", stacklevel=3
        )
    if Path(address, "model").is_dir() or has_store(f"{address}/model"):
        placed.encoding["model"] = read_group(f"{address}/model", guard=address)
    return placed


def _linked_columns(
    name: SourceFile,
    link: Mapping[str, Any],
    found: list[str],
    open_linked: Callable[..., xr.Dataset],
) -> xr.Dataset:
    for place in found:
        catalogue = open_linked(place, **link["options"])
        if _is_linked(catalogue, link, place):
            # A catalogue that has grown may have gained masks, too.
            names = {theirs: ours for ours, theirs in link["columns"].items()}
            kept = catalogue[list(names)].isel(row=slice(link["rows"]))
            for variable in kept.variables.values():
                if variable.attrs.get("mask") not in names:
                    variable.attrs = {k: v for k, v in variable.attrs.items() if k != "mask"}
            return _renamed(kept, {old: new for old, new in names.items() if old != new})
    raise ArmillaryError(
        f"{name} was made from {found[0]}, which has since been replaced, so their rows may "
        "not match. Run `armillary project` again."
    )


def _is_linked(catalogue: xr.Dataset, link: Mapping[str, Any], place: str) -> bool:
    """Whether the catalogue's first rows are those that were placed."""
    own_id, grew_from = catalogue.attrs["id"], catalogue.attrs.get("grew_from", ())
    if link["id"] in (own_id, *grew_from, catalogue.encoding.get("former_id")):
        return True
    # The id of a table that is too large to read whole ends in its time, which copying changes.
    is_copy = place != link["absolute_path"] and own_id.split("@")[0] == link["id"].split("@")[0]
    if is_copy:
        warnings.warn(
            f"{place} is taken for a copy of {link['absolute_path']}: its size and both ends are "
            "the same, but its time of modification is not. `cp -a` keeps that.",
            stacklevel=5,
        )
    return is_copy


def _linkable(placed: xr.Dataset) -> tuple[Link | None, dict[str, str]]:
    """A link, and for each column that it covers, the column's name at the other end."""
    origins = {str(name): o for name, v in placed.variables.items() if (o := origin_of(v))}
    # Renamed columns are stored, since their labels and masks would not follow a link.
    origins = {
        name: origin
        for name, origin in origins.items()
        if name.removeprefix(PREFIX) == origin.column.removeprefix(PREFIX)
        and not any(str(dim).startswith(PREFIX) for dim in placed.variables[name].dims)
    }
    link = next((origin.link for origin in origins.values()), None)
    return link, {name: origin.column for name, origin in origins.items() if origin.link == link}


def _free_names(catalogue: xr.Dataset, results: xr.Dataset) -> dict[Hashable, str]:
    ours = {*results.variables, *results.dims} - {"row"}
    theirs = {*catalogue.variables, *catalogue.dims}
    names = {}
    for name in sorted(map(str, ours & theirs)):
        free = PREFIX + name
        while free in ours or free in theirs:
            free = PREFIX + free
        names[name] = free
        theirs.add(free)
    return names  # type: ignore[return-value]


def _renamed(catalogue: xr.Dataset, names: Mapping[Any, str]) -> xr.Dataset:
    renamed = (catalogue.rename(names) if names else catalogue).copy()
    for variable in renamed.variables.values():
        if variable.attrs.get("mask") in names:
            variable.attrs = variable.attrs | {"mask": names[variable.attrs["mask"]]}
    return renamed


def _merged(results: xr.Dataset, columns: xr.Dataset) -> xr.Dataset:
    """Both side by side, in the catalogue's chunks."""
    chunks, both = row_chunks(columns), {**results.variables, **columns.variables}
    lazy = any(variable.chunks for variable in both.values())
    variables = {
        name: variable.chunk({"row": chunks})
        if lazy and "row" in variable.dims and variable.chunksizes.get("row") != chunks
        else variable
        for name, variable in both.items()
    }
    merged = xr.Dataset(variables, attrs=results.attrs)
    return merged.set_coords([*results.coords, *columns.coords])
