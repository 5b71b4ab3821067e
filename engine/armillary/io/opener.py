"""One way in for stores, table files and Python objects."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any
from uuid import uuid4

import dask
import dask.array as da
import dask.threaded
import xarray as xr

from armillary.errors import ArmillaryError
from armillary.io.fill import in_memory, in_place, write_table
from armillary.io.fingerprints import digest_of, fingerprints
from armillary.io.gather import Request, assemble, is_small, read_alike
from armillary.io.options import ReadOptions
from armillary.io.projections import read_projection, restored
from armillary.io.sources import expand, is_path
from armillary.io.table import Held, SourceTable
from armillary.store.atomic import recover
from armillary.store.columns import row_chunks
from armillary.store.files import SourceFile, scratch_folder, without_secrets
from armillary.store.groups import address_of, has_store
from armillary.store.links import Link, mark, mark_read
from armillary.store.stores import read_store, stamped, store_attrs


def open_table(source: Any, **reading: Any) -> xr.Dataset:
    """Parquet and FITS are read where they lie. Other tables are parsed once, and kept."""
    options, sources = ReadOptions.of(reading), expand(source)
    is_on_disk = all(isinstance(one, SourceFile) for one in sources)
    own_id, former_id = _ids(sources, options) if is_on_disk else (uuid4().hex, None)
    read, _ = read_alike(sources, options)
    if len(read) == 1 and isinstance(read[0], xr.Dataset):
        dataset = read[0]
    else:
        dataset = _as_dataset(
            read, options, is_small(sources), digest_of((own_id, sources)) if is_on_disk else own_id
        )
    dataset = _lazy(dataset, own_id)
    dataset.attrs |= {"kind": "catalogue", "id": own_id}
    dataset.encoding["former_id"] = former_id
    if isinstance(source, list | tuple):
        mark_read(dataset, tuple(SourceFile(str(one)).public for one in source if is_path(one)))
    elif is_path(source):
        dataset.encoding["source"] = str(named := SourceFile(str(source)))
        mark(dataset, Link(named.public, own_id, dataset.sizes["row"], reading))
    return dataset


def _ids(sources: list[SourceFile], options: ReadOptions) -> tuple[str, str]:
    """The table's id, and the one by which projections of version 0.2 and earlier know it."""
    known = fingerprints(sources)
    given = {f.name: v for f in fields(options) if (v := getattr(options, f.name)) != f.default}
    own_id = digest_of(([(one.digest, one.content, one.constants) for one in known], given))
    if times := [one.modified for one in known if not one.is_exact]:
        own_id += f"@{digest_of(times)}"
    return own_id, digest_of(([(one.digest, one.modified) for one in known], options))


def _as_dataset(read: list[Any], options: ReadOptions, small: bool, token: str) -> xr.Dataset:
    needs_parsing = any(isinstance(one, SourceTable) and one.sizes is None for one in read)
    scratch = scratch_folder() if needs_parsing and not small else None
    is_computed = any(
        dask.is_dask_collection(p) for one in read for p in getattr(one, "pieces", ())
    )
    try:
        # Workers on other hosts cannot reach this one's temporary folder.
        with dask.config.set({} if is_computed else {"scheduler": dask.threaded.get}):
            table = assemble(read, options, Request(), scratch)
            if scratch is not None:
                return _temporary_store(table, scratch)
    except OSError as error:
        raise ArmillaryError(
            f"Cannot keep the parsed table in {scratch}: {error}. Point TMPDIR at a larger disk, "
            "or ingest it."
        ) from error
    if table.sparse or not all(isinstance(piece, Held) for piece in table.pieces):
        return in_place(table, token).assign(table.sparse)
    return in_memory(table)


def _temporary_store(table: SourceTable, scratch: Path) -> xr.Dataset:
    write_table(table, stamped(table.dataset(), "catalogue"), scratch / "table")
    for parked in scratch.glob("*.arrow"):
        parked.unlink()
    dataset = read_store(scratch / "table")
    dataset.encoding["source"] = table.name
    return dataset


def _lazy(dataset: xr.Dataset, token: str) -> xr.Dataset:
    """With every column in the same blocks."""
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


def open(source: Any, **options: Any) -> xr.Dataset:
    """Open a store of any kind, a table file or a Python table as a lazy Dataset.

    A store or a file may lie at a URL.
    `options` say how to read a table file, as for `ingest`: `format`, `hdu` and so on.
    """
    if isinstance(source, xr.Dataset):
        return restored(source)
    if isinstance(source, str | os.PathLike) and is_store(source):
        dataset = _open_store(os.fspath(source))
        dataset.encoding["source"] = without_secrets(str(source))
        return dataset

    return open_table(source, **options)


def is_store(path: str | os.PathLike[str]) -> bool:
    """Whether an Armillary store lies there, once what a killed run had moved aside is back."""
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
