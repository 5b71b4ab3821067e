"""How a text table is laid out, judged from its first lines: delimiter, header, units, types."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from armillary.catalogue.features.schema import glob_matcher
from armillary.catalogue.readers.cells import GAPS, GROUPED, is_number, likely_type
from armillary.catalogue.readers.source import ReadOptions
from armillary.catalogue.table import TEXT, Field, described
from armillary.errors import ArmillaryError, preview

BLANKS = " "
DELIMITERS = ("\t", ";", "|", ",", BLANKS)
NUMBERED = re.compile(r"#\s*(\d+)\s+[^\s\d]")
VIZIER_COLUMN = re.compile(r"#Column\t([^\t]+)\t[^\t]*\t([^\t]*)")


class Record(NamedTuple):
    line: int  # from 0
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


@dataclass(frozen=True)
class Layout:
    delimiter: str
    decimal: str
    columns: list[str]  # every cell of a row, also those that are no field
    fields: dict[str, Field]
    gaps: dict[str, tuple[str, ...]]  # of the columns that have more than the customary ones
    first_line: int  # of the rows, from 0
    line_bytes: int  # on average
    header: str | None  # which comes again where files were joined

    @property
    def has_ids(self) -> bool:
        return any(field.type in (TEXT, pa.int64()) for field in self.fields.values())


def records(lines: Sequence[str], delimiter: str, first: int = 0) -> Iterator[Record]:
    """The lines from `first` on as cells, without blank lines and comments."""
    if delimiter == BLANKS:
        lines = [line.replace("\t", " ").strip() for line in lines]
    # The sample's cells may be longer than the csv module allows by default.
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines)) + len(lines)))
    number = first
    while number < len(lines):
        line = lines[number]
        if (not line.strip() and delimiter not in line) or line.lstrip().startswith("#"):
            number += 1
            continue
        rest = (lines[later] + "\n" for later in range(number, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True)
        yield Record(number, [cell.strip() for cell in next(reader)])
        number += reader.line_num


def layout_of(lines: list[str], options: ReadOptions, origin: object) -> Layout:
    start, delimiter = options.skip or 0, options.delimiter
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0]):  # as Excel reads it
        start, delimiter = max(start, 1), delimiter or declared[1]
    delimiter = {"\\t": "\t", "tab": "\t"}.get(delimiter or "", delimiter)
    delimiter = delimiter or _likely_delimiter(lines, start)
    if len(delimiter.encode()) != 1:
        raise ArmillaryError(f"--delimiter takes one sign, not {delimiter!r}.")
    rows = list(records(lines, delimiter, start))
    head = _Head(lines, rows, delimiter, str(origin))
    if options.names:
        head.name_by_hand(options.names, start)
    elif options.skip is not None and start < len(lines):
        head.take_header(start)
    else:
        head.find_header()

    columns = _distinct(head.names, origin)
    body = [row for row in head.rows if len(row.cells) == len(columns)]
    decimal = options.decimal or _likely_decimal(body, delimiter, origin)
    as_text = [glob_matcher(pattern) for pattern in options.text]
    blanks = [(glob_matcher(pattern), word) for pattern, word in options.blanks]
    samples = list(zip(*(row.cells for row in body), strict=True)) or [()] * len(columns)
    fields, gaps = {}, {}
    for number, (name, sample) in enumerate(zip(columns, samples, strict=True)):
        if words := [word for fits, word in blanks if fits(name)]:
            gaps[name] = (*GAPS, *words)
        if head.names[number] or any(sample):  # not the nothing after a closing delimiter
            is_text = any(fits(name) for fits in as_text)
            likely = TEXT if is_text else likely_type(sample, decimal, gaps.get(name, GAPS))
            fields[name] = Field(name, likely, attrs=head.attrs.get(number, {}))
    header = None if head.header_line is None else lines[head.header_line]
    line_bytes = sum(len(lines[row.line]) for row in body) // max(len(body), 1) + 1
    return Layout(delimiter, decimal, columns, fields, gaps, head.first_line, line_bytes, header)


class _Head:
    """Takes the titles, names and units off the top of the records."""

    def __init__(self, lines: list[str], rows: list[Record], delimiter: str, origin: str) -> None:
        self.lines, self.rows, self.delimiter, self.origin = lines, rows, delimiter, origin
        self.width = _usual_width(rows)
        self.names: list[str] = []
        self.attrs: dict[int, dict[str, str]] = {}
        self.header_line: int | None = None

    @property
    def first_line(self) -> int:
        return self.rows[0].line if self.rows else len(self.lines)

    def name_by_hand(self, names: Sequence[str], start: int) -> None:
        self.names = list(names)
        if len(self.names) == 1 and self.width > 1:
            self.names = [name.strip() for name in self.names[0].split(",")]
        if self.rows and len(self.names) != self.width:
            raise ArmillaryError(
                f"--names gives {len(self.names)} names, but the rows of {self.origin} have "
                f"{self.width} cells."
            )

    def take_header(self, line: int) -> None:
        bare = [self.lines[line].lstrip().lstrip("#"), *self.lines[line + 1 :]]
        header = next(records(bare, self.delimiter), None)
        if header is None:
            raise ArmillaryError(f"{self.origin} has no header at line {line + 1}.")
        self.names, self.header_line = header.cells, line + header.line
        self.rows = [row for row in self.rows if row.line > self.header_line]
        if len(self.names) == self.width - 1 and self.rows:
            # Either each row ends in a delimiter, or R has left the row names without a heading.
            ends_bare = not any(row.cells[-1] for row in self.rows)
            self.names.insert(len(self.names) if ends_bare else 0, "")
            if not ends_bare and not self._has_row_names():
                del self.names[0]
        elif len(self.names) > self.width and self.rows and not any(self.names[self.width :]):
            del self.names[self.width :]
        self._take_units()

    def find_header(self) -> None:
        self._drop_titles()
        if not self.rows:
            if not (commented := [n for n, line in enumerate(self.lines) if line.strip("# \t")]):
                raise ArmillaryError(f"{self.origin} is empty.")
            return self.take_header(commented[-1])
        top = self.rows[0]
        commented = self._commented_headers()
        is_header = self._is_header(top, bool(commented))
        if is_header:
            return self.take_header(top.line)
        if self._take_numbered_list(bool(commented)):
            return None
        if commented:
            return self.take_header(self._choose(commented))
        if is_header is None:
            raise ArmillaryError(
                f"Line {top.line + 1} of {self.origin} could be its header or its first row: "
                f"{preview(top.cells, 5)}. Pass --skip {top.line} if it is the header, or --names."
            )
        self.names = [f"col{number}" for number in range(1, self.width + 1)]
        warnings.warn(
            f"{self.origin} has no header, so its columns are {preview(self.names, 3)}. Name them "
            f"with --names, or pass --skip {top.line} if line {top.line + 1} is the header.",
            stacklevel=2,
        )

    def _drop_titles(self) -> None:
        """A title fills few cells and is followed by a fuller line of words."""
        number = next((n for n, row in enumerate(self.rows) if not self._is_title(row)), None)
        if number is None:
            return
        row = self.rows[number]
        words = [r for r in self.rows[number : number + 3] if not any(map(_is_numeric, r.cells))]
        if len(words) > 1 and words[0] is row and words[1] is self.rows[number + 1]:
            later = words[1]
            if later.filled > row.filled and self._is_header(later, False) and self._numeric(later):
                row, number = later, number + 1
        if number and (row is self.rows[-1] or self._is_header(row, False)):
            del self.rows[:number]
        elif number:
            del self.rows[: next(n for n, r in enumerate(self.rows) if r.filled or n == number)]

    def _is_title(self, row: Record) -> bool:
        is_short = len(row.cells) < self.width - 1 or row.filled <= (self.width > 2)
        return is_short or len(row.cells) > self.width + (not row.cells[-1])

    def _numeric(self, top: Record) -> dict[int, list[str]]:
        """The cells below `top` of each column that holds mostly numbers."""
        below = [r.cells for r in self.rows if r.line > top.line and len(r.cells) == self.width]
        numeric = {}
        for number, cells in enumerate(zip(*below[-20:], strict=True)):
            filled = [cell for cell in cells if cell not in GAPS]
            if 2 * sum(map(_is_numeric, filled)) > len(filled):
                numeric[number] = filled
        return numeric

    def _is_header(self, top: Record, has_rival: bool) -> bool | None:
        """None if it could as well be a row."""
        if len(top.cells) != self.width or top is self.rows[-1]:
            return not any(map(_is_numeric, top.cells))
        numeric = self._numeric(top)
        if not numeric:
            below = [
                row.cells for row in self.rows if row.line > top.line and row.cells != top.cells
            ]
            recurs = any(a == b != "" for cells in below for a, b in zip(cells, top.cells))  # noqa: B905
            return not (recurs or (has_rival and self.delimiter != BLANKS))
        above = [top.cells[number] for number in numeric]
        words = sum(cell not in GAPS and not _is_numeric(cell) for cell in above)
        if words or has_rival:
            return 2 * words > len(above) or not has_rival
        counting = [str(number) for number in range(self.width)]
        if self.width > 2 and top.cells in (counting, ["", *counting[:-1]]):  # as pandas writes
            return True
        # Times or wavelengths may head columns of measurements.
        fractional = [n for n, cells in numeric.items() if not any(map(str.isdigit, cells))]
        return (
            None
            if len(fractional) > 1 and all(top.cells[n].isdigit() for n in fractional)
            else False
        )

    def _commented_headers(self) -> list[Record]:
        """The last run of comment lines that could each name the columns."""
        run: list[Record] = []
        for number, line in enumerate(self.lines[: self.first_line]):
            if not line.lstrip().startswith("#"):
                continue
            found = next(records([line.lstrip().lstrip("#")], self.delimiter), None)
            names = [name for name in found.cells if name] if found else []
            is_distinct = len(set(names)) == len(names) == self.width
            if is_distinct and not any(_is_numeric(n) or n[0] in "[(-" for n in names):
                run = run if run and run[-1].line == number - 1 else []
                run.append(Record(number, names))
        return run

    def _choose(self, commented: list[Record]) -> int:
        first, *others = commented
        # EAZY's catalogues repeat the header, with the numbers of filters for their names.
        if all(set(first.cells) & set(other.cells) for other in others):
            return first.line
        raise ArmillaryError(
            f"Lines {preview(row.line + 1 for row in commented)} of {self.origin} could each be "
            f"its header. Pass --skip {commented[-1].line} for the last, or --skip {first.line} "
            "for the first."
        )

    def _take_numbered_list(self, has_rival: bool) -> bool:
        """Columns listed one to a line, as by SExtractor."""
        top = self.lines[: self.first_line]
        numbered = [(int(m[1]), line) for line in top if (m := NUMBERED.match(line))]
        numbers = [number for number, _ in numbered]
        if self.delimiter != BLANKS or numbers[:1] != [1] or numbers != sorted(set(numbers)):
            return False
        if has_rival and not NUMBERED.match(top[-1]):
            return False
        from astropy.io import ascii

        with warnings.catch_warnings(action="ignore"):
            sample = [*(line for _, line in numbered), self.lines[self.first_line]]
            table = ascii.read(sample, format="sextractor", guess=False)
        self.names = table.colnames
        self.attrs = {n: described(c.unit, c.description) for n, c in enumerate(table.itercols())}
        return True

    def _has_row_names(self) -> bool:
        firsts = [row.cells[0] for row in self.rows]
        quoted = self.lines[self.first_line].startswith('"')
        return len(set(firsts)) == len(firsts) and (quoted or not any(map(_is_numeric, firsts)))

    def _take_units(self) -> None:
        """A line of units under the names, and VizieR's rule of dashes under that."""
        units: list[str] = []
        is_rule = [bool(re.fullmatch("[-=]{3,}", "".join(row.cells))) for row in self.rows[:2]]
        if is_rule == [False, True] and not any(map(_is_numeric, self.rows[0].cells[:1])):
            units, self.rows = self.rows[0].cells, self.rows[2:]
        elif is_rule[:1] == [True]:
            del self.rows[0]
        elif self.rows and self._holds_units(self.rows[0]):
            units = self.rows.pop(0).cells
        notes = dict(m.groups() for line in self.lines if (m := VIZIER_COLUMN.match(line)))
        if units or notes:
            units = [re.sub(r"^[(\[](.*)[)\]]$", r"\1", unit) for unit in units]
            units += [""] * (len(self.names) - len(units))
            self.attrs = {
                n: described(units[n], notes.get(name)) for n, name in enumerate(self.names)
            }

    def _holds_units(self, row: Record) -> bool:
        if len(row.cells) != self.width or any(map(_is_numeric, row.cells)):
            return False
        words = [
            row.cells[number] for number in self._numeric(row) if row.cells[number] not in GAPS
        ]
        if not words:
            return False
        from astropy.units import Unit, UnrecognizedUnit

        with warnings.catch_warnings(action="ignore"):
            units = [w[0] in "[(" or Unit(w, parse_strict="silent") for w in words]
        return 2 * sum(isinstance(unit, UnrecognizedUnit) for unit in units) < len(units)


def _is_numeric(cell: str) -> bool:
    return is_number(cell) or ("," in cell and is_number(cell, ","))


def _usual_width(rows: Sequence[Record]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _likely_delimiter(lines: list[str], start: int) -> str:
    """The one that cuts most lines into equally many cells, and then most into numbers."""

    def merit(delimiter: str) -> tuple[float, float]:
        rows = list(records(lines, delimiter, start))
        width = _usual_width(rows)
        even = [row for row in rows if len(row.cells) == width > 1]
        numeric = sum(all(map(_is_numeric, row.cells[:50])) for row in even[-20:])
        return len(even) / max(len(rows), 1), numeric

    shown = [line for line in lines[start:] if not line.startswith("#")] or lines[-1:]
    present = [d for d in DELIMITERS if any(d in line for line in shown)]
    if "\t" in present and BLANKS not in present:
        present.append(BLANKS)
    merits = {delimiter: merit(delimiter) for delimiter in present}
    best = max(merits, key=merits.__getitem__, default=",")
    return "," if best == BLANKS and merits[best][0] <= 0.5 and shown != lines[-1:] else best


def _likely_decimal(rows: Sequence[Record], delimiter: str, origin: object) -> str:
    commas = [(row.line, c) for row in rows for c in row.cells if "," in c and _is_numeric(c)]
    if not commas:
        return "."
    cells = [cell for row in rows for cell in row.cells]
    # Evidence for one mark is a number that the other mark cannot explain.
    for_point = sum("." in c and is_number(c) and not is_number(c, ",") for c in cells)
    for_comma = sum(not re.fullmatch(GROUPED, cell) for _, cell in commas)
    if for_point == for_comma == 0:
        line, cell = commas[0]
        raise ArmillaryError(
            f"{cell!r} in line {line + 1} of {origin} could be a fraction or thousands. "
            "Pass --decimal ',' or --decimal '.'."
        )
    return "," if for_comma > for_point else "."


def _distinct(names: Sequence[str], origin: object) -> list[str]:
    taken: dict[str, None] = {}
    given = set(names)
    for number, name in enumerate(names, 1):
        free = base = " ".join(name.split()) or f"col{number}"
        count = 1
        while free in taken or (free != name and free in given):
            count += 1
            free = f"{base}_{count}"
        if name and count > 1:
            warnings.warn(f"{origin} repeats the name {name!r}: it is now {free!r}.", stacklevel=2)
        taken[free] = None
    return list(taken)
