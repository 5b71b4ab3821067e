"""The shared statistics against plain float64 NumPy, however the rows are cut into blocks."""

from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from operator import add

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from armillary.stats.additive import Additive, SumDict
from armillary.stats.histogram import bins_of, cross_count
from armillary.stats.moments import Moments
from armillary.stats.quantiles import BinnedQuantiles, ExactQuantiles
from armillary.stats.sampling import KeyedSample, keys_of
from armillary.stats.summary import ColumnSummary

N = 120
seeds, cuts = st.integers(0, 10**6), st.lists(st.integers(0, N), max_size=8).map(sorted)
quick = settings(max_examples=25, deadline=None, derandomize=True)


def summed(function, cuts):
    return reduce(add, (function(slice(*ends)) for ends in pairwise([0, *cuts, N])))


def table(seed):
    """Groups from -1 to 3, weights with zeros, and columns that are ordinary, far off and flat."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(N, 3)) * [1, 1, 0] + [0, 1.7e9, 0.1]
    values[rng.random((N, 3)) < 0.2] = np.nan
    return rng.integers(-1, 4, N), values, rng.integers(0, 4, N).astype(float)


def check_moments(found, at, values, weights):
    kept = ~np.isnan(values) & (weights > 0)
    values, weights = values[kept], weights[kept]
    mean = np.average(values, weights=weights)
    variance = np.average((values - mean) ** 2, weights=weights) if np.ptp(values) else 0
    assert found.count[at] == len(values)
    assert (found.low[at], found.high[at]) == (values.min(), values.max())
    assert_allclose(found.effective_count[at], weights.sum() ** 2 / (weights**2).sum())
    assert_allclose(found.mean[at], mean, rtol=1e-14, atol=1e-14)
    assert_allclose(found.variance[at], variance, rtol=1e-5)


@quick
@given(seeds, cuts)
def test_moments_by_column_by_group_and_pooled(seed, cuts):
    groups, values, weights = table(seed)
    whole = summed(lambda rows: Moments.of(values[rows], 1 + weights[rows]), cuts)
    found = summed(
        lambda rows: Moments.by_group(groups[rows], 5, values[rows], weights[rows]), cuts
    )
    labels = np.array([1, 0, 1, 0, 0])
    for column, line in enumerate(values.T):
        check_moments(whole, column, line, 1 + weights)
        for group in range(4):
            check_moments(found, (group, column), line, weights * (groups == group))
        for label in range(2):
            members = (groups >= 0) & (labels[groups] == label)
            check_moments(found.pooled(labels), (label, column), line, weights * members)
    assert not found.weight[4].any()
    assert np.isnan(found.low[4]).all()


@quick
@given(seeds, cuts)
def test_cross_counts_are_numpys_histogram(seed, cuts):
    groups, values, weights = table(seed)
    edges = np.array([-1, -0.2, 0, 1.5])
    bins = bins_of(edges, values[:, 0])
    for w in None, weights:
        expected = np.histogram2d(groups, values[:, 0], [np.arange(5), edges], weights=w)[0]
        assert_array_equal(cross_count(groups, bins, (4, 3), w), expected)
        assert_array_equal(cross_count(groups, bins, (4, 3), w, sparse=True).toarray(), expected)
    found = summed(lambda rows: cross_count(groups[rows], bins[rows], (4, 3), weights[rows]), cuts)
    assert_array_equal(found, expected)


@quick
@given(seeds, cuts)
def test_quantiles_are_numpys_inverted_distribution(seed, cuts):
    groups, values, weights = table(seed)
    groups, values, levels = groups.clip(0), values[:, 0].round(1), np.array([0.5, 0.13, 1])
    edges, known = np.unique(values[values == values]), weights * (values == values)
    exact = summed(lambda r: ExactQuantiles.of(groups[r], values[r], weights[r]), cuts)
    binned = summed(lambda r: BinnedQuantiles.of(groups[r], 4, values[r], weights[r], edges), cuts)
    members = [(groups == group) & (known > 0) for group in range(4)]
    expected = [
        np.quantile(values[rows], levels, weights=weights[rows], method="inverted_cdf")
        for rows in members
    ]
    for found in exact, binned:
        assert_allclose(found.quantiles(levels, np.bincount(groups, known)), expected)


@quick
@given(seeds, cuts, st.integers(1, N + 5))
def test_a_sample_is_the_eligible_rows_with_the_lowest_keys(seed, cuts, size):
    numbers, (groups, values, _) = np.arange(N), table(seed)

    def candidates(rows):
        keys = keys_of(rows.start, rows.stop - rows.start, seed)
        eligible = np.flatnonzero(groups[rows] >= 0)
        return KeyedSample.of(size, keys, (numbers[rows], values[rows]), eligible)

    order = keys_of(0, N, seed).argsort()
    drawn, lines = summed(candidates, cuts).winners()
    assert_array_equal(drawn, order[groups[order] >= 0][:size])
    assert_array_equal(lines, values[drawn])


@quick
@given(seeds, cuts)
def test_a_columns_summary(seed, cuts):
    values = table(seed)[1][:, 0]
    found = summed(lambda r: ColumnSummary.of(values[r], first_row=r.start, sample_size=9), cuts)
    assert found.count == np.isfinite(values).sum()
    assert (found.low, found.high) == (np.nanmin(values), np.nanmax(values))
    shuffled = values[keys_of(0, N, 0).argsort()]
    assert_array_equal(found.sample, np.sort(shuffled[shuffled == shuffled][:9]))


def test_a_summary_keeps_large_integers_exact():
    assert ColumnSummary.of(2**60 + np.arange(3)).ends == (2**60, 2**60 + 2)


def test_results_add_by_field_and_by_key():
    @dataclass(frozen=True)
    class Result(Additive):
        count: int
        unused: None
        by_key: SumDict

    both = Result(1, None, SumDict(a=1, b=2)) + Result(2, None, SumDict(b=3, c=4))
    assert both == Result(3, None, SumDict(a=1, b=5, c=4))
    assert both.by_key * 2 == {"a": 2, "b": 10, "c": 8}
