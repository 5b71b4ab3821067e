"""Catalogues, models and projections as Zarr stores."""

import json
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import dask
import numpy as np
import xarray as xr
from toolz import partition_all

from armillary import __version__, progress
from armillary.catalogue.columns import block_rows, even_chunks, per_block
from armillary.catalogue.groups import create_group, group_metadata, read_group, sparse_folder
from armillary.catalogue.links import linked_paths
from armillary.catalogue.ordered import in_runs
from armillary.catalogue.output import PathLike, is_store, replacing
from armillary.catalogue.shards import ShardedArray, write_shard
from armillary.errors import ArmillaryError

FORMAT_VERSION = 1
KINDS = ("catalogue", "model", "projection")
# Shards save files, but only one task can write each. Small stores do without.
FEWEST_SHARDS = 64
MOST_SHARD_BLOCKS = 8


def write_store(dataset: xr.Dataset, path: PathLike, *, kind: str, overwrite: bool = False) -> None:
    """Store a Dataset, whole or not at all. Lazy blocks are computed once, in parallel."""
    with replacing(path, overwrite, linked_paths(dataset)) as draft:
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
    size, shard_blocks = shard_layout(dataset, n_rows)
    arrays = create_group(dataset, folder, n_rows, size, shard_blocks)
    write_sparse(dataset, folder)
    if arrays and n_rows:
        sizes = even_chunks(n_rows, size)
        blocks = per_block(partial(_encode, arrays), {n: on_rows[n] for n in arrays}, sizes)
        tasks = in_runs(partial(write_shard, arrays), blocks, shard_blocks)
        progress.compute(tasks, [*map(sum, partition_all(shard_blocks, sizes))], "Writing")


def _encode(
    arrays: Mapping[str, ShardedArray], first_row: int, block: Mapping[str, Any]
) -> dict[str, bytes]:
    return {name: array.encode(block[name]) for name, array in arrays.items()}


def shard_layout(dataset: xr.Dataset, n_rows: int) -> tuple[int, int]:
    """The rows in a block, and the blocks in a shard."""
    on_rows = (variable for variable in dataset.variables.values() if "row" in variable.dims)
    size = max(min(block_rows(on_rows), n_rows), 1)
    return size, int(np.clip(n_rows // size // FEWEST_SHARDS, 1, MOST_SHARD_BLOCKS))


def write_sparse(dataset: xr.Dataset, folder: Path) -> None:
    """Fill the subgroups that `create_group` left for sparse matrices."""
    for name, variable in dataset.variables.items():
        if variable.attrs.get("sparse"):
            from armillary.catalogue import sparse

            sparse.write(variable, sparse_folder(folder, str(name)))


def read_store(path: Path, chunks: tuple[int, ...] | None = None) -> xr.Dataset:
    """Open what a store holds itself. With `chunks`, only the rows that those cover."""
    store_attrs(path)
    return read_group(path.resolve(), chunks)


def store_attrs(path: Path) -> dict[str, Any]:
    """A store's attributes, once it is known that this version can read it."""
    if not is_store(path):
        raise ArmillaryError(f"{path} is not an Armillary store, or its zarr.json is damaged.")
    attrs = group_metadata(path.resolve())["attributes"]
    if attrs["format_version"] != FORMAT_VERSION or attrs["kind"] not in KINDS:
        raise ArmillaryError(
            f"{path} is a {attrs['kind']} of format version {attrs['format_version']}, and "
            f"Armillary {__version__} reads version {FORMAT_VERSION}. Upgrade Armillary."
        )
    if "layout" not in attrs:
        raise ArmillaryError(
            f"{path} was written by another program. Convert it in Python: "
            f"armillary.ingest(xarray.open_zarr({str(path)!r}), 'new.zarr')."
        )
    return attrs
