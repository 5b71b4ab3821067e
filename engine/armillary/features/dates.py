"""Parses dates held as text: year first, day first, month first, or with the month's name."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np

from armillary.errors import ArmillaryError

ORDERS = ("dmy", "mdy")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAME = rf"(?:{'|'.join(_MONTHS)})[a-z]*"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.]\d{4}",
    rf"(?:\d\d?[-/. ]+{_NAME}|{_NAME}[-/. ]+\d\d?)[-/., ]+(?:\d\d){{1,2}}",
    rf"\d{{4}}[-/ ]{_NAME}[-/ ]\d\d?",
    r"\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d",  # recognised so as to be refused: they lack a century
)
_TIME = r"(?P<hour>\d\d?)(?P<rest>(?::[\d.]+)*)\s*(?P<half>[ap]m)?\s*(?P<zone>z|utc|[-+][\d:]+)?"
_DATE = re.compile(rf"(?i)\s*(?P<day>{'|'.join(_DAYS)})(?:[T, ]+{_TIME})?\s*")
_DAY_AND_MONTH = re.compile(r"\s*(\d\d?)[-/.](\d\d?)[-/.]\d{4}")
_CLOCK = re.compile(r"(?i)\s*([-+−]?)(\d+):(\d\d)(?::(\d\d(?:\.\d*)?))?\s*([ap]m)?\s*")
_DIGIT = re.compile(r"\d")


def is_date(cell: object) -> bool:
    """Whether a cell has the form of a date, whether or not that day exists."""
    return isinstance(cell, str) and bool(_DATE.fullmatch(cell))


def is_valid(cell: object) -> bool:
    return any(_moment(cell, order) for order in ORDERS)


def is_ambiguous(cell: object) -> bool:
    return len({_moment(cell, order) for order in ORDERS}) > 1


def has_digit(cell: object) -> bool:
    return isinstance(cell, str) and bool(_DIGIT.search(cell))


def is_clock(cell: object) -> bool:
    """Whether a cell is a time of day, a duration or an angle, such as 9:30 or -05:12:30.5."""
    return isinstance(cell, str) and bool(_CLOCK.fullmatch(cell))


def as_hours(operand: Any) -> Any:
    """Cells such as 9:30 as numbers of hours (or degrees), with NaN for words and blanks."""
    cells = np.ravel(operand).tolist()
    hours = {cell: _hours(cell) for cell in dict.fromkeys(cells)}
    return np.reshape([hours[cell] for cell in cells], np.shape(operand))


def _hours(cell: Any) -> float:
    if not has_digit(cell):
        return np.nan
    if not (found := _CLOCK.fullmatch(cell)):
        raise ArmillaryError(f"{cell!r:.60} is not a time or an angle. Write it as '09:30:00'.")
    sign, whole, minutes, seconds, half = found.groups()
    hours = int(whole) % 12 + 12 * (half.lower() == "pm") if half else int(whole)
    size = hours + int(minutes) / 60 + float(seconds or 0) / 3600
    return size if sign in "+" else -size


def example_of_order(blocks: Iterable[Any]) -> str | None:
    """Find a date, such as 31/01/2024, that shows whether a column has the day or the month first.

    The search ends at the first block that holds only other text, or dates of another form.
    """
    for block in blocks:
        cells = [cell for cell in dict.fromkeys(np.ravel(block).tolist()) if cell]
        dated = [found for cell in cells if (found := _DAY_AND_MONTH.match(str(cell)))]
        if cells and not dated:
            return None
        for found in dated:
            if max(map(int, found.groups())) > len(_MONTHS) and is_valid(found.string):
                return found.string
    return None


def readings(
    operands: Sequence[Any], orders: Iterable[str] = ORDERS, strict: bool = True
) -> list[list[Any]]:
    """The operands as datetime64, once for each order of day and month that fits all their cells.

    Words and blanks become NaT. So does any other text that is no date, unless `strict`.
    """
    found, faults = [], []
    for order in orders:
        try:
            found.append([_as_dates(operand, order, strict) for operand in operands])
        except _NoDateError as fault:
            faults.append(str(fault))
    if found:
        return found
    if len(set(faults)) > 1 and all(map(is_valid, faults)):
        raise ArmillaryError(
            f"The dates {faults[0]!r} and {faults[1]!r} have day and month in different orders. "
            "Write them as '2024-01-31'."
        )
    cell = next((cell for cell in faults if not is_valid(cell)), None)
    raise ArmillaryError(
        f"{cell!r:.60} is not a date. Write it with the whole year, as '2024-01-31T12:00'."
        if cell is not None
        else f"{faults[0]!r} has its day and month in the other order. Exchange dmy and mdy."
    )


class _NoDateError(Exception):
    """A cell is not a date. The message is the cell's text."""


def _as_dates(operand: Any, order: str, strict: bool) -> Any:
    values = np.asarray(operand)
    if values.dtype.kind == "M":
        return values
    is_quoted = isinstance(operand, str)
    if is_quoted and re.fullmatch(r"\d{4}(-(0[1-9]|1[0-2]))?", operand):  # a year or a month
        return np.datetime64(operand, "us")
    cells = values.ravel().tolist()
    if (plain := _from_iso(cells)) is not None:
        return plain.reshape(values.shape)
    places = {cell: place for place, cell in enumerate(dict.fromkeys(cells))}
    moments = [_moment(cell, order) for cell in places]
    for cell, moment in zip(places, moments, strict=True):
        if moment is None and (is_quoted or (has_digit if strict else is_date)(cell)):
            raise _NoDateError(cell)
    return np.array(moments, "M8[us]")[[places[cell] for cell in cells]].reshape(values.shape)


def _from_iso(cells: list[Any]) -> Any:
    """The cells as datetime64 if all are ISO 8601 or blank, which Arrow parses far faster."""
    import pyarrow as pa

    for zone in None, "UTC":
        with suppress(pa.ArrowException):
            text = pa.array([cell or None for cell in cells], pa.string(), from_pandas=True)
            return text.cast(pa.timestamp("us", zone)).to_numpy(zero_copy_only=False)
    return None


def _moment(cell: object, order: str) -> datetime | None:
    """The time in UTC, or None if the cell is no date in this order."""
    if not (isinstance(cell, str) and (found := _DATE.fullmatch(cell))):
        return None
    parts = re.findall(r"\d+|[a-z]+", found["day"].lower())
    is_name = [part.isalpha() for part in parts]
    if len(parts[0]) == 4 and not is_name[0]:
        year, month, day = parts
    elif is_name[0] or (order == "mdy" and not is_name[1]):
        month, day, year = parts
    else:
        day, month, year = parts
    number = _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month)
    hour = int(found["hour"] or 0)
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"].lower() == "pm")
    time = f"{hour:02}{found['rest'] or ''}{(found['zone'] or 'Z').upper().replace('UTC', 'Z')}"
    try:
        moment = datetime.fromisoformat(f"{year}-{number:02}-{day:0>2}T{time}")
        return moment.astimezone(UTC).replace(tzinfo=None) if len(year) == 4 else None
    except (ValueError, OverflowError):
        return None
