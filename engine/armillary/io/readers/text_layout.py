"""How a text table is laid out, judged from its first lines: delimiter, header, units, types."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from armillary.errors import ArmillaryError
from armillary.features.schema import glob_matcher
from armillary.io.readers.formulas import unescaped
from armillary.io.readers.source import ReadOptions
from armillary.io.readers.text_cells import GAPS, is_number, is_numeric, likely_type
from armillary.io.readers.text_header import Head
from armillary.io.readers.text_records import BLANKS, Record, records, usual_width
from armillary.io.table import TEXT, Field

DELIMITERS = ("\t", ";", "|", ",", BLANKS)
JUDGED_ROWS = 24  # for the types, which the parser widens if it must
MARKS = {".": ",.", ",": ".,"}


@dataclass(frozen=True)
class TextLayout:
    delimiter: str
    marks: str  # of numbers: the decimal mark, after any of thousands
    columns: list[str]  # every cell of a row, also those that are no field
    fields: dict[str, Field]
    gaps: dict[str, tuple[str, ...]]  # of the columns that have more than the customary ones
    first_line: int  # of the rows, from 0
    line_bytes: int  # on average
    header: str | None  # which comes again where files were joined

    @property
    def has_ids(self) -> bool:
        return any(field.type in (TEXT, pa.int64()) for field in self.fields.values())


def layout_of(lines: list[str], options: ReadOptions, origin: object) -> TextLayout:
    start, delimiter = options.skip or 0, options.delimiter
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0]):  # as Excel reads it
        start, delimiter = max(start, 1), delimiter or declared[1]
    delimiter = {"\\t": "\t", "tab": "\t"}.get(delimiter or "", delimiter)
    delimiter = delimiter or _likely_delimiter(lines, start)
    if len(delimiter.encode()) != 1:
        raise ArmillaryError(f"--delimiter takes one sign, not {delimiter!r}.")
    if options.decimal not in (None, *MARKS):
        raise ArmillaryError(f"--decimal takes '.' or ',', not {options.decimal!r}.")
    rows = list(records(lines, delimiter, start))
    head = Head(lines, rows, delimiter, str(origin))
    if options.names:
        head.name_by_hand(options.names, start)
    elif options.skip is not None and start < len(lines):
        head.take_header(start)
    else:
        head.find_header()

    columns = _distinct(unescaped(pa.array(head.names, TEXT)).to_pylist(), origin)
    body = [row for row in head.rows if len(row.cells) == len(columns)]
    marks = MARKS[options.decimal] if options.decimal else _likely_marks(body, origin)
    as_text = [glob_matcher(pattern) for pattern in options.text]
    blanks = [(glob_matcher(pattern), word) for pattern, word in options.blanks]
    samples = list(zip(*(row.cells for row in body), strict=True)) or [()] * len(columns)
    fields, gaps = {}, {}
    for number, (name, sample) in enumerate(zip(columns, samples, strict=True)):
        if words := [word for fits, word in blanks if fits(name)]:
            gaps[name] = (*GAPS, *words)
        if head.names[number] or any(sample):  # not the nothing after a closing delimiter
            is_text = any(fits(name) for fits in as_text)
            likely = (
                TEXT if is_text else likely_type(sample[:JUDGED_ROWS], marks, gaps.get(name, GAPS))
            )
            fields[name] = Field(name, likely, attrs=head.attrs.get(number, {}))
    if not fields:
        raise ArmillaryError(f"{origin} has neither names nor values, only delimiters.")
    header = None if head.header_line is None else lines[head.header_line]
    line_bytes = sum(len(lines[row.line]) for row in body) // max(len(body), 1) + 1
    return TextLayout(delimiter, marks, columns, fields, gaps, head.first_line, line_bytes, header)


class _Merit(NamedTuple):
    share: float  # of the lines that have the usual number of cells
    numeric: int
    fits_top: bool  # the first line is among them


def _likely_delimiter(lines: list[str], start: int) -> str:
    """The one that cuts most lines into equally many cells, and then most into numbers."""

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
    """The decimal mark and any mark of thousands, from the numbers that only one reading fits."""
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
