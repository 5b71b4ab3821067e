"""The files that columns came from: a link can stand for them, and no output may replace them."""

import os
import warnings
from collections.abc import Iterator
from glob import escape, has_magic
from pathlib import Path
from typing import Any, NamedTuple

import xarray as xr

from armillary.errors import ArmillaryError
from armillary.io.readers.source import SourceFile, blaming
from armillary.store.atomic import PathLike, is_store
from armillary.store.groups import address_of, group_metadata, has_store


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


def linked_paths(*sources: Any) -> Iterator[Path]:
    """The local files and folders behind these paths, globs and Datasets, and behind their links.

    These are what an output must never replace. Nothing is looked up until the first is asked for.
    """
    waiting, seen = list(sources), set[Path]()
    while waiting:
        source = waiting.pop()
        if isinstance(source, list | tuple):
            waiting += source
        elif isinstance(source, xr.Dataset):
            encodings = [variable.encoding for variable in source.variables.values()]
            waiting += {one["origin"].link.path for one in encodings if "origin" in one}
            waiting += {path for one in encodings for path in one.get("sources", ())}
        elif isinstance(source, str | os.PathLike):
            for path in set(_local_files(os.fspath(source))) - seen:
                seen.add(path)
                yield path
                waiting += places_of_catalogue(path)


def places_of_catalogue(store: PathLike) -> list[str]:
    """Where a projection's catalogue may be: moved along with it, or where it was."""
    address = address_of(store)
    attrs = group_metadata(address)["attributes"] if has_store(address) else {}
    if attrs.get("kind") != "projection" or not (link := attrs.get("catalogue")):
        return []
    if "://" in link["path"]:
        return [link["path"]]
    protocol, mark, folder = address.rpartition("://")
    near = protocol + mark + os.path.normpath(f"{folder}/{link['path']}")
    return list(dict.fromkeys([near, link["absolute_path"]]))


def is_present(place: str) -> bool:
    """Whether a path, a glob or a URL stands for anything. A remote glob is not expanded."""
    if "://" not in place:
        return Path(place).exists() or bool(_local_files(place))
    with blaming(source := SourceFile(place)):
        system, path = source.location
        return has_magic(path) or has_store(place) or system.exists(path)


def labels_beside(file: Path) -> list[Path]:
    """The lists of cells and genes that are read with a Matrix Market file."""
    prefix, is_matrix, _ = file.name.rpartition("matrix.mtx")
    stems = ("barcodes", "features", "genes") if is_matrix else ()
    return sorted(one for stem in stems for one in file.parent.glob(f"{escape(prefix)}{stem}.tsv*"))


def _local_files(source: str) -> list[Path]:
    from armillary.io.sources import expand

    if "://" in source and not source.startswith("file://"):
        return []
    if is_store(path := Path(source).expanduser()):
        return [path.resolve()]
    try:
        with warnings.catch_warnings(action="ignore"):  # whatever reads them will warn
            files = [Path(file.location[1]) for file in expand(source)]
    except ArmillaryError:
        return []
    beside = [part for file in files for part in (file.with_name("ReadMe"), *labels_beside(file))]
    return [file.resolve() for file in (*files, *beside)]
