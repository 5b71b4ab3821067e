"""MATLAB files of any version, including the results of Tenenbaum's Isomap code."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import h5py
import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy.io.matlab import loadmat, matfile_version
from scipy.sparse import issparse

from armillary.errors import ArmillaryError, preview
from armillary.io.options import ReadOptions, selected
from armillary.io.readers.arrays import FileArray, loading, native, table_catalogue
from armillary.io.readers.hdf5 import compressed_rows, rows_in
from armillary.io.readers.objects import leave_out
from armillary.store.files import SourceFile

HDF5_VERSION = 2  # what MATLAB calls 7.3


def read(source: SourceFile, options: ReadOptions) -> xr.Dataset:
    """Read each array, or each field of a struct, as a column. Scalars are skipped."""
    with loading(source, "MATLAB"):
        if matfile_version(str(source.local), appendmat=False)[0] == HDF5_VERSION:
            with h5py.File(source.local) as file:
                if (result := _isomap(file, source, options)) is not None:
                    return result
                arrays = _variables(file, source, options)
        else:
            stored = loadmat(source.local, appendmat=False, spmatrix=False)
            if (result := _isomap(stored, source, options)) is not None:
                return result
            arrays = _variables(stored, source, options)
    leave_out([name for name, array in arrays.items() if array is None], source)
    kept = {n: a for n, a in arrays.items() if a is not None and np.prod(a.shape) > 1}
    return table_catalogue(kept, source, options)


def _isomap(
    stored: Mapping[str, Any], source: SourceFile, options: ReadOptions
) -> xr.Dataset | None:
    """The first result of Isomap, unless --table names another variable."""
    for name, item in stored.items():
        fields = _fields(item)
        if fields and {"coords", "index"} <= set(fields) and options.table in (None, name):
            coords, others = fields["coords"], (fields["index"], stored.get("R", ()))
            if isinstance(coords, h5py.Dataset):
                cells = [coords.file[reference] for reference in coords[:].flat]
                coords = [np.empty(0) if "MATLAB_empty" in c.attrs else c[:].T for c in cells]
            else:
                coords = list(coords.flat) if coords.dtype == object else [coords]
            index, variances = map(np.asarray, others)
            return _isomap_result(coords, index, variances, source)
    return None


def _variables(
    stored: Mapping[str, Any], source: SourceFile, options: ReadOptions
) -> dict[str, Any]:
    """The arrays by name. One that cannot be a column is None."""
    own = {name: item for name, item in stored.items() if name[0] not in "_#"}
    arrays = {}
    for name, item in selected(own, options.table, source).items():
        for key, part in (_fields(item) or {name: item}).items():
            convert = _from_hdf5 if isinstance(part, h5py.HLObject) else _from_scipy
            arrays[f"{name}_{key}" if key in arrays or (key in own and key != name) else key] = (
                convert(part, options.transpose)
            )
    return arrays


def _fields(item: Any) -> Mapping[str, Any] | None:
    """The members of a struct."""
    if isinstance(item, h5py.Group):
        return item if item.attrs.get("MATLAB_class") == b"struct" else None
    is_struct = isinstance(item, np.ndarray) and item.dtype.names and item.size == 1
    return {name: item[name].item() for name in item.dtype.names} if is_struct else None


def _from_scipy(array: Any, transpose: bool) -> Any:
    if not isinstance(array, np.ndarray):
        return (array.T if transpose else array) if issparse(array) else None
    if array.dtype.kind == "U":  # the rows of a char matrix are padded
        return native(np.strings.rstrip(array.ravel()))
    if array.dtype == object and all(np.asarray(cell).dtype.kind == "U" for cell in array.flat):
        array = np.array(["".join(cell) for cell in array.flat]).reshape(array.shape)
    if array.dtype.kind not in "biufU":
        return None
    return native(array.ravel() if _is_vector(array.shape) else array.T if transpose else array)


def _from_hdf5(item: h5py.Group | h5py.Dataset, transpose: bool) -> Any:
    """Convert a variable of a version 7.3 file, in which each array is stored transposed."""
    kind = item.attrs.get("MATLAB_class", b"").decode()
    if isinstance(item, h5py.Group):
        if "MATLAB_sparse" not in item.attrs or "data" not in item:
            return None
        shape = len(item["jc"]) - 1, int(item.attrs["MATLAB_sparse"])
        return compressed_rows(item, shape, not transpose, ("data", "ir", "jc"))
    if kind == "char":
        return np.array([_text(row).rstrip() for row in item[:].T], object)
    if kind == "cell":
        cells = [item.file[reference] for reference in item[:].flat]
        is_text = _is_vector(item.shape) and all(c.attrs["MATLAB_class"] == b"char" for c in cells)
        texts = ("" if "MATLAB_empty" in cell.attrs else _text(cell[:]) for cell in cells)
        return np.array(list(texts), object) if is_text else None
    if item.dtype.kind not in "iuf" or {"MATLAB_empty", "MATLAB_object_decode"} & set(item.attrs):
        return None
    if not _is_vector(item.shape):
        return rows_in(item, not transpose)
    rows = rows_in(item, item.shape[0] == 1)
    return replace(rows, read=partial(_flat, rows), shape=rows.shape[:1])


def _is_vector(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and 1 in shape


def _flat(rows: FileArray, start: int, stop: int) -> NDArray[Any]:
    return rows.read(start, stop).ravel()


def _text(units: NDArray[Any]) -> str:
    return units.astype("<u2").tobytes().decode("utf-16-le")


def _isomap_result(
    cells: list[NDArray[Any]], index: Any, variances: Any, source: object
) -> xr.Dataset:
    """Make a catalogue of the embedded rows. `cells` has a (dimension, row) matrix for each run."""
    numbers = np.ravel(index)
    # A dimension that exceeds the number of rows leaves its cell empty.
    runs = {at: cell for at, cell in enumerate(cells) if cell.size}
    if not runs or any(cell.shape[1:] != numbers.shape for cell in runs.values()):
        shapes = preview(" × ".join(map(str, cell.shape)) for cell in cells)
        raise ArmillaryError(
            f"In {source}, index lists {len(numbers):,} rows, so each of coords should be "
            f"d × {len(numbers):,}. They are {shapes or 'absent'}."
        )
    if not (np.all((numbers >= 1) & (numbers % 1 == 0)) and len({*numbers}) == len(numbers)):
        raise ArmillaryError(f"In {source}, index should hold distinct row numbers, from 1.")
    # Eigenvectors of negative eigenvalues give imaginary axes, which hold no distance.
    by_size = {len(cell): np.real(cell).T.astype(np.float64) for cell in runs.values()}
    shown = min((size for size in by_size if size > 1), default=1)
    columns = {f"isomap_{at}": ("row", axis) for at, axis in enumerate(by_size[max(by_size)].T, 1)}
    dataset = xr.Dataset({"index": ("row", numbers.astype(np.int64)), **columns})
    dataset["coordinates"] = ("row", "axis"), by_size[shown][:, :3]
    known = np.real(np.ravel(variances)) if np.size(variances) == len(cells) else None
    lines = [
        {"dimensions": len(cell), "residual_variance": float(known[at])}
        for at, cell in runs.items()
        if known is not None and np.isfinite(known[at])
    ]
    return dataset.assign_attrs(isomap=lines, results=["coordinates"])
