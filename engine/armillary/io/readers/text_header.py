"""Finding the titles, column names and units above a text table's first row."""

import re
import warnings
from collections.abc import Sequence

from armillary.errors import ArmillaryError, preview
from armillary.io.readers.text_cells import (
    BLANKS,
    MISSING_CELLS,
    Record,
    is_numeric,
    records,
    usual_width,
)
from armillary.io.table import described
from armillary.options.spelling import spell

NUMBERED = re.compile(r"#\s*(\d+)\s+[^\s\d]")
ID_HEADING = re.compile(r"(?i)(\w+_)?(id|name|object|source|sample|gene|orf|probe)s?")
VIZIER_COLUMN = re.compile(r"#Column\t([^\t]+)\t[^\t]*\t([^\t]*)")


class Header:
    """The first lines of a table, from whose `rows` the header is taken as it is found."""

    def __init__(self, lines: list[str], rows: list[Record], delimiter: str, origin: str) -> None:
        self.lines, self.rows, self.delimiter, self.origin = lines, rows, delimiter, origin
        self.width = usual_width(rows)
        self.names: list[str] = []
        self.attrs: dict[int, dict[str, str]] = {}
        self.header_line: int | None = None

    @property
    def first_line(self) -> int:
        first = self.rows[0].line if self.rows else len(self.lines)
        if self.header_line is not None and self.delimiter != BLANKS:
            for number in range(self.header_line + 1, first):  # a row may start "#12" or "# of"
                cells = self.lines[number].split(self.delimiter)
                is_full = len(cells) == len(self.names) and cells[0].startswith("#")
                has_numbers = any(is_numeric(cell.strip()) for cell in cells)
                if is_full and (has_numbers or cells[0].startswith("# ")):
                    return number
        return first

    def name_by_hand(self, names: Sequence[str]) -> None:
        self.names = list(names)
        if len(self.names) == 1 and self.width > 1:
            self.names = [name.strip() for name in self.names[0].split(",")]
        if self.rows and len(self.names) != self.width:
            raise ArmillaryError(
                f"--names gives {len(self.names)} names, but the rows of {self.origin} have "
                f"{self.width} cells."
            )

    def take_header(self, line: int) -> None:
        bare = [re.sub(r"^\s*#+", "", self.lines[line]), *self.lines[line + 1 :]]
        header = next(records(bare, self.delimiter), None)
        if header is None:
            raise ArmillaryError(f"{self.origin} has no header at line {line + 1}.")
        self.names, self.header_line = header.cells, line + header.line
        self.rows = [row for row in self.rows if row.line > self.header_line]
        if len(self.names) == self.width - 1 and self.rows:
            self._place_unnamed_column(self.header_line)
        elif len(self.names) > self.width and self.rows and not any(self.names[self.width :]):
            del self.names[self.width :]
        self._take_units()

    def find_header(self) -> None:
        self._drop_titles()
        if not self.rows:
            if not (written := [n for n, line in enumerate(self.lines) if line.strip("# \t")]):
                raise ArmillaryError(f"{self.origin} is empty.")
            return self.take_header(written[-1])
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
            spell(
                f"{self.origin} has no header, so its columns are {preview(self.names, 3)}. "
                f"Name them with --names, or pass --skip {top.line} if line {top.line + 1} is "
                "the header."
            ),
            stacklevel=2,
        )

    def _drop_titles(self) -> None:
        """Skip titles, which fill few cells or have fewer words than the names below them."""
        full = [row for row in self.rows if not self._is_title(row)]
        if not full:
            return
        top = full[0]
        for below in full[1:]:
            if not self._could_be_names(below, top):
                break
            if len(_words(below)) == len(_words(top)):
                raise ArmillaryError(
                    f"Lines {top.line + 1} and {below.line + 1} of {self.origin} could each be its "
                    f"header. Pass --skip {below.line} for the second, or --skip {top.line} for "
                    "the first."
                )
            top = below
        if top is not self.rows[-1] and not self._is_header(top, False):
            top = next(row for row in self.rows if row.filled or row is top)
        del self.rows[: self.rows.index(top)]

    def _could_be_names(self, row: Record, above: Record) -> bool:
        """Whether it has words over the columns of numbers, and no fewer than the line above."""
        if any(map(is_numeric, row.cells)) or len(_words(row)) < len(_words(above)):
            return False
        if len(row.cells) != self.width or row.cells == above.cells:
            return False
        is_only_id = self.delimiter == BLANKS or not any(map(ID_HEADING.fullmatch, above.cells))
        if is_only_id and ID_HEADING.fullmatch(row.cells[0]):
            return True
        cells = [row.cells[n] for n in self._numeric(row)]
        names = [
            cell for cell in cells if cell not in MISSING_CELLS and cell[0] not in "<>"
        ]  # no limits
        if not names or (len(names) == 1 and row.filled <= above.filled):
            return False  # one stray word in the first row
        if row.filled > above.filled and not all(above.cells[1:]):
            return True  # headings of groups, for a unit never stands under an empty name
        # Names such as the band g or the sample s1 are also the symbols of units.
        are_symbols = all(re.fullmatch(r"[^\W\d]\d*", name) for name in names)
        is_doubtful = are_symbols and (self.delimiter == BLANKS or row.filled > above.filled)
        return is_doubtful or not self._holds_units(row)

    def _is_title(self, row: Record) -> bool:
        is_short = len(row.cells) < self.width - 1 or row.filled <= (self.width > 2)
        return is_short or len(row.cells) > self.width + (not row.cells[-1])

    def _numeric(self, top: Record) -> dict[int, list[str]]:
        """The cells below `top` of each column that holds mostly numbers."""
        below = [r.cells for r in self.rows if r.line > top.line and len(r.cells) == self.width]
        numeric = {}
        for number, cells in enumerate(zip(*below[-20:], strict=True)):
            filled = [cell for cell in cells if cell not in MISSING_CELLS]
            if 2 * sum(map(is_numeric, filled)) > len(filled):
                numeric[number] = filled
        return numeric

    def _is_header(self, top: Record, has_rival: bool) -> bool | None:
        """Return whether this line names the columns, or None if it could equally be a row."""
        if len(top.cells) != self.width or top is self.rows[-1]:
            return not any(map(is_numeric, top.cells))
        numeric = self._numeric(top)
        if not numeric:
            below = [
                row.cells for row in self.rows if row.line > top.line and row.cells != top.cells
            ]
            recurs = any(a == b != "" for cells in below for a, b in zip(cells, top.cells))  # noqa: B905
            return not (recurs or (has_rival and self.delimiter != BLANKS))
        above = [top.cells[number] for number in numeric]
        words = sum(cell not in MISSING_CELLS and not is_numeric(cell) for cell in above)
        if words or has_rival:
            return 2 * words > len(above) or not has_rival
        if ID_HEADING.fullmatch(top.cells[0]):
            return True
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
            cells = found.cells if found else [""]
            names = [name for name in (cells[0] or "#", *cells[1:]) if name]  # "#" may be a name
            is_distinct = len(set(names)) == len(names) == self.width
            if found and is_distinct and not any(is_numeric(n) or n[0] in "[(-" for n in names):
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
        """Read the names from comments that list one column per line, as SExtractor writes them."""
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

    def _place_unnamed_column(self, line: int) -> None:
        """Complete a header that is one name short, for a closing delimiter or R's row names."""
        if not any(row.cells[-1] for row in self.rows):
            self.names.append("")
        elif self._has_row_names():
            self.names.insert(0, "")
        elif all(len(row.cells) == self.width for row in self.rows):
            raise ArmillaryError(
                f"Line {line + 1} of {self.origin} has {len(self.names):,} names, but the rows "
                f"have {self.width:,} cells, so the first or the last column lacks a name. Add it "
                f"to that line, or pass --skip {line + 1} and --names."
            )

    def _has_row_names(self) -> bool:
        """Return whether R wrote it. R fills every cell, and has quotes, tabs or only numbers."""
        firsts, lasts = ([row.cells[end] for row in self.rows] for end in (0, -1))
        if len(set(firsts)) < len(firsts) or not all(lasts):
            return False
        if self.lines[self.first_line].startswith('"'):
            return True
        if ID_HEADING.fullmatch(self.names[0]) or any(map(is_numeric, firsts)):
            return False
        return self.delimiter == "\t" or all(
            cell in MISSING_CELLS or is_numeric(cell) for cell in lasts
        )

    def _take_units(self) -> None:
        """Read a line of units below the names, and skip VizieR's line of dashes below that."""
        units: list[str] = []
        is_rule = [bool(re.fullmatch("[-=]{3,}", "".join(row.cells))) for row in self.rows[:2]]
        if is_rule == [False, True] and not any(map(is_numeric, self.rows[0].cells[:1])):
            units, self.rows = self.rows[0].cells, self.rows[2:]
        elif is_rule[:1] == [True]:
            del self.rows[0]
        elif self.rows and self._holds_units(self.rows[0]):
            units = self.rows.pop(0).cells
        notes = {m[1]: m[2] for line in self.lines if (m := VIZIER_COLUMN.match(line))}
        if units or notes:
            units = [re.sub(r"^[(\[](.*)[)\]]$", r"\1", unit) for unit in units]
            units += [""] * (len(self.names) - len(units))
            self.attrs = {
                n: described(units[n], notes.get(name)) for n, name in enumerate(self.names)
            }

    def _holds_units(self, row: Record) -> bool:
        if len(row.cells) != self.width or any(map(is_numeric, row.cells)):
            return False
        words = [
            row.cells[number]
            for number in self._numeric(row)
            if row.cells[number] not in MISSING_CELLS
        ]
        if not words:  # dashes say "no unit", under an id that is blank
            return not row.cells[0] and set("".join(row.cells)) == {"-"}
        from astropy.units import Unit, UnrecognizedUnit

        with warnings.catch_warnings(action="ignore"):
            units = [w[0] in "[(" or Unit(w, parse_strict="silent") for w in words]
        return 2 * sum(isinstance(unit, UnrecognizedUnit) for unit in units) < len(units)


def _words(row: Record) -> set[str]:
    return {cell for cell in row.cells if cell not in MISSING_CELLS and not is_numeric(cell)}
