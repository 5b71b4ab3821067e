"""Quantiles of columns, and weighted ones by group: exact for few rows, binned for many."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from armillary.kernels.compiler import compiled
from armillary.stats.additive import Additive
from armillary.stats.histogram import bins_of
from armillary.stats.moments import Floats, Integers, ratio

# Weights that were added in another order may fall this far short of a level that they reach.
_REACHED = 1 - 1e-12


def quantiles(values: NDArray[Any], *levels: float) -> Floats:
    """(level, column) quantiles, leaving out NaN. One sort is far faster than `np.nanquantile`."""
    ordered = np.full((values.shape[1], len(values) + 1), np.nan, values.dtype)
    ordered[:, :-1] = values.T
    ordered.sort()
    places = np.outer(np.maximum(np.count_nonzero(ordered == ordered, axis=1) - 1, 0), levels)
    below, above = (
        np.take_along_axis(ordered, whole(places).astype(int), 1).astype(np.float64)
        for whole in (np.floor, np.ceil)
    )
    return (below + (above - below) * (places % 1)).T


@dataclass(frozen=True, slots=True)
class ExactQuantiles(Additive):
    """The rows themselves, as the groups, weights and values of each block."""

    parts: tuple[tuple[Integers, Floats, Floats], ...]

    @classmethod
    def of(cls, groups: Integers, values: Floats, weights: Floats) -> Self:
        return cls(((groups, weights, values),))

    def quantiles(self, levels: Floats, weight: Floats) -> Floats:
        """(group, level): the least value at which the cumulative weight reaches each level.

        `weight` is the total weight of each group's values.
        """
        groups, weights, values = self.parts[0]
        if len(self.parts) > 1:
            groups, weights, values = map(np.concatenate, zip(*self.parts, strict=True))
        rising = levels.argsort()
        wanted = np.outer(weight, levels[rising] * _REACHED)
        return selected(groups, weights, values, wanted)[:, rising.argsort()]


@dataclass(frozen=True, slots=True)
class BinnedQuantiles(Additive):
    """The weight and the weighted sum of each group's values, in narrow bins."""

    sums: Floats  # (group, bin, 2)

    @classmethod
    def of(
        cls, groups: Integers, n_groups: int, values: Floats, weights: Floats, lower_edges: Floats
    ) -> Self:
        sums = np.zeros((n_groups, len(lower_edges), 2))
        _add_to_bins(sums, groups, bins_of(np.append(lower_edges, np.inf), values), weights, values)
        return cls(sums)

    def quantiles(self, levels: Floats, weight: Floats) -> Floats:
        """(group, level): the mean of the bin in which the cumulative weight reaches each level."""
        below = self.sums[..., 0].cumsum(1)
        wanted = np.maximum(np.outer(levels * _REACHED, below[:, -1]), 1e-300)
        found = np.column_stack([(below >= level[:, None]).argmax(1) for level in wanted])
        held = self.sums[np.arange(len(weight))[:, None], found]
        return ratio(held[..., 1], held[..., 0])


@compiled
def _add_to_bins(sums: Any, groups: Any, bins: Any, weights: Any, values: Any) -> None:
    for row, at in enumerate(bins):
        if at >= 0:
            sums[groups[row], at, 0] += weights[row]
            sums[groups[row], at, 1] += weights[row] * values[row]


@compiled
def selected(groups: Any, weights: Any, values: Any, wanted: Any) -> Any:
    """Find the value at each rising `wanted` weight by quickselect, which is faster than a sort."""
    starts = np.zeros(len(wanted) + 1, np.intp)
    for group in groups:
        starts[np.uintp(group + 1)] += 1
    starts = starts.cumsum()
    stops, lines = starts[:-1].copy(), np.empty((len(values), 2))
    for row, value in enumerate(values):
        if weights[row] > 0 and value == value:
            group = np.uintp(groups[row])
            at = np.uintp(stops[group])
            lines[at, 0], lines[at, 1] = value, weights[row]
            stops[group] += 1

    found, random = np.full(wanted.shape, np.nan), 1
    # Runs of lines that hold some of the levels, with the weight that lies below them.
    runs = [(0, 0, 0, 0, 0.0)] * wanted.shape[1]
    for group in np.flatnonzero(stops > starts[:-1]):
        runs[0], n_runs = (starts[group], stops[group], 0, wanted.shape[1], 0.0), 1
        while n_runs:
            n_runs -= 1
            start, stop, first, last, below = runs[n_runs]
            random = (random * 1664525 + 1013904223) % 2**32  # so that no order of rows is slow
            pivot = lines[start + (random * (stop - start) >> 32), 0]
            middle, held = _partition(lines, start, stop, pivot, False)
            is_least = middle == start
            if is_least:
                middle, held = _partition(lines, start, stop, pivot, True)
            split = first
            for level in range(first, last):
                found[group, level] = pivot  # until a later run knows better
                split += (wanted[group, level] <= below + held) | (middle == stop)
            if split < last:
                runs[n_runs], n_runs = (middle, stop, split, last, below + held), n_runs + 1
            if split > first and not is_least:
                runs[n_runs], n_runs = (start, middle, first, split, below), n_runs + 1
    return found


@compiled
def _partition(
    lines: Any, start: int, stop: int, pivot: float, with_ties: bool
) -> tuple[int, float]:
    """Move the lesser values to the front, without a branch. Give their end and their weight."""
    end, held = start, 0.0
    for row in range(start, stop):
        at, front = np.uintp(row), np.uintp(end)
        value, weight = lines[at, 0], lines[at, 1]
        lines[at, 0], lines[at, 1] = lines[front, 0], lines[front, 1]
        lines[front, 0], lines[front, 1] = value, weight
        is_less = value <= pivot if with_ties else value < pivot
        end += is_less
        held += weight * is_less
    return end, held
