"""Bin edges, the bin of each value, and weighted counts of rows by two keys."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from armillary.errors import ArmillaryError
from armillary.kernels.compiler import compiled
from armillary.stats.moments import Floats, Integers

MAX_BINS = 1000


def edges_of(bins: Any, low: float = 0, high: float = 1) -> Floats:
    """Check a list of edges, or make that many equal bins from `low` to `high`."""
    if isinstance(bins, int | np.integer) and 1 <= bins <= MAX_BINS:
        return np.histogram_bin_edges([float(low), float(high)], bins)
    edges = np.atleast_1d(np.asarray(bins, np.float64))
    if not (edges.ndim == 1 and 2 <= len(edges) <= MAX_BINS + 1 and (np.diff(edges) > 0).all()):
        raise ArmillaryError(
            f"Cannot make bins of {bins}. There must be 1 to {MAX_BINS:,}, "
            "and edges must be two or more, in rising order."
        )
    return edges


def bins_of(edges: Floats, values: Any) -> Integers:
    """Each value's bin, or −1 outside the edges. As in NumPy, the last bin holds its upper edge."""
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


def cross_count(
    first: Integers,
    second: Integers,
    shape: tuple[int, int],
    weights: Floats | None = None,
    *,
    sparse: bool = False,
) -> Any:
    """The number of rows, or their total weight, for each pair of keys.

    A row is left out if either key is −1. Ask for a `sparse` table if most pairs never occur.
    """
    if sparse:
        weights = np.ones(len(first), int) if weights is None else weights
        rows = np.flatnonzero((first >= 0) & (second >= 0) & (weights != 0))
        return csr_array((weights[rows], (first[rows], second[rows])), tuple(shape))
    # Counting the key −1 in a margin of the table is faster than filtering the rows.
    height, width = shape[0] + 1, shape[1] + 1
    pairs = np.multiply(first, width, dtype=np.intp) + second + (width + 1)
    table = np.bincount(pairs, weights, height * width).reshape(height, width)[1:, 1:]
    return table.astype(int if weights is None else float)
