"""Each kernel against a literal transcription of its formula, one row and one node at a time."""

from dataclasses import fields, replace
from functools import reduce
from operator import add

import array_api_strict
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from scipy.stats import entropy, norm, truncnorm

from armillary.kernels import dispatch, portable, sieve
from armillary.kernels.mixture import Mixture, Sums
from armillary.kernels.responsibilities import responsibilities
from armillary.kernels.simd import LANES
from armillary.parallel.block import Block
from mixtures import KINDS, assert_same_sums, distant_case, make_case


def on_strict_arrays(block):
    parts = [getattr(block, field.name) for field in fields(block)]
    return Block(*(part if part is None else array_api_strict.asarray(part) for part in parts))


FORMS = pytest.mark.parametrize(
    "form", [lambda block: block, on_strict_arrays], ids=["tuned", "api"]
)


def literal(block, mixture):
    """log p(row | node), and the first two moments of each value given its row and the node."""
    (n_rows, n_features), v = block.values.shape, mixture.variance
    noise = np.zeros(block.values.shape) if block.errors is None else block.errors.astype("f8") ** 2
    noise = noise * mixture.error_gain
    sides = np.zeros(block.values.shape) if block.limits is None else block.limits
    log_p = np.zeros((n_rows, len(mixture.nodes)))
    first, second = np.zeros((2, *log_p.shape, n_features))
    for n, t in enumerate(block.values.astype("f8")):
        seen = ~np.isnan(t) & (sides[n] == 0)
        for k, y in enumerate(mixture.nodes):
            covariance = np.diag(v)
            if mixture.tangents is not None:
                along = mixture.tangents[k].T @ mixture.tangents[k]
                b = (n_features - 2 * mixture.alpha) / (n_features - 2)
                covariance = v[0] * (mixture.alpha * along + b * (np.eye(n_features) - along))
            observed = (covariance + np.diag(noise[n]))[np.ix_(seen, seen)]
            solved = np.linalg.solve(observed, (t - y)[seen])
            log_p[n, k] = -((t - y)[seen] @ solved + np.linalg.slogdet(2 * np.pi * observed)[1]) / 2
            first[n, k] = np.where(seen, t, y + covariance[:, seen] @ solved)
            second[n, k] = first[n, k] ** 2
        for d in np.flatnonzero(~np.isnan(t) & (sides[n] != 0)):
            y, sigma = mixture.nodes[:, d], np.sqrt(v[d] + noise[n, d])
            z = (t[d] - y) / sigma
            log_p[n] += norm.logsf(z) if sides[n, d] > 0 else norm.logcdf(z)
            bounds = (z, np.inf) if sides[n, d] > 0 else (-np.inf, z)
            mean, variance = truncnorm.stats(*bounds, loc=y, scale=sigma)
            first[n, :, d], second[n, :, d] = mean, variance + mean**2
    return log_p, first, second, noise


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("hard", "alpha"), [(True, 1), (False, 1), (False, 0.4), (False, 1.9)])
def test_sums_match_the_formula(kind, hard, alpha):
    block, mixture = make_case(kind, alpha)
    if hard and "errors" in kind:
        mixture = replace(mixture, variance=np.linspace(0.02, 0.1, 5), error_gain=1.7)
    log_p, first, second, noise = literal(block, mixture)
    present = ~np.isnan(block.values)
    weights = present.any(1) * (1 if block.weights is None else block.weights)
    p = present * mixture.variance / (mixture.variance + noise)
    if hard:
        shares, q, left_out = np.eye(37)[log_p.argmax(1)], p, 0
        measured = present if block.limits is None else present & (block.limits == 0)
        constant = (measured * np.log(2 * np.pi * (mixture.variance + noise))).sum(1)
        objective = -2 * log_p.max(1) - constant
    else:
        shares, q, left_out = softmax(log_p, axis=1), p**2, noise[:, None]
        objective = logsumexp(log_p, axis=1) - np.log(37)
    shares = shares * weights[:, None]
    expected = Sums(
        shares.sum(0),
        shares.T @ p,
        np.einsum("nk,nd,nkd->kd", shares, p, first),
        shares.T @ q,
        np.einsum("nk,nd,nkd->kd", shares, q, first),
        np.einsum("nk,nd,nkd->d", shares, q, second - left_out),
        weights @ present.sum(1),
        weights @ objective,
    )
    assert_same_sums(dispatch.sum_rows(block, mixture, hard=hard), expected)
    assert_same_sums(dispatch.sum_rows(on_strict_arrays(block), mixture, hard=hard), expected, 1e-9)


@FORMS
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("alpha", [1, 0.4, 1.9])
def test_the_posterior_matches_the_formula(form, kind, alpha):
    block, mixture = make_case(kind, alpha)
    log_p, first, _, _ = literal(block, mixture)
    table = np.random.default_rng(1).normal(size=(37, 3))
    found = dispatch.posterior(form(block), mixture, table, fill=True)

    placed, shares = ~np.isnan(block.values).all(1), softmax(log_p, axis=1)
    assert_array_equal(found.node, np.where(placed, log_p.argmax(1), -1))
    for actual, expected in [
        (found.log_density, logsumexp(log_p, axis=1) - np.log(37)),
        (found.entropy, entropy(shares, axis=1)),
        (found.mean, shares @ table),
    ]:
        assert_allclose(actual[placed], expected[placed], atol=5e-5)
        assert np.isnan(actual[~placed]).all()
    unknown = np.isnan(block.values) | (False if block.limits is None else block.limits != 0)
    unknown &= placed[:, None]
    assert_allclose(
        found.expected[unknown], np.einsum("nk,nkd->nd", shares, first)[unknown], atol=5e-5
    )


@pytest.mark.parametrize(("kind", "alpha"), [(KINDS[0], 1), (KINDS[-1], 1.9)])
def test_responsibilities_match_the_formula(kind, alpha):
    block, mixture = make_case(kind, alpha)
    expected = softmax(literal(block, mixture)[0], axis=1) * ~np.isnan(block.values).all(1)[:, None]
    assert_allclose(responsibilities(block, mixture).toarray(), expected, atol=2e-5)
    assert responsibilities(block[:0], mixture).shape == (0, 37)
    block, mixture, farthest = distant_case(1e8)
    assert_array_equal(responsibilities(block, mixture)[:10].toarray(), np.eye(37)[farthest])


@FORMS
def test_distances_are_euclidean_and_scaled_up_for_gaps(form):
    block, mixture = make_case("gaps")
    found = dispatch.nearest(form(block), mixture)
    placed = found.node >= 0
    squares = (block.values[placed, None] - mixture.nodes) ** 2
    distances = np.sqrt(5 * np.nanmean(squares, axis=2))
    assert_array_equal(np.c_[found.node, found.runner_up][placed], distances.argsort(1)[:, :2])
    assert_allclose(found.distance[placed], distances.min(1), rtol=1e-4, atol=1e-6)
    assert_array_equal(np.flatnonzero(~placed), np.flatnonzero(np.isnan(block.values).all(1)))


def test_the_nearest_node_is_exact_where_float32_sees_a_tie():
    rng = np.random.default_rng(0)
    nodes = rng.normal(size=(300, 6))
    pairs = cdist(nodes, nodes).argsort(1)[:, :2].repeat(10, axis=0)
    values = nodes[pairs].mean(1) + rng.normal(0, 1e-9, (3000, 6))
    found = dispatch.nearest(Block(values), Mixture(nodes, np.ones(6)))
    assert_array_equal(found.node, cdist(values, nodes).argmin(1))
    assert_array_equal(dispatch.place(Block(values), Mixture(nodes, np.ones(6)))[0], found.node)


def test_the_nearest_node_is_exact_among_many_that_float32_cannot_tell_apart():
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(900, 6))
    nodes = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    nodes[::2] *= rng.uniform(1, 9, (450, 1))  # the other half lie on a sphere about the rows
    values = rng.normal(0, 1e-8, (200, 6))
    found = dispatch.nearest(Block(values), Mixture(nodes, np.ones(6)))
    assert_array_equal(np.c_[found.node, found.runner_up], cdist(values, nodes).argsort(1)[:, :2])
    assert_array_equal(dispatch.place(Block(values), Mixture(nodes, np.ones(6)))[0], found.node)


@FORMS
@pytest.mark.parametrize("kind", KINDS)
def test_placing_agrees_with_the_nearest_two(form, kind):
    block, mixture = make_case(kind)
    block.values[0] = 1e30
    node, distance = dispatch.place(form(block), mixture)
    found = dispatch.nearest(form(block), mixture)
    assert_array_equal(node, found.node)
    assert_allclose(distance, found.distance, rtol=1e-5)


@given(
    n_rows=st.integers(1, 200),
    n_nodes=st.integers(1, 200) | st.integers(4000, 5000),
    n_features=st.integers(1, 40),
    decimals=st.sampled_from([0, 12]),  # whole numbers tie, and the first node must win
    offset=st.sampled_from([0, 1e6]),  # there, float32 keeps one decimal
    dtype=st.sampled_from([np.float32, np.float64]),
    seed=st.integers(0, 2**31),
)
def test_boxes_lose_nothing(n_rows, n_nodes, n_features, decimals, offset, dtype, seed):
    rng = np.random.default_rng(seed)
    spreads = 3 * rng.random(n_features) ** 4
    points = rng.normal(offset, spreads, (n_rows + n_nodes, n_features)).round(decimals)
    block, nodes = Block(points[:n_rows].astype(dtype)), points[n_rows:]
    mixture, distances = Mixture(nodes, np.ones(n_features)), cdist(block.values, nodes)
    node, distance = dispatch.place(block, mixture)
    assert_array_equal(node, distances.argmin(1))
    assert_allclose(distance, distances.min(1), atol=1e-5 + 5e-7 * offset)
    if dtype == np.float32:
        hits = dispatch.sum_rows(block, mixture, hard=True).hits
        assert_array_equal(hits, np.bincount(node, minlength=n_nodes))


@given(
    kind=st.sampled_from(KINDS),
    alpha=st.sampled_from([1, 0.3, 1.4]),
    n_rows=st.integers(0, 400),
    n_nodes=st.integers(1, 700),
    n_features=st.integers(3, 40),
    seed=st.integers(0, 2**31),
)
def test_pruning_loses_nothing_at_any_size(kind, alpha, n_rows, n_nodes, n_features, seed):
    block, mixture = make_case(kind, alpha, n_rows, n_nodes, n_features, seed)
    if alpha == 1 and seed % 2:  # as a SOM's features with unlike errors
        mixture = replace(mixture, variance=np.geomspace(0.02, 2, n_features))
    dense = portable.sum_rows(block, mixture, hard=False)
    assert_same_sums(dispatch.sum_rows(block, mixture), dense, 2e-4)
    if alpha == 1:
        assert_array_equal(
            dispatch.nearest(block, mixture).node, portable.nearest(block, mixture).node
        )


@pytest.mark.parametrize("kind", KINDS)
def test_a_map_large_enough_for_balls_within_balls_loses_nothing(kind):
    block, mixture = make_case(kind, n_rows=300, n_nodes=3203, n_features=7)
    mixture = replace(mixture, variance=np.geomspace(0.004, 0.1, 7))
    assert len(mixture.patches.inner_radii)
    assert_same_sums(
        dispatch.sum_rows(block, mixture), portable.sum_rows(block, mixture, False), 2e-4
    )
    assert_array_equal(dispatch.nearest(block, mixture).node, portable.nearest(block, mixture).node)


@given(kind=st.sampled_from(KINDS), cuts=st.lists(st.integers(0, 45), max_size=5).map(sorted))
def test_sums_do_not_depend_on_how_rows_are_split(kind, cuts):
    block, mixture = make_case(kind, 0.5)
    parts = [block[a:b] for a, b in zip([0, *cuts], [*cuts, 45], strict=True)]
    merged = reduce(add, (dispatch.sum_rows(part, mixture) for part in parts))
    assert_same_sums(merged, dispatch.sum_rows(block, mixture))


@pytest.mark.parametrize("unit", [1, 1e-40, 1e40])
def test_weight_two_is_a_duplicated_row(unit):
    block, mixture = make_case("gaps errors limits")
    counts = np.arange(45) % 3
    weighted = dispatch.sum_rows(replace(block, weights=counts * unit), mixture) * (1 / unit)
    assert_same_sums(weighted, dispatch.sum_rows(block[np.arange(45).repeat(counts)], mixture))


def test_a_huge_error_is_a_gap():
    block, mixture = make_case("gaps", 0.5)
    gaps = np.isnan(block.values)
    vague = Block(np.where(gaps, 7, block.values), errors=gaps * 1e30)
    means = [dispatch.posterior(rows, mixture, mixture.nodes).mean for rows in (block, vague)]
    assert_allclose(*(mean[~gaps.all(1)] for mean in means), atol=1e-4)


def test_a_wild_value_spoils_no_other_row():
    block, mixture = make_case("limits")
    before = dispatch.posterior(block, mixture, mixture.nodes)
    block.values[0] = 1e30
    after = dispatch.posterior(block, mixture, mixture.nodes)
    assert np.isfinite(after.mean).all()
    assert_allclose(after.mean[1:], before.mean[1:], atol=1e-4)


@FORMS
@pytest.mark.parametrize("kind", ["complete", KINDS[-1]])
@pytest.mark.parametrize("size", [1e8, 5e11, 1e30])
def test_a_distant_row_lies_at_its_nearest_node(form, kind, size):
    block, mixture, nodes = distant_case(size, kind)
    found = dispatch.posterior(form(block), mixture, mixture.nodes, fill=True)
    assert_array_equal(found.node[:10], nodes)
    assert_allclose(found.mean[:10], mixture.nodes[nodes], atol=1e-6)
    assert_allclose(found.entropy[:10], 0, atol=1e-6)
    assert np.isfinite(found.log_density[:10]).all()
    assert_array_equal(dispatch.place(form(block), mixture)[0][:10], nodes)


@FORMS
def test_a_distant_limit_is_filled_with_its_bound(form):
    block, mixture, nodes = distant_case(1e8)
    limits = (np.sign(block.values) * (abs(block.values) == 1e8)).astype(np.int8)
    found = dispatch.posterior(
        form(replace(block, limits=limits)), mixture, mixture.nodes, fill=True
    )
    assert_array_equal(found.node[:10], nodes)
    assert_allclose(found.expected[limits != 0], block.values[limits != 0], rtol=1e-6)


@pytest.mark.skipif(not sieve.IS_AVAILABLE, reason="this processor has no byte products")
@pytest.mark.parametrize(
    ("n_features", "offset", "scale"), [(21, 0, 1), (3, 1e5, 1), (38, 0, 1e-9)]
)
def test_the_sieve_keeps_every_winner_and_few_other_tiles(n_features, offset, scale):
    rng = np.random.default_rng(0)
    nodes, values = (rng.normal(offset, scale, (n, n_features)) for n in (2500, 2003))
    values[:100] = nodes[rng.integers(2500, size=(2, 100))].mean(0)
    values += rng.normal(0, 1e-8 * scale, values.shape)  # float64 can tell these ties apart
    values[100], values[101] = nodes.mean(0), 1e4 * values[101]
    mixture, winners = Mixture(nodes, np.ones(n_features)), cdist(values, nodes).argmin(1)
    groups, lanes = np.divmod(np.arange(2003), LANES)
    bits = sieve.sift(values.astype(np.float32), np.arange(2003), mixture.codes)
    possible = bits[groups] >> lanes[:, None] & 1
    holds_winner = (mixture.tiles.labels == winners[:, None, None, None]).any((2, 3))
    assert (possible & holds_winner).any(1).all()
    assert possible.mean() < 0.5
    values[102, 0] = np.nan
    winners[102] = cdist(values[102:103, 1:], nodes[:, 1:]).argmin()
    assert_array_equal(dispatch.place(Block(values), mixture)[0], winners)


@pytest.mark.parametrize("hard", [True, False])
@pytest.mark.parametrize("error", [None, 0.2])
def test_limits_that_many_rows_share_give_the_same_as_any_others(hard, error):
    block, mixture = make_case("complete", 1 if hard else 1.4, n_rows=900, n_nodes=300)
    bounds = np.float32([-1, 1.2, 0.5, -0.3, 1.5]) + np.zeros_like(block.values)
    bounds[::50, 2] = 0.7
    sides = np.int8([-1, 1, 1, -1, 1])
    limits = sides * ((block.values - bounds) * sides > 0)
    errors = error and np.full(limits.shape, error)
    block = Block(np.where(limits, bounds, block.values), errors, limits, np.arange(900.0) % 4)
    dense = portable.sum_rows(block, mixture, hard)
    assert_same_sums(dispatch.sum_rows(block, mixture, hard=hard), dense)
    found, exact = (
        form.posterior(block, mixture, mixture.nodes, fill=True) for form in (dispatch, portable)
    )
    assert_allclose(found.log_density, exact.log_density, atol=1e-4)
    assert_allclose(found.expected[limits != 0], exact.expected[limits != 0], atol=1e-4)
