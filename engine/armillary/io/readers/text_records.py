"""A few lines of text as cells, for judging a layout and for explaining a fault."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from armillary.io.readers.text_cells import GAPS

BLANKS = " "  # as a delimiter, any run of spaces and tabs
REMARK = r'(?m)^([^"#\n]*[^"#\s][ \t]+)#[ \t][^\n]*'  # after a row between blanks
# A spreadsheet's error, such as #N/A, may begin a row.
_ERRORS = "|".join(re.escape(gap[1:]) for gap in GAPS if gap.startswith("#"))
COMMENT = rf"[ \t]*#(?!(?:{_ERRORS})(?![^\s,;|]))"


class Record(NamedTuple):
    line: int  # from 0
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def records(lines: Sequence[str], delimiter: str, first: int = 0) -> Iterator[Record]:
    """The lines from `first` on as cells, without blank lines and comments."""
    if delimiter == BLANKS:
        lines = [re.sub(REMARK, r"\1", line.replace("\t", " ")).strip() for line in lines]
    # The sample's cells may be longer than the csv module allows by default.
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines)) + len(lines)))
    number = first
    while number < len(lines):
        line = lines[number]
        if (not line.strip() and delimiter not in line) or re.match(COMMENT, line):
            number += 1
            continue
        if '"' not in line:
            cells = line.split(" " if delimiter == BLANKS else delimiter)
            yield Record(number, [cell.strip() for cell in cells if cell or delimiter != BLANKS])
            number += 1
            continue
        rest = (lines[later] + "\n" for later in range(number, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True)
        yield Record(number, [cell.strip() for cell in next(reader)])
        number += reader.line_num


def usual_width(rows: Sequence[Record]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)
