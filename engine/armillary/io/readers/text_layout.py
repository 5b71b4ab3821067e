"""Detecting a text table's delimiter, decimal mark and types from its first lines."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from armillary.errors import ArmillaryError
from armillary.features.schema import glob_matcher
from armillary.io.options import ReadOptions
from armillary.io.readers.text_cells import (
    BLANKS,
    MISSING_CELLS,
    Record,
    holds_ids,
    is_number,
    is_numeric,
    likely_type,
    records,
    unescaped,
    usual_width,
)
from armillary.io.readers.text_header import Header
from armillary.io.table import POINT_OR_THOUSANDS, TEXT, Field

DELIMITERS = ("\t", ";", "|", ",", BLANKS)
TYPED_ROWS = 24  # for the types, which the parser widens if it must
MARKS = {".": ",.", ",": ".,"}


@dataclass(frozen=True)
class TextLayout:
    delimiter: str
    marks: str  # of numbers: the decimal mark, after any of thousands
    columns: list[str]  # every cell of a row, also those that are no field
    fields: dict[str, Field]
    missing: dict[str, tuple[str, ...]]  # of the columns that have more than the customary ones
    first_line: int  # of the rows, from 0
    line_bytes: int  # on average
    decimal: str | None  # the mark that the first rows show, if any
    header: str | None  # which comes again where files were joined

    @property
    def has_ids(self) -> bool:
        return any(field.type in (TEXT, pa.int64()) for field in self.fields.values())

    def under_numbers(self, cells: Sequence[str]) -> list[str]:
        """Those cells of a row that stand in columns of numbers."""
        numeric = {
            n for n, field in self.fields.items() if field.type in (pa.int64(), pa.float64())
        }
        return [cell for name, cell in zip(self.columns, cells, strict=True) if name in numeric]


def layout_of(lines: list[str], options: ReadOptions, origin: object) -> TextLayout:
    start, delimiter = options.skip or 0, options.delimiter
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0]):  # as Excel reads it
        start, delimiter = max(start, 1), delimiter or declared[1]
    delimiter = {"\\t": "\t", "tab": "\t"}.get(delimiter or "", delimiter)
    delimiter = delimiter or _likely_delimiter(lines, start)
    if len(delimiter.encode()) != 1:
        raise ArmillaryError(f"--delimiter takes one character, not {delimiter!r}.")
    if options.decimal not in (None, *MARKS):
        raise ArmillaryError(f"--decimal takes '.' or ',', not {options.decimal!r}.")
    rows = list(records(lines, delimiter, start))
    head = Header(lines, rows, delimiter, str(origin))
    if options.names:
        head.name_by_hand(options.names)
    elif options.skip is not None and start < len(lines):
        head.take_header(start)
    else:
        head.find_header()

    columns = _distinct(unescaped(pa.array(head.names, TEXT)).to_pylist(), origin)
    body = [row for row in head.rows if len(row.cells) == len(columns)]
    marks = MARKS[options.decimal] if options.decimal else _likely_marks(body, origin)
    blanks = [(glob_matcher(pattern), word) for pattern, word in options.blanks]
    samples = list(zip(*(row.cells for row in body), strict=True)) or [()] * len(columns)
    fields, missing = {}, {}
    for number, (name, sample) in enumerate(zip(columns, samples, strict=True)):
        if words := [word for fits, word in blanks if fits(name)]:
            missing[name] = (*MISSING_CELLS, *words)
        if head.names[number] or any(sample):  # not the nothing after a closing delimiter
            likely = TEXT
            if not (options.is_text(name) or holds_ids(name, sample)):
                likely = likely_type(sample[:TYPED_ROWS], marks, missing.get(name, MISSING_CELLS))
            fields[name] = Field(name, likely, attrs=head.attrs.get(number, {}))
    if not fields:
        raise ArmillaryError(f"{origin} has neither names nor values, only delimiters.")
    header = None if head.header_line is None else lines[head.header_line]
    line_bytes = sum(len(lines[row.line]) for row in body) // max(len(body), 1) + 1
    decimal = _shown_decimal(body, columns, fields) if marks == "." else marks[-1]
    return TextLayout(
        delimiter, marks, columns, fields, missing, head.first_line, line_bytes, decimal, header
    )


class _Merit(NamedTuple):
    share: float  # of the lines that have the usual number of cells
    numeric: int
    fits_top: bool  # the first line is among them


def _likely_delimiter(lines: list[str], start: int) -> str:
    """Choose the delimiter that gives most lines the same width, and then the most numbers."""

    def merit(delimiter: str) -> _Merit:
        rows = list(records(lines, delimiter, start))
        if len(rows) > 2 and "".join(lines[rows[-1].line :]).count('"') % 2:
            del rows[-1]  # the sample ends within a quoted cell
        width = usual_width(rows)
        even = [row for row in rows if len(row.cells) == width > 1]
        numeric = sum(all(map(is_numeric, row.cells[:50])) for row in even[-20:])
        return _Merit(len(even) / max(len(rows), 1), numeric, even[:1] == rows[:1])

    shown = [line for line in lines[start:] if not line.startswith("#")] or lines[-1:]
    present = [d for d in DELIMITERS if any(d in line for line in shown)]
    if "\t" in present and BLANKS not in present:
        present.append(BLANKS)
    merits = {delimiter: merit(delimiter) for delimiter in present}
    best = max(merits, key=merits.__getitem__, default=",")
    if best == BLANKS and not merits[best].fits_top:
        # Names with a space in them can look more even than a table with a few broken rows.
        best = next((d for d in present if merits[d].fits_top and merits[d].share > 0.5), best)
    if best == BLANKS and merits[best].share <= 0.5 and shown != lines[-1:]:
        words = " ".join(shown).split()
        if 4 * sum(map(is_numeric, words)) < 3 * len(words):
            return ","  # one column of names, some with spaces in them
    return best


def _likely_marks(rows: Sequence[Record], origin: object) -> str:
    """Choose the decimal and thousands marks, from the numbers that fit only one convention."""
    commas = [(row.line, c) for row in rows for c in row.cells if "," in c and is_numeric(c)]
    if not commas:
        return "."
    points = [(row.line, c) for row in rows for c in row.cells if "." in c and is_numeric(c)]
    for_point = sum(not is_number(cell, ".,") for _, cell in commas + points)
    for_comma = sum(not is_number(cell, ",.") for _, cell in commas + points)
    if for_point > for_comma:
        return "." if for_comma else ",."
    if for_comma and not points:
        return ","
    if not for_point and any(not is_number(cell, ",.") for _, cell in points):
        return ".,"
    line, cell = (points if for_comma else commas)[0]
    raise ArmillaryError(
        f"{cell!r} in line {line + 1} of {origin} could be a fraction or thousands. "
        "Pass --decimal ',' or --decimal '.'."
    )


def _shown_decimal(
    rows: Sequence[Record], columns: Sequence[str], fields: dict[str, Field]
) -> str | None:
    """Return the decimal mark of a table without commas in its numbers, if it has fractions."""
    floats = {name for name, field in fields.items() if field.type == pa.float64()}
    cells = (c for row in rows for n, c in zip(columns, row.cells, strict=True) if n in floats)
    if not floats:
        return None
    may_group = all(is_number(cell, ".,") for cell in cells if "." in cell and is_number(cell))
    return POINT_OR_THOUSANDS if may_group else "."


def _distinct(names: Sequence[str], origin: object) -> list[str]:
    taken: dict[str, None] = {}
    given, counts = set(names), dict[str, int]()
    for number, name in enumerate(names, 1):
        free = base = " ".join(name.split()) or f"col{number}"
        count = counts.get(base, 1)
        while free in taken or (free != name and free in given):
            count += 1
            free = f"{base}_{count}"
        counts[base] = count
        if name and free != base:
            warnings.warn(f"{origin} repeats the name {name!r}: it is now {free!r}.", stacklevel=2)
        taken[free] = None
    return list(taken)
