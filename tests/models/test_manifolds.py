"""GTM and PPS against their formulas, written out densely in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal

import armillary as arm
from armillary.models.manifold import ExpectationMaximization
from armillary.parallel.block import Block
from sheets import sheet, with_gaps

X, CLEAN = sheet(3000)
UNITS = np.array([1, 10, 0.1, 5, 2, 300])
MODELS = pytest.mark.parametrize(
    "make",
    [
        lambda **kw: arm.GTM(grid=(12, 14), basis=(5, 5), **kw),
        lambda **kw: arm.PPS(n_nodes=200, basis=30, **kw),
        lambda **kw: arm.PPS(surface="plane", grid=(12, 14), basis=(5, 5), **kw),
    ],
    ids=["gtm", "sphere", "plane"],
)


def jacobians(model, step=1e-6):
    """(node, 2, feature) by central differences of `inverse_transform`."""
    points, frames = model.latent_, model.geometry_.frames(model.latent_)
    at = model.inverse_transform
    sides = [at(points + step * frames[:, q]) - at(points - step * frames[:, q]) for q in (0, 1)]
    return np.stack(sides, 1) / (2 * step)


def covariances(model):
    """(node, feature, feature) in the input's units."""
    alpha, scale = getattr(model, "alpha", 1), model.scaling_.scale
    tangents = np.linalg.svd(jacobians(model) / scale, full_matrices=False)[2]
    along, across = tangents.swapaxes(1, 2) @ tangents, (len(scale) - 2 * alpha) / (len(scale) - 2)
    scaled = model.variance_ * (alpha * along + across * (np.eye(len(scale)) - along))
    return scaled * np.outer(scale, scale)


@pytest.mark.parametrize("kind", ["complete", "gaps", "errors"])
def test_a_step_is_the_textbook_step(kind):
    before = arm.GTM(grid=(7, 8), basis=(3, 4), max_iter=12, scale="none").fit(X).parameters_
    values = X if kind == "complete" else with_gaps(X, 0.1)
    errors = np.random.default_rng(0).uniform(0, 0.2, X.shape) * (kind == "errors")
    rule = ExpectationMaximization(before.basis, 1.0, 0.1, kind == "errors")
    sums = rule.statistics(before)(Block(values, errors if kind == "errors" else None))
    after = rule.update(before, sums, 1.0)

    latent = np.array([(x, y) for y in np.linspace(-1, 1, 7) for x in np.linspace(-1, 1, 8)])
    centres = np.array([(x, y) for y in np.linspace(-1, 1, 3) for x in np.linspace(-1, 1, 4)])
    bells = np.exp(-cdist(latent / [2 / 3, 1], centres / [2 / 3, 1], "sqeuclidean") / 2)
    design, prior = np.c_[bells, latent, np.ones(56)], np.diag([0.1] * 14 + [0])
    t, p = np.nan_to_num(values), ~np.isnan(values) / (before.variance + errors**2)
    r = softmax(-0.5 * (p[:, None] * (t[:, None] - design @ before.weights) ** 2).sum(2), axis=1)
    a, b = r.T @ p, r.T @ (p * t)
    systems = [(design.T * a[:, d] @ design + prior, design.T @ b[:, d]) for d in range(6)]
    nodes = design @ np.array([np.linalg.solve(*system) for system in systems]).T
    squares = t**2 - 2 * t * (r @ nodes) + r @ nodes**2
    assert_allclose(after.nodes, nodes, atol=2e-4)
    assert_allclose(after.variance, (p**2 * (squares - errors**2)).sum() / (p**2).sum(), rtol=1e-4)


@pytest.mark.parametrize("rows", [X, with_gaps(X)], ids=["complete", "gaps"])
def test_the_penalised_likelihood_of_a_gtm_never_falls(rows):
    gtm = arm.GTM(grid=(12, 12), max_iter=80, tol=0, training="em").fit(rows)
    assert gtm.n_iter_ == 80
    assert np.diff(gtm.history_.objective).min() > -1e-5


def test_longer_strides_reach_the_map_of_plain_em_sooner(monkeypatch):
    quick = arm.GTM(grid=(12, 12), tol=1e-5, max_iter=999, training="em").fit(X)
    monkeypatch.setattr("armillary.models.gtm.STRIDE", 1.0)
    plain = arm.GTM(grid=(12, 12), tol=1e-5, max_iter=999, training="em").fit(X)
    assert quick.n_iter_ < 0.85 * plain.n_iter_
    assert quick.log_likelihood_ > plain.log_likelihood_ - 1e-3


@MODELS
def test_results_match_dense_gaussians(make):
    model = make(max_iter=15, projection="mean").fit(X * UNITS)
    rows = with_gaps(X[:12] * UNITS)
    log_p, noise = np.empty((12, len(model.nodes_))), covariances(model)
    for n, k in np.ndindex(log_p.shape):
        seen = ~np.isnan(rows[n])
        gaussian = multivariate_normal(model.nodes_[k, seen], noise[k][np.ix_(seen, seen)])
        log_p[n, k] = gaussian.logpdf(rows[n, seen])
    expected = logsumexp(log_p, 1) - np.log(log_p.shape[1])
    assert_allclose(model.score_samples(rows), expected, atol=1e-3)
    assert_array_equal(model.predict(rows), log_p.argmax(1))

    mean = softmax(log_p, axis=1) @ model.latent_
    if model.geometry_.surface == "sphere":
        length = np.linalg.norm(mean, axis=1, keepdims=True)
        assert_allclose(model.project(rows).confidence, length[:, 0], atol=1e-4)
        mean /= length
    assert_allclose(model.transform(rows), mean, atol=1e-3)
    assert_array_equal(
        model.set_params(projection="mode").transform(rows), model.latent_[log_p.argmax(1)]
    )


@MODELS
def test_densities_integrate_to_one(make):
    model = make(max_iter=10).fit(sheet(2000, 3, noise=0.3)[0] * UNITS[:3])
    axis = np.linspace(-4, 4, 50)
    grid = np.stack(np.meshgrid(axis, axis, axis), -1).reshape(-1, 3) * UNITS[:3]
    cell = np.prod((axis[1] - axis[0]) * UNITS[:3])
    assert np.exp(model.score_samples(grid)).sum() * cell == pytest.approx(1, abs=2e-3)
    area = (
        4 * np.pi
        if model.geometry_.surface == "sphere"
        else np.ptp(model.geometry_.extent, 1).prod()
    )
    assert model.node_density().mean() * area == pytest.approx(1)


@MODELS
def test_magnification_matches_finite_differences(make):
    model = make(max_iter=10, scale="none").fit(7 * X)
    slopes = jacobians(model)
    assert_allclose(
        model.magnification(), np.linalg.det(slopes @ slopes.swapaxes(1, 2)) ** 0.5, 1e-4
    )


@MODELS
def test_samples_have_the_models_noise(make):
    model = make(max_iter=10).fit(X * UNITS)
    rows, node = model.sample(40_000)
    whitened = np.linalg.solve(
        np.linalg.cholesky(covariances(model))[node], (rows - model.nodes_[node])[..., None]
    )
    assert_allclose(np.cov(whitened[..., 0].T), np.eye(6), atol=0.03)


@MODELS
def test_imputation_recovers_the_truth(make):
    rows = with_gaps(X)
    gaps, filled = np.isnan(rows), make(training="em").fit(rows).impute(rows)
    assert_array_equal(filled[~gaps], rows[~gaps])
    # The best that can be done: the posterior mean over the true sheet.
    truth = CLEAN[:1000]
    squares = np.nansum((rows[:, None] - truth) ** 2, axis=2)
    best = softmax(-squares / (2 * 0.1**2), axis=1) @ truth
    assert (filled - CLEAN)[gaps].std() < 1.15 * (best - CLEAN)[gaps].std()


def test_errors_are_not_mistaken_for_scatter():
    rng = np.random.default_rng(0)
    errors = rng.uniform(0.05, 0.7, X.shape)
    rows = X + errors * rng.normal(size=X.shape)
    aware = arm.GTM(scale="none", basis=(4, 4)).fit(rows, errors=errors)
    blind = arm.GTM(scale="none", basis=(4, 4)).fit(rows)
    assert aware.variance_**0.5 == pytest.approx(0.1, abs=0.025)
    assert blind.variance_**0.5 > 0.35


@pytest.mark.parametrize("kind", [arm.SOM, arm.GTM, arm.PPS])
@pytest.mark.parametrize("side", [-1, 1])
def test_limits_leave_less_bias_than_gaps_or_substitutes(kind, side):
    rows = side * X
    bound = np.quantile(side * rows[:, 0], 0.7) * side
    hidden = side * rows[:, 0] > side * bound
    limits, values, gaps = np.zeros(X.shape, np.int8), rows.copy(), rows.copy()
    limits[hidden, 0], values[hidden, 0], gaps[hidden, 0] = side, bound, np.nan

    def bias(values, **given):
        filled = kind(n_nodes=400).fit(values, **given).impute(values, **given)
        return abs((filled - rows)[hidden, 0].mean())

    substituted = abs((values - rows)[hidden, 0].mean())
    assert bias(values, limits=limits) < 0.7 * min(substituted, bias(gaps))


def test_a_flat_pps_with_alpha_one_is_a_gtm():
    shared = {"grid": (9, 9), "max_iter": 8}
    pps = arm.PPS(surface="plane", alpha=1, **shared).fit(X)
    assert_array_equal(pps.nodes_, arm.GTM(**shared).fit(X).nodes_)


def test_a_sphere_wraps_a_spherical_shell():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(4000, 3))
    truth /= np.linalg.norm(truth, axis=1, keepdims=True)
    rows = truth + rng.normal(0, 0.03, truth.shape)
    pps = arm.PPS(n_nodes=300, basis=20, scale="none", training="em").fit(rows)
    assert_allclose(np.linalg.norm(pps.nodes_, axis=1), 1, atol=0.03)

    misses = {}
    for projection in ("node", "mean", "triangle"):
        places = pps.set_params(projection=projection).transform(rows)
        assert_allclose(np.linalg.norm(places, axis=1), 1)
        misses[projection] = np.linalg.norm(pps.inverse_transform(places) - rows, axis=1).mean()
    assert_allclose(misses["node"], cdist(rows, pps.nodes_).min(1).mean())
    assert misses["triangle"] < misses["mean"] < misses["node"]


@MODELS
def test_errors_in_the_wrong_units_stop_the_fit(make):
    with pytest.raises(arm.ArmillaryError, match=r"20 times the spread.*same units"):
        make().fit(X, errors=20 * X.std(0) * np.ones(X.shape))


def test_one_feature_with_errors_in_the_wrong_units_is_named(caplog):
    errors = X.std(0) * np.where(np.arange(6) == 2, 20, 0.1) * np.ones(X.shape)
    model = arm.GTM(grid=(6, 6), max_iter=5).fit(X, errors=errors)
    (message,) = caplog.messages
    assert message.startswith(f"Most errors of {model.features_.names[2]} in")


def test_a_map_that_shrinks_to_a_point_says_so(caplog):
    rows = np.random.default_rng(0).normal(size=(1000, 4))
    arm.GTM(grid=(6, 6)).fit(rows, errors=np.full(rows.shape, 0.5))
    assert not caplog.messages
    arm.GTM(grid=(6, 6), training="em").fit(rows, errors=np.full(rows.shape, 1.5))
    assert "almost to a point" in caplog.text


@pytest.mark.parametrize("n_rows", [300, 600_000])  # the heavy row need not be in the sample
def test_an_overwhelming_weight_stops_the_fit(n_rows):
    rows, weights = np.resize(X[:, :2], (n_rows, 2)), np.r_[1e12, np.ones(n_rows - 1)]
    with pytest.raises(arm.ArmillaryError, match="hold over 99% of its weight"):
        arm.GTM(grid=(6, 6)).fit(rows, sample_weight=weights)


def test_weights_may_pick_out_a_rare_class():
    weights = np.where(np.arange(len(X)) < 25, 1, 1e-12)
    model = arm.GTM(grid=(6, 6), max_iter=5).fit(X, sample_weight=weights)
    assert_allclose(model.hits_.sum(), 25, rtol=1e-4)


@MODELS
def test_a_row_with_a_distant_value_lies_at_its_most_probable_node(make):
    model, rows = make(scale="none", projection="mean").fit(X), X[:6] + np.diag(np.full(6, 1e8))
    gaps = rows[:, None] - model.nodes_
    covariance = covariances(model)
    nodes = np.einsum("nkd,kde,nke->nk", gaps, np.linalg.inv(covariance), gaps).argmin(1)
    assert_array_equal(model.predict(rows), nodes)
    assert_allclose(model.transform(rows), model.latent_[nodes], atol=1e-6)
