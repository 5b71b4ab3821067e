"""Weighted counts, means, variances and ranges, for each column or for each group of rows."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

from armillary.kernels.compiler import compiled, lean
from armillary.parallel.gpu import HostView, to_host, turn_on_device

Floats = NDArray[np.float64]
Integers = NDArray[np.integer[Any]]

# Narrow rows are taken several at a time, so that the inner loop fills the vector units.
RUN_LENGTH = 256


@dataclass(frozen=True, slots=True)
class Moments:
    """Statistics of the values that are not missing. All fields have the same shape.

    The results of two blocks are merged by the rule of Chan, Golub and LeVeque (1979). Unlike a
    raw sum of squares, it keeps the variance of values that lie far from zero, such as dates.
    """

    count: Floats
    weight: Floats
    squared_weight: Floats  # the sum of the squares of the weights
    mean: Floats  # 0 where there is no value
    squares: Floats  # the weighted sum of squared deviations from the mean
    low: Floats  # NaN where there is no value
    high: Floats

    @classmethod
    def of(cls, values: NDArray[Any], weights: Floats | None = None) -> Self:
        """The moments of each column of a (row, column) array."""
        if isinstance(values, HostView) and weights is None:
            with turn_on_device(values.array):
                return cls(*_measured_on_device(values.array))
        return cls(*_measured(values, weights, sums=True))

    @classmethod
    def by_group(
        cls,
        groups: Integers,
        n_groups: int,
        values: NDArray[Any],
        weights: Floats | None = None,
        shares: Floats | None = None,
    ) -> Self:
        """The (group,) moments of one column, or the (group, column) moments of several.

        Rows with a negative group or a weight of 0 are left out, and so are infinite values.
        With `shares`, each row belongs to its group by that fraction only.
        """
        table = values[:, None] if values.ndim == 1 else values
        table = np.asarray(table, np.float32 if table.dtype == np.float32 else np.float64)
        factors = (
            _UNWEIGHTED if a is None else frozen(np.asarray(a, float)) for a in (weights, shares)
        )
        out = np.zeros((n_groups, 7, table.shape[1]))
        out[:, -2], out[:, -1] = np.inf, -np.inf
        _accumulate_groups(frozen(np.asarray(groups, np.intp)), frozen(table), *factors, out)
        out[:, -2:] = np.where(out[:, :1] > 0, out[:, -2:], np.nan)
        return cls(*out.swapaxes(0, 1).reshape(7, n_groups, *values.shape[1:]))

    @np.errstate(all="ignore")
    def __add__(self, other: Self) -> Self:
        weight, shift = self.weight + other.weight, other.mean - self.mean
        share = np.where(other.weight > 0, other.weight / weight, 0)
        return type(self)(
            self.count + other.count,
            weight,
            self.squared_weight + other.squared_weight,
            self.mean + share * shift,
            self.squares + other.squares + self.weight * share * shift * shift,
            np.fmin(self.low, other.low),
            np.fmax(self.high, other.high),
        )

    def pooled(self, labels: Integers, n_labels: int | None = None) -> Self:
        """Merge the groups that have the same label, as nodes merge into clusters."""
        shape = n_labels or int(labels.max()) + 1, *self.mean.shape[1:]
        targets = np.arange(np.prod(shape)).reshape(shape)[labels].ravel()

        def merged(values: Floats, how: np.ufunc = np.add, empty: float = 0.0) -> Floats:
            out = np.full(shape, empty)
            how.at(out.reshape(-1), targets, values.ravel())
            return out

        weight = merged(self.weight)
        mean = ratio(merged(self.weight * self.mean), weight, 0)
        return type(self)(
            merged(self.count),
            weight,
            merged(self.squared_weight),
            mean,
            merged(self.squares + self.weight * (self.mean - mean[labels]) ** 2),
            merged(self.low, np.fmin, np.nan),
            merged(self.high, np.fmax, np.nan),
        )

    @property
    def total(self) -> Floats:
        """The weighted sum of the values."""
        return self.weight * self.mean

    @property
    def variance(self) -> Floats:
        """The population variance. It is exactly 0 if the values are equal, or there are none."""
        varies = self.low < self.high
        return np.divide(self.squares, self.weight, np.zeros(varies.shape), where=varies)

    @property
    def deviation(self) -> Floats:
        return np.sqrt(self.variance)

    @property
    def effective_count(self) -> Floats:
        """Kish's effective sample size, (Σw)² / Σw²."""
        return ratio(self.weight**2, self.squared_weight, 0)


def ratio(above: Any, below: Any, otherwise: float = np.nan) -> Floats:
    """`above / below` where `below` is positive, and `otherwise` elsewhere."""
    shape = np.broadcast_shapes(np.shape(above), np.shape(below))
    return np.divide(above, below, out=np.full(shape, float(otherwise)), where=np.greater(below, 0))


def bounds_of(values: NDArray[Any]) -> tuple[Floats, Floats]:
    """The `low` and `high` of `Moments`, in a fraction of the time."""
    low, high = _measured(values, None, sums=False)[-2:]
    return low, high


def _measured(values: NDArray[Any], weights: Floats | None, *, sums: bool) -> Floats:
    n_rows, width = values.shape
    out = np.empty((7, width))
    if weights is None and is_by_column(values):
        lines, width, length = frozen(values.T), 1, min(RUN_LENGTH, n_rows)
    else:
        lines = frozen(values).reshape(1, -1)
        length = run_length(width) if weights is None else width
    # NumPy's allocating functions would double the time that the kernel takes to compile.
    totals, bounds = np.empty((6, length)), np.empty((2, length), lines.dtype)
    weights = _UNWEIGHTED if weights is None else frozen(weights)
    _accumulate(lines, width, weights, sums, totals, bounds, out)
    return out


@np.errstate(all="ignore")
def _measured_on_device(values: Any) -> Floats:
    xp = array_namespace(values)
    # Flattening makes each column contiguous, as a GPU's reductions need.
    lines = xp.astype(xp.reshape(xp.reshape(values.T, (-1,)), values.shape[::-1]), xp.float64)
    present = lines == lines
    count = xp.sum(xp.astype(present, xp.float64), axis=1)
    mean = xp.sum(xp.where(present, lines, 0.0), axis=1) / xp.maximum(count, 1.0)
    squares = xp.sum(xp.where(present, lines - mean[:, None], 0.0) ** 2, axis=1)
    low = xp.min(xp.where(present, lines, math.inf), axis=1)
    high = xp.max(xp.where(present, lines, -math.inf), axis=1)
    bounds = (xp.where(count > 0, bound, math.nan) for bound in (low, high))
    return to_host(xp.stack([count, count, count, mean, squares, *bounds]))


def run_length(width: int) -> int:
    shortest = width if width >= RUN_LENGTH else math.lcm(width, 16)  # whole rows and vectors
    return shortest * max(RUN_LENGTH // shortest, 1)


def is_by_column(values: NDArray[Any]) -> bool:
    return values.shape[0] > 1 and abs(values.strides[0]) < abs(values.strides[1])


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """A contiguous, read-only view, so that a kernel is compiled for one kind of array only."""
    view = np.asarray(array, order="C")
    view = view.view() if view.flags.aligned else view.copy()
    view.flags.writeable = False
    return view


_UNWEIGHTED = frozen(np.empty(0))


@lean
def _accumulate(
    lines: Any, width: int, weights: Any, sums: bool, totals: Any, bounds: Any, out: Any
) -> None:
    """Each line holds `width` columns, interleaved, and is read in runs as long as the buffers."""
    origin, count, total, squared_weight = totals[0], totals[1], totals[2], totals[3]
    first, second, low, high, length = totals[4], totals[5], bounds[0], bounds[1], len(origin)
    for number in range(len(lines)):
        line = lines[number]
        for lane in range(length):
            origin[lane] = count[lane] = total[lane] = squared_weight[lane] = 0
            first[lane], second[lane], low[lane], high[lane] = 0, 0, np.inf, -np.inf
        # Sums about a value of the column itself do not cancel, however far it is from zero.
        for column in range(width):
            for place in range(column, len(line), width):
                if line[place] == line[place]:
                    for lane in range(column, length, width):
                        origin[lane] = line[place]
                    break

        for step in range((len(line) + length - 1) // length):
            run = line[step * length : (step + 1) * length]
            weight = weights[step] if len(weights) else 1.0
            for lane in range(len(run) if sums else 0):
                value = run[lane]
                present = 1.0 if value == value else 0.0
                offset = value - origin[lane] if value == value else 0.0
                count[lane] += present
                total[lane] += weight * present
                first[lane] += weight * offset
                second[lane] += weight * offset * offset
            for lane in range(len(run) if len(weights) else 0):
                squared_weight[lane] += weight * weight * (run[lane] == run[lane])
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
            out[0, at], out[1, at] = count[column], total[column]
            out[2, at] = squared_weight[column] if len(weights) else count[column]
            out[3, at] = origin[column] + shift
            out[4, at] = max(second[column] - shift * first[column], 0.0)
            out[5, at] = low[column] if seen else np.nan
            out[6, at] = high[column] if seen else np.nan


@compiled
def _accumulate_groups(groups: Any, values: Any, weights: Any, shares: Any, out: Any) -> None:
    """West's (1979) update of the (group, field, column) moments, one row at a time."""
    for row in range(len(groups)):
        row_weight = weights[row] if len(weights) else 1.0
        share = shares[row] if len(shares) else 1.0
        weight, group = row_weight * share, np.uintp(groups[row])
        if groups[row] < 0 or not weight > 0:
            continue
        for column in range(values.shape[1]):
            value = values[row, column]
            if abs(value) < np.inf:
                before, shift = out[group, 1, column], value - out[group, 3, column]
                step = shift * (weight / (before + weight))
                out[group, 0, column] += share
                out[group, 1, column] += weight
                out[group, 2, column] += weight * row_weight
                out[group, 3, column] += step
                out[group, 4, column] += before * step * shift
                out[group, 5, column] = min(out[group, 5, column], value)
                out[group, 6, column] = max(out[group, 6, column], value)
