"""The regressor's kernels, against literal float64 formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from scipy.stats import multivariate_normal, norm, truncnorm

from armillary.kernels.distributions import Distributions, distributions
from armillary.kernels.gaussians import as_table, condition, gradients
from armillary.parallel.block import Block

N_NODES, N_INPUTS, N_ROWS = 70, 9, 19  # none fills its vectors, and the product is flushed once


@pytest.fixture(scope="module")
def nodes():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(N_NODES, N_INPUTS + 1, 20)) / 4
    return rng.normal(size=(N_NODES, N_INPUTS + 1)) / 2, factors @ factors.mT


@pytest.fixture(scope="module")
def rows():
    """With errors and gaps. Odd rows have one limit, for which moment matching is exact."""
    rng, shape = np.random.default_rng(1), (N_ROWS, N_INPUTS)
    values, limits = rng.normal(size=shape), np.zeros(shape, np.int8)
    values[4:][rng.random(shape)[4:] < 0.2], values[-1] = np.nan, np.nan
    limits[1::4, 2], limits[3::4, 0] = 1, -1
    return Block(values, rng.uniform(0, 1, shape), limits * ~np.isnan(values))


def literal(mean, covariance, values, errors, sides):
    """The log-density of the row, and the target's mean and variance."""
    total = covariance + np.diag(np.r_[errors**2, 0])
    seen = np.flatnonzero(~np.isnan(values) & (sides == 0))
    block = total[np.ix_(seen, seen)]
    density = multivariate_normal(mean[seen], block).logpdf(values[seen]) if len(seen) else 0
    slopes = total[:, seen] @ np.linalg.inv(block)
    mean, total = mean + slopes @ (values - mean[:-1])[seen], total - slopes @ total[seen]
    target, variance = mean[-1], total[-1, -1]
    for at in np.flatnonzero(sides):
        width = total[at, at] ** 0.5
        z = (values[at] - mean[at]) / width
        shift, kept = truncnorm.stats(*((z, np.inf) if sides[at] > 0 else (-np.inf, z)))
        density += norm.logcdf(-z * sides[at])
        slope = total[-1, at] / width
        target, variance = target + slope * shift, variance - slope**2 * (1 - kept)
    return density + len(seen) * np.log(2 * np.pi) / 2, target, variance


def of_all_rows(mean, covariance, rows):
    each = zip(rows.values, rows.errors, rows.limits, strict=True)
    return np.array([literal(mean, covariance, *row) for row in each]).T


@pytest.mark.parametrize("node", [0, 17, N_NODES - 1])
def test_a_node_is_conditioned_on_values_errors_gaps_and_limits(nodes, rows, node):
    found = condition(as_table(*nodes), N_NODES, rows)
    ours = np.array([(found.log_precision - found.misfit) / 2, found.mean, found.variance])
    assert_allclose(ours[..., node], of_all_rows(nodes[0][node], nodes[1][node], rows), atol=1e-4)


def test_the_gradients_are_those_of_finite_differences(nodes, rows):
    rng, node, step = np.random.default_rng(2), N_NODES - 2, 1e-5
    slopes = rng.normal(size=(3, N_ROWS, N_NODES))
    slopes[1:, rows.limits.any(1)] = 0  # through a limit, only the density's gradient is exact
    by_mean, by_covariance = gradients(as_table(*nodes), rows, *slopes)
    shift, bend = rng.normal(size=N_INPUTS + 1), rng.normal(size=nodes[1].shape[1:])
    bend += bend.T

    def objective(size):
        found = of_all_rows(nodes[0][node] + size * shift, nodes[1][node] + size * bend, rows)
        return np.sum(found * slopes[..., node] * [[1], [1], [0.5]])

    ours = by_mean[node] @ shift + np.sum(by_covariance[node] * bend) / 2
    assert_allclose(ours, (objective(step) - objective(-step)) / (2 * step), rtol=1e-3)


@pytest.mark.parametrize(("n_members", "n_nodes"), [(2, 35), (1, 3), (1, 1)])
def test_merging_keeps_the_mean_and_the_variance(nodes, rows, n_members, n_nodes):
    count = n_members * n_nodes
    shares = np.random.default_rng(3).normal(size=(n_members, n_nodes))
    table = as_table(*(part[:count] for part in nodes))
    each = condition(table, count, rows)
    logits = shares + ((each.log_precision - each.misfit) / 2).reshape(-1, n_members, n_nodes)
    posterior = softmax(logits, 2).reshape(-1, count) / n_members
    (weights, means, widths), misfit = distributions(table, shares, rows)
    assert_allclose(weights.sum(0), 1, atol=1e-5)
    assert_allclose((weights * means).sum(0), (posterior * each.mean).sum(1), atol=1e-4)
    square = (posterior * (each.mean**2 + each.variance)).sum(1)
    assert_allclose((weights * (means**2 + widths**2)).sum(0), square, rtol=1e-4)
    assert_allclose(misfit, (posterior * each.misfit).sum(1), rtol=1e-4)


def test_quantiles_and_peaks_are_those_on_a_fine_grid():
    rng, grid = np.random.default_rng(4), np.linspace(-12, 12, 6001)[:, None, None]
    shape = (4, 21)
    weights = rng.dirichlet(np.ones(4) / 2, shape[1]).T
    found = Distributions(weights, rng.normal(0, 2, shape), rng.uniform(0.05, 1, shape))
    for level in 0.025, 0.5, 0.84:
        below = weights * norm.cdf(found.quantile(level), found.means, found.widths)
        assert_allclose(below.sum(0), level, atol=1e-4)
    for smoothing in 0, 0.5:
        widths = np.hypot(found.widths, smoothing)
        highest = (weights * norm.pdf(grid, found.means, widths)).sum(1).max(0)
        at_peak = (weights * norm.pdf(found.peak(smoothing), found.means, widths)).sum(0)
        assert_allclose(at_peak, highest, rtol=2e-3)
