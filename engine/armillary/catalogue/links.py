"""Which columns of a Dataset are still what a file holds, so that a link can stand for them."""

from pathlib import Path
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


def origin_of(variable: xr.Variable) -> Origin | None:
    """Where a column came from, unless it has since been changed, filtered or loaded."""
    origin = variable.encoding.get("origin")
    return origin if origin and variable.chunks and variable.data.name == origin.dask_name else None


def linked_paths(dataset: xr.Dataset) -> set[Path]:
    """The files that columns came from, changed or not."""
    origins = [variable.encoding.get("origin") for variable in dataset.variables.values()]
    return set(map(Path, {origin.link.path for origin in origins if origin}))
