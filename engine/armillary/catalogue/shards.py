"""Zarr 3 arrays, sharded along their first axis and compressed by Blosc.

Chunks go straight to the codecs. The zarr package holds a whole shard in memory to write it, and
spends a millisecond under the interpreter's lock on each array that it touches.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numcodecs import VLenUTF8, blosc
from numpy.typing import NDArray

from armillary.errors import ArmillaryError

_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_INDEX = np.dtype("<u8")  # a shard ends in the (offset, length) of each chunk
_ABSENT = np.iinfo(_INDEX).max
_LEVEL = 5

blosc.use_threads = False  # tasks already run side by side


@dataclass(frozen=True)
class ShardedArray:
    """One array's folder. Each shard is one file, which one task writes."""

    folder: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # object for text
    chunk_rows: int
    shard_chunks: int = 1

    @classmethod
    def described(cls, folder: Path, metadata: Mapping[str, Any]) -> Self | None:
        """The array with this metadata, or None if another program laid it out differently."""
        try:
            inner = metadata["codecs"][0]["configuration"]["chunk_shape"] or [1]
            outer = metadata["chunk_grid"]["configuration"]["chunk_shape"] or [1]
            dtype = _numpy_type(metadata["data_type"])
        except (KeyError, TypeError):
            return None
        array = cls(folder, tuple(metadata["shape"]), dtype, inner[0], outer[0] // inner[0])
        return array if array.metadata()["codecs"] == metadata["codecs"] else None

    @property
    def layout(self) -> tuple[Any, ...]:
        """Arrays that agree in this can share their shards."""
        return self.shape[1:], self.dtype, self.chunk_rows, self.shard_chunks

    def metadata(self) -> dict[str, Any]:
        is_text = self.dtype.kind == "O"
        compression = {
            "typesize": 1 if is_text else self.dtype.itemsize,
            "cname": "lz4",
            "clevel": _LEVEL,
            "shuffle": "shuffle",
            "blocksize": 0,
        }
        sharding = {
            "chunk_shape": self._grid(self.chunk_rows),
            "codecs": [
                {"name": "vlen-utf8", "configuration": {}} if is_text else _LITTLE_ENDIAN,
                {"name": "blosc", "configuration": compression},
            ],
            "index_codecs": [_LITTLE_ENDIAN],
            "index_location": "end",
        }
        shard = self._grid(self.chunk_rows * self.shard_chunks)
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape),
            "data_type": _zarr_type(self.dtype),
            "fill_value": {"O": "", "f": "NaN", "b": False}.get(self.dtype.kind, 0),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }

    def shard_path(self, shard: int) -> Path:
        indices = (shard, *[0] * (len(self.shape) - 1)) if self.shape else ()
        return self.folder / ".".join(["c", *map(str, indices)])

    def encode(self, values: NDArray[Any] | pa.ChunkedArray) -> bytes:
        """Compress one chunk. Zarr has the last one padded to full size."""
        if self.dtype.kind == "O":
            if not isinstance(values, pa.ChunkedArray):
                values = pa.array(np.ravel(values), pa.large_string(), from_pandas=True)
            packed = _length_prefixed(values, math.prod(self._grid(self.chunk_rows)))
            return blosc.compress(packed, b"lz4", _LEVEL, typesize=1)
        chunk = np.ascontiguousarray(values, self.dtype)
        if short := self.chunk_rows - len(chunk):
            chunk = np.concatenate([chunk, np.zeros((short, *chunk.shape[1:]), self.dtype)])
        raw = chunk.ravel().view(np.uint8)
        return blosc.compress(raw, b"lz4", _LEVEL, typesize=self.dtype.itemsize)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        size = self.chunk_rows
        if start >= stop or 0 in self.shape:
            return np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype)
        parts = [
            self._chunk(number)[max(start - number * size, 0) : stop - number * size]
            for number in range(start // size, math.ceil(stop / size))
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _chunk(self, number: int) -> NDArray[Any]:
        shard, place = divmod(number, self.shard_chunks)
        path, shape, entry = self.shard_path(shard), self._grid(self.chunk_rows) or [1], 16
        try:
            with path.open("rb", buffering=0) as file:
                file.seek(entry * (place - self.shard_chunks), 2)
                offset, length = np.frombuffer(file.read(entry), _INDEX).tolist()
                if offset + length > file.tell():
                    raise ValueError("its index is wrong")
                file.seek(offset)
                packed = file.read(length)
            if self.dtype.kind == "O":
                return VLenUTF8().decode(blosc.decompress(packed)).reshape(shape)
            chunk = np.empty(shape, self.dtype)
            if int.from_bytes(packed[4:8], "little") != chunk.nbytes:  # Blosc's own header
                raise ValueError("a chunk has the wrong size")
            blosc.decompress(packed, chunk.ravel().view(np.uint8))
            return chunk
        except (OSError, ValueError, RuntimeError) as error:
            # Zarr would read a lost file as zeros.
            raise ArmillaryError(
                f"{path} is missing or damaged ({error}). Copy or make the store again."
            ) from error

    def _grid(self, rows: int) -> list[int]:
        return [rows, *(max(size, 1) for size in self.shape[1:])] if self.shape else []


def write_shard(
    arrays: Mapping[str, ShardedArray], shard: int, blocks: Iterable[Mapping[str, bytes]]
) -> None:
    """Write one shard of each array, taking the encoded blocks one at a time."""
    lengths: dict[str, list[int]] = {name: [] for name in arrays}
    for block in blocks:
        for name, array in arrays.items():
            # Starting afresh lets another worker repeat the task of a lost one.
            with array.shard_path(shard).open("ab" if lengths[name] else "wb") as file:
                lengths[name].append(file.write(block[name]))
        del block  # before the next is made
    for name, array in arrays.items():
        sizes = lengths[name]
        index = np.full((array.shard_chunks, 2), _ABSENT, _INDEX)
        index[: len(sizes), 0] = np.cumsum(sizes) - sizes
        index[: len(sizes), 1] = sizes
        with array.shard_path(shard).open("ab") as file:
            file.write(index.tobytes())


def _length_prefixed(texts: Any, count: int) -> bytes:
    """Zarr's vlen-utf8 for `count` strings, of which the last may be absent and so empty."""
    octets = pa.chunked_array(texts).cast(pa.large_binary()).fill_null(b"").combine_chunks()
    lengths = pc.binary_length(octets).to_numpy().astype("<u4")
    prefixes = pa.array(lengths).view(pa.binary(4)).cast(pa.large_binary())
    joined = pc.binary_join_element_wise(prefixes, octets, pa.scalar(b"", pa.large_binary()))
    body = joined.buffers()[2][: 4 * len(lengths) + int(lengths.sum())]
    return b"".join([count.to_bytes(4, "little"), body, bytes(4 * (count - len(lengths)))])


def _zarr_type(dtype: np.dtype[Any]) -> Any:
    if dtype.kind in "Mm":
        unit = {"unit": np.datetime_data(dtype)[0], "scale_factor": 1}
        return {"name": f"numpy.{dtype.type.__name__}", "configuration": unit}
    return "string" if dtype.kind == "O" else dtype.name


def _numpy_type(stored: Any) -> np.dtype[Any]:
    if isinstance(stored, dict):
        name = stored["name"].removeprefix("numpy.")
        return np.dtype(f"{name}[{stored['configuration']['unit']}]")
    return np.dtype(object if stored == "string" else stored)
