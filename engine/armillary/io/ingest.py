"""`armillary.ingest`: any tables into one catalogue store."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import xarray as xr

from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.features.options import Names, Rules, listed
from armillary.features.reader import ColumnReader, with_limits
from armillary.io import opener
from armillary.io.append import AppendState, IngestedFile
from armillary.io.concat import FILE, all_columns, as_table, concat, in_order_of, with_file_column
from armillary.io.filter import (
    MissingCodes,
    WhereFilter,
    chosen_columns,
    flags_of,
    missing_words,
    narrowed,
    schema_of,
)
from armillary.io.join import IdJoin, column_annotations
from armillary.io.matching import SkyJoin, join_by_position
from armillary.io.materialize import write_table
from armillary.io.options import IngestSelection, ReadOptions, join_keys
from armillary.io.scan import RowFilter, scan, scan_all, stacked_tables
from armillary.io.sources import expand, is_path, linked_paths, needs_file_column
from armillary.io.table import POINT_OR_THOUSANDS, TEXT, SourceTable
from armillary.options.data import IngestOptions, Provenance
from armillary.options.spelling import spell
from armillary.store.atomic import PathLike, Unchanged, replacing
from armillary.store.files import SourceFile
from armillary.store.stores import stamped


@takes(IngestOptions)
def ingest(
    sources: Any,
    output: PathLike,
    *,
    columns: Names = None,
    exclude: Names = None,
    where: str | None = None,
    sample: float | None = None,
    seed: int = IngestOptions.seed,
    missing: Rules = None,
    undetected: Rules = None,
    limit_flags: Rules = None,
    limit: Rules = None,
    join: Any = None,
    join_on: str | Mapping[str, str] | None = None,
    radius: str | Any = None,
    sky: str | tuple[str, str] | None = None,
    append: bool = False,
    overwrite: bool = False,
    provenance: Provenance = None,
    **reading: Any,
) -> xr.Dataset:
    """Read tables into a catalogue store, and open it.

    Rows are streamed, so the tables may be far larger than memory.

    Parameters
    ----------
    sources : str, path-like, table or list
        A file, folder, glob or URL; a pandas, Dask, Arrow, astropy, xarray or AnnData table; or a
        list of these. Their columns are matched by name.
    output : str or path-like
        The store to write, such as ``"catalogue.zarr"``.
    **reading
        How to read a file whose layout is not detected: `format`, `table`, `transpose`,
        `delimiter`, `decimal`, `names`, `skip`, `text` and `encoding`.

    Returns
    -------
    xarray.Dataset
        The new catalogue, as `open` returns it. After a join, ``attrs["ingested"]["matches"]``
        counts the rows that were matched, ambiguous and unmatched.

    Examples
    --------
    >>> import tempfile
    >>> import armillary as arm
    >>> table = {"id": [1, 2, 3], "mag": [21.5, 26.0, 23.1]}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     bright = arm.ingest(table, f"{folder}/bright.zarr", where="mag < 25")
    ...     bright["id"].values.tolist()
    [1, 3]
    """
    options = ReadOptions.of(reading)
    limits = {"undetected": undetected, "limit_flags": limit_flags, "limit": limit}
    selection = IngestSelection(
        columns, exclude, where, sample, seed, missing, join, join_on, limits, radius, sky
    )
    given = _without_sample_sheet(expand(sources), selection)
    with replacing(output, overwrite or append, linked_paths(sources, join)) as draft:
        held = AppendState.of(output if append else None)
        files = [source for source in given if isinstance(source, SourceFile)]
        known = held.identified(files, whole=append)
        completed = held.completed_reading(options)
        if overwrite and held.is_among(known.values()):
            is_current = held.is_current(selection, options, known.values())
            held = held if is_current else AppendState.of(None)
        held.check(selection, options, known.values())
        lacking = held.lacking(options, known)
        new = [one for one in given if not isinstance(one, SourceFile) or one in lacking]
        if not new:
            raise Unchanged
        selection = held.completed(selection)
        table, decimal = _read_rows(new, completed, selection, draft.parent, held, append)
        template = stamped(table.dataset(), "catalogue", provenance)
        template = with_limits(template, strict=False, **selection.limits or {})
        added = [
            IngestedFile(known[one], completed.table, decimal)
            if isinstance(one, SourceFile)
            else None
            for one in new
        ]
        template.attrs |= held.attrs(selection, options, added)
        template.attrs["ingested"] |= {"matches": dict(table.matches)} if table.matches else {}
        write_table(table, template, draft, held.arrays)
    return opener.open(output)


def _without_sample_sheet(sources: list[Any], selection: IngestSelection) -> list[Any]:
    """A sample sheet often lies in the folder that it describes, but is none of its samples."""
    if not is_path(selection.join) or join_keys(selection.join_on)[0] not in (FILE, "sample"):
        return sources
    sheet = SourceFile(os.fspath(selection.join)).absolute
    others = [s for s in sources if not (isinstance(s, SourceFile) and s.absolute == sheet)]
    return others or sources


def _read_rows(
    sources: Sequence[Any],
    options: ReadOptions,
    selection: IngestSelection,
    scratch: Path,
    held: AppendState,
    may_grow: bool,
) -> tuple[SourceTable, str | None]:
    """Return the wanted rows below those that the store holds, and their decimal mark."""
    earlier, paths = held.catalogue, [file.fingerprint.path for file in held.files]
    options = replace(options, blanks=missing_words(selection.missing))
    old = None if earlier is None else _extensible(earlier)
    if old:
        texts = (name for name, field in old.fields.items() if field.type == TEXT)
        options = replace(options, text=[*options.text, *texts])
    read = opener.read_sources(sources, options, must_stack=bool(old and "X" not in old.fields))
    marks = {options.decimal or opener.decimal_of(one) for one in read}
    files: list[str] = []
    if FILE in old.fields if old else _wants_file_column(sources, selection, may_grow):
        read, files = with_file_column(read, sources, paths)
    read = [in_order_of(read[0] if earlier is None else earlier, one) for one in read]

    tables = [as_table(one) for one in read]
    known = all_columns(tables)
    spill = None if opener.is_small(sources) else scratch
    join: IdJoin | SkyJoin | None = None
    if selection.radius is not None:
        theirs = _second_table(known, marks, selection, options)
        join = join_by_position(tables, theirs, selection, spill)
    elif selection.join is not None and (samples := _samples_to_join(read, known, selection)):
        sheet = _join_by_id(samples, marks, selection, options)
        read = [sheet.annotate(one) if isinstance(one, xr.Dataset) else one for one in read]
        tables = [as_table(one) for one in read]
        known = all_columns(tables)
    elif selection.join is not None:
        join = _join_by_id(known, marks, selection, options)
        if join.key == FILE:
            join.check_samples(files, may_lack_all=old is not None)
    joined = join.fields if join else {}
    known = replace(known, fields=known.fields | joined)
    known = join.recorded_in(known) if join else known
    names = chosen_columns(known, selection.columns, selection.exclude)
    has_matrices = any(isinstance(one, xr.Dataset) for one in read)
    if has_matrices and (selection.columns or selection.exclude):
        tree = schema_of(known).condition(selection.where) if selection.where else None
        tables = [
            as_table(narrowed(one, selection.columns, selection.exclude, tree))
            if isinstance(one, xr.Dataset)
            else table
            for one, table in zip(read, tables, strict=True)
        ]
        known = replace(
            known, fields=known.fields | all_columns(tables).fields, frame=tables[0].frame
        )

    if any(map(listed, (limits := selection.limits or {}).values())):
        record = with_limits(known.dataset(), strict=True, **limits).attrs["features"]
        known = replace(known, frame=known.frame.assign_attrs(features=record))
        # Without its flags or its limits, a kept column would pass for measurements.
        query = ColumnReader(known.dataset()).query([*schema_of(known.only(names)).addresses])
        names = list(dict.fromkeys([*names, *query.variables]))
    if listed(selection.columns):
        # Flags that are not declared stay too, unless excluded, so that later commands see them.
        allowed = old.fields if old else chosen_columns(known, None, selection.exclude)
        flags = (flag for flag in flags_of(known, names) if flag in allowed)
        names = list(dict.fromkeys([*names, *flags]))
    codes = MissingCodes.of(known, selection.missing)
    known = replace(known, pieces=[piece for table in tables for piece in table.pieces])
    condition = WhereFilter.of(known, selection.where, codes.trusted) if selection.where else None
    join = join and join.without_codes(codes)
    row_filter = RowFilter(codes, join, condition, selection.sample, selection.seed)
    needed = [name for name in dict.fromkeys([*names, *row_filter.needs]) if name not in joined]
    allow_absent = bool(listed(selection.columns))
    table = concat(tables, needed, allow_absent)
    table = scan(table, names, row_filter, spill)
    if join and not (table := join.recorded_in(table)).matches["matched"]:
        if not (condition or selection.sample or old):  # else the matches may be in other rows
            raise ArmillaryError(join.no_match(table.name))
        warnings.warn(spell(join.no_match(table.name)), stacklevel=3)
    if old:
        whole = concat([old, table], list(old.fields | table.fields), allow_absent)
        table = replace(whole, matches=table.matches)
    if table.is_empty:
        which = f" that meet --where {selection.where!r}" if selection.where else ""
        which = which or (" in the sample" if selection.sample else "")
        raise ArmillaryError(f"{table.name} has no rows{which}.")
    return table, next((mark[0] for mark in marks if mark), None)


def _wants_file_column(sources: Sequence[Any], selection: IngestSelection, may_grow: bool) -> bool:
    """Return whether a new store gets `FILE`: for several files, or if an option names it."""
    key = join_keys(selection.join_on)[0] if selection.join_on else None
    texts = [*listed(selection.columns), *listed(selection.exclude), selection.where, key]
    is_named = any(re.search(rf"\b{FILE}\b", text) for text in texts if text)
    return is_named or ((len(sources) > 1 or may_grow) and needs_file_column(sources))


def _samples_to_join(
    read: Sequence[Any], known: SourceTable, selection: IngestSelection
) -> SourceTable | None:
    """Return the annotations of a matrix's columns, if the id to join by is among those."""
    key = join_keys(selection.join_on)[0]
    if key in known.fields or not isinstance(read[0], xr.Dataset):
        return None
    if key not in (notes := column_annotations(read[0])):
        return None
    return replace(known, fields=known.fields | as_table(notes).fields)


def _join_by_id(
    ours: SourceTable, our_marks: set[str | None], selection: IngestSelection, options: ReadOptions
) -> IdJoin:
    theirs = scan_all(_second_table(ours, our_marks, selection, options))
    return IdJoin.of(ours, theirs, join_keys(selection.join_on))


def _second_table(
    ours: SourceTable, our_marks: set[str | None], selection: IngestSelection, options: ReadOptions
) -> SourceTable:
    """Open the table to join. It often comes from elsewhere, so it shows its own decimal mark."""
    keys, sources = join_keys(selection.join_on), expand(selection.join)
    is_text = keys[0] in ours.fields and ours.fields[keys[0]].type == TEXT
    reading = ReadOptions(text=[*options.text, *keys[1:] * is_text], blanks=options.blanks)
    try:
        read = opener.read_sources(sources, reading)
    except ArmillaryError:
        if not options.decimal:
            raise
        # Numbers like 1,234 leave the mark open. Any other fault is raised again.
        read = opener.read_sources(sources, replace(reading, decimal=options.decimal))
    theirs = stacked_tables(read)
    marks = our_marks | set(map(opener.decimal_of, read))
    if {",", POINT_OR_THOUSANDS} <= marks:
        commas, points = (ours, theirs) if "," in our_marks else (theirs, ours)
        raise ArmillaryError(
            f"{commas.name} has decimal commas, so the points in {points.name} could group "
            f"thousands. Ingest {points.name} alone first, with its --decimal, and use that store."
        )
    return theirs


def _extensible(catalogue: xr.Dataset) -> SourceTable:
    """Describe a stored catalogue as a table. Columns without any value have no type yet."""
    table = as_table(catalogue)
    empty = {name for name in table.fields if catalogue.variables[name].attrs.get("empty")}
    untyped = {name: table.fields[name]._replace(type=pa.null(), nullable=True) for name in empty}
    pieces = [replace(piece, names=piece.names - empty) for piece in table.pieces]
    return replace(table, fields=table.fields | untyped, pieces=pieces)
