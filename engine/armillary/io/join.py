"""`ingest --join`: a second table's columns, matched by id. `matching` matches by position."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr
from numpy.typing import NDArray

from armillary.errors import ArmillaryError, preview
from armillary.features.sky import without_main
from armillary.io.filter import MissingCodes, schema_of
from armillary.io.table import TEXT, Field, SourceTable, elements, from_elements, from_numpy
from armillary.store.columns import source_name

SUFFIX = "_joined"


class Joiner(Protocol):
    """What a scan needs of a join."""

    @property
    def fields(self) -> dict[str, Field]:
        """The columns that it adds."""

    @property
    def needs(self) -> list[str]:
        """The columns that it reads."""

    def extend(self, batch: pa.Table, origin: str) -> tuple[pa.Table, Counter[str]]:
        """Add the columns to a batch, and count the rows that are matched and unmatched."""


@dataclass(frozen=True, eq=False)
class Join:
    """The second table's rows, under the names that its columns take in the catalogue."""

    name: str
    values: pa.Table
    fields: dict[str, Field]

    def without_codes(self, codes: MissingCodes) -> Self:
        return replace(self, values=codes.blank(self.values, self.fields.values(), self.name))

    def with_rows(
        self, batch: pa.Table, places: NDArray[np.intp], *others: NDArray[Any]
    ) -> tuple[pa.Table, Counter[str]]:
        """Add the rows at `places` to a batch, or nulls for -1, and then any further columns."""
        indices = pa.array(places, mask=places < 0)
        columns = [*self.values.take(indices).columns, *map(pa.array, others)]
        for name, column in zip(self.fields, columns, strict=True):
            batch = batch.append_column(name, column)
        return batch, Counter(matched=len(batch) - indices.null_count, unmatched=indices.null_count)

    def recorded_in(self, table: SourceTable) -> SourceTable:
        """The table, with all that this kind of join records in it."""
        return replace(table, matches={"matched": 0, "unmatched": 0, **table.matches})


@dataclass(frozen=True, eq=False)
class IdJoin(Join):
    """Gives each row the columns of the second table's row that has its id."""

    key: str  # in the catalogue
    ids: pa.ChunkedArray

    @classmethod
    def of(cls, ours: SourceTable, theirs: SourceTable, keys: tuple[str, str]) -> Self:
        for table, key in zip((ours, theirs), keys, strict=True):
            if key not in table.fields or table.fields[key].shape:
                schema_of(table).lacks([key], " Check --join-on.")
        if not len(values := held_rows(theirs)):
            raise ArmillaryError(f"{theirs.name} has no rows to join.")
        ids = _exact(values[keys[1]], keys[1], theirs.name)
        values, ids = values.filter(ids.is_valid()), ids.drop_null()
        if len(repeated := (counts := ids.value_counts()).filter(pc.greater(counts.field(1), 1))):
            raise ArmillaryError(
                f"{keys[1]} in {theirs.name} repeats {len(repeated):,} ids, such as "
                f"{repeated.field(0)[0]}, so a row would have several matches. Keep one of each."
            )
        added = renamed((f for f in theirs.fields.values() if f.name != keys[1]), ours)
        values = values.drop_columns(keys[1]).rename_columns(list(added))
        return cls(theirs.name, values, added, keys[0], ids)

    @property
    def needs(self) -> list[str]:
        return [self.key]

    def extend(self, batch: pa.Table, origin: str) -> tuple[pa.Table, Counter[str]]:
        ids = _exact(batch[self.key], self.key, origin)
        if pa.types.is_integer(ids.type) and pa.types.is_integer(self.ids.type):
            places = self._by_number.get_indexer(ids.fill_null(0).to_numpy())
        else:
            places = self._by_text.get_indexer(ids.cast(TEXT).to_numpy())
        return self.with_rows(batch, np.where(ids.is_null().to_numpy(), -1, places))

    def no_match(self, table: str) -> str:
        return (
            f"No {self.key} of {table} occurs in {self.name}, whose ids are such as "
            f"{self.ids[0] if len(self.ids) else 'none'}. Check --join-on."
        )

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


def held_rows(table: SourceTable) -> pa.Table:
    """All the rows of a table that has been scanned."""
    fields = list(table.fields.values())
    batches = list(table.batches(fields))
    return pa.concat_tables(
        pa.table({f.name: from_elements(elements(batch, f, table.name), f) for f in fields})
        for batch in batches or [pa.table({})]
    ).combine_chunks()


def renamed(fields: Iterable[Field], ours: SourceTable) -> dict[str, Field]:
    """The second table's fields as they are added: under free names, and with room for nulls."""
    added: dict[str, Field] = {}
    for field in fields:
        name, attrs = field.name, dict(field.attrs)
        while name in ours.fields or name in added:
            name += SUFFIX
        if "ucd" in attrs:  # its position is not that of the rows which have no match
            attrs["ucd"] = without_main(attrs["ucd"])
        added[name] = field._replace(name=name, nullable=True, attrs=attrs, dims=())
    return added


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
