"""A Dataset as one Zarr group, laid out as xarray expects."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.parallel.lazy import even_chunks, lazy_column
from armillary.store.arrays import StoredArray, new_layout, spelled_for
from armillary.store.atomic import PathLike, is_store
from armillary.store.columns import block_rows
from armillary.store.files import SourceFile, blaming

LONGEST_KEY = 120
_UNSAFE = re.compile(r"[^A-Za-z0-9_.+-]|^\.|^_(?=_)|\.$|\.(?=json$)")


def create_group(
    dataset: xr.Dataset, folder: Path, n_rows: int, chunk_rows: int
) -> dict[str, StoredArray]:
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
        "sparse": sparse,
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


def sparse_folder(folder: Path, name: str) -> Path:
    return folder / group_metadata(folder)["attributes"]["layout"]["sparse"][name]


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
        with blaming(source):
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
        from armillary.store import sparse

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
        with blaming(SourceFile(f"{folder}/{first}/zarr.json")):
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


def address_of(path: PathLike) -> str:
    """A store's absolute path or URL, which also holds in a process with another working folder."""
    return SourceFile(os.fspath(path)).absolute.rstrip("/")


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


def group_metadata(folder: PathLike) -> dict[str, Any]:
    """The zarr.json at an absolute path or a URL. It is parsed again only once it has changed."""
    address = f"{folder}/zarr.json"
    if "://" in address:
        system, path = fsspec.url_to_fs(address)
        system.invalidate_cache(path)
        return _load_json(address, repr(system.info(path)))
    status = os.stat(address)  # noqa: PTH116 (every read of a column comes here)
    return _load_json(address, status.st_ino, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=16)
def _load_json(address: str, *version: object) -> dict[str, Any]:
    if "://" not in address:
        return json.loads(Path(address).read_bytes())
    system, path = fsspec.url_to_fs(address)
    return json.loads(system.cat_file(path))


def write_metadata(folder: Path, content: Mapping[str, Any]) -> None:
    text = json.dumps(
        content,
        default=lambda value: (
            np.asarray(value).tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
        ),
    )
    (folder / "zarr.json").write_text(text)


def read_guarded(
    read: Callable[[int, int], Any], group: str, group_id: str, start: int, stop: int
) -> Any:
    """`read(start, stop)`, unless the group is no longer the one that was opened."""
    try:
        return read(start, stop)
    finally:
        try:
            found = group_metadata(group)["attributes"].get("id")
        except FileNotFoundError:
            found = None
        except OSError as error:
            raise ArmillaryError(f"Cannot read {SourceFile(group)}: {error}.") from error
        if found != group_id:
            raise ArmillaryError(
                f"{SourceFile(group)} was replaced or removed while open. Open it again."
            )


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
