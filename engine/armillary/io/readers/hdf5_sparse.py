"""Sparse matrices in HDF5 or Zarr, as AnnData and Cell Ranger store them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from scipy.sparse import coo_array, csr_array

from armillary.errors import ArmillaryError
from armillary.io.readers import scratch
from armillary.io.readers.arrays import FileArray
from armillary.io.readers.source import blaming
from armillary.store.sparse import PARTS, rows_of


def compressed_rows(
    group: Any, shape: tuple[int, int], transpose: bool, names: Sequence[str] = PARTS
) -> FileArray | csr_array:
    """The matrix that the named arrays make when taken as CSR of this shape, or its transpose."""
    is_hdf5 = isinstance(group, h5py.Group)
    path = Path(group.file.filename if is_hdf5 else group.store.root)
    values, indices, bounds = parts = [group[name] for name in names]
    if bounds.shape[0] != shape[0] + 1 or bounds[-1] > min(values.shape[0], indices.shape[0]):
        raise ArmillaryError(
            f"{path} is damaged: the arrays of {group.name} do not make a matrix of "
            f"{shape[0]:,} × {shape[1]:,}."
        )
    # An open HDF5 file cannot be sent to a worker, but Zarr's arrays can.
    opened = partial(_in_hdf5, path, group.name, names) if is_hdf5 else partial(nullcontext, parts)
    read = partial(_rows, opened, f"{group.name} in {path}", shape[1])
    rows = FileArray(read, shape, values.dtype, True)
    return scratch.gathered(_turned(rows, bounds[:]), shape[::-1]) if transpose else rows


@contextmanager
def _in_hdf5(path: Path, key: str, names: Sequence[str]) -> Iterator[list[h5py.Dataset]]:
    with h5py.File(path) as file:
        yield [file[key][name] for name in names]


def _rows(opened: Any, origin: str, n_columns: int, start: int, stop: int) -> csr_array:
    with blaming(f"{origin}, from row {start + 1:,} on"), opened() as parts:
        return rows_of(parts, n_columns, start, stop)


def _turned(rows: FileArray, bounds: np.ndarray) -> Iterator[coo_array]:
    """Pieces of the transpose, each with a bounded number of values."""
    cuts = np.flatnonzero(np.diff(bounds[:-1] // scratch.PIECE_VALUES)) + 1
    for start, stop in pairwise([0, *cuts.tolist(), rows.shape[0]]):
        piece = rows.read(start, stop).tocoo()
        yield coo_array((piece.data, (piece.col, piece.row + start)), shape=rows.shape[::-1])
