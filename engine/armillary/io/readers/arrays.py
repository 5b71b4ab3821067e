"""Named arrays as a catalogue: a column each, or one matrix with its annotations."""

import re
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar
from uuid import uuid4

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy.sparse import csr_array, issparse

from armillary.errors import ArmillaryError, preview
from armillary.io.fill import in_memory
from armillary.io.readers.objects import from_pandas
from armillary.io.readers.source import ReadOptions
from armillary.parallel.lazy import even_chunks, lazy_column
from armillary.store import sparse
from armillary.store.columns import block_rows

MATRIX = "X"
T = TypeVar("T")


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
    """A matrix whose columns are the default features.

    The first column of each frame of annotations holds the ids. `beside` has more arrays on `row`.
    """
    arrays = {MATRIX: values, **(beside or {})}
    taken = {*arrays, *map(_element_axis, arrays), "row"}
    on_rows = {} if rows is None else _variables(_freed(rows, taken, "row_"))
    labels = [f"x{n}" for n in range(values.shape[1])] if columns is None else columns.iloc[:, 0]
    coords: dict[str, Any] = {"column": unique_names(labels)}
    if columns is not None:
        for name, notes in _freed(columns.iloc[:, 1:], {*taken, *on_rows}, "column_").items():
            coords[str(name)] = ("column", _plain_notes(notes))
    dataset = lazy_catalogue(on_rows | arrays).assign_coords(coords)
    return dataset.assign_attrs(features={"features": [MATRIX]})


def table_catalogue(arrays: Mapping[str, Any], source: object, options: ReadOptions) -> xr.Dataset:
    """A column for each array. A lone array of numbers with two axes is a matrix."""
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
    """Arrays of one length, in the same blocks: `FileArray`, NumPy, Dask, sparse, or variables."""
    n_rows = next(iter(arrays.values())).shape[0]
    chunks = even_chunks(n_rows, block_rows(arrays.values()))
    variables = {}
    for name, array in arrays.items():
        dims = ("row", _element_axis(name), *(f"{name}_axis{n}" for n in range(2, array.ndim)))
        variables[name] = _lazy(array, chunks, dims[: array.ndim])
    return xr.Dataset(variables)


def chosen(candidates: Mapping[str, T], wanted: object, source: object, kind: str) -> T:
    """The candidate that --table names, or the only one."""
    if wanted is None and len(candidates) == 1:
        return next(iter(candidates.values()))
    if str(wanted) in candidates:
        return candidates[str(wanted)]
    if not candidates:
        raise ArmillaryError(f"{source} holds no {kind}.")
    trouble = f"more than one {kind}" if wanted is None else f"no {kind} named {wanted}"
    raise ArmillaryError(f"{source} has {trouble}. Choose with --table: {preview(candidates, 30)}.")


def selected(arrays: Mapping[str, T], wanted: object, source: object) -> Mapping[str, T]:
    """The array that --table names, or all of them."""
    return arrays if wanted is None else {str(wanted): chosen(arrays, wanted, source, "array")}


@contextmanager
def loading(source: object, kind: str) -> Iterator[None]:
    """Say what the errors of a library that reads a binary format mean."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError | ArmillaryError):
            raise
        is_pickle = re.search("(?i)python objects|object arrays", str(error))
        raise ArmillaryError(
            f"{source} holds Python objects, and loading those could run code. Save it with "
            "types of numbers and text."
            if is_pickle
            else f"{source} is cut short, damaged or no {kind} file ({str(error).rstrip('.')})."
        ) from error


def native(values: NDArray[Any]) -> NDArray[Any]:
    """Numbers in this machine's byte order, and text as Python strings."""
    if values.dtype.kind in "SUT":
        return values.astype("T").astype(object)
    return np.ascontiguousarray(values, values.dtype.newbyteorder("="))


def native_type(dtype: np.dtype[Any], what: str) -> np.dtype[Any]:
    """The type that `native` gives. `what` names the array, in case it cannot be a column."""
    if dtype.kind not in "biufMmSUT":
        held = "complex numbers" if dtype.kind == "c" else "nested or variable-length values"
        raise ArmillaryError(f"{what} holds {held}, which a catalogue cannot.")
    return native(np.empty(0, dtype)).dtype


def unique_names(names: Iterable[Any]) -> pd.Index:
    """Repeats get -1, -2 and so on, as in scanpy, so that each can be a feature."""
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
        if array.is_sparse:
            return sparse.on_demand(array.read, chunks, like, dims, uuid4().hex)
        return xr.Variable(dims, lazy_column(array.read, chunks, like, uuid4().hex))
    if issparse(array):
        return sparse.in_memory(array, chunks, dims)
    if isinstance(array, da.Array):
        whole = array.rechunk(blocks)
        if issparse(whole._meta):
            return sparse.of_blocks(whole.map_blocks(csr_array, meta=whole._meta), dims)
        return xr.Variable(dims, whole)
    return xr.Variable(dims, da.from_array(np.asarray(array), blocks, name=False))


def _variables(frame: pd.DataFrame) -> dict[str, xr.Variable]:
    columns = in_memory(from_pandas(frame, "the annotations"))
    return {str(name): variable for name, variable in columns.variables.items()}


def _freed(frame: pd.DataFrame, taken: Container[str], prefix: str) -> pd.DataFrame:
    names = [f"{prefix}{name}" if str(name) in taken else name for name in frame.columns]
    return frame.set_axis(unique_names(names), axis=1)


def _plain_notes(notes: pd.Series) -> NDArray[Any]:
    """Annotations of columns have no masks: a gap is NaN or empty text."""
    if pd.api.types.is_numeric_dtype(notes):
        return notes.to_numpy(float, na_value=np.nan) if notes.hasnans else np.array(notes.tolist())
    return notes.astype("string").to_numpy(object, na_value="")
