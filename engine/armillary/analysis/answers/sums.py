"""Weighted sums of a column in each cell. Those of two blocks add."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from armillary.analysis import classes
from armillary.analysis.answers.placed import Floats, Integers, ratio, totals
from armillary.analysis.rows.table import one_in
from armillary.errors import ArmillaryError
from armillary.fitting.learner import Additive

SAMPLE_ROWS = 50_000
MOST_BINS = 1000


@dataclass(frozen=True)
class Look:
    """What a first pass finds in a column: its classes, or a sample that holds its extremes."""

    counts: Counter[Any]
    samples: tuple[Floats, ...]

    @classmethod
    def at_classes(cls, name: str, values: Any) -> Self:
        return cls(classes.count_values(name, values), ())

    @classmethod
    def at_numbers(cls, values: Any, first_row: int, n_rows: int) -> Self:
        """`values` is NaN for the rows that do not count."""
        known = values[np.isfinite(values)]
        size = SAMPLE_ROWS * len(values) // n_rows + 1
        drawn = known[one_in(max(len(known) // size, 1), first_row, len(known))]
        return cls(Counter(), (drawn, np.array([known.min(), known.max()] if len(known) else [])))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.counts + other.counts, self.samples + other.samples)

    @cached_property
    def sample(self) -> Floats:
        return np.sort(np.concatenate(self.samples).astype(np.float64))

    def ranks(self, count: int) -> Floats:
        """Inner edges of about equally full bins. A value that fills one has it to itself."""
        edges = self.sample[np.linspace(0, len(self.sample) - 1, count + 1).astype(int)]
        tied = edges[1:][np.diff(edges) == 0]
        return np.unique([*edges, *np.nextafter(tied, np.inf)])


def edges_of(bins: Any, low: float = 0, high: float = 1) -> Floats:
    """Edges as given, or so many even bins over a range."""
    if isinstance(bins, int | np.integer) and 1 <= bins <= MOST_BINS:
        return np.histogram_bin_edges([low, high], bins)
    edges = np.atleast_1d(np.asarray(bins, np.float64))
    if not (edges.ndim == 1 and 2 <= len(edges) <= MOST_BINS + 1 and (np.diff(edges) > 0).all()):
        raise ArmillaryError(
            f"Cannot make bins of {bins}. There must be 1 to {MOST_BINS:,}, "
            "and edges must be two or more, in rising order."
        )
    return edges


def bins_of(edges: Floats, values: Any) -> Integers:
    """As in NumPy, the last bin holds its upper edge. −1 is outside."""
    found = np.searchsorted(edges[:-1], values, "right") - 1
    return np.where(values <= edges[-1], found, -1)


def crossed(cells: Integers, bins: Integers, weights: Any, shape: tuple[int, int]) -> Floats:
    """(cell, bin) sums, without the bin −1."""
    size = shape[1] + 1
    sums = totals(cells.astype(np.intp) * size + bins + 1, weights, shape[0] * size)
    return sums.reshape(-1, size)[:, 1:]


@dataclass(frozen=True, slots=True)
class Counts(Additive):
    rows: Floats
    weight: Floats
    squares: Floats  # of the weights

    @classmethod
    def of(cls, cells: Integers, weights: Floats, shares: Any, size: int) -> Self:
        """A row gives a cell its weight times its share."""
        terms = (weights > 0) * shares, weights * shares, weights**2 * shares
        return cls(*(totals(cells, term, size) for term in terms))

    @property
    def effective(self) -> Floats:
        return ratio(self.weight**2, self.squares, 0)


@dataclass(frozen=True)
class Moments:
    """Merged by Chan's rule, which keeps the spread of dates or magnitudes."""

    weight: Floats
    mean: Floats  # 0 in an empty cell
    scatter: Floats  # Σ w (x − mean)²

    @classmethod
    def of(cls, cells: Integers, weights: Floats, values: Floats, size: int) -> Self:
        weight = totals(cells, weights, size)
        mean = ratio(totals(cells, weights * values, size), weight, 0)
        return cls(weight, mean, totals(cells, weights * (values - mean[cells]) ** 2, size))

    def __add__(self, other: Self) -> Self:
        weight, step = self.weight + other.weight, other.mean - self.mean
        share = ratio(other.weight, weight, 0)
        scatter = self.scatter + other.scatter + step**2 * self.weight * share
        return type(self)(weight, self.mean + step * share, scatter)


@dataclass(frozen=True, slots=True)
class Ranks(Additive):
    """The weight and the weighted sum of each cell's values, in narrow bins."""

    weight: Floats
    total: Floats

    def quantiles(self, levels: Floats) -> Floats:
        """(cell, level): the mean of the bin in which the cumulative weight reaches each level."""
        below, means = self.weight.cumsum(1), ratio(self.total, self.weight)
        wanted = np.maximum(levels * (1 - 1e-12), 1e-300)
        found = np.column_stack([(below >= level * below[:, -1:]).argmax(1) for level in wanted])
        return np.take_along_axis(means, found, 1)
