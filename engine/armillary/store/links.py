"""Records of which files a Dataset's columns came from."""

from typing import Any, NamedTuple

import xarray as xr


class Link(NamedTuple):
    """A store or table on disk, as it was when it was opened."""

    path: str
    id: str
    rows: int
    options: dict[str, Any]  # with which it was read


class Origin(NamedTuple):
    link: Link
    column: str
    dask_name: str  # any change of values or rows gives the array another


def mark(dataset: xr.Dataset, link: Link) -> None:
    """Note on each lazy column where it came from."""
    for name, variable in dataset.variables.items():
        if variable.chunks is not None and "row" in variable.dims:
            variable.encoding["origin"] = Origin(link, str(name), variable.data.name)


def mark_read(dataset: xr.Dataset, paths: tuple[str, ...]) -> None:
    """Note the files behind columns that no link can stand for, so that no output replaces them."""
    for variable in dataset.variables.values():
        variable.encoding["sources"] = paths


def origin_of(variable: xr.Variable) -> Origin | None:
    """Where a column came from, unless it has since been changed, filtered or loaded."""
    origin = variable.encoding.get("origin")
    return origin if origin and variable.chunks and variable.data.name == origin.dask_name else None


def source_paths(dataset: xr.Dataset) -> set[str]:
    """Return the paths, globs and URLs from which the columns of a Dataset were opened."""
    encodings = [variable.encoding for variable in dataset.variables.values()]
    linked = {one["origin"].link.path for one in encodings if "origin" in one}
    return linked.union(*(one.get("sources", ()) for one in encodings))
