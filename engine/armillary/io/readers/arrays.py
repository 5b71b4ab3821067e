"""Helpers for readers of arrays: columns and labelled matrices as lazy catalogues."""

import re
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array, issparse

from armillary.errors import ArmillaryError, preview
from armillary.io.materialize import loaded_dataset
from armillary.io.options import ReadOptions
from armillary.io.readers.objects import from_pandas
from armillary.parallel.lazy import even_chunks, lazy_column
from armillary.store import sparse
from armillary.store.columns import block_rows
from armillary.store.files import scratch_folder
from armillary.store.sparse import PARTS, rows_of

MATRIX = "X"
PIECE_VALUES = 2**22


@dataclass(frozen=True)
class FileArray:
    """An array that stays in its file until `read(start, stop)` is called, perhaps by a worker."""

    read: Callable[[int, int], Any]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_sparse: bool = False  # `read` gives CSR

    @property
    def ndim(self) -> int:
        return len(self.shape)


def matrix_catalogue(
    values: Any,
    rows: pd.DataFrame | None = None,
    columns: pd.DataFrame | None = None,
    beside: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """Make a catalogue of a matrix, whose columns become the default features.

    `rows` and `columns` annotate its axes, each with the ids first. `beside` has more columns.
    """
    arrays = {MATRIX: values, **(beside or {})}
    taken = {*arrays, *map(_element_axis, arrays), "row"}
    on_rows = {} if rows is None else _variables(_freed(rows, taken, "row_"))
    labels = [f"x{n}" for n in range(values.shape[1])] if columns is None else columns.iloc[:, 0]
    coords: dict[str, Any] = {"column": unique_names(labels)}
    if columns is not None:
        for name, notes in _freed(columns.iloc[:, 1:], {*taken, *on_rows}, "column_").items():
            coords[str(name)] = ("column", plain_notes(notes))
    dataset = lazy_catalogue(on_rows | arrays).assign_coords(coords)
    return dataset.assign_attrs(features={"features": [MATRIX]})


def table_catalogue(arrays: Mapping[str, Any], source: object, options: ReadOptions) -> xr.Dataset:
    """Make a catalogue with a column for each array. A single 2-D array of numbers is a matrix."""
    if not arrays or not any(array.shape[0] for array in arrays.values()):
        raise ArmillaryError(f"{source} holds no rows of numbers or text.")
    first, *others = arrays.values()
    if not others and first.ndim == 2 and first.dtype.kind in "biuf":
        return matrix_catalogue(first)
    if options.transpose:
        raise ArmillaryError(
            f"Only one matrix can be transposed. Choose it in {source} with --table: "
            f"{preview(arrays)}."
        )
    # The wavelengths beside a table of spectra describe its columns, not its rows.
    tables = [array.shape for array in arrays.values() if array.ndim > 1]
    axes = {shape[1:] for shape in tables} - {shape[:1] for shape in tables}
    columns = {name: array for name, array in arrays.items() if array.shape not in axes}
    lengths = {array.shape[0]: name for name, array in reversed(columns.items())}
    if len(lengths) > 1:
        raise ArmillaryError(
            f"The arrays of {source} differ in length: "
            f"{preview((f'{name} has {n:,} rows' for n, name in lengths.items()), 4)}. "
            "Choose one with --table."
        )
    if labels := [name for name in arrays if name not in columns]:
        warnings.warn(
            f"{source}: left out {preview(labels)}, with a value for each column of a matrix "
            "and not for each row.",
            stacklevel=2,
        )
    return lazy_catalogue(columns)


def lazy_catalogue(arrays: Mapping[str, Any]) -> xr.Dataset:
    """Give arrays the same blocks. Each is a `FileArray`, a variable, or NumPy, Dask or sparse."""
    n_rows = next(iter(arrays.values())).shape[0]
    chunks = even_chunks(n_rows, block_rows(arrays.values()))
    variables = {}
    for name, array in arrays.items():
        dims = ("row", _element_axis(name), *(f"{name}_axis{n}" for n in range(2, array.ndim)))
        variables[name] = _lazy(array, chunks, dims[: array.ndim])
    return xr.Dataset(variables)


@contextmanager
def loading(source: object, kind: str) -> Iterator[None]:
    """Report any error of a library that reads a binary format as a damaged or pickled file."""
    try:
        yield
    except (ArmillaryError, MemoryError):
        raise
    except Exception as error:
        is_pickle = re.search("(?i)python objects|object arrays", str(error))
        raise ArmillaryError(
            f"{source} holds Python objects, and loading those could run code. Save it with "
            "types of numbers and text."
            if is_pickle
            else f"{source} is cut short, damaged or not a {kind} file ({str(error).rstrip('.')})."
        ) from error


def native(values: NDArray[Any]) -> NDArray[Any]:
    """Convert numbers to this machine's byte order, and text to Python strings."""
    if values.dtype.kind in "SUT":
        return values.astype("T").astype(object)
    return np.ascontiguousarray(values, values.dtype.newbyteorder("="))


def native_type(dtype: np.dtype[Any], what: str) -> np.dtype[Any]:
    """Return the type that `native` gives. `what` names the array if it must be refused."""
    if dtype.kind not in "biufMmSUT":
        held = "complex numbers" if dtype.kind == "c" else "nested or variable-length values"
        raise ArmillaryError(f"{what} holds {held}, which a catalogue cannot.")
    return native(np.empty(0, dtype)).dtype


def unique_names(names: Iterable[Any]) -> pd.Index:
    """Add -1, -2 and so on to repeated names, as scanpy does, so that each can be a feature."""
    texts = ["" if pd.isna(name) else str(name) for name in names]
    taken, repeats = set(texts), dict.fromkeys(texts, -1)
    for position, text in enumerate(texts):
        repeats[text] += 1
        if repeats[text]:
            while f"{text}-{repeats[text]}" in taken:
                repeats[text] += 1
            texts[position] = f"{text}-{repeats[text]}"
            taken.add(texts[position])
    return pd.Index(texts, dtype=object)


def _element_axis(name: str) -> str:
    return "column" if name == MATRIX else f"{name}_element"


def _lazy(array: Any, chunks: tuple[int, ...], dims: tuple[str, ...]) -> xr.Variable:
    blocks = (chunks, *((size,) for size in array.shape[1:]))
    if isinstance(array, xr.Variable):
        return array.copy(data=_lazy(array.data, chunks, dims).data)
    if isinstance(array, FileArray):
        like = np.empty((0, *array.shape[1:]), array.dtype)
        column = lazy_column(array.read, chunks, like, uuid4().hex)
        return sparse.of_blocks(column, dims) if array.is_sparse else xr.Variable(dims, column)
    if issparse(array):
        return sparse.in_memory(array, chunks, dims)
    if isinstance(array, da.Array):
        whole = array.rechunk(blocks)
        if issparse(whole._meta):
            return sparse.of_blocks(whole.map_blocks(csr_array, meta=whole._meta), dims)
        return xr.Variable(dims, whole)
    return xr.Variable(dims, da.from_array(np.asarray(array), blocks, name=False))


def _variables(frame: pd.DataFrame) -> dict[str, xr.Variable]:
    columns = loaded_dataset(from_pandas(frame, "the annotations"))
    return {str(name): variable for name, variable in columns.variables.items()}


def _freed(frame: pd.DataFrame, taken: Container[str], prefix: str) -> pd.DataFrame:
    """Add a prefix to the columns whose names are taken."""
    names = [f"{prefix}{name}" if str(name) in taken else name for name in frame.columns]
    return frame.set_axis(unique_names(names), axis=1)


def plain_notes(notes: pd.Series) -> NDArray[Any]:
    """Convert annotations of columns, which have no masks: a missing value is NaN or empty text."""
    if pd.api.types.is_numeric_dtype(notes):
        return notes.to_numpy(float, na_value=np.nan) if notes.hasnans else np.array(notes.tolist())
    return notes.astype("string").to_numpy(object, na_value="")


class _Piece(NamedTuple):
    """CSR arrays on disk, of the rows from `start` to `stop`."""

    stem: Path
    start: int
    stop: int
    types: list[np.dtype[Any]]  # of the parts. Python 3.11.7 cannot parse .npy headers in threads


def spill_sparse(pieces: Iterator[coo_array], shape: tuple[int, int]) -> FileArray | csr_array:
    """Sum sparse pieces into a matrix that can be read by rows. Several go to a temporary disk."""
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


def spill_dense(pieces: Iterator[NDArray[Any]], transpose: bool) -> FileArray | NDArray[Any]:
    """Stack dense pieces into a matrix that can be read by rows. Several go to a temporary disk."""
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
