"""Each column's count, range, mean and variance, in one read of a block."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from armillary.kernels.compiler import compiled

Floats = NDArray[np.float64]

# Narrow rows are taken several at a time, so that the inner loop fills the vector units.
RUN_LENGTH = 256


@dataclass(frozen=True, slots=True)
class Moments:
    """All are (column,), and leave out NaN. Blocks add."""

    count: Floats
    weight: Floats
    mean: Floats  # 0 where there is no value
    squares: Floats  # of the deviations from the mean
    low: Floats  # NaN where there is no value
    high: Floats

    @classmethod
    def of(cls, values: NDArray[Any], weights: Floats | None = None) -> Self:
        return cls(*_measured(values, weights, sums=True))

    @np.errstate(all="ignore")
    def __add__(self, other: Self) -> Self:
        weight, gap = self.weight + other.weight, other.mean - self.mean
        share = np.where(other.weight > 0, other.weight / weight, 0)
        return type(self)(
            self.count + other.count,
            weight,
            self.mean + share * gap,
            self.squares + other.squares + self.weight * share * gap * gap,
            np.fmin(self.low, other.low),
            np.fmax(self.high, other.high),
        )

    @property
    def deviation(self) -> Floats:
        """The standard deviation: exactly 0 for a constant or empty column."""
        varies = self.low < self.high
        return np.sqrt(np.divide(self.squares, self.weight, np.zeros(len(varies)), where=varies))


def bounds_of(values: NDArray[Any]) -> tuple[Floats, Floats]:
    """The `low` and `high` of `Moments`, in a fraction of the time."""
    low, high = _measured(values, None, sums=False)[-2:]
    return low, high


def _measured(values: NDArray[Any], weights: Floats | None, *, sums: bool) -> Floats:
    n_rows, width = values.shape
    out = np.empty((6, width))
    if weights is not None:
        _accumulate(frozen(values).reshape(1, -1), width, width, frozen(weights), sums, out)
    elif is_by_column(values):
        _accumulate(frozen(values.T), 1, min(RUN_LENGTH, n_rows), _UNWEIGHTED, sums, out)
    else:
        _accumulate(frozen(values).reshape(1, -1), width, run_length(width), _UNWEIGHTED, sums, out)
    return out


def run_length(width: int) -> int:
    return width if width >= RUN_LENGTH else 16 * width * max(RUN_LENGTH // (16 * width), 1)


def is_by_column(values: NDArray[Any]) -> bool:
    return values.shape[0] > 1 and abs(values.strides[0]) < abs(values.strides[1])


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """Contiguous and read-only: the one form for which a kernel is compiled."""
    view = np.asarray(array, order="C")
    view = view.view() if view.flags.aligned else view.copy()
    view.flags.writeable = False
    return view


def quantiles(values: NDArray[Any], *levels: float) -> Floats:
    """(level, column), leaving out NaN. One sort is far quicker than `np.nanquantile`."""
    ordered = np.full((values.shape[1], len(values) + 1), np.nan, values.dtype)
    ordered[:, :-1] = values.T
    ordered.sort()
    places = np.outer(np.maximum(np.count_nonzero(ordered == ordered, axis=1) - 1, 0), levels)
    below, above = (
        np.take_along_axis(ordered, whole(places).astype(int), 1).astype(np.float64)
        for whole in (np.floor, np.ceil)
    )
    return (below + (above - below) * (places % 1)).T


_UNWEIGHTED = frozen(np.empty(0))


@compiled
def _accumulate(lines: Any, width: int, length: int, weights: Any, sums: bool, out: Any) -> None:
    """Each line holds `width` columns, interleaved, and is read `length` values at a time."""
    for number in range(len(lines)):
        line = lines[number]
        # Sums about a value of the column itself do not cancel, however far it is from zero.
        origin = np.zeros(length)
        for column in range(width):
            for place in range(column, len(line), width):
                if line[place] == line[place]:
                    for lane in range(column, length, width):
                        origin[lane] = line[place]
                    break

        count, total = np.zeros(length), np.zeros(length)
        first, second = np.zeros(length), np.zeros(length)
        low, high = np.full(length, np.inf, line.dtype), np.full(length, -np.inf, line.dtype)
        for step in range((len(line) + length - 1) // length):
            run = line[step * length : (step + 1) * length]
            weight = weights[step] if len(weights) else 1.0
            for lane in range(len(run) if sums else 0):
                value = run[lane]
                present = 1.0 if value == value else 0.0
                gap = value - origin[lane] if value == value else 0.0
                count[lane] += present
                total[lane] += weight * present
                first[lane] += weight * gap
                second[lane] += weight * gap * gap
            for lane in range(len(run)):
                value, least, most = run[lane], low[lane], high[lane]
                low[lane] = value if value < least else least
                high[lane] = value if value > most else most

        for lane in range(width, length):
            column = lane % width
            count[column] += count[lane]
            total[column] += total[lane]
            first[column] += first[lane]
            second[column] += second[lane]
            low[column], high[column] = min(low[column], low[lane]), max(high[column], high[lane])
        for column in range(width):
            seen, at = low[column] <= high[column], number * width + column
            shift = first[column] / total[column] if count[column] else 0.0
            out[0, at], out[1, at], out[2, at] = (
                count[column],
                total[column],
                origin[column] + shift,
            )
            out[3, at] = max(second[column] - shift * first[column], 0.0)
            out[4, at] = low[column] if seen else np.nan
            out[5, at] = high[column] if seen else np.nan
