"""Catalogues, models and projections as Zarr stores."""

import json
import os
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

import dask
import xarray as xr

from armillary import __version__
from armillary.errors import ArmillaryError
from armillary.parallel.blocks import Blocks, Part
from armillary.parallel.lazy import even_chunks
from armillary.store.arrays import StoredArray
from armillary.store.atomic import PathLike, replacing
from armillary.store.columns import array_of, block_rows
from armillary.store.files import SourceFile
from armillary.store.groups import (
    address_of,
    changed_elsewhere,
    create_group,
    group_metadata,
    read_group,
    sparse_folder,
)
from armillary.store.links import source_paths

FORMAT_VERSION = 2  # version 1 had shards, and no checksums
KINDS = ("catalogue", "model", "projection")


def write_store(dataset: xr.Dataset, path: PathLike, *, kind: str, overwrite: bool = False) -> None:
    """Store a Dataset, whole or not at all. Lazy blocks are computed once, in parallel."""
    with replacing(path, overwrite, source_paths(dataset)) as draft:
        write_group(stamped(dataset, kind), draft)


def stamped(dataset: xr.Dataset, kind: str) -> xr.Dataset:
    """The Dataset with the attributes of a new store."""
    made = {
        "armillary": __version__,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "python": sys.version.split()[0],
    }
    if step := dask.config.get("armillary.step", None):
        made["step"] = json.loads(step)
    earlier = dataset.attrs.get("provenance") or {}
    earlier = dict(earlier) if isinstance(earlier, dict) else {"notes": earlier}
    earlier.pop("step", None)
    stamp: dict[str, Any] = {"kind": kind, "format_version": FORMAT_VERSION, "id": uuid4().hex}
    stamp["provenance"] = earlier | made
    fresh = dataset.copy()
    # Only an append may vouch for the rows of an earlier store.
    fresh.attrs = {key: value for key, value in dataset.attrs.items() if key != "grew_from"} | stamp
    return fresh


def write_group(dataset: xr.Dataset, folder: Path) -> None:
    """Write a Dataset into a new folder, as it is."""
    if "row" in dataset.dims:
        dataset = dataset.transpose("row", ...)
    on_rows = {str(name): v for name, v in dataset.variables.items() if "row" in v.dims}
    n_rows = dataset.sizes.get("row", 0)
    size = chunk_rows(dataset, n_rows)
    arrays = create_group(dataset, folder, n_rows, size)
    write_sparse(dataset, folder)
    if arrays and n_rows:
        columns = {name: array_of(on_rows[name]) for name in arrays}
        blocks = Blocks.of(columns, even_chunks(n_rows, size))
        blocks.reduce(_write_block, arrays, size, description="Writing")


def _write_block(arrays: Mapping[str, StoredArray], size: int, part: Part) -> int:
    """Write one chunk of each array, and return the number of chunks written."""
    for name, array in arrays.items():
        array.write(part.first_row // size, part.columns[name])
    return len(arrays)


def chunk_rows(dataset: xr.Dataset, n_rows: int) -> int:
    """The rows in each stored chunk of a dataset with these columns."""
    on_rows = (variable for variable in dataset.variables.values() if "row" in variable.dims)
    return max(min(block_rows(on_rows), n_rows), 1)


def write_sparse(dataset: xr.Dataset, folder: Path) -> None:
    """Fill the subgroups that `create_group` left for sparse matrices."""
    for name, variable in dataset.variables.items():
        if variable.attrs.get("sparse"):
            from armillary.store import sparse

            sparse.write(variable, sparse_folder(folder, str(name)))


def read_store(path: PathLike, chunks: tuple[int, ...] | None = None) -> xr.Dataset:
    """Open what a store holds itself. With `chunks`, only the rows that those cover."""
    store_attrs(path)
    return read_group(address_of(path), chunks)


def store_attrs(path: PathLike) -> dict[str, Any]:
    """A store's attributes, once it is known that this version can read it."""
    name = SourceFile(os.fspath(path))
    try:
        group = group_metadata(address_of(path))
        attrs = group["attributes"]
        kind, version, _ = attrs["kind"], attrs["format_version"], attrs["id"]
    except (OSError, ValueError, KeyError, TypeError):
        raise ArmillaryError(
            f"{name} is not an Armillary store, or its zarr.json is damaged. If xarray has "
            "rewritten it, convert it: armillary.ingest(xarray.open_zarr(...), 'new.zarr')."
        ) from None
    if version not in range(1, FORMAT_VERSION + 1) or kind not in KINDS:
        raise ArmillaryError(
            f"{name} is a {kind} of format version {version}, and Armillary {__version__} "
            f"reads up to version {FORMAT_VERSION}. Upgrade Armillary."
        )
    if "layout" not in attrs or not group.get("consolidated_metadata"):
        raise changed_elsewhere(path, "it lacks the list of its columns")
    return attrs
