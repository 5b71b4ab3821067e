"""Tables that are already in Python: Arrow, pandas, Dask, astropy and dicts of arrays."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from armillary.errors import preview
from armillary.io.table import (
    Field,
    MemoryPiece,
    Piece,
    SourceTable,
    by_name,
    decimal_type,
    described,
    from_numpy,
    has_nulls,
    is_list,
    is_long_decimal,
    plain_type,
    without_records,
)

HELD_ROWS = 2**20


def fields_of(schema: pa.Schema, first_row: Callable[[str], Any], origin: object) -> list[Field]:
    """List the columns that a catalogue can hold. `first_row(name)` returns a few rows of one."""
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
        unit = notes.get("units") or notes.get("unit")
        attrs = described(unit, notes.get("description"), notes.get("ucd"))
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
        name, fields, [MemoryPiece(name, frozenset(fields), len(span), span) for span in spans]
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
    attrs = {key: described(c.unit, c.description, c.meta.get("ucd")) for key, c in columns.items()}
    return from_arrays(columns, name, attrs)


def from_arrays(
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
    """Wrap a column in pandas if NumPy would round long ids to floats to hold missing values."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column.to_pandas(types_mapper=pd.ArrowDtype)
    if isinstance(column, list | tuple) and all(map(pd.api.types.is_scalar, column)):
        return pd.Series(column, dtype=object)
    is_extension = isinstance(getattr(column, "dtype", None), pd.api.extensions.ExtensionDtype)
    return pd.Series(column) if is_extension else None


def from_dask(frame: Any, name: str) -> SourceTable:
    fields = from_pandas(frame._meta_nonempty, name).fields
    piece = dask.delayed(partial(_partition, name))
    return SourceTable(name, fields, [piece(partition) for partition in frame.to_delayed()])


def _partition(name: str, frame: pd.DataFrame) -> Piece:
    values = without_records(_frame_to_arrow(frame))
    return MemoryPiece(name, frozenset(values.column_names), len(values), values)


def _frame_to_arrow(frame: pd.DataFrame) -> pa.Table:
    """Convert a DataFrame. Its index becomes a column, unless it is unnamed integers."""
    index = frame.index
    says_more = index.name is not None or not pd.api.types.is_integer_dtype(index)
    if says_more and index.name not in frame.columns:
        frame = frame.reset_index()
    arrays = [_series_to_arrow(series) for _, series in frame.items()]
    return pa.table(arrays, [str(column) for column in frame.columns])


def _series_to_arrow(series: pd.Series) -> pa.Array:
    """Convert a column. What only pandas can hold, such as intervals, becomes text."""
    with suppress(pa.ArrowException, OverflowError):
        array = pa.array(series)
        if not isinstance(getattr(array.type, "value_type", array.type), pa.BaseExtensionType):
            return array
    return pa.array(series.astype("string"))
