"""From paths, globs, folders, URLs and Python objects to the files and tables behind them."""

import glob
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import xarray as xr
from dask.system import CPU_COUNT

from armillary.errors import ArmillaryError, NoFilesError
from armillary.io import readers
from armillary.io.readers import objects, partitions
from armillary.io.readers.folders import is_zarr, tables_in
from armillary.io.readers.source import ReadOptions, SourceFile, blaming
from armillary.io.table import Field, Held, Piece, SourceTable
from armillary.store.groups import has_store

MAX_HELD_BYTES = 2**20  # of each of many files that a library can only read whole


def is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def expand(sources: Any) -> list[Any]:
    """Each file as a Source, once and in natural order. Python objects pass through."""
    listed = sources if isinstance(sources, list | tuple) else [sources]
    # A shell turns 'field=*/*.parquet' into paths, whose folders still stand for a column.
    paths = [os.fspath(given) for given in listed if is_path(given)]
    varying = partitions.distinguishing(paths)
    found: dict[object, Any] = {}
    for given in listed:
        if is_path(given):
            for file in _files(SourceFile(path := os.fspath(given))):
                found[file.absolute] = partitions.with_partitions(file, varying[path])
        else:
            found[len(found)] = given
    if not found:
        raise ArmillaryError("Name at least one file to read.")
    return list(found.values())


def side_by_side(function: Any, items: Sequence[Any]) -> list[Any]:
    """`function` of each file. Threads hide the wait for a disk or a server."""
    if len(items) == 1:
        return [function(items[0])]
    is_remote = any(getattr(item, "is_remote", False) for item in items)
    # Libraries change the warning filters, which they cannot restore from several threads.
    with warnings.catch_warnings(), ThreadPoolExecutor(8 if is_remote else CPU_COUNT) as pool:
        return list(pool.map(function, items))


def read_all(sources: Sequence[Any], options: ReadOptions) -> list[SourceTable | xr.Dataset]:
    """The layout of each source. Rows are read later, wherever a format allows it."""
    types = partitions.partition_types([s for s in sources if isinstance(s, SourceFile)], options)

    def read(source: Any) -> SourceTable | xr.Dataset:
        table = _read(source, options, types)
        is_large = isinstance(source, SourceFile) and (source.info["size"] or 0) > MAX_HELD_BYTES
        if len(sources) > 1 and is_large and isinstance(table, SourceTable) and _is_held(table):
            again = _Again(table.name, frozenset(table.fields), None, source, options, types)
            return replace(table, pieces=[again])
        return table

    return side_by_side(read, sources)


def _read(
    source: Any, options: ReadOptions, types: Mapping[str, pa.DataType]
) -> SourceTable | xr.Dataset:
    if not isinstance(source, SourceFile):
        return objects.read(source, options)
    with blaming(source):
        if is_own_store(source):
            from armillary.io import opener

            return opener.open(source.url)
        if is_zarr(source) and source.is_remote:
            raise ArmillaryError(
                f"{source} is not an Armillary store, and other Zarr is read only from a local "
                "or mounted disk. Download it first."
            )
        if source.info["size"] == 0 and not source.is_folder:
            raise ArmillaryError(f"{source} is empty.")
        table = readers.read(source, options)
    if isinstance(table, xr.Dataset):
        table.encoding["source"] = str(source)
    return partitions.with_partition_columns(table, source, types) if source.constants else table


def is_own_store(source: SourceFile) -> bool:
    """Whether Armillary wrote it. A web server cannot say which of its URLs are folders."""
    return (source.is_on_web or source.is_folder) and has_store(source.url)


def _files(source: SourceFile) -> list[SourceFile]:
    """The files that a path, glob or URL stands for."""
    with blaming(source):
        system, path = source.location
        if re.search(r"\*" if source.is_on_web else r"[*?[]", path) and not system.exists(path):
            start = len(re.split(r"[^/]*[*?[]", path)[0])
            return _within_partitions(_matches(source, start), lambda f: f.location[1][start:])
        if is_own_store(source):
            return [source]
        if not source.is_folder:
            if not (source.is_remote or Path(source.absolute).is_file()):
                raise ArmillaryError(
                    f"{source} is not a regular file. Save the table in one first."
                )
            return [source]
        if (kind := readers.format_of(source)) == "hats":
            from armillary.io.readers.parquet import hats_partitions

            files = hats_partitions(source)
        elif kind:
            files = [source]
        else:
            files = _within_partitions(tables_in(source), lambda f: f.url[len(source.url) :])
    if not files:
        raise NoFilesError(f"{source} holds no table files.")
    return files


def _matches(pattern: SourceFile, start: int) -> list[SourceFile]:
    """What a glob matches, as in a shell. Its first wildcard lies after character `start`."""
    system, path = pattern.location
    if pattern.is_remote:
        found = [m for m in system.glob(path) if "/." in path or "/." not in m[start - 1 :]]
        found = [system.unstrip_protocol(match) for match in found]
    else:  # fsspec's glob would not enter a linked folder
        found = glob.glob(path, recursive=True)  # noqa: PTH207
    if not found:
        raise NoFilesError(f"No file matches {pattern}.")
    return [SourceFile(match) for match in found]


def _within_partitions(
    found: list[SourceFile], relative: Callable[[SourceFile], str]
) -> list[SourceFile]:
    """Their files in order, each with the partitions that its `relative` path names."""
    return [
        partitions.with_partitions(file, partitions.partitions_of(relative(file)))
        for one in _in_order(found)
        for file in _files(one)
    ]


def _in_order(files: Iterable[SourceFile]) -> list[SourceFile]:
    """So that part2 comes before part10."""
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda m: m[0].zfill(24), file.url))


def _is_held(table: SourceTable) -> bool:
    return any(isinstance(piece, Held) for piece in table.pieces)


@dataclass(frozen=True)
class _Again(Piece):
    """A whole file, read once more when its turn comes, so that many never fill the memory."""

    source: SourceFile
    options: ReadOptions
    types: Mapping[str, pa.DataType]

    def batches(self, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
        for piece in _read(self.source, self.options, self.types).pieces:
            yield from piece.batches(fields)
