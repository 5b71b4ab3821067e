"""`armillary.open`: stores, table files and Python tables as lazy Datasets."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import dask
import dask.array as da
import dask.threaded
import pyarrow as pa
import xarray as xr

from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.io import readers
from armillary.io.concat import partition_types, with_file_column, with_partition_columns
from armillary.io.fingerprints import digest_of, fingerprints, times_of
from armillary.io.materialize import lazy_dataset, loaded_dataset, write_table
from armillary.io.options import ReadOptions
from armillary.io.projections import read_projection, restored
from armillary.io.scan import scan_all, stacked_tables
from armillary.io.sources import (
    expand,
    is_own_store,
    is_path,
    is_zarr,
    map_files,
    needs_file_column,
)
from armillary.io.table import Field, MemoryPiece, Piece, SourceTable
from armillary.options.data import TableOptions
from armillary.store.atomic import recover
from armillary.store.columns import row_chunks
from armillary.store.files import (
    SourceFile,
    address_of,
    read_errors,
    scratch_folder,
    without_secrets,
)
from armillary.store.links import Link, mark, mark_read
from armillary.store.stores import has_store, read_store, stamped, store_attrs

SMALL_BYTES = 2**25  # files up to this size in all are parsed into memory
MAX_HELD_BYTES = 2**20  # of each of many files that a library can only read whole


@takes(TableOptions)
def open(source: Any, **options: Any) -> xr.Dataset:
    """Open a store, a table file or a Python table as a lazy Dataset.

    Parquet and FITS files are read in place, one block at a time. Text is parsed once and kept
    until Python exits, so a large text table that is used often is better `ingest`ed.

    Parameters
    ----------
    source : str, path-like, table or list
        A catalogue, model or projection store; a table file, folder, glob or URL; a pandas, Dask,
        Arrow, astropy, xarray or AnnData table; a 2-D array; a dict of columns; or a list of those.
    **options
        How to read a table file, as for `ingest`: `format`, `table`, `transpose`, `delimiter`,
        `decimal`, `names`, `skip`, `text` and `encoding`.

    Returns
    -------
    xarray.Dataset
        One variable for each column, along the dimension ``row``. A projection includes the columns
        of its catalogue.

    Examples
    --------
    >>> import armillary as arm
    >>> catalogue = arm.open({"gene": ["LYZ", "CD3E", "MS4A1"], "count": [12, 0, 7]})
    >>> catalogue["count"].values.tolist()
    [12, 0, 7]
    """
    if isinstance(source, xr.Dataset):
        return restored(source)
    if is_path(source) and is_store(source):
        dataset = _open_store(os.fspath(source))
        dataset.encoding["source"] = without_secrets(str(source))
        return dataset

    return open_table(source, **options)


def is_store(path: str | os.PathLike[str]) -> bool:
    """Return whether an Armillary store is there, after finishing any interrupted replacement."""
    recover(path)
    return has_store(path)


def _open_store(path: str) -> xr.Dataset:
    kind = store_attrs(path)["kind"]
    if kind == "projection":
        return read_projection(path, open)
    dataset = read_store(path)
    if kind == "catalogue":
        address = without_secrets(address_of(path))
        mark(dataset, Link(address, dataset.attrs["id"], dataset.sizes["row"], {}))
    return dataset


def open_table(source: Any, **reading: Any) -> xr.Dataset:
    """Open anything but a single store, and record which files its columns came from."""
    options, sources = ReadOptions.of(reading), expand(source)
    is_on_disk = all(isinstance(one, SourceFile) for one in sources)
    own_id, former = _identity(sources, options) if is_on_disk else (uuid4().hex, {})
    read = read_sources(sources, options)
    if len(sources) > 1 and needs_file_column(sources):
        read, _ = with_file_column(read, sources)
    if len(read) == 1 and isinstance(read[0], xr.Dataset):
        dataset = read[0]
    else:
        token = digest_of((own_id, sources)) if is_on_disk else own_id
        dataset = _as_dataset(read, is_small(sources), token)
    dataset = _lazy(dataset, own_id)
    dataset.attrs |= {"kind": "catalogue", "id": own_id}
    dataset.encoding |= former
    if isinstance(source, list | tuple):
        mark_read(dataset, tuple(SourceFile(str(one)).public for one in source if is_path(one)))
    elif is_path(source):
        dataset.encoding["source"] = str(named := SourceFile(str(source)))
        mark(dataset, Link(named.public, own_id, dataset.sizes["row"], reading))
    return dataset


def _identity(sources: list[SourceFile], options: ReadOptions) -> tuple[str, dict[str, Any]]:
    """Return the table's id, and how projections of version 0.2 and earlier identified it."""
    known = fingerprints(sources)
    given = {f.name: v for f in fields(options) if (v := getattr(options, f.name)) != f.default}
    own_id = digest_of(([(one.digest, one.content, one.constants) for one in known], given))
    if not all(one.is_exact for one in known):
        own_id += f"@{times_of(known)}"
    former_id = digest_of(([(one.digest, one.modified) for one in known], options))
    return own_id, {"former_id": former_id, "former_id_has_time": any(f.modified for f in known)}


def _as_dataset(read: list[Any], small: bool, token: str) -> xr.Dataset:
    """Combine the tables: in place if they need no parsing, else in memory or a temporary store."""
    needs_parsing = any(isinstance(one, SourceTable) and one.sizes is None for one in read)
    scratch = scratch_folder() if needs_parsing and not small else None
    is_computed = any(
        dask.is_dask_collection(p) for one in read for p in getattr(one, "pieces", ())
    )
    try:
        # Workers on other hosts cannot reach this one's temporary folder.
        with dask.config.set({} if is_computed else {"scheduler": dask.threaded.get}):
            table = scan_all(stacked_tables(read), scratch)
            if table.is_empty:
                raise ArmillaryError(f"{table.name} has no rows.")
            if scratch is not None:
                return _temporary_store(table, scratch)
    except OSError as error:
        raise ArmillaryError(
            f"Cannot keep the parsed table in {scratch}: {error}. Point TMPDIR at a larger disk, "
            "or ingest it."
        ) from error
    if table.sparse or not all(isinstance(piece, MemoryPiece) for piece in table.pieces):
        return lazy_dataset(table, token).assign(table.sparse)
    return loaded_dataset(table)


def _temporary_store(table: SourceTable, scratch: Path) -> xr.Dataset:
    write_table(table, stamped(table.dataset(), "catalogue"), scratch / "table")
    for spilled in scratch.glob("*.arrow"):
        spilled.unlink()
    dataset = read_store(scratch / "table")
    dataset.encoding["source"] = table.name
    return dataset


def _lazy(dataset: xr.Dataset, token: str) -> xr.Dataset:
    """Make every column a Dask array, all with the same blocks."""
    on_rows = {name: v for name, v in dataset.variables.items() if v.dims[:1] == ("row",)}
    chunks = row_chunks(dataset)
    dataset = dataset.copy()
    for number, (name, variable) in enumerate(on_rows.items()):
        if variable.chunks is None and name != "row":
            shape = (chunks, *variable.shape[1:])
            dataset.variables[name].data = da.from_array(
                variable.values, shape, f"held-{number}-{token}"
            )
    return dataset


def is_small(sources: Sequence[Any]) -> bool:
    """Return whether the sources are files that are small enough to parse into memory."""
    files = [one for one in sources if isinstance(one, SourceFile) and not one.is_folder]
    sizes = [(file.info["size"] or SMALL_BYTES) * (8 if file.compression else 1) for file in files]
    return len(files) == len(sources) and sum(sizes) < SMALL_BYTES


def read_sources(
    sources: Sequence[Any], options: ReadOptions, must_stack: bool = False
) -> list[SourceTable | xr.Dataset]:
    """Read the layout of each source, with one decimal mark for all. Rows are read later.

    Files that each hold one sample's counts give one matrix, unless the sources `must_stack`.
    """
    if (len(sources) > 1 and not must_stack) or options.format == "counts":
        from armillary.io.readers import counts

        if counts.are_samples(sources, options):
            return [counts.read(sources, options)]
    tables = _read_each(sources, options)
    marks = [] if options.decimal else [(decimal_of(table) or " ")[0] for table in tables]
    if "," in marks and "." in marks:
        raise ArmillaryError(
            f"{sources[marks.index(',')]} has decimal commas, but {sources[marks.index('.')]} has "
            "points in its numbers. If those points group thousands, pass --decimal ','. "
            "Otherwise, add each kind with --append and its own --decimal."
        )
    if "," in marks and " " in marks:  # the first rows of some show no mark, but later rows may
        return _read_each(sources, replace(options, decimal=","))
    return tables


def decimal_of(table: SourceTable | xr.Dataset) -> str | None:
    """Return the decimal mark that the first rows of a text table or matrix show."""
    return table.encoding.get("decimal") if isinstance(table, xr.Dataset) else table.decimal


def _read_each(sources: Sequence[Any], options: ReadOptions) -> list[SourceTable | xr.Dataset]:
    types = partition_types([one for one in sources if isinstance(one, SourceFile)], options)

    def read(source: Any) -> SourceTable | xr.Dataset:
        table = _read(source, options, types)
        is_large = isinstance(source, SourceFile) and (source.info["size"] or 0) > MAX_HELD_BYTES
        is_loaded = any(isinstance(piece, MemoryPiece) for piece in getattr(table, "pieces", ()))
        if len(sources) > 1 and is_large and is_loaded and isinstance(table, SourceTable):
            again = _RereadPiece(table.name, frozenset(table.fields), None, source, options, types)
            return replace(table, pieces=[again])
        return table

    return map_files(read, sources)


def _read(
    source: Any, options: ReadOptions, types: Mapping[str, pa.DataType]
) -> SourceTable | xr.Dataset:
    if not isinstance(source, SourceFile):
        return readers.read_object(source, options)
    with read_errors(source):
        if is_own_store(source):
            return open(source.url)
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
    return with_partition_columns(table, source, types) if source.constants else table


@dataclass(frozen=True)
class _RereadPiece(Piece):
    """A whole file that is loaded again when needed, so that many files never fill the memory."""

    source: SourceFile
    options: ReadOptions
    types: Mapping[str, pa.DataType]

    def batches(self, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
        for piece in _read(self.source, self.options, self.types).pieces:
            yield from piece.batches(fields)
