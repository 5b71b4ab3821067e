"""The pass that must precede writing when a table's length and types are not yet known.

Each piece is parsed, filtered and parked on its own, on any worker. Only then are the columns'
types settled, so a cell on the last line counts as much as one on the first.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import dask
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from toolz import partition_all

from armillary import progress
from armillary.errors import ArmillaryError
from armillary.io.arrow import element_type, has_nulls, plain_type, read_batches, wider
from armillary.io.filter import Codes, Filter, allot
from armillary.io.join import Join
from armillary.io.stack import refuse_as_text
from armillary.io.table import TEXT, Field, Held, Piece, SourceTable
from armillary.store.sparse import rows_at

MAX_TASKS = 512


@dataclass(frozen=True)
class RowFilter:
    """What happens to rows on their way in, in this order."""

    codes: Codes | None = None
    join: Join | None = None
    filter: Filter | None = None
    sample: float | None = None
    seed: int = 0
    is_later_batch: bool = False

    @property
    def is_idle(self) -> bool:
        return not (
            self.join or self.filter or self.sample or (self.codes and self.codes.by_column)
        )

    @property
    def needs(self) -> list[str]:
        """The columns that it reads, whether or not they are kept."""
        return [
            *([self.join.key] if self.join else ()),
            *(self.filter.table.fields if self.filter else ()),
        ]


def stage(
    table: SourceTable, names: Sequence[str], sieve: RowFilter, scratch: Path | None
) -> SourceTable:
    """The named columns, in pieces of known length. Without `scratch`, they are held in memory."""
    if table.sizes is not None and sieve.is_idle:
        return table.only(names)
    fields = table.fields | (sieve.join.fields if sieve.join else {})
    dense = [name for name in names if name not in table.sparse]
    job = _Job(fields, dense, sieve, scratch, bool(table.sparse))
    shares = _shares(table, job)
    results = job.run(table.pieces, shares, "Reading")
    strays = {name: note for result in results[::-1] for name, note in result.strays.items()}
    settled = _settled(job, results, strays)
    # Numbers that have proved to be text are read again, since "007" does not come back from 7.
    texts = {name for name in dense if settled[name].type == TEXT}
    stale = [n for n, result in enumerate(results) if result.numeric(texts)]
    for number in stale:
        if getattr(piece := table.pieces[number], "is_text", False) is not True:
            name, held = results[number].numeric(texts)[0]
            origin = piece.origin if isinstance(piece, Piece) else table.name
            refuse_as_text(name, held, origin, strays.get(name, "other rows"))
    if stale:
        again = replace(job, fields=fields | {name: settled[name] for name in texts})
        redone = again.run([table.pieces[n] for n in stale], [shares[n] for n in stale], "Reading")
        for number, result in zip(stale, redone, strict=True):
            results[number] = result
    _report(table, sieve, results, {name: strays[name] for name in dense if name in strays})
    sparse = dict(table.only(name for name in names if name in table.sparse).sparse)
    if sparse and (sieve.filter or sieve.sample):
        starts = np.cumsum([0, *(table.sizes or ())])[:-1]
        rows = np.concatenate(
            [start + kept for start, r in zip(starts, results, strict=True) for kept in r.kept]
        )
        sparse = {name: rows_at(matrix, rows) for name, matrix in sparse.items()}
    pieces = [piece for result in results for piece in result.pieces]
    return replace(
        table, fields={n: settled.get(n, fields[n]) for n in names}, pieces=pieces, sparse=sparse
    )


class _Share(NamedTuple):
    """A piece's part in a sample of a given count: so many of so many rows."""

    number: int
    taken: int | None = None
    rows: int = 0


@dataclass
class _Result:
    rows: int = 0
    pieces: list[Piece] = field(default_factory=list)
    types: set[tuple[str, pa.DataType]] = field(default_factory=set)  # that were not expected
    nullable: set[str] = field(default_factory=set)
    strays: dict[str, str] = field(default_factory=dict)
    kept: list[NDArray[np.intp]] = field(default_factory=list)
    extremes: list[Any] = field(default_factory=list)
    matches: int = 0

    def numeric(self, texts: set[str]) -> list[tuple[str, pa.DataType]]:
        return [(n, held) for n, held in self.types if n in texts and held not in (TEXT, pa.null())]


@dataclass(frozen=True, eq=False)
class _Job:
    fields: dict[str, Field]
    names: Sequence[str]  # to keep; none, to count only
    sieve: RowFilter
    scratch: Path | None
    tracks_rows: bool

    def run(
        self, pieces: Sequence[Any], shares: Sequence[_Share], description: str
    ) -> list[_Result]:
        size = -(-len(pieces) // MAX_TASKS) or 1
        groups = list(partition_all(size, zip(pieces, shares, strict=True)))
        job = dask.delayed(self._each, name=f"stage-{uuid4().hex}", traverse=False)
        tasks = [
            job([share._asdict() for _, share in group], *(_opaque(piece) for piece, _ in group))
            for group in groups
        ]
        rows = [sum(p.likely_rows if isinstance(p, Piece) else 1 for p, _ in g) for g in groups]
        done = progress.compute(tasks, rows, description)
        return [result for results in done for result in results]

    def _each(self, shares: list[dict[str, Any]], *pieces: Any) -> list[_Result]:
        bare = [piece.piece if isinstance(piece, _Opaque) else piece for piece in pieces]
        return [self._one(p, _Share(**share)) for p, share in zip(bare, shares, strict=True)]

    def _one(self, piece: Piece, share: _Share) -> _Result:
        result = _Result()
        if share.taken == 0 or (self.sieve.filter and not self.sieve.filter.may_hold(piece)):
            return result
        for batch, rows in self._sieved(piece, share, result):
            notes = (batch.schema.metadata or {}).items()
            result.strays = {name.decode(): note.decode() for name, note in notes} | result.strays
            result.rows += len(rows)
            if self.tracks_rows:
                result.kept.append(rows)
            present = set(batch.column_names)
            kept = batch.select([name for name in self.names if name in present])
            for name, column in zip(kept.column_names, kept.columns, strict=True):
                result.types.add((name, plain_type(element_type(column.type))))
                if has_nulls(column):
                    result.nullable.add(name)
            result.nullable |= set(self.names) - present
            if len(rows) and self.names:
                result.pieces.append(self._park(kept, piece.origin))
        return result

    def _sieved(
        self, piece: Piece, share: _Share, result: _Result
    ) -> Iterator[tuple[pa.Table, Any]]:
        """Each batch's remaining rows, with their positions in the piece."""
        sieve, origin = self.sieve, piece.origin
        names = [name for name in dict.fromkeys([*self.names, *sieve.needs]) if name in piece.names]
        fields = [self.fields[name] for name in names or [min(piece.names & self.fields.keys())]]
        rng = np.random.default_rng([sieve.seed, share.number])
        if share.taken is not None:
            drawn = np.sort(rng.choice(share.rows, share.taken, replace=False, shuffle=False))
        read = passed = 0
        for batch in read_batches(piece, fields):
            rows = np.arange(len(batch))
            if sieve.codes and sieve.codes.by_column:
                batch = sieve.codes.blank(batch, fields, origin)
            if sieve.join:
                batch, matches = sieve.join.extend(batch, origin)
                result.matches += matches
                if sieve.codes:
                    batch = sieve.codes.blank(batch, sieve.join.fields.values(), origin)
            if sieve.filter:
                chosen, extremes = sieve.filter.apply(batch, origin)
                rows = rows[chosen]
                result.extremes += [extremes] if extremes else []
            if share.taken is not None:
                span = slice(*np.searchsorted(drawn, [passed, passed + len(rows)]))
                rows, passed = rows[drawn[span] - passed], passed + len(rows)
            elif sieve.sample and sieve.sample < 1:
                rows = rows[rng.random(len(rows)) < sieve.sample]
            yield batch if len(rows) == len(batch) else batch.take(rows), read + rows
            read += len(batch)

    def _park(self, batch: pa.Table, origin: str) -> Piece:
        names = frozenset(batch.column_names)
        if self.scratch is None:
            return Held(origin, names, len(batch), batch)
        path = self.scratch / f"{uuid4().hex}.arrow"
        with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, batch.schema) as writer:
            writer.write_table(batch)
        return _Parked(origin, names, len(batch), path)


@dataclass(frozen=True)
class _Parked(Piece):
    path: Path

    def batches(self, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
        with pa.memory_map(str(self.path)) as file:
            values = pa.ipc.open_stream(file).read_all()
        yield values.select([field.name for field in fields]).slice(start)


class _Opaque:
    """A piece that Dask must not search for tasks."""

    def __init__(self, piece: Piece) -> None:
        self.piece = piece


def _opaque(piece: Any) -> Any:
    return _Opaque(piece) if isinstance(piece, Piece) else piece


def _shares(table: SourceTable, job: _Job) -> list[_Share]:
    """A sample of a given count needs the rows counted first, by the filter's columns alone."""
    shares = [_Share(number) for number in range(len(table.pieces))]
    sieve = job.sieve
    if not sieve.sample or sieve.sample < 1:
        return shares
    sizes = None if sieve.filter else table.sizes
    if sizes is None:
        sizes = [
            result.rows for result in replace(job, names=[]).run(table.pieces, shares, "Counting")
        ]
    counts = allot(int(sieve.sample), sizes, sieve.seed)
    return [_Share(number, *pair) for number, pair in enumerate(zip(counts, sizes, strict=True))]


def _settled(job: _Job, results: Sequence[_Result], strays: Mapping[str, str]) -> dict[str, Field]:
    """Each column with a type for all that was found in it."""
    types = {name: job.fields[name].type for name in job.names}
    for name, held in set().union(*(result.types for result in results)):
        types[name] = wider(types[name], held)
    nullable = set().union(*(result.nullable for result in results))
    settled = {}
    for name, held in types.items():
        attrs = {**job.fields[name].attrs, **({"stray": strays[name]} if name in strays else {})}
        settled[name] = job.fields[name]._replace(type=held, nullable=name in nullable, attrs=attrs)
    return settled


def _report(
    table: SourceTable, sieve: RowFilter, results: Sequence[_Result], strays: Mapping[str, str]
) -> None:
    if sieve.filter:
        sieve.filter.refuse_sentinels([found for result in results for found in result.extremes])
    if sieve.join and not any(result.matches for result in results):
        unmatched = (
            f"No {sieve.join.key} of {table.name} occurs in {sieve.join.name}, whose ids are "
            f"such as {sieve.join.ids[0] if len(sieve.join.ids) else 'none'}. Check --join-on."
        )
        if not (sieve.filter or sieve.sample or sieve.is_later_batch):
            raise ArmillaryError(unmatched)
        warnings.warn(unmatched, stacklevel=2)  # the rows that match may be among those not read
    for name in strays:
        warnings.warn(
            f"Column {name!r} is kept as text, because of {strays[name]}. "
            "If it should be numeric, mend such cells or name them with --missing.",
            stacklevel=2,
        )
