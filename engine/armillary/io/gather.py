"""From sources and a request to one table of known length and types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import xarray as xr

from armillary.errors import ArmillaryError
from armillary.features.options import Names, Rules, listed
from armillary.io.filter import Codes, Filter, check_sample, chosen_columns, missing_words, narrowed
from armillary.io.join import Join, keys_of
from armillary.io.options import ReadOptions
from armillary.io.readers.text_layout import TextLayout
from armillary.io.sources import expand, read_all
from armillary.io.stack import as_table, in_order_of, overview, stack
from armillary.io.stage import RowFilter, stage
from armillary.io.table import TEXT, SourceTable, Wrapped
from armillary.store.files import SourceFile

SMALL_BYTES = 2**25  # files up to this size in all are parsed into memory
# What says which store a Dataset is, and so must not pass to one that is made from it.
IDENTITY = ("id", "grew_from", "ingested", "catalogue", "lost_catalogue", "results")


@dataclass(frozen=True)
class Request:
    """The keywords of `ingest` that decide what a catalogue holds."""

    columns: Names = None
    exclude: Names = None
    where: str | None = None
    sample: float | None = None
    seed: int = 0
    missing: Rules = None
    join: Any = None
    join_on: str | Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        check_sample(self.sample)
        if self.seed < 0:
            raise ArmillaryError(f"--seed cannot be negative, as {self.seed} is.")
        if self.join is not None:
            keys_of(self.join_on)
        elif self.join_on:
            raise ArmillaryError("--join-on needs a table to --join.")


def gather(
    sources: Sequence[Any],
    options: ReadOptions,
    request: Request,
    scratch: Path | None,
    earlier: xr.Dataset | None = None,
) -> tuple[SourceTable, str | None]:
    """The rows of the sources, below those of an `earlier` catalogue, and their decimal mark."""
    options = replace(options, blanks=missing_words(request.missing))
    old = None if earlier is None else _extensible(earlier)
    if old:
        options = replace(
            options, text=[*options.text, *(n for n, f in old.fields.items() if f.type == TEXT)]
        )
    read, decimal = read_alike(sources, options)
    read = [in_order_of(read[0] if earlier is None else earlier, one) for one in read]
    return assemble(read, options, request, None if is_small(sources) else scratch, old), decimal


def read_alike(sources: Sequence[Any], options: ReadOptions) -> tuple[list[Any], str | None]:
    """The layout of each source, and the one decimal mark of them all, if any shows one."""
    read = read_all(sources, options)
    if options.decimal:
        return read, options.decimal
    marks = [_decimal_mark(one) for one in read]
    if "," in marks and "." in marks:
        raise ArmillaryError(
            f"{sources[marks.index(',')]} has decimal commas, but {sources[marks.index('.')]} has "
            "points in its numbers. If those points group thousands, pass --decimal ','. "
            "Otherwise, --append each kind of file with its own --decimal."
        )
    if "," in marks and None in marks:  # their first rows show no mark, but later ones may
        return read_all(sources, replace(options, decimal=",")), ","
    return read, next(filter(None, marks), None)


def _decimal_mark(table: SourceTable | xr.Dataset) -> str | None:
    """The mark that the first rows of a text table show."""
    piece = table.pieces[0] if isinstance(table, SourceTable) and table.pieces else None
    while isinstance(piece, Wrapped):
        piece = piece.inner
    if not isinstance(layout := getattr(piece, "layout", None), TextLayout):
        return None
    has_fractions = any(field.type == pa.float64() for field in layout.fields.values())
    return layout.marks[-1] if has_fractions or layout.marks != "." else None


def assemble(
    read: Sequence[SourceTable | xr.Dataset],
    options: ReadOptions,
    request: Request,
    scratch: Path | None,
    old: SourceTable | None = None,
) -> SourceTable:
    tables = [as_table(one) for one in read]
    known = overview(tables)
    join = None if request.join is None else _join(known, request, options)
    known = replace(known, fields=known.fields | (join.fields if join else {}))
    names = chosen_columns(known, request.columns, request.exclude)
    if any(isinstance(one, xr.Dataset) for one in read) and (request.columns or request.exclude):
        tables = [
            as_table(narrowed(one, request.columns, request.exclude, request.where))
            if isinstance(one, xr.Dataset)
            else one
            for one in read
        ]
        known = replace(known, fields=known.fields | overview(tables).fields, frame=tables[0].frame)
    codes = Codes.of(known, request.missing)
    condition = Filter.of(known, request.where, codes.trusted) if request.where else None
    sieve = RowFilter(codes, join, condition, request.sample, request.seed, old is not None)
    own = [
        name for name in dict.fromkeys([*names, *sieve.needs]) if not (join and name in join.fields)
    ]
    allow_gaps = bool(listed(request.columns))
    table = stage(stack(tables, own, allow_gaps), names, sieve, scratch)
    if old:
        table = stack([old, table], list(old.fields | table.fields), allow_gaps)
    if not sum(table.sizes or ()) and not any(matrix.shape[0] for matrix in table.sparse.values()):
        narrowing = f" that meet --where {request.where!r}" if request.where else ""
        raise ArmillaryError(
            f"{table.name} has no rows{narrowing or ' in the sample' * bool(request.sample)}."
        )
    frame = table.frame.copy()
    frame.attrs = {key: value for key, value in frame.attrs.items() if key not in IDENTITY}
    return replace(table, frame=frame)


def _extensible(catalogue: xr.Dataset) -> SourceTable:
    """A stored catalogue, whose columns without any value have no type yet."""
    table = as_table(catalogue)
    empty = {name for name in table.fields if catalogue.variables[name].attrs.get("empty")}
    untyped = {name: table.fields[name]._replace(type=pa.null(), nullable=True) for name in empty}
    pieces = [replace(piece, names=piece.names - empty) for piece in table.pieces]
    return replace(table, fields=table.fields | untyped, pieces=pieces)


def is_small(sources: Sequence[Any]) -> bool:
    files = [one for one in sources if isinstance(one, SourceFile) and not one.is_folder]
    sizes = [(file.info["size"] or SMALL_BYTES) * (8 if file.compression else 1) for file in files]
    return len(files) == len(sources) and sum(sizes) < SMALL_BYTES


def _join(ours: SourceTable, request: Request, options: ReadOptions) -> Join:
    keys = keys_of(request.join_on)
    is_text = keys[0] in ours.fields and ours.fields[keys[0]].type == TEXT
    reading = ReadOptions(text=[*options.text, *keys[1:] * is_text], blanks=options.blanks)
    tables = [as_table(one) for one in read_all(expand(request.join), reading)]
    names = list(overview(tables).fields)
    return Join.of(ours, stage(stack(tables, names), names, RowFilter(), None), keys)
