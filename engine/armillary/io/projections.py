"""Builds, writes and reads projections: per-row results beside their catalogue and their model."""

import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.features.projected import PREFIX, TAG, ModelTag, reading_of
from armillary.io.fingerprints import content_of
from armillary.io.sources import is_present, linked_paths, places_of_catalogue
from armillary.options.data import OutputOptions, Provenance
from armillary.store.atomic import PathLike, replacing
from armillary.store.columns import row_chunks, source_name
from armillary.store.files import SourceFile, address_of
from armillary.store.links import Link, mark_read, origin_of
from armillary.store.stores import (
    has_store,
    read_group,
    read_store,
    stamped,
    store_attrs,
    write_group,
)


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
    earlier = ModelTag.of(results)
    record = None if catalogue is None else catalogue.attrs.get("features")
    return _tagged(placed, model, record or (None if earlier is None else earlier.record))


def model_of(placed: xr.Dataset) -> xr.Dataset | None:
    """The saved form of the model that projected these rows."""
    tag = ModelTag.of(placed)
    return None if tag is None or "results" not in placed.attrs else tag.model


def model_input(placed: xr.Dataset) -> tuple[xr.Dataset, dict[str, Any]]:
    """The columns that the map or model reads its features from, and `project`'s options for that.

    A map of principal components finds them among the results.
    """
    tag = ModelTag.of(placed)
    return (placed, {}) if tag and tag.is_reduced else (catalogue_of(placed), reading_of(placed))


def restored(dataset: xr.Dataset) -> xr.Dataset:
    """A projection as it was before xarray's `merge` or `where`; any other Dataset unchanged.

    `merge` keeps only the attributes of its first argument, and `where` makes floats of integers.
    """
    if "results" not in dataset.attrs:
        kept = (variable.encoding.get(TAG) for variable in dataset.variables.values())
        if attrs := next((a for a in kept if a and {*a["results"]} <= {*dataset.variables}), None):
            dataset = dataset.assign_attrs(attrs)
    if (tag := ModelTag.of(dataset)) is None:
        return dataset
    changed = {
        name: dataset.variables[name].fillna(blank).astype(dtype)
        for name, (dtype, blank) in tag.dtypes.items()
        if name in dataset.variables and dataset.variables[name].dtype.kind in "fO"
    }
    return dataset.assign(changed) if changed else dataset


def refuse_rounded_ids(placed: xr.Dataset, names: Iterable[Any]) -> None:
    """Stop if one of these columns held integers that have been rounded since, as by `where`."""
    tag = ModelTag.of(placed)
    for name in tag.long_integers.intersection(names, placed.variables) if tag else ():
        column = placed.variables[name]
        if column.dtype.kind == "f" and (abs(column) >= 2**53).any():
            raise ArmillaryError(
                f"The integers in {name} have been rounded to floats, which xarray's `where` does. "
                "Select the rows with `.isel(row=condition)` instead."
            )


def _tagged(placed: xr.Dataset, model: xr.Dataset, record: dict[str, Any] | None) -> xr.Dataset:
    tag, results = ModelTag(model.attrs.get("model", "model")), placed.attrs["results"]
    types = {name: placed.variables[name].dtype for name in results}
    masks = {variable.attrs.get("mask") for variable in placed.variables.values()} - {None}
    tag.model, tag.results, tag.record = model, results, record
    tag.dtypes = dict.fromkeys(masks, (bool, True))
    tag.dtypes |= {n: (t, -1 if t.kind == "i" else 0) for n, t in types.items() if t.kind in "ib"}
    tag.long_integers = {n for n, v in placed.variables.items() if v.dtype in (np.int64, np.uint64)}
    if earlier := ModelTag.of(placed):
        tag.long_integers |= earlier.long_integers
    placed.attrs[TAG] = tag
    placed.variables[results[0]].encoding[TAG] = dict(placed.attrs)
    return placed


def catalogue_of(placed: xr.Dataset) -> xr.Dataset:
    """The catalogue's columns without the results, under their original names."""
    results = placed[[name for name in placed.attrs["results"] if name in placed.variables]]
    columns, ours = placed.drop_vars(list(results.variables)), {*results.variables, *results.dims}
    columns.attrs = {key: placed.attrs[key] for key in placed.attrs.keys() & {"lost_catalogue"}}
    theirs = {*columns.variables, *columns.dims}
    columns = _renamed(columns, {f"{PREFIX}{n}": str(n) for n in ours if f"{PREFIX}{n}" in theirs})
    columns.encoding = {"source": source_name(placed)}
    if (tag := ModelTag.of(placed)) and tag.has_new_record:
        columns.attrs["features"] = tag.record
    return columns


@takes(OutputOptions)
def write_projection(
    placed: xr.Dataset, path: PathLike, *, overwrite: bool = False, provenance: Provenance = None
) -> None:
    """Write a projection and its model to a Zarr store.

    Columns that the catalogue's file still holds unchanged are linked, not copied.

    Parameters
    ----------
    placed : Dataset
        A projection, as an estimator's `project` returns it.
    path : str or path
        Where to write the store.

    Examples
    --------
    >>> import tempfile
    >>> import armillary as arm
    >>> sky = arm.simulate(rows=500)
    >>> projection = arm.SOM(grid=(4, 4)).fit(sky).project(sky)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     arm.write_projection(projection, f"{folder}/projection.zarr")
    ...     arm.open(f"{folder}/projection.zarr").sizes["row"]
    500
    """
    placed = restored(placed)
    refuse_rounded_ids(placed, placed.variables)
    link, columns = (None, {}) if "lost_catalogue" in placed.attrs else _linkable(placed)
    own = stamped(placed.drop_vars(columns), "projection", provenance)
    own.attrs.pop(TAG, None)
    home, lost = Path(path).expanduser().resolve(), own.attrs.pop("lost_catalogue", None)
    if not _has_stored_rows(placed):
        require_catalogue(placed)
    with replacing(path, overwrite, linked_paths(placed)) as draft:
        if lost:  # the link is passed on, and works again once the catalogue is back
            own.attrs["catalogue"] = own.attrs["catalogue"] | {"path": _relative(lost, home)}
        elif link:
            own.attrs["catalogue"] = link._asdict() | {
                "path": _relative(link.path, home),
                "absolute_path": link.path,
                "columns": columns,
                "content": content_of(link.path, link.id),
            }
        else:
            own.attrs.pop("catalogue", None)
        write_group(own, draft)
        if (model := model_of(placed)) is not None:
            write_group(
                model if "id" in model.attrs else stamped(model, "model", provenance),
                draft / "model",
            )


def _relative(target: str, home: Path) -> str:
    return target if "://" in target else os.path.relpath(target, home)


def _has_stored_rows(placed: xr.Dataset) -> bool:
    """Whether a projection without its catalogue still has the rows of its store, in order."""
    lazy = (variable for variable in placed.variables.values() if variable.chunks)
    return any(variable.encoding.get("stored_as") == variable.data.name for variable in lazy)


def require_catalogue(placed: xr.Dataset, advice: str = "") -> None:
    """Refuse a projection whose catalogue is missing."""
    if place := placed.attrs.get("lost_catalogue"):
        raise ArmillaryError(
            f"{source_name(placed)} lacks its catalogue, which holds its rows' ids and features. "
            f"Put the catalogue back at {place}{advice}."
        )


def read_projection(path: PathLike, open_linked: Callable[..., xr.Dataset]) -> xr.Dataset:
    """Open a projection, and check that its catalogue is the one that was projected."""
    attrs = store_attrs(path)
    link = attrs.get("catalogue")
    address, name = address_of(path), SourceFile(os.fspath(path))
    places = places_of_catalogue(address)
    found = list(filter(is_present, places))
    columns = _linked_columns(name, attrs, found, open_linked) if link and found else None
    placed = read_store(path, None if columns is None else row_chunks(columns))
    mark_read(placed, (address,))
    if columns is not None:
        placed = _merged(placed, columns)
    elif link:
        placed.attrs["lost_catalogue"] = places[0]
        first = placed.variables[placed.attrs["results"][0]]
        first.encoding["stored_as"] = getattr(first.data, "name", None)
        warnings.warn(
            f"{name} opens without its catalogue's columns: {places[0]} is not there.", stacklevel=3
        )
    if Path(address, "model").is_dir() or has_store(f"{address}/model"):
        record = None if columns is None else columns.attrs.get("features")
        return _tagged(placed, read_group(f"{address}/model", guard=address), record)
    return placed


def _linked_columns(
    name: SourceFile,
    attrs: Mapping[str, Any],
    found: list[str],
    open_linked: Callable[..., xr.Dataset],
) -> xr.Dataset:
    link, copy = attrs["catalogue"], None
    for place in found:
        catalogue = open_linked(place, **link["options"])
        ids = catalogue.attrs["id"], catalogue.encoding.get("former_id")
        if link["id"] in (*ids, *catalogue.attrs.get("grew_from", ())):
            break
        if link.get("content"):  # its times have changed, so only its bytes can tell
            if _may_be_copy(catalogue, attrs) and content_of(place, ids[0]) == link["content"]:
                break
        elif place != link["absolute_path"] and _may_be_copy(catalogue, attrs):
            copy = catalogue
    else:
        if copy is None:
            raise ArmillaryError(
                f"{name} was made from {found[0]}, which has since been replaced, so their rows "
                "may not match. Run `armillary project` again."
            )
        catalogue = copy
        warnings.warn(
            f"{found[0]} is taken for a copy of {link['absolute_path']}, but that cannot be "
            "verified, since its time of modification differs. If it is another table, run "
            "`armillary project` again. Copy with `cp -a` to keep the time.",
            stacklevel=4,
        )
    # A catalogue that has grown may have gained masks, too.
    names = {theirs: ours for ours, theirs in link["columns"].items()}
    kept = catalogue[list(names)].isel(row=slice(link["rows"]))
    for variable in kept.variables.values():
        if variable.attrs.get("mask") not in names:
            variable.attrs = {k: v for k, v in variable.attrs.items() if k != "mask"}
    return _renamed(kept, {old: new for old, new in names.items() if old != new})


def _may_be_copy(catalogue: xr.Dataset, attrs: Mapping[str, Any]) -> bool:
    """Whether a large table agrees with all that the projection recorded, except for its time."""
    link = attrs["catalogue"]
    if attrs["format_version"] == 1 and catalogue.encoding.get("former_id_has_time"):
        # Up to version 0.2, the time and the content went into one digest.
        has_columns = set(link["columns"].values()) <= set(catalogue.variables)
        return has_columns and catalogue.sizes["row"] == link["rows"]
    return catalogue.attrs["id"].split("@")[0] == link["id"].split("@")[0]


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
    """The results and the columns in one Dataset, in the catalogue's chunks."""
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
