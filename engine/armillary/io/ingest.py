"""Any tables into one catalogue store."""

from collections.abc import Mapping
from typing import Any

import xarray as xr

from armillary.features.options import Names, Rules
from armillary.io import opener
from armillary.io.append import AppendState, HeldFile
from armillary.io.fill import write_table
from armillary.io.fingerprints import fingerprints
from armillary.io.gather import Request, gather
from armillary.io.options import ReadOptions
from armillary.io.sources import expand, linked_paths
from armillary.store.atomic import PathLike, Unchanged, replacing
from armillary.store.files import SourceFile
from armillary.store.stores import stamped


def ingest(
    sources: Any,
    output: PathLike,
    *,
    columns: Names = None,
    exclude: Names = None,
    where: str | None = None,
    sample: float | None = None,
    seed: int = 0,
    missing: Rules = None,
    join: Any = None,
    join_on: str | Mapping[str, str] | None = None,
    append: bool = False,
    overwrite: bool = False,
    **reading: Any,
) -> xr.Dataset:
    """Read tables into a catalogue store, and open it.

    Parameters
    ----------
    sources
        A file, folder, glob or URL; a pandas, Dask, Arrow, astropy, xarray or AnnData table; or a
        list of these. Their columns are matched by name.
    columns, exclude
        Names or globs to keep and to drop. A column named here may be absent from some files.
    where
        Keep the rows that meet a condition, such as ``"mag_i < 25"``.
    sample, seed
        Of those rows, keep a random share (below 1) or count.
    missing
        Values to store as nulls: ``-9999``, ``"mag_*=99"`` or ``{"z": -1}``.
    join, join_on
        A second table whose columns are added, and the id to match: ``"ID"`` or ``"OURS=THEIRS"``.
    append
        Add to `output` the files that it does not hold yet.
    **reading
        What a file cannot say for itself: `format`, `table`, `transpose`, `delimiter`, `decimal`,
        `names`, `skip`, `text` and `encoding`.
    """
    options = ReadOptions.of(reading)
    request = Request(columns, exclude, where, sample, seed, missing, join, join_on)
    given = expand(sources)
    with replacing(output, overwrite or append, linked_paths(sources, join)) as draft:
        held = AppendState.of(output if append else None)
        files = [source for source in given if isinstance(source, SourceFile)]
        known = dict(zip(files, fingerprints(files), strict=True))
        completed = held.completed_reading(options)
        if overwrite and held.is_among(known.values()):
            is_current = held.is_current(request, options, known.values())
            held = held if is_current else AppendState.of(None)
        held.check(request, options, known.values())
        lacking = held.lacking(options, known)
        new = [one for one in given if not isinstance(one, SourceFile) or one in lacking]
        if not new:
            raise Unchanged
        request = held.completed(request)
        table, decimal = gather(new, completed, request, draft.parent, held.catalogue)
        template = stamped(table.dataset(), "catalogue")
        added = [
            HeldFile(known[one], completed.table, decimal) if isinstance(one, SourceFile) else None
            for one in new
        ]
        template.attrs |= held.attrs(request, options, added)
        write_table(table, template, draft, held.arrays)
    return opener.open(output)
