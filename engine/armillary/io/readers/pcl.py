"""Stanford's PCL, and the CDT that Cluster and TreeView make of it."""

from itertools import chain, islice, takewhile

import xarray as xr

from armillary.errors import ArmillaryError
from armillary.io.readers.matrix import cells_of, embedded_table, heading_rows, lines_of, matrix_of
from armillary.io.readers.source import ReadOptions, SourceFile

NOTE_COLUMNS = {"NAME", "DESCRIPTION", "GWEIGHT", "GORDER"}
NOTE_ROWS = {"AID", "EWEIGHT", "EORDER"}
MAX_NOTE_ROWS = 100


def read(source: SourceFile, options: ReadOptions) -> xr.Dataset:
    """All up to the column GWEIGHT and the row EWEIGHT is annotation. Either may be absent."""
    numbered = islice(enumerate(lines_of(source, options)), options.skip, None)
    lines = ((number, line) for number, line in numbered if line.strip())
    top = list(islice(lines, 1 + MAX_NOTE_ROWS))
    if not top:
        raise ArmillaryError(f"{source} is empty.")
    header, *below = top
    if "\t" not in header[1].rstrip():
        raise ArmillaryError(
            f"Line {header[0] + 1} of {source} should be its header, with tabs between the cells. "
            "Pass --skip for lines above the header, or --format matrix for other delimiters."
        )
    n_note_rows = _n_notes([cells_of(line)[0] for _, line in below], "EWEIGHT", NOTE_ROWS)
    with embedded_table(chain([header], below[n_note_rows:], lines), source, options) as table:
        names = list(table.fields)
        n_ids = 2 if names[0].upper() == "GID" else 1  # the leaf of the tree, and then the gene
        n_notes = n_ids + _n_notes(names[n_ids:], "GWEIGHT", NOTE_COLUMNS)
        notes = [*reversed(names[:n_ids]), *names[n_ids:n_notes]]
        column_notes = heading_rows(below[:n_note_rows], n_notes, len(names) - n_notes, source)
        return matrix_of(table, options, notes, column_notes)


def _n_notes(names: list[str], weight: str, known: set[str]) -> int:
    """How many of the first rows or columns are annotations."""
    names = [name.upper() for name in names]
    n_certain = names.index(weight) if weight in names else 0
    return n_certain + len(list(takewhile(known.__contains__, names[n_certain:])))
