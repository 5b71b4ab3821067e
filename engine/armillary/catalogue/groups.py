"""A Dataset as one Zarr group, laid out as xarray expects."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from armillary.catalogue.columns import block_rows, even_chunks, lazy_column
from armillary.catalogue.shards import ShardedArray, write_shard
from armillary.errors import ArmillaryError

LONGEST_KEY = 120
_UNSAFE = re.compile(r"[^A-Za-z0-9_.+-]|^\.|^_(?=_)|\.$|\.(?=json$)")


def create_group(
    dataset: xr.Dataset, folder: Path, n_rows: int, chunk_rows: int, shard_chunks: int
) -> dict[str, ShardedArray]:
    """Write all but the values on `row`, and return the arrays that await those.

    Matrices marked `sparse` are left to their own subgroups, which `sparse_folder` names.
    """
    keys = _keys([*dataset.variables, *dataset.dims])
    folder.mkdir()
    members, awaiting, sparse = {}, {}, {}
    for name, variable in dataset.variables.items():
        if variable.attrs.get("sparse"):
            sparse[name] = keys[name]
            continue
        place, dtype = folder / keys[name], _stored_type(variable)
        place.mkdir()
        if variable.dims[:1] == ("row",):
            array = ShardedArray(
                place, (n_rows, *variable.shape[1:]), dtype, chunk_rows, shard_chunks
            )
            awaiting[str(name)] = array
        else:
            array = _write_whole(place, variable.values, dtype)
        members[keys[name]] = array.metadata() | {
            "dimension_names": [keys[dim] for dim in variable.dims],
            "attributes": variable.attrs,
        }
        _write_json(place, members[keys[name]])
    layout = {
        "names": {key: name for name, key in keys.items() if key != name},
        "sparse": sparse,
        "rows": n_rows,
        "block_rows": chunk_rows,
    }
    attrs = dataset.attrs | {"layout": layout}
    if labels := [keys[name] for name in dataset.coords if name not in dataset.dims]:
        attrs["coordinates"] = " ".join(labels)
    consolidated = {"kind": "inline", "must_understand": False, "metadata": members}
    group = {"zarr_format": 3, "node_type": "group", "attributes": attrs}
    _write_json(folder, group | {"consolidated_metadata": consolidated})
    return awaiting


def sparse_folder(folder: Path, name: str) -> Path:
    return folder / group_metadata(folder)["attributes"]["layout"]["sparse"][name]


def read_group(
    folder: Path, chunks: tuple[int, ...] | None = None, guard: Path | None = None
) -> xr.Dataset:
    """Open a group: lazily on `row`, and in memory otherwise.

    `chunks` may cover only the first rows. Reading fails once the store `guard` is replaced.
    """
    group = group_metadata(folder)
    attrs = json.loads(json.dumps(group["attributes"]))  # a copy, as the metadata is shared
    layout, labels = attrs.pop("layout"), attrs.pop("coordinates", "").split()
    names, guard = layout["names"], guard or folder
    chunks = chunks or even_chunks(layout["rows"], layout["block_rows"])
    store_id = group_metadata(guard)["attributes"].get("id")
    token = hashlib.sha256(repr((str(folder), store_id, chunks)).encode()).hexdigest()[:32]
    variables = {}
    for key, metadata in group["consolidated_metadata"]["metadata"].items():
        if metadata["node_type"] != "array":
            continue
        dims = [names.get(dim, dim) for dim in metadata.get("dimension_names") or ()]
        array = ShardedArray.described(folder / key, metadata) or _Foreign(folder / key)
        if dims[:1] == ["row"]:
            like = np.empty((0, *array.shape[1:]), array.dtype)
            read = partial(_read_guarded, array, guard, store_id)
            values: Any = lazy_column(read, chunks, like, f"{key}-{token}")
        else:
            values = array.read(0, array.shape[0] if array.shape else 1).reshape(array.shape)
        variables[names.get(key, key)] = xr.Variable(dims, values, metadata.get("attributes"))
    for name, key in layout["sparse"].items():
        from armillary.catalogue import sparse

        variables[name] = sparse.read(folder / key, chunks)
    dataset = xr.Dataset(variables, attrs=attrs)
    return dataset.set_coords([names.get(key, key) for key in labels])


def stored_arrays(folder: Path) -> dict[str, ShardedArray | None]:
    """The arrays of a group, by the names that users see."""
    group = group_metadata(folder)
    names = group["attributes"]["layout"]["names"]
    return {
        names.get(key, key): ShardedArray.described(folder / key, metadata)
        for key, metadata in group["consolidated_metadata"]["metadata"].items()
    }


def group_metadata(folder: Path) -> dict[str, Any]:
    status = (folder / "zarr.json").stat()
    return _load_json(folder, status.st_ino, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=16)
def _load_json(folder: Path, *version: int) -> dict[str, Any]:
    return json.loads((folder / "zarr.json").read_bytes())


def _write_json(folder: Path, content: Mapping[str, Any]) -> None:
    text = json.dumps(
        content,
        default=lambda value: (
            np.asarray(value).tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
        ),
    )
    (folder / "zarr.json").write_text(text)


def _read_guarded(array: Any, store: Path, store_id: str, start: int, stop: int) -> NDArray[Any]:
    try:
        return array.read(start, stop)
    finally:
        if not store.exists() or group_metadata(store)["attributes"].get("id") != store_id:
            raise ArmillaryError(f"{store} was replaced or removed while open. Open it again.")


class _Foreign:
    """An array that another program added to the store."""

    def __init__(self, folder: Path) -> None:
        import zarr

        self.array = zarr.open_array(folder, mode="r")
        self.shape = self.array.shape
        self.dtype = np.dtype(object) if self.array.dtype.kind in "TU" else self.array.dtype

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return np.asarray(self.array[slice(start, stop) if self.shape else ()], self.dtype)


def _write_whole(folder: Path, values: NDArray[Any], dtype: np.dtype[Any]) -> ShardedArray:
    rows = np.atleast_1d(values)
    size = max(min(len(rows), block_rows([rows])), 1)
    array = ShardedArray(folder, values.shape, dtype, size)
    for shard, start in enumerate(range(0, len(rows) if rows.size else 0, size)):
        write_shard({"": array}, shard, [{"": array.encode(rows[start : start + size])}])
    return array


def _stored_type(variable: xr.Variable) -> np.dtype[Any]:
    is_text = not isinstance(variable.dtype, np.dtype) or variable.dtype.kind in "OTU"
    return np.dtype(object) if is_text else variable.dtype.newbyteorder("=")


def _keys(names: Iterable[Any]) -> dict[Any, str]:
    """A folder name for each, that also differs on a disk that ignores case."""
    keys: dict[Any, str] = {}
    taken = {"model"}  # the subgroup of a projection
    for name in dict.fromkeys(["row", *names]):
        key = _UNSAFE.sub(lambda m: "".join(f"%{b:02X}" for b in m[0].encode()), str(name))
        key = key[:LONGEST_KEY]
        if not key or key.lower() in taken:
            key = f"{key}~{len(keys)}"
        keys[name] = key
        taken.add(key.lower())
    return keys
