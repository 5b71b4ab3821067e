"""A table of known length as arrays: in a store, in memory, or read lazily from its files."""

import os
import shutil
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
import pyarrow as pa
import xarray as xr

from armillary import progress
from armillary.errors import ArmillaryError
from armillary.io.table import TEXT, Field, Piece, SourceTable, elements, read_batches, to_numpy
from armillary.parallel.lazy import even_chunks
from armillary.store.arrays import StoredArray
from armillary.store.columns import block_rows, mask_name
from armillary.store.stores import chunk_rows, create_group, write_sparse

MAX_CUTS = 8  # of a piece that must be read from its start


@dataclass(frozen=True, eq=False)
class Span:
    """A range of rows, with the pieces that hold them."""

    pieces: Sequence[Piece]
    skip: int
    rows: int

    def blocks(self, fields: Sequence[Field], size: int) -> Iterator[list[pa.ChunkedArray]]:
        """Yield the flattened values of each field, `size` rows at a time."""
        batches, left = self._batches(fields), None
        for wanted in even_chunks(self.rows, size):
            parts: list[list[pa.Array]] = [[] for _ in fields]
            while wanted:
                origin, batch = left or next(batches)
                left = (origin, batch.slice(wanted)) if len(batch) > wanted else None
                batch = batch.slice(0, wanted)
                for part, field in zip(parts, fields, strict=True):
                    part += elements(batch, field, origin).chunks
                wanted -= len(batch)
            yield [pa.chunked_array(p, f.stored) for p, f in zip(parts, fields, strict=True)]

    def _batches(self, fields: Sequence[Field]) -> Iterator[tuple[str, pa.Table]]:
        skip = self.skip
        for piece in self.pieces:
            if any(field.name in piece.names for field in fields):
                yield from ((piece.origin, batch) for batch in read_batches(piece, fields, skip))
            else:
                yield piece.origin, pa.table({"": pa.nulls((piece.rows or 0) - skip)})
            skip = 0
        raise ArmillaryError(f"{self.pieces[-1].origin} has fewer rows than it declares.")


def write_table(
    table: SourceTable,
    template: xr.Dataset,
    folder: Path,
    earlier: Mapping[str, StoredArray] = {},
) -> None:
    """Write a group like `template` with the table's rows, reusing chunks of `earlier` arrays."""
    starts = _starts(table)
    size = chunk_rows(template, starts[-1])
    arrays = create_group(template, folder, starts[-1], size)
    write_sparse(xr.Dataset(table.sparse), folder)
    fields = [field for name, field in table.fields.items() if name not in table.sparse]
    old = next(filter(None, map(earlier.get, table.fields)), None)
    n_linked = old.layout.shape[0] // size if old else 0
    changed = [field for field in fields if not _link(field, earlier, arrays, n_linked)]
    tasks, counts = [], []
    for wanted, start, stop in (
        (changed, 0, n_linked * size),
        (fields, n_linked * size, starts[-1]),
    ):
        for first, last in pairwise(_runs(table, starts, range(start, stop, size), stop)):
            if wanted and last > first:
                span = _span(table, starts, first, last)
                write = partial(_write_run, span, wanted, arrays, first // size)
                tasks.append(dask.delayed(write, name=f"write-{uuid4().hex}", traverse=False)())
                counts.append(span.rows)
    progress.compute(tasks, counts, "Writing")


def loaded_dataset(table: SourceTable) -> xr.Dataset:
    fields, starts = list(table.fields.values()), _starts(table)
    (columns,) = _span(table, starts, 0, starts[-1]).blocks(fields, max(starts[-1], 1))
    return table.dataset(dict(zip(table.fields, map(to_numpy, columns, fields), strict=True)))


def lazy_dataset(table: SourceTable, token: str) -> xr.Dataset:
    """Return a catalogue that reads only the columns and blocks that a computation asks for."""
    starts = _starts(table)
    bounds = _block_bounds(table, starts, block_rows(table.dataset().data_vars.values()))
    spans = [_span(table, starts, first, last) for first, last in pairwise(bounds)]
    name = f"span-{token}"
    graph = {(name, number): span for number, span in enumerate(spans)}
    lazy = da.Array(graph, name, (tuple(span.rows for span in spans),), meta=np.empty(0, object))

    def column(number: int, field: Field, part: int) -> da.Array:
        axes = {f"axis{axis}": size for axis, size in enumerate(field.shape)}
        return da.blockwise(
            partial(_read_column, field, part),
            ("row", *axes),
            lazy,
            ("row",),
            new_axes=axes,
            name=f"read-{number}-{part}-{token}",
            meta=np.empty((0,) * (1 + len(axes)), bool if part else field.dtype),
        )

    return table.dataset(
        {
            field.name: (column(number, field, 0), field.has_mask and column(number, field, 1))
            for number, field in enumerate(table.fields.values())
        }
    )


def _read_column(field: Field, part: int, span: Span) -> Any:
    return to_numpy(next(span.blocks([field], span.rows))[0], field)[part]


def _write_run(
    span: Span, fields: Sequence[Field], arrays: Mapping[str, StoredArray], first_chunk: int
) -> None:
    size = arrays[fields[0].name].layout.chunk[0]
    for number, block in enumerate(span.blocks(fields, size), first_chunk):
        for field, column in zip(fields, block, strict=True):
            for name, values in zip(_array_names(field), _to_store(column, field), strict=False):
                arrays[name].write(number, values)


def _to_store(column: pa.ChunkedArray, field: Field) -> Sequence[Any]:
    """Text stays in Arrow, which spares making a Python string of every cell."""
    return [column] if field.type == TEXT else to_numpy(column, field)


def _array_names(field: Field) -> list[str]:
    return [field.name, mask_name(field.name)] if field.has_mask else [field.name]


def _link(
    field: Field,
    earlier: Mapping[str, StoredArray],
    arrays: Mapping[str, StoredArray],
    n_chunks: int,
) -> bool:
    """Hard-link a column's first chunks from the earlier store, if their layout is the same."""
    pairs = [(old, arrays[name]) for name in _array_names(field) if (old := earlier.get(name))]
    if len(pairs) < len(_array_names(field)) or not all(
        old.can_share_with(new) for old, new in pairs
    ):
        return False
    for old, new in pairs:
        for number in range(n_chunks):
            try:
                os.link(old.path(number), new.path(number))
            except OSError:  # a file system without hard links
                shutil.copyfile(old.path(number), new.path(number))
    return True


def _starts(table: SourceTable) -> list[int]:
    return [0, *accumulate(piece.rows for piece in table.pieces)]


def _span(table: SourceTable, starts: Sequence[int], first: int, last: int) -> Span:
    low, high = bisect_right(starts, first) - 1, bisect_left(starts, last)
    return Span(table.pieces[low:high], first - starts[low], last - first)


def _runs(table: SourceTable, starts: Sequence[int], chunks: range, stop: int) -> list[int]:
    """Choose the row at which each task starts: every chunk, unless reaching it wastes reading."""
    cuts = [chunks.start]
    for row in chunks[1:]:
        number = bisect_right(starts, row) - 1
        if table.pieces[number].seeks or 4 * (row - starts[number]) <= row - cuts[-1]:
            cuts.append(row)
    return [*cuts, stop]


def _block_bounds(table: SourceTable, starts: Sequence[int], size: int) -> list[int]:
    """Cut blocks of `size` rows if pieces can seek, or else of whole pieces or large parts."""
    if all(piece.seeks for piece in table.pieces):
        return [0, *accumulate(even_chunks(starts[-1], size))]
    bounds = [0]
    for start, stop in pairwise(starts):
        if stop - bounds[-1] > size and start > bounds[-1]:
            bounds.append(start)
        if (cuts := min((stop - start) // (4 * size + 1) + 1, MAX_CUTS)) > 1:
            bounds += [start + (stop - start) * part // cuts for part in range(1, cuts)]
    return [*bounds, starts[-1]]
