"""A table that is being read: its typed fields, its pieces, and their values in Arrow."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr
from numpy.typing import NDArray
from pyarrow import types

from armillary.errors import ArmillaryError, preview
from armillary.store.columns import block_rows, mask_name
from armillary.store.files import read_errors

TEXT = pa.string()
POINT_OR_THOUSANDS = ".?"  # a decimal mark that is only seen in numbers like 1.234


class Field(NamedTuple):
    """One column of a table. Arrow holds a vector column as a flat list of fixed size."""

    name: str
    type: pa.DataType  # of one element; null while no value has been seen
    shape: tuple[int, ...] = ()
    nullable: bool = True
    attrs: Mapping[str, Any] = {}
    dims: tuple[str, ...] = ()  # the names of its further axes, if they have any

    @property
    def stored(self) -> pa.DataType:
        return pa.float64() if pa.types.is_null(self.type) else self.type

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(object if self.type == TEXT else self.stored.to_pandas_dtype())

    @property
    def has_mask(self) -> bool:
        return self.nullable and self.dtype.kind in "biu"

    @property
    def like(self) -> NDArray[Any]:
        return np.empty((0, *self.shape), self.dtype)

    def variables(self, values: Any, nulls: Any) -> dict[str, xr.Variable]:
        """Return the column as a catalogue's variable, with a mask of nulls if it needs one."""
        unnamed = (f"{self.name}_axis{axis}" for axis in range(1, len(self.shape) + 1))
        dims = ("row", *(self.dims or unnamed))
        if pa.types.is_null(self.type):  # so that an append may still give it any type
            return {self.name: xr.Variable(dims, values, {**self.attrs, "empty": True})}
        if not self.has_mask:
            return {self.name: xr.Variable(dims, values, self.attrs)}
        mask = mask_name(self.name)
        column = xr.Variable(dims, values, {**self.attrs, "mask": mask})
        return {self.name: column, mask: xr.Variable(dims, nulls)}


@dataclass(frozen=True)
class Piece(ABC):
    """Consecutive rows of one source, which one task can read independently of other pieces."""

    origin: str  # how messages name the source
    names: frozenset[str]
    rows: int | None  # None: it is parsed or streamed, so it is read once, from start to end

    @abstractmethod
    def batches(self, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
        """Read these columns from row `start` on, a bounded number of rows at a time."""

    def bounds(self, name: str) -> tuple[Any, Any] | None:
        """A column's least and greatest value, if those are known without reading it."""
        return None

    @property
    def likely_rows(self) -> int:
        """An estimate of its length, for the progress bar."""
        return self.rows or 1

    @property
    def is_text(self) -> bool:
        """Whether it is parsed from text, so that its numbers can be read again as text."""
        return False

    @property
    def seeks(self) -> bool:
        """Whether starting in the middle saves the work of reading up to there."""
        return True


@dataclass(frozen=True)
class MemoryPiece(Piece):
    """Rows in memory."""

    values: pa.Table

    def batches(self, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
        values, size = self.values.select([field.name for field in fields]), batch_rows(fields)
        return (values.slice(first, size) for first in range(start, len(values), size))


@dataclass(frozen=True)
class WrappedPiece(Piece):
    """Another piece's rows, with some change to their columns."""

    inner: Piece

    def bounds(self, name: str) -> tuple[Any, Any] | None:
        return self.inner.bounds(name)

    @property
    def likely_rows(self) -> int:
        return self.inner.likely_rows

    @property
    def is_text(self) -> bool:
        return self.inner.is_text

    @property
    def seeks(self) -> bool:
        return self.inner.seeks


@dataclass(frozen=True)
class SourceTable:
    """What a reader returns for a table: its columns, and the pieces that hold its rows."""

    name: str
    fields: dict[str, Field]
    pieces: list[Any]  # each a Piece, or a Delayed that gives one
    frame: xr.Dataset = field(default_factory=xr.Dataset)  # attributes, and all that is off `row`
    labels: frozenset[str] = frozenset()  # the fields that are coordinates
    sparse: Mapping[str, xr.Variable] = field(default_factory=dict)  # these fields stay lazy
    decimal: str | None = None  # the decimal mark that the first rows of a text table show
    matches: Mapping[str, int] = field(default_factory=dict)  # the counts of a join in its scan

    @property
    def sizes(self) -> list[int] | None:
        """The rows in each piece, if all are known."""
        sizes = [piece.rows if isinstance(piece, Piece) else None for piece in self.pieces]
        return None if None in sizes else sizes  # type: ignore[return-value]

    @property
    def is_empty(self) -> bool:
        return not (sum(self.sizes or ()) or any(one.shape[0] for one in self.sparse.values()))

    def only(self, names: Iterable[str]) -> "SourceTable":
        fields = {name: self.fields[name] for name in names}
        sparse = {name: matrix for name, matrix in self.sparse.items() if name in fields}
        return replace(self, fields=fields, sparse=sparse)

    def batches(self, fields: Iterable[Field]) -> Iterator[pa.Table]:
        """Read these columns of all rows, on this thread."""
        wanted = list(fields)
        return (batch for piece in self.pieces for batch in read_batches(piece, wanted))

    def dataset(self, columns: Mapping[str, tuple[Any, Any]] | None = None) -> xr.Dataset:
        """Make a catalogue from each column's values and nulls. By default it has no rows."""
        if columns is None:
            columns = {name: (f.like, f.like.astype(bool)) for name, f in self.fields.items()}
        variables: dict[Any, xr.Variable] = {}
        for name, arrays in columns.items():
            if self.fields[name].has_mask and mask_name(name) in columns:
                raise ArmillaryError(
                    f"{self.name} has a column {mask_name(name)!r}, the name that the nulls of "
                    f"{name!r} need. Rename it, or leave it out with --exclude."
                )
            variables |= self.fields[name].variables(*arrays)
        dims = {dim for variable in variables.values() for dim in variable.dims}
        frame = self.frame.drop_dims(set(self.frame.dims) - dims)
        labels = {name: variables.pop(name) for name in columns if name in self.labels}
        dataset = xr.Dataset(variables | dict(frame.data_vars), dict(frame.coords) | labels)
        dataset.attrs = {**frame.attrs, "kind": "catalogue"}
        dataset.encoding["source"] = self.name
        return dataset


def batch_rows(fields: Iterable[Field]) -> int:
    return block_rows(field.like for field in fields)


def by_name(fields: Sequence[Field], origin: object) -> dict[str, Field]:
    named = {field.name: field for field in fields}
    if len(named) < len(fields):
        twice = [field.name for field in fields if named[field.name] is not field]
        raise ArmillaryError(f"{origin} has more than one column named {preview(twice)}.")
    return named


def described(unit: object, description: object, ucd: object = None) -> dict[str, str]:
    """Return a column's unit, description and UCD as its attributes, leaving out blank ones."""
    given = {"units": unit, "description": description, "ucd": ucd}
    texts = {key: " ".join(str(value).split()) for key, value in given.items() if value is not None}
    return {key: text for key, text in texts.items() if text.strip("-")}


def plain_type(given: pa.DataType) -> pa.DataType | None:
    """Return the type in which a catalogue stores such values, or None for lists and records."""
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
    """Return whether a decimal type holds whole numbers that may not fit in int64."""
    return types.is_decimal(given) and given.scale <= 0 and given.precision - given.scale > 18


def without_records(table: pa.Table) -> pa.Table:
    """Give each field of a record a column of its own, named like `position.ra`."""
    while any(map(types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def is_list(given: pa.DataType) -> bool:
    return types.is_list(given) or types.is_large_list(given) or types.is_fixed_size_list(given)


def element_type(given: pa.DataType) -> pa.DataType:
    return element_type(given.value_type) if is_list(given) else given


def wider(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Return a type that can hold the values of both. That is text if no other type can."""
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
    """Read those of the fields that a piece has. Errors name the piece's source."""
    with read_errors(piece.origin):
        yield from piece.batches([field for field in fields if field.name in piece.names], start)


def elements(batch: pa.Table, field: Field, origin: str) -> pa.ChunkedArray:
    """Return a column's values, flattened and in the field's type. An absent column is null."""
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
    """Return the field with the type that it has in this batch, which may be wider."""
    number = batch.schema.get_field_index(field.name)
    found = pa.null() if number < 0 else plain_type(element_type(batch.field(number).type))
    return field._replace(type=field.type if found == pa.null() else found, nullable=True)


def strays_in(batch: pa.Table) -> dict[str, str]:
    """For each column of numbers that was read as text, the cell that caused it."""
    return {name.decode(): note.decode() for name, note in (batch.schema.metadata or {}).items()}


def has_nulls(column: Any) -> bool:
    return bool(column.null_count) or (is_list(column.type) and has_nulls(pc.list_flatten(column)))


def from_elements(values: pa.ChunkedArray, field: Field) -> Any:
    """The reverse of `elements`."""
    if not field.shape:
        return values
    return pa.FixedSizeListArray.from_arrays(values.combine_chunks(), math.prod(field.shape))


def to_numpy(column: pa.ChunkedArray, field: Field) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Convert the result of `elements` to NumPy values, and nulls if the field has a mask."""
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
