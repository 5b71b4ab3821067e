"""The first pass over a table whose length and types are not yet known.

Each piece is parsed, filtered and spilled to disk on its own, on any worker. The columns' types
are decided only afterwards, so a cell on the last line counts as much as one on the first.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import dask
import numpy as np
import pyarrow as pa
import xarray as xr
from numpy.typing import NDArray
from toolz import partition_all

from armillary import progress
from armillary.io.concat import all_columns, as_table, concat, refuse_as_text
from armillary.io.filter import MissingCodes, WhereFilter
from armillary.io.join import Joiner
from armillary.io.table import (
    TEXT,
    Field,
    MemoryPiece,
    Piece,
    SourceTable,
    element_type,
    has_nulls,
    plain_type,
    read_batches,
    strays_in,
    wider,
)
from armillary.options.spelling import spell
from armillary.stats.additive import SumDict
from armillary.stats.sampling import MAX_KEY, Keys, cutoff_for, keys_of, lowest
from armillary.store.columns import BLOCK_ROWS
from armillary.store.sparse import rows_at

MAX_TASKS = 512
PIECE_KEYS = 2**40  # row numbers set aside for each piece, while its length is unknown


@dataclass(frozen=True)
class RowFilter:
    """The steps that each batch of rows goes through, in this order."""

    codes: MissingCodes = field(default_factory=MissingCodes)
    join: Joiner | None = None
    condition: WhereFilter | None = None
    sample: float | None = None
    seed: int = 0

    @property
    def is_idle(self) -> bool:
        return not (self.codes.by_column or self.join or self.condition or self.sample)

    @property
    def needs(self) -> list[str]:
        """The columns that it reads, whether or not they are kept."""
        return [
            *(self.join.needs if self.join else ()),
            *(self.condition.table.fields if self.condition else ()),
        ]


def stacked_tables(tables: Sequence[SourceTable | xr.Dataset]) -> SourceTable:
    """Concatenate these tables, with all their columns."""
    parts = [as_table(table) for table in tables]
    return concat(parts, list(all_columns(parts).fields))


def scan_all(table: SourceTable, scratch: Path | None = None) -> SourceTable:
    """Scan a table, keeping every row and column."""
    return scan(table, list(table.fields), RowFilter(), scratch)


def scan(
    table: SourceTable, names: Sequence[str], row_filter: RowFilter, scratch: Path | None
) -> SourceTable:
    """Return the named columns in pieces of known length, in `scratch` or else in memory."""
    if table.sizes is not None and row_filter.is_idle:
        return table.only(names)
    fields = table.fields | (row_filter.join.fields if row_filter.join else {})
    dense = [name for name in names if name not in table.sparse]
    job = _Job(fields, dense, row_filter, scratch, bool(table.sparse))
    draws = _draws(table, job)
    results = job.run(table.pieces, draws, "Reading")
    strays = {name: note for result in results[::-1] for name, note in result.strays.items()}
    final = _final_fields(job, results, strays)
    # Numbers that have proved to be text are read again, since "007" does not come back from 7.
    texts = {name for name in dense if final[name].type == TEXT}
    stale = [n for n, result in enumerate(results) if result.numeric(texts)]
    for number in stale:
        if getattr(piece := table.pieces[number], "is_text", False) is not True:
            name, held = results[number].numeric(texts)[0]
            origin = piece.origin if isinstance(piece, Piece) else table.name
            refuse_as_text(name, held, origin, strays.get(name, "other rows"))
    if stale:
        again = replace(job, fields=fields | {name: final[name] for name in texts})
        redone = again.run([table.pieces[n] for n in stale], [draws[n] for n in stale], "Reading")
        for number, result in zip(stale, redone, strict=True):
            results[number] = result
    _report(row_filter, results, {name: strays[name] for name in dense if name in strays})
    sparse = dict(table.only(name for name in names if name in table.sparse).sparse)
    if sparse and (row_filter.condition or row_filter.sample):
        starts = np.cumsum([0, *(table.sizes or ())])[:-1]
        rows = np.concatenate(
            [start + kept for start, r in zip(starts, results, strict=True) for kept in r.kept]
        )
        sparse = {name: rows_at(matrix, rows) for name, matrix in sparse.items()}
    pieces = [piece for result in results for piece in result.pieces]
    fields = {name: final.get(name, fields[name]) for name in names}
    matches = sum((result.matches for result in results), Counter[str]())
    return replace(table, fields=fields, pieces=pieces, sparse=sparse, matches=matches)


class _Draw(NamedTuple):
    """The rows of a piece that are in a sample: those whose keys are below `cutoff`."""

    first_row: int = 0
    cutoff: int = MAX_KEY + 1


@dataclass
class _Result:
    """What the scan of one piece found."""

    rows: int = 0
    pieces: list[Piece] = field(default_factory=list)
    types: set[tuple[str, pa.DataType]] = field(default_factory=set)  # found in each column
    nullable: set[str] = field(default_factory=set)
    strays: dict[str, str] = field(default_factory=dict)
    kept: list[NDArray[np.intp]] = field(default_factory=list)
    extremes: SumDict = field(default_factory=SumDict)
    matches: Counter[str] = field(default_factory=Counter)

    def numeric(self, texts: set[str]) -> list[tuple[str, pa.DataType]]:
        return [(n, held) for n, held in self.types if n in texts and held not in (TEXT, pa.null())]


@dataclass(frozen=True, eq=False)
class _Job:
    """The settings of a scan, which each task receives."""

    fields: dict[str, Field]
    names: Sequence[str]  # to keep; none, to count only
    row_filter: RowFilter
    scratch: Path | None
    tracks_rows: bool

    def run(self, pieces: Sequence[Any], draws: Sequence[_Draw], description: str) -> list[_Result]:
        size = -(-len(pieces) // MAX_TASKS) or 1
        # A key of its own sends a joined table to each worker once, and not with every task.
        job = dask.delayed(self, name=f"job-{uuid4().hex}", traverse=False)
        tasks, rows = [], []
        for group in partition_all(size, zip(pieces, draws, strict=True)):
            # Only the pieces that Dask has yet to compute are arguments, which it searches.
            known = [(piece if isinstance(piece, Piece) else None, draw) for piece, draw in group]
            name = f"scan-{uuid4().hex}"
            task = dask.delayed(partial(_Job._scan_group, known), name=name, traverse=False)
            tasks.append(task(job, *(piece for piece, _ in group if not isinstance(piece, Piece))))
            rows.append(sum(piece.likely_rows if piece else 1 for piece, _ in known))
        return [one for group in progress.compute(tasks, rows, description) for one in group]

    @staticmethod
    def _scan_group(
        known: Sequence[tuple[Any, _Draw]], job: "_Job", *computed: Piece
    ) -> list[_Result]:
        others = iter(computed)
        return [job._scan_piece(piece or next(others), draw) for piece, draw in known]

    def _scan_piece(self, piece: Piece, draw: _Draw) -> _Result:
        result, condition = _Result(), self.row_filter.condition
        if not draw.cutoff or (condition and not condition.may_hold(piece)):
            return result
        for batch, rows in self._filtered(piece, draw, result):
            result.strays = strays_in(batch) | result.strays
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
                result.pieces.append(self._spill(kept, piece.origin))
        return result

    def _filtered(
        self, piece: Piece, draw: _Draw, result: _Result
    ) -> Iterator[tuple[pa.Table, Any]]:
        """Yield the rows of each batch that are kept, with their positions in the piece."""
        steps, origin = self.row_filter, piece.origin
        names = [name for name in dict.fromkeys([*self.names, *steps.needs]) if name in piece.names]
        fields = [self.fields[name] for name in names or [min(piece.names & self.fields.keys())]]
        read = passed = 0
        for batch in read_batches(piece, fields):
            batch = steps.codes.blank(batch, fields, origin)
            if steps.join:
                batch, matches = steps.join.extend(batch, origin)
                result.matches += matches
            rows = np.arange(len(batch))
            if steps.condition:
                chosen, extremes = steps.condition.apply(batch, origin)
                rows = rows[chosen]
                result.extremes += extremes
            if draw.cutoff <= MAX_KEY:
                keys = keys_of(draw.first_row + passed, len(rows), steps.seed)
                rows, passed = rows[keys < np.uint64(draw.cutoff)], passed + len(rows)
            yield batch if len(rows) == len(batch) else batch.take(rows), read + rows
            read += len(batch)

    def _spill(self, batch: pa.Table, origin: str) -> Piece:
        names = frozenset(batch.column_names)
        if self.scratch is None:
            return MemoryPiece(origin, names, len(batch), batch)
        path = self.scratch / f"{uuid4().hex}.arrow"
        with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, batch.schema) as writer:
            writer.write_table(batch)
        return _SpilledPiece(origin, names, len(batch), path)


@dataclass(frozen=True)
class _SpilledPiece(Piece):
    path: Path

    def batches(self, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
        with pa.memory_map(str(self.path)) as file:
            values = pa.ipc.open_stream(file).read_all()
        yield values.select([field.name for field in fields]).slice(start)


def _draws(table: SourceTable, job: _Job) -> list[_Draw]:
    """Plan the sample. For a given count, the rows that pass the condition are counted first."""
    sample, seed, n_pieces = job.row_filter.sample, job.row_filter.seed, len(table.pieces)
    every_row = [_Draw()] * n_pieces
    if not sample:
        return every_row
    if sample < 1:
        return [_Draw(number * PIECE_KEYS, int(sample * MAX_KEY)) for number in range(n_pieces)]
    sizes = None if job.row_filter.condition else table.sizes
    if sizes is None:
        sizes = [
            one.rows for one in replace(job, names=[]).run(table.pieces, every_row, "Counting")
        ]
    starts, count = [0, *accumulate(sizes)], int(sample)
    if count >= starts[-1]:
        return every_row
    bound = np.uint64(cutoff_for(count + 1, starts[-1]))
    candidates = [_keys_up_to(bound, range(*span), seed) for span in pairwise(starts)]
    cutoff = lowest(np.concatenate(candidates), count)[1]
    return [
        _Draw(start, cutoff if (keys < np.uint64(cutoff)).any() else 0)
        for start, keys in zip(starts, candidates, strict=False)
    ]


def _keys_up_to(bound: np.uint64, rows: range, seed: int) -> Keys:
    blocks = (keys_of(row, min(BLOCK_ROWS, rows.stop - row), seed) for row in rows[::BLOCK_ROWS])
    return np.concatenate([np.empty(0, np.uint64), *(keys[keys <= bound] for keys in blocks)])


def _final_fields(
    job: _Job, results: Sequence[_Result], strays: Mapping[str, str]
) -> dict[str, Field]:
    """Give each column a type that can hold everything that was found in it."""
    types = {name: job.fields[name].type for name in job.names}
    for name, held in set().union(*(result.types for result in results)):
        types[name] = wider(types[name], held)
    nullable = set().union(*(result.nullable for result in results))
    final = {}
    for name, held in types.items():
        attrs = {**job.fields[name].attrs, **({"stray": strays[name]} if name in strays else {})}
        final[name] = job.fields[name]._replace(type=held, nullable=name in nullable, attrs=attrs)
    return final


def _report(row_filter: RowFilter, results: Sequence[_Result], strays: Mapping[str, str]) -> None:
    if row_filter.condition:
        row_filter.condition.refuse_sentinels([result.extremes for result in results])
    for name in strays:
        warnings.warn(
            spell(
                f"Column {name!r} is kept as text, because of {strays[name]}. "
                "If it should be numeric, fix such cells or name them with --missing."
            ),
            stacklevel=2,
        )
