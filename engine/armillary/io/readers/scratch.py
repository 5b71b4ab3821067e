"""Matrices that cannot be read by rows where they lie, rearranged on a temporary disk.

One that comes in a single piece stays in memory.
"""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array

from armillary.errors import ArmillaryError
from armillary.io.readers.arrays import FileArray, native
from armillary.io.readers.source import scratch_folder
from armillary.store.sparse import PARTS, rows_of

PIECE_VALUES = 2**22


class _Piece(NamedTuple):
    """CSR arrays on disk, of the rows from `start` to `stop`."""

    stem: Path
    start: int
    stop: int
    types: list[np.dtype[Any]]  # of the parts. Python 3.11.7 cannot parse .npy headers in threads


def gathered(pieces: Iterator[coo_array], shape: tuple[int, int]) -> FileArray | csr_array:
    """The sum of at least one sparse matrix of this shape, whatever rows each of them touches."""
    first = list(islice(pieces, 2))
    if len(first) == 1:
        return first[0].tocsr()
    folder, stored, types = scratch_folder(), [], set()
    for number, piece in enumerate(chain(first, pieces)):
        types.add(piece.dtype)
        if piece.nnz:
            stored.append(_store(piece, folder / str(number)))
    dtype = np.result_type(*types)
    return FileArray(partial(_sparse_rows, folder, stored, shape[1], dtype), shape, dtype, True)


def stacked(pieces: Iterator[NDArray[Any]], transpose: bool) -> FileArray | NDArray[Any]:
    """At least one dense matrix, each below the last."""
    first = list(islice(pieces, 2))
    if len(first) == 1:
        return first[0].T if transpose else first[0]
    path, n_rows = scratch_folder() / "matrix", 0
    with path.open("wb") as file:
        for piece in chain(first, pieces):
            file.write(piece.data)
            n_rows += len(piece)
    dtype, shape = first[0].dtype, (n_rows, first[0].shape[1])
    read = partial(_dense_rows, path, dtype, shape, transpose)
    return FileArray(read, shape[::-1] if transpose else shape, dtype)


def _store(piece: coo_array, stem: Path) -> _Piece:
    start, stop = int(piece.row.min()), int(piece.row.max()) + 1
    entries = piece.data, (piece.row - start, piece.col)
    rows = csr_array(entries, shape=(stop - start, piece.shape[1]))
    for part in PARTS:
        getattr(rows, part).tofile(f"{stem}-{part}")
    return _Piece(stem, start, stop, [getattr(rows, part).dtype for part in PARTS])


def _sparse_rows(
    folder: Path, pieces: list[_Piece], n_columns: int, dtype: np.dtype[Any], start: int, stop: int
) -> csr_array:
    _check_shared(folder)
    entries = [(np.empty(0, dtype), np.empty(0, np.int32), np.empty(0, np.int32))]
    for piece in pieces:
        low, high = max(start, piece.start), min(stop, piece.stop)
        if low < high:
            parts = [
                np.memmap(f"{piece.stem}-{part}", held_as, "r")
                for part, held_as in zip(PARTS, piece.types, strict=True)
            ]
            held = rows_of(parts, n_columns, low - piece.start, high - piece.start).tocoo(copy=True)
            entries.append((held.data, held.row + (low - start), held.col))
    values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
    return csr_array((values, (rows, columns)), shape=(stop - start, n_columns))


def _dense_rows(
    path: Path, dtype: np.dtype[Any], shape: tuple[int, int], transpose: bool, start: int, stop: int
) -> NDArray[Any]:
    _check_shared(path)
    matrix = np.memmap(path, dtype, "r", shape=shape)
    return native((matrix.T if transpose else matrix)[start:stop])


def _check_shared(path: Path) -> None:
    if not path.exists():
        raise ArmillaryError(
            f"A worker cannot see the temporary {path}. Set TMPDIR to a folder that all share."
        )
