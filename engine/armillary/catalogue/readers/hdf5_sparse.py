"""Sparse matrices in HDF5, as AnnData and Cell Ranger store them: data, indices and indptr."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np
from scipy.sparse import coo_array, csr_array

from armillary.catalogue.readers import scratch
from armillary.catalogue.readers.arrays import Rows
from armillary.catalogue.readers.source import blaming
from armillary.catalogue.sparse import PARTS, rows_of
from armillary.errors import ArmillaryError


def compressed_rows(
    group: h5py.Group, shape: tuple[int, int], transpose: bool, names: Sequence[str] = PARTS
) -> Rows | csr_array:
    """The matrix that the named arrays make when taken as CSR of this shape, or its transpose."""
    path, (values, indices, bounds) = Path(group.file.filename), (group[name] for name in names)
    if len(bounds) != shape[0] + 1 or bounds[-1] > min(len(values), len(indices)):
        raise ArmillaryError(
            f"{path} is damaged: the arrays of {group.name} do not make a matrix of "
            f"{shape[0]:,} × {shape[1]:,}."
        )
    rows = Rows(partial(_rows, path, group.name, names, shape[1]), shape, values.dtype, True)
    return scratch.gathered(_turned(rows, bounds[:]), shape[::-1]) if transpose else rows


def _rows(
    path: Path, key: str, names: Sequence[str], n_columns: int, start: int, stop: int
) -> csr_array:
    with blaming(f"{key} in {path}, from row {start + 1:,} on"), h5py.File(path) as file:
        return rows_of([file[key][name] for name in names], n_columns, start, stop)


def _turned(rows: Rows, bounds: np.ndarray) -> Iterator[coo_array]:
    """Pieces of the transpose, each with a bounded number of values."""
    cuts = np.flatnonzero(np.diff(bounds[:-1] // scratch.PIECE_VALUES)) + 1
    for start, stop in pairwise([0, *cuts.tolist(), rows.shape[0]]):
        piece = rows.read(start, stop).tocoo()
        yield coo_array((piece.data, (piece.col, piece.row + start)), shape=rows.shape[::-1])
