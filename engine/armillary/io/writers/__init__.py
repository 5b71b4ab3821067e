"""The output formats, and the table that they write one block at a time.

A writer is a module with a function `write(table: OutputTable, path) -> int`, which returns the
number of rows. To add a format, write that module and add its suffixes to `WRITERS`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import dask.array as da
import numpy as np
import pyarrow as pa
from toolz import compose_left, identity

from armillary.errors import printable
from armillary.features.reader import ColumnBlock, ColumnBlocks
from armillary.parallel.blocks import Blocks, Part

T = TypeVar("T")

WRITERS = {
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".fits", ".fit"], "fits"),
    **dict.fromkeys([".vot", ".xml"], "votable"),
    **dict.fromkeys([".csv", ".tsv", ".csv.gz", ".tsv.gz"], "text"),
    **dict.fromkeys([".ecsv", ".ecsv.gz"], "ecsv"),
    ".qp.hdf5": "qp",  # the first suffix that fits is taken
    **dict.fromkeys([".hdf5", ".h5"], "hdf5"),
    ".h5ad": "h5ad",
}


@dataclass(frozen=True)
class OutputColumn:
    """A column to write. A further axis of `values` makes it a vector column."""

    name: str
    values: da.Array
    null: da.Array | None = None
    units: str = ""
    description: str = ""
    ucd: str = ""
    parts: tuple[str, ...] = ()  # if given, each element is written as a column of that name
    qp: Mapping[str, Any] = field(default_factory=dict)  # its part in a distribution; see qp.py

    @property
    def names(self) -> tuple[str, ...]:
        return self.parts or (self.name,)


@dataclass(frozen=True)
class OutputTable:
    """Columns that can be read in order, any number of times. `keep` selects the rows."""

    columns: tuple[OutputColumn, ...]
    keep: ColumnBlocks | None = None
    provenance: str = ""  # JSON, for the formats that have a place for it

    @cached_property
    def schema(self) -> pa.Schema:
        """Each field's metadata holds its `unit`, `description` and `ucd`, where it has them."""
        fields = []
        for column in self.columns:
            notes = {"unit": column.units, "description": column.description, "ucd": column.ucd}
            no_rows = np.empty((0, *column.values.shape[1:]), column.values.dtype)
            fields += [
                pa.field(name, array.type, metadata={k: v for k, v in notes.items() if v})
                for name, array in zip(
                    column.names, _to_arrow(no_rows, None, bool(column.parts)), strict=True
                )
            ]
        return pa.schema(fields)

    @cached_property
    def masked(self) -> set[str]:
        """The fields that have a mask of nulls."""
        return {name for column in self.columns if column.null is not None for name in column.names}

    def having(self, names: set[str]) -> "OutputTable":
        """Keep only the columns that give any of these fields."""
        return replace(self, columns=tuple(c for c in self.columns if names & set(c.names)))

    def batches(self, description: str) -> Iterator[pa.RecordBatch]:
        return (batch for batch in self.mapped(identity, description) if batch.num_rows)

    def mapped(self, encode: Callable[[pa.RecordBatch], T], description: str) -> Iterator[T]:
        """Yield `encode` of each batch, even an empty one. It runs on the worker that reads it."""
        splits = {column.name: bool(column.parts) for column in self.columns}
        sizes = self.columns[0].values.chunks[0]
        arrays: dict[str, da.Array | None] = {}
        for column in self.columns:
            arrays |= {f"values {column.name}": column.values, f"null {column.name}": column.null}
        present = {name: array for name, array in arrays.items() if array is not None}
        to_batch = compose_left(partial(_to_batch, self.schema, splits), encode)
        if self.keep is None:
            return Blocks.of(present, sizes).map(to_batch).in_order(description)
        return replace(self.keep.beside(present), sizes=sizes).in_order(to_batch, description)


def flat_values(array: pa.Array) -> pa.Array:
    return array.flatten() if pa.types.is_fixed_size_list(array.type) else array


def note(field: pa.Field, key: str) -> str:
    """A field's `unit`, `description` or `ucd`, on one line."""
    return printable((field.metadata or {}).get(key.encode(), b"").decode())


def _to_batch(
    schema: pa.Schema, splits: dict[str, bool], part: Part | ColumnBlock
) -> pa.RecordBatch:
    arrays, block = [], part.columns
    for name, split in splits.items():
        arrays += _to_arrow(block[f"values {name}"], block.get(f"null {name}"), split)
    batch = pa.record_batch(arrays, schema=schema)
    weights = getattr(part, "weights", None)
    return batch if weights is None else batch.filter(weights > 0)


def _to_arrow(values: np.ndarray, null: np.ndarray | None, split: bool) -> list[pa.Array]:
    if values.ndim == 1:
        return [_flat_array(values, null)]
    if split:
        nulls = [None] * values.shape[1] if null is None else null.T
        return [_flat_array(*pair) for pair in zip(values.T.copy(), nulls, strict=True)]
    flat = _flat_array(values.ravel(), None if null is None else null.ravel())
    return [pa.FixedSizeListArray.from_arrays(flat, values.shape[1])]


def _flat_array(values: np.ndarray, null: np.ndarray | None) -> pa.Array:
    if values.dtype.kind in "OSTU":
        return pa.array(values.astype(object), pa.string(), mask=null, from_pandas=True)
    if values.dtype.kind == "f":
        values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
        null = np.isnan(values) if null is None else null | np.isnan(values)
    return pa.array(values, mask=null)
