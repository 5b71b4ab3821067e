"""Finds codes of any value: those that are repeated, far outside the rest of a column."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

MAX_DIGITS = 4  # of a code with a fraction; measurements have more, so most need no second look
MAX_CODES = 3  # at one end of a column
MIN_ROWS = 3
MIN_LEVELS = 20  # fewer values, if they repeat, are settings such as doses or exposure times
KEPT = MIN_LEVELS // 2 + MAX_CODES  # distinct values at each end
TRIAL_ROWS = 1024
# The gap between a code and the other values, in units of their range. Below CLEAR_GAP, the code
# must also be commoner than the value next to it, unlike the highest dose or the worst seeing.
MIN_GAP, CLEAR_GAP = 0.5, 20
LOWEST_FLOOR = -20  # in a matrix, logarithms of zeros rest on that of a pseudocount

Counts = dict[float, int]


@dataclass(frozen=True)
class Outermost:
    """The outermost values of the columns that may end in a code, with their counts. Blocks add."""

    rest: NDArray[np.float64]  # (end, column), the range in the blocks where a column cannot
    counts: dict[int, Counts] = field(default_factory=dict)

    @classmethod
    @np.errstate(all="ignore")
    def of(
        cls,
        values: NDArray[Any],
        ends: NDArray[np.float64],
        counted: Callable[[int], Any],
        is_code: Callable[[Any], Any],
        together: bool,
    ) -> Self:
        """Look behind the `ends` that could be codes, passing over any value that `is_code`.

        `counted(column)` is a mask of the rows that count. Columns taken `together` are one matrix.
        """
        possible = _is_code_like(ends)
        if together:
            for end, signed in enumerate(ends * [[-1], [1]]):
                possible[end] &= np.isin(signed, np.unique(signed[signed == signed])[-MAX_CODES:])
        found = cls(ends.copy())
        for column in np.flatnonzero(possible.any(0)).tolist():
            trial = np.unique(values[:TRIAL_ROWS, column])
            trial = trial[(trial == trial) & ~is_code(trial)]
            if not _may_stand_apart(trial, ends[:, column], possible[:, column]):
                continue
            cells = np.ascontiguousarray(values[:, column])
            is_outer = cells == cells
            if len(trial) > 2 * KEPT:
                is_outer = (cells < trial[KEPT]) | (cells > trial[-KEPT - 1])
            levels = np.unique(cells[is_outer])
            levels = _ends_of(levels[~is_code(levels)])
            rows = np.sort(cells[is_outer & counted(column)])
            counts = rows.searchsorted(levels, "right") - rows.searchsorted(levels)
            found.counts[column] = dict(zip(levels.tolist(), counts.tolist(), strict=True))
            found.rest[:, column] = np.nan
        return found

    def __add__(self, other: Self) -> Self:
        rest = np.array([np.fmin(self.rest, other.rest)[0], np.fmax(self.rest, other.rest)[1]])
        columns = self.counts | other.counts
        counts = {c: _merged(one.counts.get(c, {}) for one in (self, other)) for c in columns}
        return type(self)(rest, counts)

    def strays(self, together: bool) -> dict[tuple[int, float], int]:
        """The counts of the codes, by column and value."""
        found: dict[tuple[int, float], int] = {}
        for group in [[*self.counts]] if together else [[column] for column in self.counts]:
            rest = self.rest if together else self.rest[:, group]
            codes = _codes(_merged(self.counts[c] for c in group), rest[rest == rest], together)
            found |= {
                (c, v): self.counts[c][v] for c in group for v in codes if v in self.counts[c]
            }
        return found

    def range_without(self, strays: dict[tuple[int, float], int]) -> NDArray[np.float64]:
        ends = self.rest.copy()
        for column, counts in self.counts.items():
            values = [*ends[:, column], *(v for v in counts if (column, v) not in strays)]
            ends[:, column] = np.fmin.reduce(values), np.fmax.reduce(values)
        return ends


def _may_stand_apart(trial: NDArray[Any], ends: NDArray[Any], possible: NDArray[Any]) -> bool:
    """False if a column's first distinct values are counts or flags, or leave too small a gap."""
    if len(trial) > 2 and not (trial[1:-1] % 1).any() and ends[0] >= -1:
        return _repeats_a_digit(ends[1])
    if not len(inner := trial[MAX_CODES:-MAX_CODES]):
        return True
    gaps = np.abs(ends - inner[[0, -1]])
    return bool((possible & (gaps > MIN_GAP * (inner[-1] - inner[0]))).any())


def _ends_of(levels: Any) -> Any:
    return np.delete(levels, np.s_[KEPT:-KEPT])


def _merged(parts: Iterable[Counts]) -> Counts:
    counts: Counter[float] = Counter()
    for part in parts:
        counts.update(part)
    return {value: counts[value] for value in _ends_of(sorted(counts)).tolist()}


@np.errstate(all="ignore")
def _is_code_like(values: Any) -> Any:
    sizes = np.abs(values)
    digits = sizes * 10 ** (MAX_DIGITS - 1 - np.floor(np.log10(sizes)))
    is_short = np.abs(digits - np.rint(digits)) < 1e-3
    # Probabilities, weights and correlations often rest on 0 or 1.
    return (sizes > 1) & (is_short | ((sizes % 1 == 0) & (sizes < 2**20)))


def _repeats_a_digit(value: float) -> bool:
    """Whether it is like 88, -666 or 9.999."""
    return bool(re.fullmatch(r"(\d)\1+", f"{abs(value):.7g}".replace(".", "")))


def _codes(counts: Counts, rest: NDArray[np.float64], together: bool) -> list[float]:
    """The most values at the two ends that stand apart as codes from those between them."""
    bounds = [rest.min().item(), rest.max().item()] if rest.size else []
    counts = _merged([counts, dict.fromkeys(bounds, 1)])
    levels = [*counts]
    may_be_code = _is_code_like(np.array(levels)) & ~np.isin(levels, bounds)
    n_low, n_high = (np.cumprod(may_be_code[::step][:MAX_CODES]).sum() for step in (1, -1))
    for low, high in sorted(product(range(n_low + 1), range(n_high + 1)), key=sum, reverse=True):
        inner = levels[low : len(levels) - high]
        sides = levels[:low][::-1], levels[len(levels) - high :]
        if len(inner) > 1 and all(_stand_apart(s, inner, counts, together) for s in sides if s):
            return [*sides[0], *sides[1]]
    return []


def _stand_apart(codes: list[float], inner: list[float], counts: Counts, together: bool) -> bool:
    """Whether some values at one end, from the nearest outwards, are codes beside the others."""
    nearest, rows = codes[0], max(counts[code] for code in codes)
    if rows < MIN_ROWS or 0 < counts[nearest] < MIN_ROWS:  # with a count of 0, it is not selected
        return False
    is_varied = len(inner) >= MIN_LEVELS or sum(map(counts.__getitem__, inner)) < 2 * len(inner)
    is_continuous = is_varied and any(value % 1 for value in inner)
    # Counts and settings often end in a large round value, but seldom in one like these.
    is_odd = nearest < 0 <= inner[0] or all(map(_repeats_a_digit, codes))
    if not (is_continuous or is_odd):
        return False
    beside = inner[0] if nearest < inner[0] else inner[-1]
    is_round = nearest % 1 == 0 or _repeats_a_digit(nearest)
    is_floor = together and LOWEST_FLOOR <= nearest < inner[0]
    stands_out = rows >= MIN_ROWS * counts[beside] or (is_odd and abs(nearest) >= 100)
    is_likely = is_varied and is_round and stands_out and not is_floor
    return abs(nearest - beside) > (inner[-1] - inner[0]) * (MIN_GAP if is_likely else CLEAR_GAP)
