"""The fixed-width, big-endian rows that FITS and binary VOTable share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from armillary.io.table import element_type
from armillary.io.writers import OutputTable, flat_values

MAX_PACKED_BYTES = 2**24


@dataclass(frozen=True)
class Slot:
    """The type and width of one column within a row."""

    field: pa.Field
    element: np.dtype  # bool, a signed integer, a float, or bytes for text
    null: int | None = None  # the integer that stands for a null
    encoding: str = "ascii"

    @property
    def count(self) -> int:
        return getattr(self.field.type, "list_size", 1)

    @property
    def is_vector(self) -> bool:
        return pa.types.is_fixed_size_list(self.field.type)

    def pack(self, column: pa.Array) -> np.ndarray:
        """The column's values as they are stored: (row, element)."""
        values = flat_values(column)
        if self.element.kind == "b":
            letters = pc.if_else(values, ord("T"), ord("F")).fill_null(0)
            packed = letters.to_numpy().astype(np.uint8)
        elif self.element.kind == "S":
            packed = self._pack_text(as_text(values).fill_null(""))
        elif self.null is not None:
            signed = pa.from_numpy_dtype(self.element)
            packed = values.cast(signed).fill_null(self.null).to_numpy()
        else:
            packed = values.to_numpy(zero_copy_only=False)
        return packed.reshape(len(column), self.count)

    def _pack_text(self, text: pa.Array) -> np.ndarray:
        if self.encoding == "utf-16-be":
            return np.array([line.encode(self.encoding) for line in text.to_pylist()], self.element)
        return text.cast(pa.binary()).to_numpy(zero_copy_only=False).astype(self.element)


@dataclass(frozen=True)
class _Range:
    """The extremes of a column, on which its width depends."""

    low: int = 0
    high: int = 0
    longest: int = 1
    has_nulls: bool = False
    is_ascii: bool = True

    def widened(self, values: pa.Array) -> "_Range":
        if pa.types.is_integer(values.type):
            low, high = (end or 0 for end in pc.min_max(values).as_py().values())
            low, high = min(self.low, low), max(self.high, high)
            has_nulls = self.has_nulls or values.null_count > 0
            return _Range(low, high, max(len(str(low)), len(str(high))), has_nulls)
        text = as_text(values)
        return replace(
            self,
            longest=max(self.longest, pc.max(pc.binary_length(text)).as_py() or 0),
            is_ascii=self.is_ascii and pc.all(pc.string_is_ascii(text), min_count=0).as_py(),
        )


def plan_slots(table: OutputTable, unicode: str) -> list[Slot]:
    """Choose types that lose nothing. Text and awkward integers are read once to find them.

    Text that is not ASCII takes the encoding `unicode`.
    """
    ranges = {f.name: _Range() for f in table.schema if _must_be_seen(f, f.name in table.masked)}
    if ranges:
        for batch in table.having(set(ranges)).batches("Measuring"):
            ranges = {name: seen.widened(flat_values(batch[name])) for name, seen in ranges.items()}
    return [_slot(field, ranges.get(field.name, _Range()), unicode) for field in table.schema]


def pack_rows(table: OutputTable, slots: list[Slot], *, null_flags: bool) -> Iterator[np.ndarray]:
    """Rows as records. With `null_flags`, each starts with one bit per column."""
    layout = [(str(i), _stored(slot.element), (slot.count,)) for i, slot in enumerate(slots)]
    flags = [("nulls", np.dtype(np.uint8), (-(-len(slots) // 8),))] if null_flags else []
    record = np.dtype(flags + layout)
    for batch in bounded_batches(table, record.itemsize):
        records = np.empty(batch.num_rows, record)
        for index, (slot, column) in enumerate(zip(slots, batch.columns, strict=True)):
            records[str(index)] = slot.pack(column)
        if null_flags:
            nulls = [column.is_null().to_numpy(zero_copy_only=False) for column in batch.columns]
            records["nulls"] = np.packbits(np.stack(nulls, axis=1), axis=1)
        yield records


def bounded_batches(table: OutputTable, row_bytes: int) -> Iterator[pa.RecordBatch]:
    """Cut the batches to a size that can be packed, since one long text pads every row."""
    step = max(1, MAX_PACKED_BYTES // row_bytes)
    for batch in table.batches("Exporting"):
        yield from (batch.slice(start, step) for start in range(0, batch.num_rows, step))


def plain_slot(field: pa.Field) -> Slot:
    """The slot of a column whose values are not known."""
    return _slot(field, _Range(), "utf-8")


def _must_be_seen(field: pa.Field, masked: bool) -> bool:
    type_ = element_type(field.type)
    if pa.types.is_integer(type_):
        return masked or type_ == pa.uint64()
    return not (pa.types.is_floating(type_) or pa.types.is_boolean(type_))


def _slot(field: pa.Field, seen: _Range, unicode: str) -> Slot:
    type_ = element_type(field.type)
    if pa.types.is_floating(type_) or pa.types.is_boolean(type_):
        return Slot(field, np.dtype(type_.to_pandas_dtype()))
    if pa.types.is_integer(type_):
        least_bits = min(64, type_.bit_width + pa.types.is_unsigned_integer(type_))
        for signed in np.iinfo(np.int16), np.iinfo(np.int32), np.iinfo(np.int64):
            # Nulls take the lowest integer, so the values must leave it free.
            lowest = signed.min + seen.has_nulls
            if signed.bits >= least_bits and lowest <= seen.low and seen.high <= signed.max:
                return Slot(field, np.dtype(signed.dtype), signed.min if seen.has_nulls else None)
    encoding = "ascii" if seen.is_ascii else unicode
    width = seen.longest * (2 if encoding == "utf-16-be" else 1)
    return Slot(field, np.dtype(f"S{width}"), encoding=encoding)


def _stored(element: np.dtype) -> np.dtype:
    return np.dtype(np.uint8) if element.kind == "b" else element.newbyteorder(">")


def as_text(values: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(values.type):
        return pc.strftime(values, "%Y-%m-%dT%H:%M:%S")
    return values.cast(pa.string())
