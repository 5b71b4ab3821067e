"""Arrow's many types as a catalogue's few, and columns between Arrow and NumPy."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from armillary.errors import ArmillaryError
from armillary.io.table import TEXT, Field, Piece
from armillary.store.files import blaming


def plain_type(given: pa.DataType) -> pa.DataType | None:
    """The type in which a catalogue keeps such values. None for lists and records."""
    if types.is_dictionary(given):
        return plain_type(given.value_type)
    if types.is_nested(given) or isinstance(given, pa.BaseExtensionType):
        return None
    if types.is_decimal(given):
        return pa.int64() if given.scale <= 0 else pa.float64()
    if types.is_float16(given):
        return pa.float32()
    if types.is_timestamp(given) or types.is_date(given):
        return pa.timestamp(getattr(given, "unit", "s"))  # in UTC
    is_plain = types.is_primitive(given) or types.is_null(given)
    return given if is_plain and not types.is_time(given) else TEXT


def decimal_type(least: Any, most: Any) -> pa.DataType:
    """The type that keeps whole decimals of this range exact. Databases store long ids so."""
    if least is None or -(2**63) <= least <= most < 2**63:
        return pa.int64()
    return pa.uint64() if least >= 0 and most < 2**64 else TEXT


def is_long_decimal(given: pa.DataType) -> bool:
    """Whether it holds whole numbers that int64 may not."""
    return types.is_decimal(given) and given.scale <= 0 and given.precision - given.scale > 18


def without_records(table: pa.Table) -> pa.Table:
    """Each field of a record as a column of its own, named like `position.ra`."""
    while any(map(types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def is_list(given: pa.DataType) -> bool:
    return types.is_list(given) or types.is_large_list(given) or types.is_fixed_size_list(given)


def element_type(given: pa.DataType) -> pa.DataType:
    return element_type(given.value_type) if is_list(given) else given


def wider(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """A type for the values of both. Text, if no other will do."""
    if one == other or types.is_null(other):
        return one
    if types.is_null(one):
        return other
    dtypes = [np.dtype(given.to_pandas_dtype()) for given in (one, other)]
    kinds = {dtype.kind for dtype in dtypes}
    if not (kinds <= set("iuf") or kinds in ({"M"}, {"m"})):
        return TEXT
    common = np.result_type(*dtypes)
    # NumPy would round long ids of both signs to floats.
    return pa.uint64() if kinds == set("iu") and common.kind == "f" else pa.from_numpy_dtype(common)


def read_batches(piece: Piece, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
    """Those of the fields that a piece has. Faults name its source."""
    with blaming(piece.origin):
        yield from piece.batches([field for field in fields if field.name in piece.names], start)


def elements(batch: pa.Table, field: Field, origin: str) -> pa.ChunkedArray:
    """A column's values, flat and in the field's type. One that the batch lacks is null."""
    width, wanted = math.prod(field.shape), field.stored
    if batch.schema.get_field_index(field.name) < 0:
        return pa.chunked_array([pa.nulls(len(batch) * width, wanted)])
    column = batch[field.name]
    for size in field.shape:
        if is_list(column.type):  # the innermost list holds all the axes that remain
            length = size if is_list(column.type.value_type) else width
            column, width = _flattened(column, length, field.name, origin), width // size
    if column.type == wanted:
        return column
    try:
        return column.cast(wanted)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise ArmillaryError(
            f"Column {field.name!r} of {origin} cannot be kept exactly as {wanted}, the type that "
            f"it has elsewhere: {error}. Leave it out with --exclude, or in a text table pass "
            f"--text {field.name!r}."
        ) from error


def as_found(field: Field, batch: pa.Table) -> Field:
    """The field with the type that it has in this batch, which may be wider than was expected."""
    number = batch.schema.get_field_index(field.name)
    found = pa.null() if number < 0 else plain_type(element_type(batch.field(number).type))
    return field._replace(type=field.type if found == pa.null() else found, nullable=True)


def has_nulls(column: Any) -> bool:
    return bool(column.null_count) or (is_list(column.type) and has_nulls(pc.list_flatten(column)))


def from_elements(values: pa.ChunkedArray, field: Field) -> Any:
    """The reverse of `elements`."""
    if not field.shape:
        return values
    return pa.FixedSizeListArray.from_arrays(values.combine_chunks(), math.prod(field.shape))


def to_numpy(column: pa.ChunkedArray, field: Field) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """The values of `elements`, and their nulls if the field has a mask."""
    shape = (-1, *field.shape)
    nulls = column.is_null().to_numpy().reshape(shape) if field.has_mask else None
    if column.null_count and field.dtype.kind in "biuO":
        column = column.fill_null({"O": "", "b": False}.get(field.dtype.kind, 0))
    return column.to_numpy().reshape(shape), nulls


def from_numpy(values: NDArray[Any], nulls: NDArray[np.bool_] | None = None) -> pa.Array:
    flat = values.reshape(-1)
    mask = None if nulls is None else nulls.reshape(-1)
    if flat.dtype.kind in "SUT":
        array = pa.array(flat.astype(object), TEXT, mask=mask)
    elif flat.dtype.kind == "O":
        array = pa.array(flat, mask=mask, from_pandas=True)
    else:
        native = flat.dtype.newbyteorder("=")
        if native.kind in "Mm":  # Arrow has no unit coarser than the second
            native = np.promote_types(native, f"{native.kind}8[s]")
        array = pa.array(flat.astype(native, copy=False), mask=mask)
    if values.ndim == 1:
        return array
    return pa.FixedSizeListArray.from_arrays(array, math.prod(values.shape[1:]))


def _flattened(lists: pa.ChunkedArray, size: int, name: str, origin: str) -> pa.ChunkedArray:
    fixed = pa.list_(lists.type.value_type, size)
    try:
        lists = lists.cast(fixed)
    except pa.ArrowInvalid as error:
        raise ArmillaryError(
            f"Column {name!r} of {origin} holds lists of different lengths. "
            f"Leave it out with --exclude {name!r}."
        ) from error
    if lists.null_count:
        lists = lists.fill_null(pa.scalar([None] * size, fixed))
    return pa.chunked_array([chunk.flatten() for chunk in lists.chunks], fixed.value_type)
