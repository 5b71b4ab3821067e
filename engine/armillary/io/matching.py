"""`ingest --join-on sky`: a join by position. The larger table is streamed, whichever it is."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.features.algebra import plain_values
from armillary.features.angles import DEGREES, check_position
from armillary.features.expression import Node, names_of
from armillary.features.measured import Measured
from armillary.features.query import names_in
from armillary.features.schema import Address
from armillary.features.sky import AXES, MAIN, find_position
from armillary.io.concat import all_columns, concat
from armillary.io.filter import MissingCodes, schema_of
from armillary.io.join import Join, held_rows, renamed
from armillary.io.options import IngestSelection
from armillary.io.scan import RowFilter, scan, scan_all
from armillary.io.table import (
    TEXT,
    Field,
    Piece,
    SourceTable,
    as_found,
    described,
    elements,
    strays_in,
    to_numpy,
)
from armillary.kernels.sky import Floats, Neighbours, SkyIndex

ASSUMED_ROWS = 2**20  # of a piece that cannot estimate its length
TIE = 1e-12  # in degrees: separations that differ by less are equal
REMEDY = "Name the columns with --sky 'RA,DEC', or those of both tables with --sky 'RA,DEC=RA,DEC'."

MATCH_FIELDS = [
    Field(name, pa.float64() if unit else pa.bool_(), attrs=described(unit, description))
    for name, unit, description in (
        ("separation_arcsec", "arcsec", "Angle between the row and its match"),
        ("best_match", None, "Whether no other row is closer to the same match"),
        ("ambiguous_match", None, "Whether it has a second candidate, or shares its match"),
    )
]


@dataclass(frozen=True, eq=False)
class PositionReader:
    """Reads a table's positions from its batches, in degrees."""

    trees: list[Node]
    addresses: dict[str, Address]
    fields: dict[str, Field]
    ucds: dict[str, str]  # that let later commands find the same position
    codes: MissingCodes

    @classmethod
    def of(cls, table: SourceTable, sky: str | None) -> Self:
        schema = schema_of(table)
        position = find_position(schema, sky, REMEDY)
        trees = [schema.tree(text) for text in position]
        if not all(map(names_of, trees)):
            raise ArmillaryError(f"--sky {sky!r} must name columns of {table.name}.")
        addresses = {name: schema.addresses[name] for name in names_in(*trees)}
        fields = {name: table.fields[name] for name, _ in addresses.values()}
        ucds = {}
        with suppress(ArmillaryError):  # a UCD cannot stand for an expression of the user's
            if find_position(schema, list(fields)) == position:
                ucds = {n: f"{axis.ucd};{MAIN}" for n, axis in zip(fields, AXES, strict=True)}
        return cls(trees, addresses, fields, ucds, MissingCodes())

    def read(self, batch: pa.Table, origin: str) -> tuple[Floats, Floats]:
        batch = self.codes.blank(batch, self.fields.values(), origin)

        @cache
        def lookup(name: str) -> Measured:
            variable, element = self.addresses[name]
            field = as_found(self.fields[variable], batch)
            if field.type == TEXT != self.fields[variable].type:
                stray = strays_in(batch).get(variable, "text")
                raise ArmillaryError(
                    f"A position needs numbers in {variable}, which holds {stray}. "
                    "Fix that cell, or name its word with --missing."
                )
            arrays = to_numpy(elements(batch, field, origin), field)
            values, nulls = (a if a is None or element is None else a[:, element] for a in arrays)
            return Measured(values, unknown=nulls)

        try:
            ra, dec = (np.asarray(plain_values(tree, lookup), np.float64) for tree in self.trees)
            check_position(ra, dec, ", ".join(self.addresses))
        except ArmillaryError as error:
            raise ArmillaryError(f"Cannot match {origin}. {error.args[0]}") from None
        return ra, dec

    def index(self, rows: pa.Table, origin: str, radius: float) -> SkyIndex:
        return SkyIndex(*self.read(rows, origin), radius)


@dataclass(frozen=True, eq=False)
class Nearby:
    """A join that keeps only the rows near some position of an index, and adds which that is."""

    position: PositionReader
    index: SkyIndex

    @property
    def fields(self) -> dict[str, Field]:
        added = Field("<nearest>", pa.int64()), Field("<separation>", pa.float64())
        return {field.name: field for field in added}

    @property
    def needs(self) -> list[str]:
        return list(self.position.fields)

    def neighbours(self, batch: pa.Table, origin: str) -> Neighbours:
        return self.index.neighbours(*self.position.read(batch, origin))

    def extend(self, batch: pa.Table, origin: str) -> tuple[pa.Table, Counter[str]]:
        found = self.neighbours(batch, origin)
        near = batch.take(found.rows)
        for name, values in zip(self.fields, (found.nearest, found.separation), strict=True):
            near = near.append_column(name, pa.array(values))
        return near, Counter(matched=len(near), unmatched=len(batch) - len(near))


@dataclass(frozen=True, eq=False)
class SkyJoin(Join):
    """Gives each row the columns of the nearest row of the second table within the radius."""

    nearby: Nearby
    radius: str
    # For each row that is held: how many of our rows have it as their nearest, and how close.
    takers: NDArray[np.int64]
    closest: Floats
    n_rows: int  # of the second table, held or not

    @property
    def needs(self) -> list[str]:
        return self.nearby.needs

    def extend(self, batch: pa.Table, origin: str) -> tuple[pa.Table, Counter[str]]:
        rows, nearest, separation, has_second = self.nearby.neighbours(batch, origin)

        def spread(values: NDArray[Any], elsewhere: Any) -> NDArray[Any]:
            whole = np.full(len(batch), elsewhere, values.dtype)
            whole[rows] = values
            return whole

        is_ambiguous = has_second | (self.takers[nearest] > 1)
        batch, counts = self.with_rows(
            batch,
            spread(nearest, -1),
            spread(separation / DEGREES["arcsec"], np.nan),
            spread(separation <= self.closest[nearest] + TIE, False),
            spread(is_ambiguous, False),
        )
        return batch, counts + Counter(ambiguous=int(is_ambiguous.sum()))

    def no_match(self, table: str) -> str:
        return (
            f"No row of {table} lies within {self.radius} of a row of {self.name}. Check --radius, "
            "and that positions which are not in degrees have a unit."
        )

    def recorded_in(self, table: SourceTable) -> SourceTable:
        """Mark our position as the main one, since the table now has two."""
        table = super().recorded_in(table)
        fields, ucds = dict(table.fields), self.nearby.position.ucds
        for name in fields.keys() & ucds.keys():
            fields[name] = fields[name]._replace(attrs={**fields[name].attrs, "ucd": ucds[name]})
        used = {
            "joined_rows": self.n_rows,
            "joined_rows_matched": int(np.count_nonzero(self.takers)),
        }
        return replace(table, fields=fields, matches={"ambiguous": 0, **table.matches, **used})


def join_by_position(
    our_parts: Sequence[SourceTable],
    theirs: SourceTable,
    selection: IngestSelection,
    scratch: Path | None,
) -> SkyJoin:
    """Hold the second table's rows that may match, and find how our rows compete for them."""
    known, radius = all_columns(our_parts), selection.radius_degrees
    our_position, their_position = _positions(known, theirs, selection)
    ours = concat(our_parts, list(our_position.fields))
    near_ours = None
    if _likely_rows(theirs) > _likely_rows(ours):
        ours = scan_all(ours)
        near_ours = Nearby(their_position, our_position.index(held_rows(ours), ours.name, radius))
    theirs = scan(theirs, list(theirs.fields), RowFilter(join=near_ours), None)
    values = held_rows(theirs)
    nearby = Nearby(our_position, their_position.index(values, theirs.name, radius))

    takers, closest = np.zeros(len(values), np.int64), np.full(len(values), np.inf)
    pairs = scan(ours, list(nearby.fields), RowFilter(join=nearby), scratch)
    for batch in pairs.batches(pairs.fields.values()):
        nearest, separation = (column.to_numpy() for column in batch.columns)
        np.add.at(takers, nearest, 1)
        np.minimum.at(closest, nearest, separation)
    fields = renamed([*theirs.fields.values(), *MATCH_FIELDS], known)
    values = values.rename_columns(list(fields)[: len(theirs.fields)])
    n_rows = sum(theirs.matches.values()) or len(values)
    return SkyJoin(
        theirs.name, values, fields, nearby, str(selection.radius), takers, closest, n_rows
    )


def _positions(
    ours: SourceTable, theirs: SourceTable, selection: IngestSelection
) -> tuple[PositionReader, PositionReader]:
    """Both tables' positions, with their missing codes."""
    our_sky, has_both, their_sky = selection.sky_text.partition("=")
    if our_sky and not has_both and _has(theirs, our_sky):  # one pair serves each table that has it
        our_sky, their_sky = our_sky * _has(ours, our_sky), our_sky
    our_position = PositionReader.of(ours, our_sky)
    their_position = PositionReader.of(theirs, their_sky)

    added = renamed(theirs.fields.values(), ours)
    codes = MissingCodes.of(replace(ours, fields=ours.fields | added), selection.missing)
    # A column of the second table takes the codes for its old name and for its new one.
    their_codes = {
        old: [*codes.by_column.get(old, ()), *codes.by_column.get(new, ())]
        for old, new in zip(theirs.fields, added, strict=True)
    }
    their_codes = {name: found for name, found in their_codes.items() if found}
    return (
        replace(our_position, codes=codes),
        replace(their_position, codes=MissingCodes(their_codes)),
    )


def _has(table: SourceTable, sky: str) -> bool:
    with suppress(ArmillaryError):
        return bool(PositionReader.of(table, sky))
    return False


def _likely_rows(table: SourceTable) -> int:
    return sum(
        piece.likely_rows
        if isinstance(piece, Piece) and (piece.rows or piece.is_text)
        else ASSUMED_ROWS
        for piece in table.pieces
    )
