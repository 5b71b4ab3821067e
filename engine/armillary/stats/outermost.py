"""Finds a code of any value: one that is repeated, far outside the rest of a continuous column."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

SIGNS = np.array([[-1.0], [1.0]])  # with these, the outermost value at either end is the greatest
MAX_DIGITS = 4  # of a code; measurements have more, so most columns need no second look
MIN_ROWS = 3
TRIAL_ROWS = 1024
# The gap between a code and the other values, in units of their range. Below CLEAR_GAP, the code
# must also be commoner than the value next to it, unlike the highest dose or the worst seeing.
MIN_GAP, CLEAR_GAP = 0.5, 20


@dataclass(frozen=True)
class Outermost:
    """The two outermost values at both ends of each column, with their counts. Blocks add.

    All arrays are (end, column), and values are multiplied by `SIGNS`. At an end that cannot be a
    code, both values are the same.
    """

    first: NDArray[np.float64]
    second: NDArray[np.float64]
    n_first: NDArray[np.int64]
    n_second: NDArray[np.int64]

    @classmethod
    def plain(cls, low: Any, high: Any) -> Self:
        ends = SIGNS * [low, high]
        return cls(ends, ends.copy(), *np.ones((2, *ends.shape), np.int64))

    @np.errstate(all="ignore")
    def examine(
        self,
        values: NDArray[Any],
        counts: Callable[[int], Any],
        is_code: Callable[[Any], Any],
        together: bool,
    ) -> None:
        """Look behind the ends that could be codes, passing over any value that `is_code`.

        `counts(column)` is a mask of the rows that count. Columns taken `together` are one matrix.
        """
        sizes = np.abs(self.first)
        digits = sizes * 10 ** (MAX_DIGITS - 1 - np.floor(np.log10(sizes)))
        # Probabilities, weights and correlations often rest on 0 or 1.
        possible = (sizes > 1) & (np.abs(digits - np.rint(digits)) < 1e-3)
        if together:
            possible &= self.first == np.fmax.reduce(self.first, 1, keepdims=True, initial=np.nan)
        for end, column in np.argwhere(possible).tolist():
            start = values[:TRIAL_ROWS, column]
            if not self._may_stand_apart(start[~is_code(start)], end, column):
                continue
            signed = values[:, column] if end else -values[:, column]
            signed, counted = np.ascontiguousarray(signed), counts(column)
            first = second = signed.dtype.type(self.first[end, column])
            while second == first or is_code(SIGNS[end] * second):
                second = np.fmax.reduce(signed, where=signed < second, initial=np.nan)
            self.second[end, column] = second
            self.n_first[end, column] = np.count_nonzero((signed == first) & counted)
            self.n_second[end, column] = np.count_nonzero((signed == second) & counted)

    def _may_stand_apart(self, start: NDArray[Any], end: int, column: int) -> bool:
        """False if the first rows are counts or flags, or already leave too small a gap."""
        inner = start[(-self.first[0, column] < start) & (start < self.first[1, column])]
        if not len(inner):
            return True
        reach = SIGNS[:, 0] * [inner.min(), inner.max()]
        return self.first[end, column] - reach[end] > MIN_GAP * reach.sum() and (inner % 1).any()

    def __add__(self, other: Self) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*map(np.array, pairs))._merged(0)

    def _merged(self, axis: int) -> Self:
        first = np.fmax.reduce(self.first, axis, keepdims=True)
        holds = self.first == first
        others = np.where(holds, self.second, self.first)
        second = np.fmax.reduce(others, axis, keepdims=True)
        n_second = np.where(holds, self.n_second, self.n_first) * (others == second)
        n_first = (self.n_first * holds).sum(axis)
        return type(self)(first.squeeze(axis), second.squeeze(axis), n_first, n_second.sum(axis))

    def strays(self, together: bool) -> NDArray[np.bool_]:
        """Where the first value is a code."""
        judged = self._merged(1) if together else self
        gap, extent = judged.first - judged.second, judged.second.sum(0)
        is_continuous = (extent > 0) & (judged.second % 1 > 0).any(0)
        is_commoner = judged.n_first >= MIN_ROWS * judged.n_second
        is_far = gap > extent * np.where(is_commoner, MIN_GAP, CLEAR_GAP)
        found = np.where(
            is_continuous & is_far & (judged.n_first >= MIN_ROWS), judged.first, np.nan
        )
        return (self.first == found.reshape(2, -1)) & (self.n_first > 0)
