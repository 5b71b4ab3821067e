"""Weighted sums of a column in each cell. Those of two blocks add.

A row that weighs 0, or whose value is NaN, is in no sum.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from armillary.analysis.projection import Floats, Integers, ratio, totals
from armillary.errors import ArmillaryError
from armillary.kernels.compiler import compiled
from armillary.stats import categories
from armillary.stats.additive import Additive, SumDict
from armillary.stats.quantiles import selected

SAMPLE_ROWS = 50_000
MAX_BINS = 1000
MAX_SUMS = 2**24  # of one column: cells × groups × bins or classes
_REACHED = 1 - 1e-12  # of a level, by weights that were added in another order


@dataclass(frozen=True)
class ColumnSample:
    """What a first pass finds in a column of numbers: a sample that holds its extremes."""

    samples: tuple[Floats, ...]

    @classmethod
    def at(cls, values: Any, counted: Any, first_row: int, share: float) -> Self:
        """Draw about that `share` of a block's length from the rows that are `counted`."""
        known = values[counted & np.isfinite(values)]
        stride = max(len(known) // int(share * len(values) + 1), 1)
        ends = np.array([known.min(), known.max()] if len(known) else [])
        return cls((known[one_in(stride, first_row, len(known))], ends))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.samples + other.samples)

    @cached_property
    def sample(self) -> Floats:
        return np.sort(np.concatenate(self.samples).astype(np.float64))

    def ranks(self, count: int) -> Floats:
        """Lower edges of about equally full bins. A value that fills one has it to itself."""
        edges = self.sample[np.linspace(0, len(self.sample) - 1, count + 1).astype(int)]
        tied = edges[1:][np.diff(edges) == 0]
        return np.unique([*edges, *np.nextafter(tied, np.inf)])


def edges_of(bins: Any, low: float = 0, high: float = 1) -> Floats:
    """Edges as given, or so many even bins over a range."""
    if isinstance(bins, int | np.integer) and 1 <= bins <= MAX_BINS:
        return np.histogram_bin_edges([low, high], bins)
    edges = np.atleast_1d(np.asarray(bins, np.float64))
    if not (edges.ndim == 1 and 2 <= len(edges) <= MAX_BINS + 1 and (np.diff(edges) > 0).all()):
        raise ArmillaryError(
            f"Cannot make bins of {bins}. There must be 1 to {MAX_BINS:,}, "
            "and edges must be two or more, in rising order."
        )
    return edges


def bins_of(edges: Floats, values: Any) -> Integers:
    """As in NumPy, the last bin holds its upper edge. −1 is outside."""
    return _bins(edges[:-1], edges[-1], np.ascontiguousarray(values, np.float64))


@compiled
def _bins(lower: Any, highest: float, values: Any) -> Any:
    """Bisection, one step for many rows at a time, so that no branch depends on a value."""
    found = np.zeros(len(values), np.intp)
    for start in range(0, len(values), 64):
        some, bins, size = values[start : start + 64], found[start : start + 64], len(lower)
        while size > 1:
            half = size // 2
            for row in range(len(some)):
                bins[row] += half * (lower[np.uintp(bins[row] + half)] <= some[row])
            size -= half
        for row in range(len(some)):
            if not lower[0] <= some[row] <= highest:
                bins[row] = -1
    return found


def check_sums(size: int, width: int) -> None:
    if size * width > MAX_SUMS:
        raise ArmillaryError(
            f"{size:,} cells and groups, with their bins or classes, need over {MAX_SUMS:,} sums. "
            "Choose fewer groups, or summarise by cluster."
        )


def crossed(cells: Integers, bins: Integers, weights: Any, shape: tuple[int, int]) -> Floats:
    """(cell, bin) sums, without the bin −1."""
    size = shape[1] + 1
    return totals(cells * size + bins + 1, weights, shape[0] * size).reshape(-1, size)[:, 1:]


@dataclass(frozen=True, slots=True)
class Counts(Additive):
    rows: Floats
    weight: Floats
    squares: Floats  # of the weights

    @classmethod
    def of(cls, cells: Integers, weights: Floats, size: int, shares: Any = None) -> Self:
        """A row gives a cell its weight times its share."""
        return Moments.of(cells, weights, weights, size, shares).counts  # type: ignore[return-value]

    @property
    def effective(self) -> Floats:
        return ratio(self.weight**2, self.squares, 0)


@dataclass(frozen=True)
class Moments:
    """Merged by Chan's rule, which keeps the spread of dates or magnitudes."""

    counts: Counts
    mean: Floats  # 0 in an empty cell
    scatter: Floats  # Σ w (x − mean)²

    @classmethod
    def of(
        cls, cells: Integers, weights: Floats, values: Floats, size: int, shares: Any = None
    ) -> Self:
        shares = np.ones(len(cells)) if shares is None else shares
        rows, weight, squares, mean, scatter = _moments(cells, weights, shares, values, size).T
        return cls(Counts(rows, weight, squares), mean, scatter)

    def __add__(self, other: Self) -> Self:
        counts, step = self.counts + other.counts, other.mean - self.mean
        share = ratio(other.counts.weight, counts.weight, 0)
        scatter = self.scatter + other.scatter + step**2 * self.counts.weight * share
        return type(self)(counts, self.mean + step * share, scatter)


@compiled
def _moments(cells: Any, weights: Any, shares: Any, values: Any, size: int) -> Any:
    sums = np.zeros((size, 5))
    for row, value in enumerate(values):
        if weights[row] > 0 and value == value:
            cell, weight = cells[row], weights[row] * shares[row]
            sums[cell, 0] += shares[row]
            sums[cell, 1] += weight
            sums[cell, 2] += weight * weights[row]
            sums[cell, 3] += weight * value
    for cell in range(size):
        sums[cell, 3] /= sums[cell, 1] if sums[cell, 1] else 1
    for row, value in enumerate(values):
        if weights[row] > 0 and value == value:
            sums[cells[row], 4] += weights[row] * shares[row] * (value - sums[cells[row], 3]) ** 2
    return sums


@dataclass(frozen=True)
class ClassWeights:
    """Each class's weight in each cell. Blocks may hold different classes."""

    name: str
    weights: SumDict  # by the class's value

    @classmethod
    def of(
        cls, name: str, cells: Integers, weights: Floats, codes: Any, found: Any, size: int
    ) -> Self:
        """`codes` point into the values `found`, among which None is a gap."""
        categories.check_few(name, len(found))
        check_sums(size, len(found) - 1)
        table = crossed(cells, codes, weights, (size, len(found))).T
        pairs = zip(found, table, strict=True)
        return cls(name, SumDict({one: w for one, w in pairs if one is not None and w.any()}))

    def __add__(self, other: Self) -> Self:
        both = self.weights + other.weights
        categories.check_few(self.name, len(both))
        check_sums(len(next(iter(both.values()), ())), len(both))
        return type(self)(self.name, both)

    def table(self) -> tuple[tuple[str, ...], Floats]:
        """The labels in order, and the (cell, class) weights."""
        parts = self.weights
        labels = categories.census(self.name, Counter(list(parts))).labels
        return labels, np.column_stack([parts[value] for value in sorted(parts)])


@dataclass(frozen=True)
class Listed:
    """The rows themselves, where they are few enough for exact quantiles."""

    parts: tuple[tuple[Integers, Floats, Floats], ...]  # of cells, weights and values

    def __add__(self, other: Self) -> Self:
        return type(self)(self.parts + other.parts)

    def quantiles(self, levels: Floats, weight: Floats) -> Floats:
        """(cell, level): the least value at which the cumulative weight reaches each level."""
        cells, weights, values = self.parts[0]
        if len(self.parts) > 1:
            cells, weights, values = map(np.concatenate, zip(*self.parts, strict=True))
        rising = levels.argsort()
        wanted = np.outer(weight, levels[rising] * _REACHED)
        return selected(cells, weights, values, wanted)[:, rising.argsort()]


@dataclass(frozen=True, slots=True)
class Ranks(Additive):
    """The weight and the weighted sum of each cell's values, in narrow bins."""

    sums: Floats  # (cell, bin, 2)

    @classmethod
    def of(cls, cells: Integers, weights: Floats, values: Floats, lower: Floats, size: int) -> Self:
        sums = np.zeros((size, len(lower), 2))
        _add_ranks(sums, cells, _bins(lower, np.inf, values), weights, values)
        return cls(sums)

    def quantiles(self, levels: Floats, weight: Floats) -> Floats:
        """(cell, level): the mean of the bin in which the cumulative weight reaches each level."""
        below = self.sums[..., 0].cumsum(1)
        wanted = np.maximum(np.outer(levels * _REACHED, below[:, -1]), 1e-300)
        found = np.column_stack([(below >= level[:, None]).argmax(1) for level in wanted])
        held = self.sums[np.arange(len(weight))[:, None], found]
        return ratio(held[..., 1], held[..., 0])


@compiled
def _add_ranks(sums: Any, cells: Any, bins: Any, weights: Any, values: Any) -> None:
    for row, at in enumerate(bins):
        if at >= 0:
            sums[cells[row], at, 0] += weights[row]
            sums[cells[row], at, 1] += weights[row] * values[row]


def one_in(stride: int, first_row: int, n_rows: int) -> Integers:
    """A random position in each run of `stride`, since a fixed one may keep step with the rows."""
    starts = np.arange(0, n_rows, stride)
    if stride == 1:
        return starts
    return starts + np.random.default_rng(first_row).integers(np.minimum(stride, n_rows - starts))
