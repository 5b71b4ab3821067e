"""Turns whatever users pass as `X` into one kind of table, without copying or reading it."""

import os
import sys
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np
from array_api_compat import is_cupy_array
from sklearn.utils import check_array

from armillary.errors import ArmillaryError, preview
from armillary.features.schema import UNNAMED, Schema, Variable, labels_of
from armillary.parallel.gpu import is_on_device

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


@dataclass(frozen=True)
class Input:
    """Named columns of equal length, with any arrays that were given beside them."""

    schema: Schema
    n_rows: int
    lazy: bool = False
    catalogue: "xr.Dataset | None" = None
    is_frame: bool = False
    beside: dict[str, Any] = field(default_factory=dict)  # sample_weight, errors, limits
    index: dict[str, Variable] = field(default_factory=dict)  # a frame's, unless it is 0, 1, 2...
    row_labels: Any = None  # the pandas or Dask index that it came with, which others must share
    fallback_record: dict[str, Any] | None = None  # used if the table records no feature options
    withheld: Collection[str] = ()  # label columns, which are not features by default

    @property
    def name(self) -> str:
        return self.schema.name

    @property
    def is_array(self) -> bool:
        """Whether its columns are identified by position, under the names x0, x1 and so on."""
        return self.schema.is_positional

    @property
    def plain_array(self) -> Any:
        """The NumPy array, if the table is nothing more than one, and otherwise None."""
        whole = self.schema.variables.get(UNNAMED) if self.is_array else None
        if whole is None or whole.nulls is not None or whole.unit or self.beside or self.recorded:
            return None
        return whole.data if type(whole.data) is np.ndarray else None

    @property
    def is_catalogue(self) -> bool:
        return self.catalogue is not None

    @property
    def paths(self) -> tuple[str, ...]:
        """The files, globs and stores that it was opened from."""
        from armillary.store.links import source_paths

        return () if self.catalogue is None else tuple(source_paths(self.catalogue))

    @property
    def is_on_gpu(self) -> bool:
        arrays = (variable.data for variable in self.schema.variables.values())
        return any(is_cupy_array(getattr(array, "_meta", array)) for array in arrays)

    @property
    def recorded(self) -> dict[str, Any] | None:
        """The feature options that are recorded in the catalogue."""
        own = None if self.catalogue is None else self.catalogue.attrs.get("features")
        return own or self.fallback_record

    @property
    def default_columns(self) -> list[str]:
        """All columns of an array or a frame, and none of a catalogue, which also holds ids."""
        columns = self.schema.addresses if self.is_array or self.is_frame else ()
        return [name for name in columns if name not in self.withheld]

    @cached_property
    def dataset(self) -> "xr.Dataset":
        """The table as a Dataset with the dimension `row`."""
        import xarray as xr

        from armillary.parallel.lazy import even_chunks
        from armillary.store.columns import block_rows, mask_name
        from armillary.store.sparse import in_memory

        if self.catalogue is not None:
            return self.catalogue
        columns: dict[str, Any] = {}
        coords = {}
        variables = self.schema.variables
        if self.is_frame and UNNAMED in variables:
            whole = variables[UNNAMED]
            variables = {
                name: Variable(whole.data[:, i]) for i, name in enumerate(whole.labels or ())
            }
        for name, (data, nulls, _, labels, *_) in (self.index | dict(variables)).items():
            name, dims = name or "X", ("row", "column")[: data.ndim]
            if hasattr(data, "toarray"):
                column = in_memory(data, even_chunks(self.n_rows, block_rows([data])), dims)
            else:
                column = xr.Variable(dims, data)
            columns[name] = column
            if labels:
                coords["column"] = list(labels)
            if nulls is not None:
                columns[mask_name(name)] = dims, nulls
                column.attrs["mask"] = mask_name(name)
        return xr.Dataset(columns, coords)


def accept(X: Any, *, sample_weight: Any = None, errors: Any = None, limits: Any = None) -> Input:
    """Take an array, a frame, a catalogue or a path to one.

    `errors` and `limits` (+1 where the truth lies above the value, −1 below) are arrays with a
    column for each column that the features use.
    """
    table = _table(X)
    given = {"sample_weight": sample_weight, "errors": errors, "limits": limits}
    beside = {
        name: _beside(array, name, table) for name, array in given.items() if array is not None
    }
    if not beside:
        return table
    lazy = table.lazy or any(isinstance(array, da.Array) for array in beside.values())
    return replace(table, beside=table.beside | beside, lazy=lazy)


def check_paired(X: Any, given: Any, name: str) -> None:
    """Refuse weights, labels, errors or the like whose index contradicts the rows of `X`."""
    is_lazy = _is(given, "dask.dataframe", "DataFrame") or _is(given, "dask.dataframe", "Series")
    if (index := given.index if is_lazy else index_of(given)) is None:
        return
    from armillary.io.pairing import check_index, check_lazy_index

    table = _table(X)
    if is_lazy or _is(table.row_labels, "dask.dataframe", "Index"):
        if table.row_labels is not None:
            check_lazy_index(table.row_labels, index, name, table.name)
    elif (own := table.catalogue if table.row_labels is None else table.row_labels) is not None:
        check_index(own, index, name, table.name)


def index_of(given: Any) -> "pd.Index | None":
    """Return the row labels of a frame, a Series or a DataArray."""
    if _is(given, "xarray", "DataArray") and given.ndim:
        return given.indexes.get("row" if "row" in given.dims else given.dims[0])
    return given.index if _is_pandas(given) else None


def _is_pandas(given: Any) -> bool:
    return _is(given, "pandas", "DataFrame") or _is(given, "pandas", "Series")


def _table(X: Any) -> Input:
    if isinstance(X, Input):
        return X
    if _is(X, "pandas", "DataFrame"):
        return replace(_frame(X), index=_index(X), row_labels=X.index)
    if _is(X, "xarray", "DataArray"):
        return replace(_labelled(X), row_labels=index_of(X))
    if _is(X, "dask.dataframe", "DataFrame"):
        if any(isinstance(name, str) for name in X.columns):
            return replace(_catalogue(X, "the frame"), is_frame=True, row_labels=X.index)
        return replace(_array(X.to_dask_array(lengths=True)), row_labels=X.index)
    if isinstance(X, str | os.PathLike) or _is(X, "xarray", "Dataset"):
        return _catalogue(X)
    if _is(X, "astropy.table", "Table") or _is(X, "anndata", "AnnData"):
        return replace(_catalogue(X), lazy=False)
    if _is(X, "pyarrow", "Table") or getattr(getattr(X, "dtype", None), "names", None):
        return replace(_catalogue(X), lazy=False)
    return _array(X)


def _is(X: Any, module: str, kind: str) -> bool:
    """Test `isinstance` without importing a library that the user has not imported."""
    return isinstance(X, getattr(sys.modules.get(module), kind, ()))


def _catalogue(source: Any, name: str | None = None) -> Input:
    from armillary.io import opener
    from armillary.io.projections import require_catalogue
    from armillary.store import sparse

    dataset = opener.open(source)
    if "row" not in dataset.dims:
        require_catalogue(dataset)
        first = {array.dims[0] for array in dataset.data_vars.values() if array.dims}
        if len(first) != 1 or dataset.attrs.get("kind") == "model":
            raise ArmillaryError(
                f"{dataset.encoding.get('source', 'The Dataset')} is no catalogue: it has no "
                f"dimension `row`, only {preview(dataset.dims) or 'scalars'}."
            )
        dataset = dataset.rename_dims({first.pop(): "row"})
    if any("row" in variable.dims[1:] for variable in dataset.variables.values()):
        dataset = dataset.transpose("row", ...)
    schema = Schema.of(dataset)
    variables = dict(schema.variables)
    for key, variable in schema.variables.items():
        if "csr" in dataset.variables[key].encoding:  # only the chosen columns need be made dense
            variables[key] = variable._replace(data=sparse.csr_blocks(dataset.variables[key]))
    lazy = any(isinstance(variable.data, da.Array) for variable in variables.values())
    return Input(Schema(name or schema.name, variables), dataset.sizes["row"], lazy, dataset)


def _array(X: Any, labels: list[str] | None = None, name: str = "X", unit: str = "") -> Input:
    nulls = np.ma.getmaskarray(X) if np.ma.is_masked(X) else None
    if isinstance(X, da.Array) or is_on_device(X):
        if X.ndim != 2 or X.shape[1] == 0:
            raise ArmillaryError(f"Expected a 2D array of rows by features, got shape {X.shape}.")
        X = _sized(X)
    elif not (type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "fiub"):
        X = check_array(X, accept_sparse="csr", ensure_all_finite=False, input_name="X")
    _require_distinct(labels or [], name)
    names = labels or _positions(X.shape[1])
    schema = Schema(name, {UNNAMED: Variable(X, nulls, unit, names)}, not labels)
    return Input(schema, X.shape[0], isinstance(X, da.Array), is_frame=bool(labels))


@lru_cache(maxsize=8)
def _positions(width: int) -> tuple[str, ...]:
    return tuple(f"x{index}" for index in range(width))


def _labelled(X: "xr.DataArray") -> Input:
    X = X.transpose("row", ...) if "row" in X.dims else X
    labels = labels_of(X.indexes.get(X.dims[1])) if X.ndim == 2 else None
    return _array(X.data, labels, unit=str(X.attrs.get("units") or ""))


def _frame(frame: "pd.DataFrame") -> Input:
    named = any(isinstance(name, str) for name in frame.columns)
    names = [str(name) if named else f"x{index}" for index, name in enumerate(frame.columns)]
    types = set(frame.dtypes)
    if frame.empty or (len(types) == 1 and types <= {np.dtype("f4"), np.dtype("f8")}):
        return _array(frame.to_numpy(), names if named else None, "the frame")
    _require_distinct(names, "the frame")
    variables = dict(zip(names, (_column(series) for _, series in frame.items()), strict=True))
    return Input(Schema("the frame", variables, not named), len(frame), is_frame=named)


def _index(frame: "pd.DataFrame") -> dict[str, Variable]:
    index = frame.index
    if _is(index, "pandas", "RangeIndex") and (index.start, index.step) == (0, 1):
        return {}
    levels = (index.get_level_values(level) for level in range(index.nlevels))
    names = (f"index_{i}" if index.nlevels > 1 else "index" for i in range(index.nlevels))
    pairs = zip(levels, names, strict=True)
    return {str(level.name or name): _column(level.to_series()) for level, name in pairs}


def _column(series: "pd.Series") -> Variable:
    import pandas as pd

    series = series.infer_objects() if series.dtype == object else series
    if isinstance(series.dtype, np.dtype) and series.dtype != object:
        return Variable(series.to_numpy())
    if series.dtype.kind == "M":  # with a time zone, which gives way to UTC
        return Variable(series.to_numpy("datetime64[us]"))
    nulls, held = series.isna().to_numpy(), pd.api.types.infer_dtype(series)
    numeric = "boolean", "decimal", "floating", "integer", "mixed-integer-float"
    if series.dtype.kind in "fiub" or held in numeric:
        plain = getattr(series.dtype, "numpy_dtype", np.dtype(np.float64))
        return Variable(series.to_numpy(plain, na_value=plain.type(0)), nulls)
    texts = series if held == "string" else series.astype(str)
    return Variable(np.where(nulls, "", texts.to_numpy(object)), nulls)


def _require_distinct(names: list[str], table: str) -> None:
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise ArmillaryError(f"Several columns of {table} are named {preview(repeated)}.")


def _beside(given: Any, name: str, table: Input) -> Any:
    n_rows, columns = table.n_rows, table.schema.addresses
    if name == "errors" and isinstance(given, str | dict):
        raise ArmillaryError(
            "Here `errors` takes an array. Rules such as 'mag_*=magerr_*' go to the estimator."
        )
    if name != "sample_weight" and np.isscalar(given):
        given = np.full(len(columns), given)
    ndim = 1 if name == "sample_weight" else 2
    if getattr(given, "ndim", None) == ndim:
        check_paired(table, given, name)
    if ndim == 2:
        given = _in_order_of(list(columns), given)
    if _is(given, "xarray", "DataArray"):
        given = given.data
    elif hasattr(given, "to_dask_array"):
        given = given.to_dask_array(lengths=True)
    if isinstance(given, da.Array) or is_on_device(given):
        array = _sized(given)
    else:
        masked = np.ma.is_masked(given)
        array = np.ma.filled(given.astype(np.float64), np.nan) if masked else np.asarray(given)
        array = array if array.dtype.kind in "fiub" else array.astype(np.float64)
        if name == "limits" and (odd := ~np.isin(array, (-1, 0, 1)) & (array == array)).any():
            raise ArmillaryError(
                f"limits holds {array[odd][0]}. It takes only sides: +1, -1, or 0 for a "
                "measurement. The values of the limits belong in X."
            )
    if array.ndim == ndim - 1:  # the same for every row
        array = np.broadcast_to(array, (n_rows, *array.shape))
    if array.ndim != ndim or array.shape[0] != n_rows:
        expected = f"({n_rows},)" if ndim == 1 else f"({n_rows}, n_features)"
        raise ArmillaryError(f"{name}.shape == {array.shape}, expected {expected}.")
    return array


def _in_order_of(columns: list[str], given: Any) -> Any:
    """Reorder errors or limits by name, if they are labelled with the table's column names."""
    if _is(given, "xarray", "DataArray") and given.ndim:
        given = given.transpose("row", ...) if "row" in given.dims else given
        across = given.dims[-1]
        if across in given.indexes and {*columns} >= {*given.indexes[across]}:
            return given.reindex({across: columns}, fill_value=0)
    elif _is_pandas(given) and {*columns} >= {*given.axes[-1]}:
        return given.reindex(columns, axis=given.ndim - 1, fill_value=0)
    return given


def _sized(array: Any) -> Any:
    """Compute the block lengths of a Dask array if they are unknown, which costs one pass."""
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array
