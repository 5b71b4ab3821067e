"""The Broad Institute's GCT, versions 1.2 and 1.3."""

from itertools import chain, islice

import xarray as xr

from armillary.errors import ArmillaryError
from armillary.io.readers.matrix import cells_of, embedded_table, heading_rows, lines_of, matrix_of
from armillary.io.readers.source import ReadOptions, SourceFile


def read(source: SourceFile, options: ReadOptions) -> xr.Dataset:
    lines = ((n, line) for n, line in enumerate(lines_of(source, options)) if line.strip())
    version, sizes = (" ".join(cells_of(next(lines, (0, ""))[1])).split() for _ in range(2))
    if version not in (["#1.2"], ["#1.3"]):
        raise ArmillaryError(f"Line 1 of {source} should be #1.2 or #1.3, as in any GCT file.")
    if len(sizes) not in (2, 4) or not all(size.isdecimal() and len(size) < 19 for size in sizes):
        raise ArmillaryError(f"Line 2 of {source} should give the numbers of rows and columns.")
    # Version 1.2 has one annotation, Description.
    implied = [1, 0] if version == ["#1.2"] else [0, 0]
    n_rows, n_columns, n_row_notes, n_column_notes = [*map(int, sizes), *implied][:4]
    top = list(islice(lines, 1 + n_column_notes))
    if len(top) <= n_column_notes:
        raise ArmillaryError(f"{source} is cut short: it ends before its first row.")
    with embedded_table(chain(top[:1], lines), source, options) as table:
        notes = list(table.fields)[: 1 + n_row_notes]
        _check(source, "columns", n_columns, len(table.fields) - len(notes))
        column_notes = heading_rows(top[1:], len(notes), n_columns, source)
        matrix = matrix_of(table, options, notes, column_notes)
    _check(source, "rows", n_rows, matrix.sizes["column" if options.transpose else "row"])
    return matrix


def _check(source: SourceFile, what: str, declared: int, found: int) -> None:
    if declared != found:
        raise ArmillaryError(
            f"Line 2 of {source} promises {declared:,} {what} of values, but it has {found:,}. "
            "It may be cut short. If you have edited it, correct line 2."
        )
