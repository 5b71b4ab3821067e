"""`ingest --join`: columns from a second table, which is held in memory, matched by id."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr

from armillary.errors import ArmillaryError, preview
from armillary.io.filter import schema_of
from armillary.io.table import (
    TEXT,
    Field,
    SourceTable,
    elements,
    from_elements,
    from_numpy,
    read_batches,
)
from armillary.store.columns import source_name

SUFFIX = "_joined"


@dataclass(frozen=True, eq=False)
class Join:
    """The second table, indexed by its ids."""

    name: str
    key: str  # in the catalogue
    ids: pa.ChunkedArray
    values: pa.Table
    fields: dict[str, Field]

    @classmethod
    def of(cls, ours: SourceTable, theirs: SourceTable, keys: tuple[str, str]) -> Self:
        for table, key in zip((ours, theirs), keys, strict=True):
            if key not in table.fields or table.fields[key].shape:
                schema_of(table).lacks([key], " Check --join-on.")
        fields = list(theirs.fields.values())
        batches = [
            pa.table({f.name: from_elements(elements(batch, f, piece.origin), f) for f in fields})
            for piece in theirs.pieces
            for batch in read_batches(piece, fields)
        ]
        if not batches:
            raise ArmillaryError(f"{theirs.name} has no rows to join.")
        values = pa.concat_tables(batches).combine_chunks()
        ids = _exact(values[keys[1]], keys[1], theirs.name)
        values, ids = values.filter(ids.is_valid()), ids.drop_null()
        if len(repeated := (counts := ids.value_counts()).filter(pc.greater(counts.field(1), 1))):
            raise ArmillaryError(
                f"{keys[1]} in {theirs.name} repeats {len(repeated):,} ids, such as "
                f"{repeated.field(0)[0]}, so a row would have several matches. Keep one of each."
            )
        added = {}
        for field in fields:
            name = field.name
            while name in ours.fields or name in added:
                name += SUFFIX
            if field.name != keys[1]:
                added[name] = field._replace(name=name, nullable=True, dims=())
        return cls(
            theirs.name,
            keys[0],
            ids,
            values.drop_columns(keys[1]).rename_columns(list(added)),
            added,
        )

    def extend(self, batch: pa.Table, origin: str) -> tuple[pa.Table, int]:
        """Add the second table's columns to a batch, and count the rows that found a match."""
        ids = _exact(batch[self.key], self.key, origin)
        if pa.types.is_integer(ids.type) and pa.types.is_integer(self.ids.type):
            places = self._by_number.get_indexer(ids.fill_null(0).to_numpy())
        else:
            places = self._by_text.get_indexer(ids.cast(TEXT).to_numpy())
        unmatched = (places < 0) | ids.is_null().to_numpy()
        found = self.values.take(pa.array(places, mask=unmatched))
        for name in self.fields:
            batch = batch.append_column(name, found[name])
        return batch, len(batch) - int(np.count_nonzero(unmatched))

    def annotate(self, matrix: xr.Dataset) -> xr.Dataset:
        """Add the second table's columns to the annotations of a matrix's columns."""
        from armillary.io.readers.arrays import plain_notes

        ids = column_annotations(matrix)[self.key].values
        joined, _ = self.extend(pa.table({self.key: from_numpy(ids)}), source_name(matrix))
        self.check_samples(ids.tolist())
        notes = joined.select(list(self.fields)).to_pandas(types_mapper=pd.ArrowDtype)
        return matrix.assign_coords({name: ("column", plain_notes(notes[name])) for name in notes})

    def check_samples(self, samples: Sequence[Any], may_lack_all: bool = False) -> None:
        """Warn of the samples or files that a sample sheet lacks, and stop if it has none."""
        known = set(self.ids.cast(TEXT).to_pylist())
        if lacking := [sample for sample in samples if str(sample) not in known]:
            problem = (
                f"{self.name} has no line for the {self.key} {preview(lacking, 4)}. It lists "
                f"{preview(self.ids.to_pylist(), 2)}."
            )
            if len(lacking) == len(samples) and not may_lack_all:
                raise ArmillaryError(f"{problem} Check --join-on.")
            warnings.warn(problem, stacklevel=2)

    @cached_property
    def _by_number(self) -> pd.Index:
        return _ready(pd.Index(self.ids.to_numpy()))

    @cached_property
    def _by_text(self) -> pd.Index:
        return _ready(pd.Index(self.ids.cast(TEXT).to_numpy()))


def column_annotations(matrix: xr.Dataset) -> xr.Dataset:
    """The annotations of a matrix's columns, with a row for each. Their labels are `sample`."""
    notes = {name: ("row", v.values) for name, v in matrix.coords.items() if v.dims == ("column",)}
    return xr.Dataset(({"sample": notes["column"]} if "column" in notes else {}) | notes)


def _ready(index: pd.Index) -> pd.Index:
    """pandas builds an index's hash table on first use, which two threads must not do at once."""
    index.get_indexer(index[:1])
    return index


def _exact(ids: Any, name: str, origin: str) -> pa.ChunkedArray:
    """Convert ids to integers or text. Blank ids become null, and rounded ones are refused."""
    if pa.types.is_floating(ids.type):
        ids = pc.if_else(pc.is_nan(ids), None, ids)
        largest = 2 ** (np.finfo(ids.type.to_pandas_dtype()).nmant + 1)
        inexact = pc.or_(
            pc.greater_equal(pc.abs(ids), float(largest)), pc.not_equal(pc.floor(ids), ids)
        )
        if pc.any(inexact).as_py():
            raise ArmillaryError(
                f"{name} in {origin} holds {ids.filter(inexact)[0]}, a rounded number, so it "
                "cannot serve as an id. Join on a column of integers or text."
            )
        return ids.cast(pa.int64())
    if pa.types.is_integer(ids.type):
        return ids
    text = pc.utf8_trim_whitespace(ids.cast(TEXT))
    return pc.if_else(pc.equal(text, ""), None, text)
