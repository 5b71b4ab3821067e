"""Sparse matrices: CSR arrays on disk, and dense one block at a time in a catalogue.

The subgroup has AnnData's layout, so `anndata.io.read_elem` reads it too.
"""

import json
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from operator import getitem, itemgetter, methodcaller
from pathlib import Path
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack

from armillary.parallel.blocks import Blocks, MemoryBlocks
from armillary.parallel.lazy import lazy_column
from armillary.store.arrays import (
    StoredArray,
    group_metadata,
    new_layout,
    read_guarded,
    write_metadata,
)
from armillary.store.files import SourceFile, read_errors

CHUNK_VALUES = 2**20
PARTS = ("data", "indices", "indptr")


def in_memory(matrix: Any, chunks: tuple[int, ...], dims: tuple[str, ...]) -> xr.Variable:
    """A SciPy sparse matrix as a lazy variable."""
    matrix = csr_array(matrix)
    name = f"csr-{uuid4().hex}"
    # A key per block, so that a worker receives only its own rows.
    spans = enumerate(pairwise(np.cumsum((0, *chunks))))
    graph = {(name, number, 0): matrix[start:stop] for number, (start, stop) in spans}
    return of_blocks(da.Array(graph, name, (chunks, matrix.shape[1:]), matrix.dtype), dims)


def of_rows(
    blocks: Blocks[csr_array], like: NDArray[Any], chunks: tuple[int, ...], dims: tuple[str, ...]
) -> xr.Variable:
    """Sparse blocks of `like`'s width as one variable. Those in memory are cut into `chunks`."""
    if isinstance(blocks, MemoryBlocks):
        return in_memory(vstack(list(blocks)), chunks, dims)
    return of_blocks(blocks.per_row(_named, like={"rows": like})["rows"], dims)


def _named(rows: csr_array) -> dict[str, csr_array]:
    return {"rows": rows}


def rows_of(parts: Sequence[Any], n_columns: int, start: int, stop: int) -> csr_array:
    """Consecutive rows of a matrix whose three CSR arrays can be sliced."""
    values, indices, indptr = parts
    bounds = indptr[start : stop + 1]
    held = slice(int(bounds[0]), int(bounds[-1]))
    arrays = values[held], indices[held], bounds - bounds[0]
    rows = csr_array(arrays, shape=(stop - start, n_columns))
    rows.check_format()  # SciPy would otherwise write past the block's end for a damaged index
    return rows


def csr_blocks(variable: xr.Variable) -> da.Array:
    """The matrix in CSR blocks, without making it dense unless it was changed since it was read."""
    dense = da.asarray(variable.data)
    name, blocks = variable.encoding.get("csr", (None, None))
    if name == dense.name:
        return blocks
    return dense.rechunk({1: -1}).map_blocks(csr_array, meta=dense._meta)


def rows_at(variable: xr.Variable, rows: NDArray[np.intp]) -> xr.Variable:
    """Select the rows at these increasing positions without making the matrix dense."""
    blocks, name = csr_blocks(variable), f"csr-{uuid4().hex}"
    edges = np.cumsum((0, *blocks.chunks[0]))
    parts = np.split(rows, np.searchsorted(rows, edges[1:-1]))
    used = [number for number, part in enumerate(parts) if len(part)] or [0]
    layer: dict[Any, Any] = {
        (name, place, 0): (getitem, (blocks.name, number, 0), parts[number] - edges[number])
        for place, number in enumerate(used)
    }
    graph = {**blocks.dask, **layer}
    chunks = tuple(len(parts[number]) for number in used), blocks.chunks[1]
    return _like(variable, da.Array(graph, name, chunks, meta=blocks._meta))


def columns_at(variable: xr.Variable, columns: Sequence[int]) -> xr.Variable:
    """Select these columns without making the matrix dense."""
    blocks = csr_blocks(variable)
    take = itemgetter((slice(None), np.array(columns)))
    chunks = blocks.chunks[0], (len(columns),)
    return _like(variable, blocks.map_blocks(take, chunks=chunks, meta=blocks._meta))


def stacked(variables: Sequence[xr.Variable]) -> xr.Variable:
    """Stack the matrices vertically without making them dense."""
    return _like(variables[0], da.concatenate([csr_blocks(variable) for variable in variables]))


def write(variable: xr.Variable, folder: Path) -> None:
    """Store a matrix as a new subgroup."""
    folder.mkdir()
    types: list[np.dtype[Any]] = [variable.dtype, np.dtype(np.int32), np.dtype(np.int64)]
    data, indices, indptr = (_Growing(folder / n, t) for n, t in zip(PARTS, types, strict=True))
    indptr.extend(np.zeros(1, np.int64))
    for part in Blocks.of({"rows": csr_blocks(variable)}).in_order("Writing"):
        block = part.columns["rows"]
        indptr.extend(block.indptr[1:].astype(np.int64) + data.length)
        data.extend(block.data)
        indices.extend(block.indices)
    for array in data, indices, indptr:
        array.close()
    attrs = {
        "encoding-type": "csr_matrix",
        "encoding-version": "0.1.0",
        "shape": variable.shape,
        "dims": variable.dims,
        "attrs": variable.attrs,
        "id": uuid4().hex,
    }
    group = {"zarr_format": 3, "node_type": "group", "attributes": attrs}
    write_metadata(folder, group)


def read(folder: str, chunks: tuple[int, ...]) -> xr.Variable:
    """Open a stored matrix lazily. `chunks` may cover only its first rows."""
    with read_errors(SourceFile(folder)):
        attrs = group_metadata(folder)["attributes"]
        parts = [StoredArray.described(folder, n, group_metadata(f"{folder}/{n}")) for n in PARTS]
    like = np.empty((0, attrs["shape"][1]), parts[0].layout.dtype)
    read_rows = partial(read_guarded, partial(rows_of, parts, like.shape[1]), folder, attrs["id"])
    token = f"{attrs['id']}-{hash(chunks)}"
    variable = of_blocks(lazy_column(read_rows, chunks, like, token), tuple(attrs["dims"]))
    variable.attrs |= attrs["attrs"]
    return variable


def of_blocks(blocks: da.Array, dims: tuple[str, ...]) -> xr.Variable:
    """A Dask array of sparse blocks as a variable whose blocks are dense."""
    meta = np.empty((0, 0), blocks.dtype)
    dense = blocks.map_blocks(methodcaller("toarray"), meta=meta, name=f"dense-{blocks.name}")
    return xr.Variable(dims, dense, {"sparse": True}, {"csr": (dense.name, blocks)})


def _like(variable: xr.Variable, blocks: da.Array) -> xr.Variable:
    result = of_blocks(blocks, tuple(map(str, variable.dims)))
    result.attrs |= variable.attrs
    return result


class _Growing:
    """An array whose length is known only once it is written."""

    def __init__(self, folder: Path, dtype: np.dtype[Any]) -> None:
        self.folder = folder
        self.array = StoredArray.create(folder, new_layout((0,), dtype, CHUNK_VALUES))
        self.pending = np.empty(0, dtype)
        self.length = 0

    def extend(self, values: NDArray[Any]) -> None:
        self.pending = np.concatenate([self.pending, values])
        self.length += len(values)
        while len(self.pending) >= CHUNK_VALUES:
            self._write_chunk()

    def close(self) -> None:
        if len(self.pending):
            self._write_chunk()
        metadata = json.loads(self.array.layout.metadata) | {"shape": [self.length]}
        metadata["attributes"] = {"encoding-type": "array", "encoding-version": "0.2.0"}
        write_metadata(self.folder, metadata)

    def _write_chunk(self) -> None:
        number = (self.length - len(self.pending)) // CHUNK_VALUES
        chunk, self.pending = np.split(self.pending, [CHUNK_VALUES])
        self.array.write(number, chunk)
