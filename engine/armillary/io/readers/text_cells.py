"""The cells of a text table: splitting lines, recognising numbers, and escaping formulas."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from armillary.io.table import TEXT
from armillary.store.columns import ID_ENDINGS

# Among numbers these mean a missing value. Among words, such as gene names, "NA" stays a word.
MISSING_CELLS = (
    *("", "NA", "N/A", "n/a", "na", "NaN", "nan", "NAN", "-nan", "null", "NULL", "Null", "None"),
    *("<NA>", "\\N", "INDEF", "-", "--", "---", "...", ".", "?", "–", "—"),
    # A spreadsheet's formula that gave no value, in English, German, French and Spanish.
    *("#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!", "#SPILL!", "#CALC!"),
    *("#ERROR!", "#NV", "#WERT!", "#ZAHL!", "#BEZUG!", "#VALEUR!", "#NOMBRE!", "#NOM?"),
    *("#N/D", "#¡DIV/0!", "#¡VALOR!", "#¡NUM!", "#¡REF!", "#¿NOMBRE?"),
)
TRUTHS = ("true", "false", "True", "False", "TRUE", "FALSE")
WHOLE = r"[-+−]?[0-9]+"
PADDED = r"[-+]?0[0-9]+"
# These group thousands whatever the decimal mark: no-break and thin spaces, and apostrophes.
SPACERS = "\u00a0\u202f\u2009'’"
NUMBER = (
    r"[-+−]?(([0-9]+\.[0-9]*|\.[0-9]+)([eEdD][-+−]?[0-9]+)?"
    r"|[0-9]+([eEdD][-+−][0-9]+)?"
    r"|[0-9]{1,3}[eEdD][0-9]+"  # with more digits it is an id, such as the clone 2310009E13
    rf"|[1-9][0-9]{{0,2}}([{SPACERS}][0-9]{{3}})+(\.[0-9]*)?"
    r"|(?i:inf|infinity))"
)
GROUPED = r"[-+−]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?"
TOO_LONG_FOR_FLOATS = r"[-+]?[0-9]{17,}|[-+]?9[0-9]{15}"
# A table's `marks` are its decimal mark, after any that groups thousands: "." "," ",." or ".,".
_PLAIN = {
    marks: str.maketrans({".": "?", ",": "?", marks[0]: ",", marks[-1]: ".", "−": "-"})
    for marks in (".", ",", ",.", ".,")
}
_UNGROUPED = str.maketrans("", "", f",{SPACERS}")
_is_whole, _is_padded = re.compile(WHOLE).fullmatch, re.compile(PADDED).fullmatch
_is_number = re.compile(f"{NUMBER}|{GROUPED}").fullmatch
_is_long = re.compile(rf"({TOO_LONG_FOR_FLOATS})(\.0*)?").fullmatch
BLANKS = " "  # as a delimiter, any run of spaces and tabs
REMARK = r'(?m)^([^"#\n]*[^"#\s][ \t]+)#[ \t][^\n]*'  # after a row between blanks
# A spreadsheet's error, such as #N/A, may begin a row.
_ERRORS = "|".join(re.escape(cell[1:]) for cell in MISSING_CELLS if cell.startswith("#"))
COMMENT = rf"[ \t]*#(?!(?:{_ERRORS})(?![^\s,;|]))"
# A spreadsheet runs a cell that starts so, quoted or not. Signed numbers and angles are harmless.
FORMULA = r"(\s*[=@]|[\t\r]|\s*[+-].*[^0-9.: ])"


class Typed(NamedTuple):
    values: Any
    stray: str | None = None  # the first cell that kept a column of numbers from being one


def is_number(cell: str, marks: str = ".") -> bool:
    is_plain = marks == ",." or (marks == "." and "," not in cell)
    return bool(_is_number(cell if is_plain else cell.translate(_PLAIN[marks])))


def is_numeric(cell: str) -> bool:
    """Return whether a cell is a number with either decimal mark."""
    return is_number(cell, ",.") or (("," in cell or "." in cell) and is_number(cell, ".,"))


def likely_type(
    sample: Sequence[str], marks: str, missing: Sequence[str] = MISSING_CELLS
) -> pa.DataType:
    """The type of most of these cells."""
    filled = set(sample).difference(missing)
    if not filled:
        return pa.null()
    if filled.issubset(TRUTHS):
        return pa.bool_()
    numbers = {cell for cell in filled if is_number(cell, marks)}
    if numbers != filled and sum((c in numbers) - (c in filled) / 2 for c in sample) <= 0:
        return TEXT
    if marks != ".":
        numbers = {cell.translate(_PLAIN[marks]).translate(_UNGROUPED) for cell in numbers}
    if all(_is_whole(cell.translate(_UNGROUPED)) for cell in numbers):
        return TEXT if any(map(_is_padded, numbers)) else pa.int64()
    # Integers are read with more care than floats, and what looks like an id needs that.
    return pa.int64() if any(_is_long(c) for c in numbers if len(c) > 15) else pa.float64()


def typed(
    cells: Any, likely: pa.DataType, marks: str, missing: Sequence[str] = MISSING_CELLS
) -> Typed:
    """Convert a column of text to its likely type, or to a wider one if some cell needs that."""
    if likely == pa.int64() and (plain := _plain_integers(cells)) is not None:
        return Typed(plain)
    text = pc.utf8_trim_whitespace(cells)
    if likely == TEXT:
        return Typed(text)
    values = pc.if_else(pc.is_in(text, pa.array(missing)), None, text)
    if values.null_count == len(values):
        return Typed(pa.nulls(len(values), likely))
    if likely in (pa.bool_(), pa.null()) and _first(values, "|".join(TRUTHS), False) is None:
        return Typed(values.cast(pa.bool_()))
    numbers = values
    if marks[-1] == ",":
        for old, new in (".", "\0"), (",", "."), ("\0", ","):
            numbers = pc.replace_substring(numbers, old, new)
    if stray := _first(numbers, NUMBER + f"|{GROUPED}" * (len(marks) > 1), False, values):
        return Typed(text, stray if likely != pa.null() else None)
    numbers = pc.replace_substring_regex(
        pc.replace_substring(numbers, "−", "-"), f"[,{SPACERS}]", ""
    )
    if likely != pa.float64() or _would_round(numbers):
        if _first(numbers, WHOLE, False) is None:
            return _integers(numbers, text)
        digits = pc.replace_substring_regex(numbers, r"\.0*$", "")
        if _first(digits, TOO_LONG_FOR_FLOATS, True) and _first(digits, WHOLE, False) is None:
            if (ids := _integers(digits, text)).values.type != TEXT:
                return ids
        elif _first(numbers, TOO_LONG_FOR_FLOATS, True) or _would_round(numbers):
            return Typed(text, _first(numbers, WHOLE, False, values))
    return Typed(pc.replace_substring_regex(numbers, "[dD]", "e").cast(pa.float64()))


def holds_ids(name: str, cells: Any) -> bool:
    """Whether a column is named like ids, and has one such as 1E5 but no fraction."""
    if not name.lower().endswith(ID_ENDINGS):
        return False
    cells = pa.array(cells, TEXT) if isinstance(cells, tuple) else cells
    return bool(
        _first(cells, r"\s*[0-9]+[eEdD][0-9]+\s*", True)
        and not _first(cells, r".*\d[.,]\d.*", True)
    )


def may_be_rounded(floats: Any) -> bool:
    """Return whether any value is in the range of 64-bit integers that floats would round."""
    least, most = (end or 0 for end in pc.min_max(floats).as_py().values())
    if max(-least, most) < 2**53:
        return False
    sizes = pc.abs(floats)
    return bool(pc.any(pc.and_(pc.greater_equal(sizes, 2.0**53), pc.less(sizes, 2.0**64))).as_py())


def _would_round(numbers: Any) -> bool:
    """Whether a float would change any that is an integer of 64 bits."""
    long = numbers.filter(pc.match_substring_regex(numbers, r"^[-+]?[0-9]{16,20}(\.0*)?$"))
    wholes = (int(cell.as_py().partition(".")[0]) for cell in long)
    return any(abs(whole) < 2**64 and whole != float(whole) for whole in wholes)


def _plain_integers(cells: Any) -> Any:
    """Convert integers that print back as they were written, which rules out 007 and 0x1F."""
    if cells.null_count or len(cells) == 0:
        return None
    try:
        numbers = cells.cast(pa.int64())
    except pa.ArrowInvalid:
        return None
    padded = pc.and_(pc.starts_with(cells, "0"), pc.greater(pc.binary_length(cells), 1))
    return None if pc.any(pc.or_(padded, pc.starts_with(cells, "-0"))).as_py() else numbers


def _integers(digits: Any, text: Any) -> Typed:
    if stray := _first(digits, PADDED, True):
        return Typed(text, stray)
    digits = pc.utf8_ltrim(digits, "+")
    for integer in pa.int64(), pa.uint64():
        try:
            return Typed(digits.cast(integer))
        except pa.ArrowInvalid:
            continue
    return Typed(text)


def _first(cells: Any, pattern: str, matching: bool, shown: Any = None) -> str | None:
    """The first cell that matches a pattern, or the first that does not."""
    position = pc.index(pc.match_substring_regex(cells, f"^({pattern})$"), matching).as_py()
    return None if position < 0 else (cells if shown is None else shown)[position].as_py()


class Record(NamedTuple):
    """One row of a text table, split into cells."""

    line: int  # from 0
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def records(lines: Sequence[str], delimiter: str, first: int = 0) -> Iterator[Record]:
    """Split the lines from `first` on into cells, skipping blank lines and comments."""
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


def escaped(text: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_formula = pc.match_substring_regex(text, f"(?s)^'*{FORMULA}")
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)


def unescaped(text: Any) -> Any:
    """The reverse of `escaped`."""
    if not pc.any(pc.starts_with(text, "'")).as_py():
        return text
    is_escaped = pc.match_substring_regex(text, f"(?s)^'+{FORMULA}")
    return pc.if_else(is_escaped, pc.utf8_slice_codeunits(text, 1), text)
