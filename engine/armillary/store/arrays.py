"""One Zarr array of a store, read and written a whole chunk at a time.

zarr describes each array, and reads those at a URL or from other programs. Numbers on a disk go
straight to the zarrs pipeline, because `zarr.Array` spends longer on a call than a narrow column
takes to decode, and picks its pipeline and threads from the process's global settings. This is
the only module that uses zarrs' private names. docs/architecture.md gives the measurements.
"""

import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import zarr
from numcodecs import Blosc, VLenUTF8
from numcodecs.checksum32 import CRC32C
from numpy.typing import NDArray
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath, WrapperStore
from zarrs._internal import ChunkItem, CodecPipelineImpl

from armillary.errors import ArmillaryError
from armillary.store.atomic import PathLike, writing_into
from armillary.store.files import SourceFile, without_secrets

# Other programs separate with "/", and leave out chunks that hold only the fill value.
_OUR_KEYS: Any = {"name": "default", "configuration": {"separator": "."}}
_INDEX_ENTRY = 16  # bytes


@dataclass(frozen=True)
class ArrayLayout:
    """An array's shape, type and chunks. The columns of a wide table share a few of these."""

    metadata: str  # Zarr's JSON, without attributes or dimension names
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # object for text
    chunk: tuple[int, ...]
    file: tuple[int, ...]  # the chunk, or the shard in which 0.1 and 0.2 kept up to eight
    is_ours: bool
    is_sharded: bool


@dataclass(frozen=True)
class StoredArray:
    """The array `key` of the group at `group`, which is an absolute path or a URL."""

    group: str
    key: str
    layout: ArrayLayout

    @classmethod
    def described(cls, group: str, key: str, metadata: Mapping[str, Any]) -> Self:
        return cls(group, key, _layout_of(metadata))

    @classmethod
    def create(cls, folder: Path, layout: ArrayLayout) -> Self:
        folder.mkdir()
        return cls(str(folder.parent.absolute()), folder.name, layout)

    def path(self, number: int) -> Path:
        """The file with this number along the rows."""
        return Path(self.group, self._file_key(number))

    def can_share_with(self, other: Self) -> bool:
        """Whether the two differ only in length, so that a full chunk's file serves both."""
        layout = other.layout
        return self.layout == new_layout(
            (self.layout.shape[0], *layout.shape[1:]), layout.dtype, layout.chunk[0]
        )

    def write(self, number: int, values: NDArray[Any] | pa.ChunkedArray) -> None:
        """Store one chunk. Zarr has the last one padded to full size."""
        layout = self.layout
        if layout.dtype.kind == "O":
            raw = np.frombuffer(_length_prefixed(values, math.prod(layout.chunk)), np.uint8)
        else:
            raw = np.ascontiguousarray(values, layout.dtype).ravel().view(np.uint8)
            if short := math.prod(layout.chunk) * layout.dtype.itemsize - len(raw):
                raw = np.concatenate([raw, np.zeros(short, np.uint8)])
        # zarrs leaves out a chunk of fill values even if told not to, so it gets another one.
        pipeline = _writer(self.group, layout.metadata, fill_value=int(raw[0] == 0))
        whole = [slice(0, len(raw))]
        item = ChunkItem(self._file_key(number), whole, raw.shape, whole, raw.shape)
        try:
            with writing_into(self.group):
                pipeline.store_chunks_with_indices([item], raw, write_empty_chunks=True)
        except RuntimeError as error:  # such as a full disk
            raise OSError(str(error)) from error

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """These rows. A scalar counts as one row."""
        layout = self.layout
        if start >= stop or 0 in layout.shape:
            return np.empty((max(stop - start, 0), *layout.shape[1:]), layout.dtype)
        size = layout.chunk[0] if layout.shape else 1
        # Always whole chunks, since zarrs skips the checksum when it is asked for a part.
        parts = [
            self._chunk(number)[max(start - number * size, 0) : stop - number * size]
            for number in range(start // size, math.ceil(stop / size))
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        return self.read(rows.start, rows.stop)

    def _chunk(self, number: int) -> NDArray[Any]:
        layout = self.layout
        is_text = layout.dtype.kind == "O"
        try:
            if layout.is_ours and layout.is_sharded:
                self._check_shard_index(number)
            if "://" in self.group or not layout.is_ours or (is_text and layout.is_sharded):
                return self._chunk_from_zarr(number)
            if is_text:
                packed = Blosc().decode(CRC32C().decode(self.path(number).read_bytes()))
                return VLenUTF8().decode(packed).reshape(layout.chunk or 1)
            return self._chunk_from_zarrs(number)
        except MemoryError:
            raise
        except Exception as error:  # each codec and file system has its own kinds
            cause = str(getattr(error, "strerror", None) or error).rstrip(".")
            message = (
                f"Cannot read {unquote(self.key)} in {self.group}: its chunk {number} is missing "
                f"or damaged ({cause}). Copy the store again, or make it again from its source."
            )
            raise ArmillaryError(without_secrets(message)) from error

    def _check_shard_index(self, number: int) -> None:
        """An old index has no checksum. A wrong entry can give fill values, or crash Blosc."""
        per_file = self.layout.file[0] // self.layout.chunk[0] if self.layout.shape else 1
        file, place = divmod(number, per_file)
        opener: Any = fsspec.open if "://" in self.group else open
        with opener(f"{self.group}/{self._file_key(file)}", "rb") as shard:
            end = shard.seek(_INDEX_ENTRY * (place - per_file), os.SEEK_END)
            offset, length = np.frombuffer(shard.read(_INDEX_ENTRY), "<u8").tolist()
        if not offset < offset + length <= end:
            raise ValueError("the index of its shard is wrong")

    def _chunk_from_zarrs(self, number: int) -> NDArray[Any]:
        shape, file_shape = self.layout.chunk or (1,), self.layout.file or (1,)
        file, first = divmod(number * shape[0], file_shape[0])
        key = self._file_key(file)
        os.stat(f"{self.group}/{key}")  # noqa: PTH116 (zarrs reads a lost file as the fill value)
        whole = [slice(0, size) for size in shape]
        item = ChunkItem(
            key, [slice(first, first + shape[0]), *whole[1:]], file_shape, whole, shape
        )
        chunk = np.empty(shape, self.layout.dtype)
        numbers = chunk.view(np.int64) if chunk.dtype.kind in "Mm" else chunk
        _reader(self.group, self.layout.metadata).retrieve_chunks_and_apply_index([item], numbers)
        return chunk

    def _chunk_from_zarr(self, number: int) -> NDArray[Any]:
        layout, store = self.layout, _zarr_store(self.group)
        key = spelled_for(self.group, self.key)
        place = StorePath(_Complete(store) if layout.is_ours else store, key)
        array = zarr.Array.from_dict(place, json.loads(layout.metadata))
        rows = tuple(slice(number * size, (number + 1) * size) for size in layout.chunk[:1])
        return np.atleast_1d(np.asarray(array[rows], layout.dtype))

    def _file_key(self, number: int) -> str:
        axes, folder = len(self.layout.shape), spelled_for(self.group, self.key)
        return f"{folder}/c.{number}{'.0' * (axes - 1)}" if axes else f"{folder}/c"


def spelled_for(group: str, key: str) -> str:
    """A member's name as its address has it. A web server would decode the `%` in our names."""
    return quote(key) if group.startswith(("http://", "https://")) else key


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


@lru_cache(maxsize=256)
def new_layout(shape: tuple[int, ...], dtype: np.dtype[Any], chunk_rows: int) -> ArrayLayout:
    """A file for each chunk of rows, compressed by Blosc and ending in a checksum."""
    documents: dict[str, Any] = {}
    zarr.create_array(
        MemoryStore(documents),
        shape=shape,
        dtype=str if dtype.kind == "O" else dtype,
        chunks=(chunk_rows, *(max(size, 1) for size in shape[1:])) if shape else (),
        fill_value=np.nan if dtype.kind == "f" else None,
        compressors=[BloscCodec(cname="lz4", shuffle="shuffle"), Crc32cCodec()],
        chunk_key_encoding=_OUR_KEYS,
        zarr_format=3,
    )
    return _layout_of(json.loads(documents["zarr.json"].to_bytes()))


def _layout_of(metadata: Mapping[str, Any]) -> ArrayLayout:
    shared = sorted(metadata.keys() - {"attributes", "dimension_names"})
    return _parse_layout(json.dumps({key: metadata[key] for key in shared}))


@lru_cache(maxsize=256)
def _parse_layout(metadata: str) -> ArrayLayout:
    fields = json.loads(metadata)
    if fields["zarr_format"] != 3 or "pickle" in metadata:  # zarr would run what a chunk holds
        raise ValueError("an array is pickled, or not in Zarr 3")
    is_ours = fields["chunk_key_encoding"] == _OUR_KEYS
    array = zarr.Array.from_dict(StorePath(MemoryStore()), fields)
    dtype = np.dtype(object) if array.dtype.kind in "TU" else array.dtype
    file = array.chunks if array.shards is None else array.shards
    is_sharded = array.shards is not None
    return ArrayLayout(metadata, array.shape, dtype, array.chunks, file, is_ours, is_sharded)


@lru_cache(maxsize=256)
def _reader(group: str, metadata: str) -> CodecPipelineImpl:
    """zarrs reads dates and durations only as the integers that they are stored as."""
    is_time = _parse_layout(metadata).dtype.kind in "Mm"
    as_integers = {"data_type": "int64", "fill_value": 0} if is_time else {}
    return _pipeline(group, json.loads(metadata) | as_integers)


@lru_cache(maxsize=256)
def _writer(group: str, metadata: str, fill_value: int) -> CodecPipelineImpl:
    """The array's compression and checksum on plain bytes, since zarrs takes no text or dates."""
    fields = json.loads(metadata)
    codecs = [{"name": "bytes"}, *fields["codecs"][1:]]
    as_bytes = {"data_type": "uint8", "fill_value": fill_value, "codecs": codecs}
    return _pipeline(group, fields | as_bytes)


def _pipeline(group: str, metadata: Mapping[str, Any]) -> CodecPipelineImpl:
    """zarrs on the caller's thread alone, since tasks already run side by side."""
    return CodecPipelineImpl(
        json.dumps(metadata),
        LocalStore(group),
        validate_checksums=True,
        chunk_concurrent_minimum=1,
        chunk_concurrent_maximum=1,
        num_threads=1,
    )


@lru_cache(maxsize=16)
def _zarr_store(group: str) -> FsspecStore | LocalStore:
    if "://" in group:
        return FsspecStore.from_url(group, read_only=True)
    return LocalStore(group, read_only=True)


class _Complete(WrapperStore[Any]):
    """A store in which every chunk must exist. zarr reads a lost one as the fill value."""

    async def get(self, key: str, *args: Any, **options: Any) -> Any:
        if (found := await self._store.get(key, *args, **options)) is None:
            raise FileNotFoundError(f"there is no {key}")
        return found


def _length_prefixed(texts: NDArray[Any] | pa.ChunkedArray, count: int) -> bytes:
    """Zarr's vlen-utf8 for `count` strings, of which the last may be absent and so empty.

    zarrs takes no text, and zarr would make a Python string of every cell.
    """
    if not isinstance(texts, pa.ChunkedArray):
        texts = pa.array(np.ravel(texts), pa.large_string(), from_pandas=True)
    octets = pa.chunked_array(texts).cast(pa.large_binary()).fill_null(b"").combine_chunks()
    lengths = pc.binary_length(octets).to_numpy().astype("<u4")
    prefixes = pa.array(lengths).view(pa.binary(4)).cast(pa.large_binary())
    joined = pc.binary_join_element_wise(prefixes, octets, pa.scalar(b"", pa.large_binary()))
    body = joined.buffers()[2][: 4 * len(lengths) + int(lengths.sum())]
    return b"".join([count.to_bytes(4, "little"), body, bytes(4 * (count - len(lengths)))])
