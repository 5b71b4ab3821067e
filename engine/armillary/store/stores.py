"""Catalogues, models and projections as Zarr groups, laid out as xarray expects."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.options.data import Provenance
from armillary.parallel.blocks import Blocks, Part
from armillary.parallel.lazy import even_chunks, lazy_column
from armillary.store import sparse
from armillary.store.arrays import (
    StoredArray,
    group_metadata,
    new_layout,
    read_guarded,
    spelled_for,
    write_metadata,
)
from armillary.store.atomic import Inputs, PathLike, is_store, replacing
from armillary.store.columns import array_of, block_rows
from armillary.store.files import SourceFile, address_of, read_errors
from armillary.store.links import source_paths
from armillary.version import __version__

FORMAT_VERSION = 2  # version 1 had shards, and no checksums
KINDS = ("catalogue", "model", "projection")
MAX_KEY_LENGTH = 120
_UNSAFE = re.compile(r"[^A-Za-z0-9_.+-]|^\.|^_(?=_)|\.$|\.(?=json$)")


def write_store(
    dataset: xr.Dataset,
    path: PathLike,
    *,
    kind: str,
    overwrite: bool = False,
    provenance: Provenance = None,
    inputs: Inputs = (),
) -> None:
    """Store a Dataset, whole or not at all, and never over its own sources or other `inputs`."""
    with replacing(path, overwrite, chain(source_paths(dataset), inputs)) as draft:
        write_group(stamped(dataset, kind, provenance), draft)


def stamped(dataset: xr.Dataset, kind: str, provenance: Provenance = None) -> xr.Dataset:
    """Return a copy of the Dataset with the id, version and provenance of a new store."""
    made: dict[str, Any] = {
        "armillary": __version__,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "python": sys.version.split()[0],
    }
    if provenance:
        made["step"] = dict(provenance)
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
            keys = group_metadata(folder)["attributes"]["layout"]["sparse"]
            sparse.write(variable, folder / keys[name])


def read_store(path: PathLike, chunks: tuple[int, ...] | None = None) -> xr.Dataset:
    """Open a store without following its links. With `chunks`, open only the rows they cover."""
    store_attrs(path)
    return read_group(address_of(path), chunks)


def store_attrs(path: PathLike) -> dict[str, Any]:
    """Return a store's attributes, or refuse a store that this version cannot read."""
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


def create_group(
    dataset: xr.Dataset, folder: Path, n_rows: int, chunk_rows: int
) -> dict[str, StoredArray]:
    """Write the metadata and whatever is not per row. Return the arrays that await their rows.

    Sparse matrices are left for `write_sparse`.
    """
    keys = _keys([*dataset.variables, *dataset.dims])
    folder.mkdir()
    members, awaiting, sparse_keys = {}, {}, {}
    for name, variable in dataset.variables.items():
        if variable.attrs.get("sparse"):
            sparse_keys[name] = keys[name]
            continue
        place, dtype = folder / keys[name], _stored_type(variable)
        if variable.dims[:1] == ("row",):
            shape = n_rows, *variable.shape[1:]
            array = StoredArray.create(place, new_layout(shape, dtype, chunk_rows))
            awaiting[str(name)] = array
        else:
            array = _write_whole(place, variable.values, dtype)
        members[keys[name]] = json.loads(array.layout.metadata) | {
            "dimension_names": [keys[dim] for dim in variable.dims],
            "attributes": variable.attrs,
        }
        write_metadata(place, members[keys[name]])
    layout = {
        "names": {key: name for name, key in keys.items() if key != name},
        "sparse": sparse_keys,
        "rows": n_rows,
        "block_rows": chunk_rows,
    }
    attrs = dataset.attrs | {"layout": layout}
    if labels := [keys[name] for name in dataset.coords if name not in dataset.dims]:
        attrs["coordinates"] = " ".join(labels)
    consolidated = {"kind": "inline", "must_understand": False, "metadata": members}
    group = {"zarr_format": 3, "node_type": "group", "attributes": attrs}
    write_metadata(folder, group | {"consolidated_metadata": consolidated})
    return awaiting


def read_group(
    folder: PathLike, chunks: tuple[int, ...] | None = None, guard: PathLike | None = None
) -> xr.Dataset:
    """Open a group at an absolute path or a URL: lazily on `row`, and in memory otherwise.

    `chunks` may cover only the first rows. Reading fails once the store `guard` is replaced.
    """
    folder, guard = str(folder), str(guard or folder)
    group = group_metadata(folder)
    attrs = json.loads(json.dumps(group["attributes"]))  # a copy, as the metadata is shared
    layout, labels = attrs.pop("layout"), attrs.pop("coordinates", "").split()
    names = layout["names"]
    _check_rows(folder, group)
    chunks = chunks or even_chunks(layout["rows"], layout["block_rows"])
    store_id = group_metadata(guard)["attributes"].get("id")
    token = hashlib.sha256(repr((folder, store_id, chunks)).encode()).hexdigest()[:32]
    variables, source = {}, SourceFile(folder)
    for key, metadata in _array_metadata(group).items():
        dims = [names.get(dim, dim) for dim in metadata.get("dimension_names") or ()]
        with read_errors(source):
            array = StoredArray.described(folder, key, metadata)
        shape = array.layout.shape
        if dims[:1] == ["row"]:
            like = np.empty((0, *shape[1:]), array.layout.dtype)
            read = partial(read_guarded, array.read, guard, store_id)
            values: Any = lazy_column(read, chunks, like, f"{key}-{token}")
        else:
            values = array.read(0, shape[0] if shape else 1).reshape(shape)
        variables[names.get(key, key)] = xr.Variable(dims, values, metadata.get("attributes"))
    for name, key in layout["sparse"].items():
        variables[name] = sparse.read(f"{folder}/{spelled_for(folder, key)}", chunks)
    dataset = xr.Dataset(variables, attrs=attrs)
    return dataset.set_coords([names.get(key, key) for key in labels])


def _check_rows(folder: str, group: Mapping[str, Any]) -> None:
    """Refuse rows that another program appended, since projections of the store lack them."""
    n_rows = group["attributes"]["layout"]["rows"]
    lengths = {
        key: metadata["shape"][0]
        for key, metadata in _array_metadata(group).items()
        if (metadata.get("dimension_names") or [""])[0] == "row"
    }
    if first := next(iter(lengths), None):  # zarr itself leaves the group's copy out of date
        with read_errors(SourceFile(f"{folder}/{first}/zarr.json")):
            lengths[first] = group_metadata(f"{folder}/{spelled_for(folder, first)}")["shape"][0]
    for key, length in lengths.items():
        if length != n_rows:
            raise changed_elsewhere(folder, f"{key} has {length:,} rows instead of {n_rows:,}")


def changed_elsewhere(folder: PathLike, evidence: str) -> ArmillaryError:
    name = str(SourceFile(str(folder)))
    return ArmillaryError(
        f"{name} was written or changed by another program: {evidence}. Convert it in Python: "
        f"armillary.ingest(xarray.open_zarr({name!r}, consolidated=False), 'new.zarr')."
    )


def stored_arrays(folder: Path) -> dict[str, StoredArray]:
    """The arrays of a group, by the names that users see."""
    group = group_metadata(folder)
    names = group["attributes"]["layout"]["names"]
    return {
        names.get(key, key): StoredArray.described(str(folder), key, metadata)
        for key, metadata in _array_metadata(group).items()
    }


def _array_metadata(group: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the group itself, without the arrays of its subgroups."""
    members = group["consolidated_metadata"]["metadata"].items()
    return {key: one for key, one in members if one["node_type"] == "array" and "/" not in key}


def has_store(path: PathLike) -> bool:
    """Whether a store that Armillary wrote lies at this path or URL."""
    source = SourceFile(os.fspath(path))
    if not source.is_remote:
        return is_store(Path(path).expanduser())
    if "?" in source.url:  # a query or a glob
        return False
    try:
        return {"format_version", "kind", "id"} <= set(
            group_metadata(address_of(path))["attributes"]
        )
    except ImportError as error:
        advice = "pip install 'armillary[s3]'" if source.url.startswith("s3") else error
        raise ArmillaryError(f"Reading {source} needs another package: {advice}.") from error
    except Exception:  # if the server is at fault, reading the URL as a table will say so
        return False


def _write_whole(folder: Path, values: NDArray[Any], dtype: np.dtype[Any]) -> StoredArray:
    rows = np.atleast_1d(values)
    size = max(min(len(rows), block_rows([rows])), 1)
    array = StoredArray.create(folder, new_layout(values.shape, dtype, size))
    for number, start in enumerate(range(0, len(rows) if rows.size else 0, size)):
        array.write(number, rows[start : start + size])
    return array


def _stored_type(variable: xr.Variable) -> np.dtype[Any]:
    is_text = not isinstance(variable.dtype, np.dtype) or variable.dtype.kind in "OTU"
    return np.dtype(object) if is_text else variable.dtype.newbyteorder("=")


def _keys(names: Iterable[Any]) -> dict[Any, str]:
    """Give each name a safe folder name, which is also distinct on a disk that ignores case."""
    keys: dict[Any, str] = {}
    taken = {"model"}  # the subgroup of a projection
    for name in dict.fromkeys(["row", *names]):
        key = _UNSAFE.sub(lambda m: "".join(f"%{b:02X}" for b in m[0].encode()), str(name))
        key = key[:MAX_KEY_LENGTH]
        if not key or key.lower() in taken:
            key = f"{key}~{len(keys)}"
        keys[name] = key
        taken.add(key.lower())
    return keys
