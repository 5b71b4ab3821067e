"""Tables that are already in Python: Arrow, pandas, Dask, astropy, xarray and NumPy."""

import json
import warnings
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr
from scipy.sparse import issparse

from armillary.errors import ArmillaryError, preview
from armillary.io.arrow import (
    decimal_type,
    from_numpy,
    has_nulls,
    is_list,
    is_long_decimal,
    plain_type,
    without_records,
)
from armillary.io.readers.source import ReadOptions, blaming
from armillary.io.table import TEXT, Field, Held, Piece, SourceTable, batch_rows, by_name, described
from armillary.store.columns import source_name, visible

HELD_ROWS = 2**20
MAX_DATASET_PIECES = 64


def read(given: Any, options: ReadOptions) -> SourceTable | xr.Dataset:
    name = f"the {type(given).__name__}"
    with blaming(name):
        if isinstance(given, xr.Dataset):
            return given
        if hasattr(given, "obsm"):
            from armillary.io.readers.anndata import from_anndata

            cells = from_anndata(given, options)
            cells.encoding["source"] = name
            return cells
        if hasattr(given, "colnames"):
            return from_astropy(given, name)
        if hasattr(given, "npartitions") and hasattr(given, "columns"):
            return _from_dask(given, name)
        if isinstance(given, pd.DataFrame):
            return from_pandas(given, name)
        if isinstance(given, pa.Table | pa.RecordBatch):
            return from_arrow(pa.table(given), name)
        if isinstance(given, Mapping):
            return _from_arrays(given, name)
        if isinstance(given, np.ndarray) and given.dtype.names:
            return _from_arrays({column: given[column] for column in given.dtype.names}, name)
        if (isinstance(given, np.ndarray | da.Array) or issparse(given)) and given.ndim == 2:
            from armillary.io.readers.arrays import matrix_catalogue

            if np.isnan(given.shape).any():
                given = given.copy().compute_chunk_sizes()
            return matrix_catalogue(given.T if options.transpose else given)
    raise ArmillaryError(
        f"This {type(given).__name__} is no table. Pass a path, a DataFrame, an astropy or Arrow "
        "table, an AnnData, an xarray Dataset, a 2-D array or a dict of columns."
    )


def fields_of(schema: pa.Schema, first_row: Callable[[str], Any], origin: object) -> list[Field]:
    """The columns that a catalogue can hold. `first_row(name)` gives some of a column's rows."""
    fields, nested = [], []
    for column in schema:
        element, shape = column.type, list[int]()
        rows = first_row(column.name) if is_list(element) else None
        while rows is not None and is_list(element):
            if pa.types.is_fixed_size_list(element):
                sizes = [element.list_size]
            else:
                sizes = pc.list_value_length(rows).drop_null().unique().to_pylist()
            if len(sizes) != 1 or not sizes[0]:
                break
            shape, element, rows = [*shape, *sizes], element.value_type, pc.list_flatten(rows)
        if (kept := plain_type(element)) is None:
            nested.append(column.name)
            continue
        notes = {key.decode(): note.decode() for key, note in (column.metadata or {}).items()}
        attrs = described(notes.get("units") or notes.get("unit"), notes.get("description"))
        shape = json.loads(notes["shape"]) if "shape" in notes and len(shape) == 1 else shape
        fields.append(Field(column.name, kept, tuple(shape), True, attrs))
    leave_out(nested, origin)
    return fields


def leave_out(names: Sequence[str], origin: object) -> None:
    if names:
        warnings.warn(
            f"{origin}: left out {preview(names)}. A catalogue holds no complex numbers, lists "
            "of varying length or lists of records.",
            stacklevel=2,
        )


def from_arrow(values: pa.Table, name: str) -> SourceTable:
    values = without_records(values)
    for number, column in enumerate(values.schema):
        if is_long_decimal(column.type):
            exact = decimal_type(*pc.min_max(values[number]).as_py().values())
            values = values.set_column(number, column.with_type(exact), values[number].cast(exact))
    fields = by_name(fields_of(values.schema, values.column, name), name)
    for key, field in fields.items():
        fields[key] = field._replace(nullable=has_nulls(values[key]))
    spans = (values.slice(start, HELD_ROWS) for start in range(0, len(values), HELD_ROWS))
    return SourceTable(
        name, fields, [Held(name, frozenset(fields), len(span), span) for span in spans]
    )


def from_pandas(frame: pd.DataFrame, name: str) -> SourceTable:
    return from_arrow(_frame_to_arrow(frame), name)


def from_astropy(table: Any, name: str) -> SourceTable:
    from astropy.table import Table as PlainTable
    from astropy.table import represent_mixins_as_columns

    table = PlainTable(table, copy=False)
    for column in table.colnames:
        if hasattr(table[column], "datetime64"):  # a Time would fall into two columns of days
            table.replace_column(column, table[column].datetime64, copy=False)
    table = represent_mixins_as_columns(table)
    columns = {column: table[column] for column in table.colnames}
    attrs = {key: described(value.unit, value.description) for key, value in columns.items()}
    return _from_arrays(columns, name, attrs)


def row_name(taken: Container[Any]) -> str:
    """What to call a column named `row`, which is the name of a catalogue's dimension."""
    name = "row_"
    while name in taken:
        name += "_"
    return name


def from_dataset(dataset: xr.Dataset) -> SourceTable:
    name = source_name(dataset)
    if "row" not in dataset.dims:
        raise ArmillaryError(
            f"{name} has no dimension 'row'. Rename one of {preview(dataset.dims)} to that."
        )
    ids = dataset.variables.get("row")
    if ids is not None and not np.array_equal(ids, np.arange(len(ids))):
        dataset = dataset.assign_coords({row_name(dataset.variables): ids.to_base_variable()})
    dataset = dataset.transpose("row", ...).drop_vars("row", errors="ignore")
    fields, sparse = {}, {}
    for key in visible(dataset):
        variable = dataset.variables[key]
        is_text = not isinstance(variable.dtype, np.dtype) or variable.dtype.kind in "OSUT"
        given = TEXT if is_text else pa.from_numpy_dtype(variable.dtype.newbyteorder("="))
        attrs = {k: value for k, value in variable.attrs.items() if k not in ("mask", "empty")}
        dims = tuple(map(str, variable.dims[1:]))
        nullable = "mask" in variable.attrs
        fields[key] = Field(key, plain_type(given), variable.shape[1:], nullable, attrs, dims)
        if attrs.get("sparse"):
            sparse[key] = variable
    n_rows, size = dataset.sizes["row"], batch_rows(fields.values())
    size *= -(-n_rows // (size * MAX_DATASET_PIECES)) or 1
    spans = [dataset.isel(row=slice(start, start + size)) for start in range(0, n_rows, size)]
    pieces = [_Labelled(name, frozenset(fields), span.sizes["row"], span) for span in spans]
    labels = frozenset(map(str, dataset.coords)).intersection(fields)
    return SourceTable(name, fields, pieces, dataset.drop_dims("row"), labels, sparse)


@dataclass(frozen=True, eq=False)
class _Labelled(Piece):
    dataset: xr.Dataset

    def batches(self, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
        variables = self.dataset.variables
        columns = [variables[field.name] for field in fields]
        masks = [variables.get(column.attrs.get("mask")) for column in columns]
        size = batch_rows(fields)
        for first in range(start, self.dataset.sizes["row"], size):
            lazy = [v if v is None else v[first : first + size].data for v in (*columns, *masks)]
            read = dask.compute(*lazy, scheduler=dask.get)  # this is already within a task
            arrays = map(from_numpy, map(np.asarray, read[: len(fields)]), read[len(fields) :])
            yield pa.table(list(arrays), [field.name for field in fields])


def _from_arrays(
    columns: Mapping[Any, Any], name: str, attrs: Mapping[str, Mapping[str, str]] = {}
) -> SourceTable:
    arrays, fields, odd = [], [], []
    for key, column in columns.items():
        if (series := _as_series(column)) is not None:
            arrays.append(_series_to_arrow(series))
            fields.append(pa.field(str(key), arrays[-1].type))
            continue
        values, mask = np.asarray(column), np.ma.getmask(column)
        if values.dtype.kind in "cV" or 0 in values.shape[1:]:
            odd.append(key)
            continue
        arrays.append(from_numpy(values, mask if np.any(mask) else None))
        shape = {"shape": json.dumps(values.shape[1:])} if values.ndim > 2 else {}
        fields.append(pa.field(str(key), arrays[-1].type, metadata={**attrs.get(key, {}), **shape}))
    leave_out(odd, name)
    return from_arrow(pa.table(arrays, schema=pa.schema(fields)), name)


def _as_series(column: Any) -> pd.Series | None:
    """Columns of which NumPy would make floats, and so round long ids, to hold their gaps."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column.to_pandas(types_mapper=pd.ArrowDtype)
    if isinstance(column, list | tuple) and all(map(pd.api.types.is_scalar, column)):
        return pd.Series(column, dtype=object)
    is_extension = isinstance(getattr(column, "dtype", None), pd.api.extensions.ExtensionDtype)
    return pd.Series(column) if is_extension else None


def _from_dask(frame: Any, name: str) -> SourceTable:
    fields = from_pandas(frame._meta_nonempty, name).fields
    piece = dask.delayed(partial(_partition, name))
    return SourceTable(name, fields, [piece(partition) for partition in frame.to_delayed()])


def _partition(name: str, frame: pd.DataFrame) -> Piece:
    values = without_records(_frame_to_arrow(frame))
    return Held(name, frozenset(values.column_names), len(values), values)


def _frame_to_arrow(frame: pd.DataFrame) -> pa.Table:
    """An index becomes a column unless it only counts."""
    index = frame.index
    says_more = index.name is not None or not pd.api.types.is_integer_dtype(index)
    if says_more and index.name not in frame.columns:
        frame = frame.reset_index()
    arrays = [_series_to_arrow(series) for _, series in frame.items()]
    return pa.table(arrays, [str(column) for column in frame.columns])


def _series_to_arrow(series: pd.Series) -> pa.Array:
    """What only pandas can hold, such as intervals or numbers among words, becomes text."""
    with suppress(pa.ArrowException, OverflowError):
        array = pa.array(series)
        if not isinstance(getattr(array.type, "value_type", array.type), pa.BaseExtensionType):
            return array
    return pa.array(series.astype("string"))
