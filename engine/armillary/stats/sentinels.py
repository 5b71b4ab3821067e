"""Finds sentinels: undeclared codes for missing values, such as 99 and -9999."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError, preview
from armillary.stats.outermost import Outermost

_NINES = [10**digits - 10.0**-decimals for digits in range(2, 11) for decimals in range(6)]
_FILLS = [1e10, 1e20, 1e30, 1e31, 1e32, 1e36, 1e37, 1e38, 9.96921e36, 3.4028235e38, 9.999995e8]
_INTEGER_ENDS = [2**15 - 1, 2**15, 2**31, 2**63]
_LARGE = [
    sign * code for code in (*_NINES, *_FILLS, *_INTEGER_ENDS, 999.25, np.inf) for sign in (1, -1)
]
_SMALL = [-9, -9.9, -9.99, -9.999, -9.9999]
# Counts and their logarithms often have these minima, so a wide table may hold them.
_FLOORS = [0, -1]
# In float32, 999.99999 and the like become round numbers, which are usually doses, times or caps.
_ROUND = [1e3, 1e4, 1e5, 1e6]
WIDE_CODES, ALL_CODES = (
    np.setdiff1d(np.union1d(codes, np.array(codes, np.float32)), _ROUND)
    for codes in (_LARGE + _SMALL, _LARGE + _SMALL + _FLOORS)
)
# From this many columns on, a table is taken for counts or expression values.
WIDE = 100
MIN_CHANCE = 1e-3  # a coincidence that is less likely than this is taken for a code


class Suspect(NamedTuple):
    column: int
    value: float
    rows: int
    evidence: str


@dataclass(frozen=True)
class Extremes:
    """The range of each column's ordinary values, and the codes beyond it. Blocks add."""

    low: NDArray[np.float64]  # (column,); NaN if there is no ordinary value
    high: NDArray[np.float64]
    codes: Counter[tuple[int, float]] = field(default_factory=Counter)  # by column and value
    outermost: Outermost | None = None  # of the ordinary values, which may end in an unusual code

    @classmethod
    @np.errstate(invalid="ignore")
    def of(
        cls, values: NDArray[Any], bounds: Any = None, chosen: Any = None, limits: Any = None
    ) -> Self:
        """Scan (row, column) floats. `bounds` are their least and greatest, if already known.

        A code matters only outside the ordinary range, so it is enough to peel codes off the ends.
        They are counted only in the `chosen` rows, if a mask is given. `limits` marks the
        values that are limits, which often repeat and so do not count towards an unusual code.
        """
        low, high = (np.array(ends, np.float64) for ends in bounds or _bounds(values))
        customary = WIDE_CODES if len(low) >= WIDE else ALL_CODES
        codes: Counter[tuple[int, float]] = Counter()
        for column in np.flatnonzero(_among(low, customary) | _among(high, customary)):
            rest = np.ascontiguousarray(values[:, column])
            while (coded := _among(ends := np.array([low[column], high[column]]), customary)).any():
                code = rest.dtype.type(ends[coded][0])
                is_code = rest == code
                if count := np.count_nonzero(is_code if chosen is None else is_code & chosen):
                    codes[int(column), _as_written(float(code))] += int(count)
                rest = rest * ~is_code / ~is_code  # 0/0 is NaN; `where` would branch on each value
                low[column], high[column] = _bounds(rest)

        def counts(column: int) -> Any:
            rows = True if chosen is None else chosen
            return rows if limits is None else rows & (limits[:, column] == 0)

        is_customary = partial(_among, codes=customary)
        outer = Outermost.of(values, np.array([low, high]), counts, is_customary, len(low) >= WIDE)
        return cls(low, high, codes, outer if outer.counts else None)

    def __add__(self, other: Self) -> Self:
        low, high = np.fmin(self.low, other.low), np.fmax(self.high, other.high)
        outermost = None
        if self.outermost or other.outermost:
            ours, theirs = (
                e.outermost or Outermost(np.array([e.low, e.high])) for e in (self, other)
            )
            outermost = ours + theirs
        return type(self)(low, high, self.codes + other.codes, outermost)

    def whole_range(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The range with the codes in it, for when they have proved to be measurements."""
        low, high = self.low.copy(), self.high.copy()
        for column, value in self.codes:
            low[column], high[column] = np.fmin(low[column], value), np.fmax(high[column], value)
        return low, high

    def inner_range(self) -> tuple[NDArray[np.float64], dict[tuple[int, float], int]]:
        """The (end, column) range without unusual codes, and their counts by column and value."""
        if (outer := self.outermost) is None:
            return np.array([self.low, self.high]), {}
        strays = outer.strays(len(self.low) >= WIDE)
        counts = {(column, _as_written(value)): n for (column, value), n in strays.items() if n}
        return outer.range_without(strays), counts

    def suspects(self) -> list[Suspect]:
        found, (ends, unusual) = [], self.inner_range()
        for (column, value), rows in sorted((unusual | self.codes).items()):
            low, high = ends[:, column].tolist()
            if np.isinf(value):
                found.append(Suspect(column, value, rows, "which no fit can use"))
            elif (column, value) in unusual or _is_far(value, rows, low, high):
                others = f"far outside its other values ({low:.6g} to {high:.6g})"
                found.append(Suspect(column, value, rows, others if low == low else "and no other"))
        if len(self.low) < WIDE:
            return found
        values = {suspect.value for suspect in found if np.isfinite(suspect.value)}
        by_chance = {v for v in values if self._is_chance([s for s in found if s.value == v])}
        return [s for s in found if s.value not in by_chance or s.rows > 2]

    def _is_chance(self, alike: list[Suspect]) -> bool:
        """Whether so many rows could hold one value by coincidence, as among thousands of genes.

        The columns that end within a factor of two of it show how often that is to be expected.
        """
        from scipy.special import gammainc  # slow to import, and seldom needed

        value, ends = alike[0].value, np.array([self.low, self.high])
        near = ends[(ends / value > 0.5) & (ends / value < 2)]
        step = _rounding_step(np.append(near, ends[:, [suspect.column for suspect in alike]]))
        expected = len(near) * step / (abs(value) * np.log(4))
        poisson_tail = gammainc(sum(suspect.rows for suspect in alike), expected)
        return bool(poisson_tail > MIN_CHANCE)


def _rounding_step(values: NDArray[np.float64]) -> float:
    """1 for whole numbers, 0.1 or 0.01 for rounded ones, and otherwise 0."""
    for decimals in range(3):
        if np.allclose(values, values.round(decimals), rtol=2e-7, atol=0, equal_nan=True):
            return 10.0**-decimals
    return 0.0


def _is_far(value: float, rows: int, low: float, high: float) -> bool:
    is_small = abs(value) < 10
    if low != low:
        return not is_small
    distance = max(low - value, value - high)
    is_continuous = low < high and not (low.is_integer() and high.is_integer())
    if is_small:
        if value < -1 and 0 <= low < high and (is_continuous or rows > 1):
            return True  # -9 is the only negative value
        if not is_continuous:
            return False
        if rows < 2:
            return low > max(4, high - low)
        # A zero stands out only below values that keep well away from it, as magnitudes do.
        return low > max(4, high / 4) if value == 0 else distance >= (0.9 if value == -1 else 3)
    if (value > 0) == (value < low):  # between zero and the others, where a long tail may end
        return distance > max(high - low, abs(value) / 2)
    # Chance hardly ever repeats a value among continuous measurements.
    return distance > abs(value) * (0.5 if rows < 3 else 0.05 if is_continuous else 0.2)


def _bounds(values: NDArray[Any]) -> tuple[Any, Any]:
    return np.fmin.reduce(values, initial=np.nan), np.fmax.reduce(values, initial=np.nan)


def _among(values: NDArray[np.float64], codes: NDArray[np.float64]) -> NDArray[np.bool_]:
    return codes[np.searchsorted(codes[:-1], values)] == values


def _as_written(code: float) -> float:
    """-99.9, where float32 has made -99.90000153 of it."""
    single = np.float32(code)
    is_rounded = float(single) == code and (not code.is_integer() or abs(code) > 2**64)
    return float(str(single)) if is_rounded else code + 0.0


def refuse(
    suspects: Sequence[Suspect],
    names: Sequence[str],
    table: str,
    is_partial: bool,
    limits: bool = True,
) -> None:
    """Raise an error for the first suspect, and list the rest so that all can be declared.

    Only features have `limits`: an expression or a condition treats a non-detection as missing.
    """
    if not suspects:
        return
    first, *rest = suspects
    name, value = names[first.column], as_text(first.value)
    also = [f"{as_text(s.value)} in {names[s.column]} ({s.rows:,})" for s in rest]
    rows = f"{'at least ' * is_partial}{first.rows:,} row{'s' * (first.rows != 1)}"
    real = f"; if it is a measurement, --missing '{name}=none'" * bool(np.isfinite(first.value))
    undetected = f"; if not detected, --undetected '{name}={value}' with --limit" * limits
    raise ArmillaryError(
        f"{name} in {table} holds {value} in {rows}, "
        f"{first.evidence}. If that means not observed{' or not detected' * (not limits)}, "
        f"pass --missing '{name}={value}'{undetected}{real}."
        + (f" Likewise {preview(also, 8)}. These options take globs." if also else "")
    )


def as_text(code: float) -> str:
    return repr(code).removesuffix(".0")
