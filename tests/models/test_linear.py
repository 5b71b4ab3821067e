"""PCA, PPCA and their mixture as estimators."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal, norm, ortho_group
from sklearn import decomposition
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.metrics import adjusted_rand_score

import armillary as arm
from armillary.estimators import base
from armillary.models.linear.covariance import Gaussian
from armillary.models.linear.subspaces import Subspaces
from armillary.parallel.block import Block
from sheets import sheet, with_gaps

X = sheet(1200)[0] * [1, 2, 3, 1, 5, 1]
KINDS = pytest.mark.parametrize("kind", [arm.PCA, arm.PPCA, arm.MixturePPCA])


def planes(count, n_rows, noise=0.1):
    rng = np.random.default_rng(3)
    parts = 3 * rng.normal(size=(count, 8)), rng.normal(size=(count, 8, 2))
    truth = Subspaces(np.full(count, 1 / count), *parts, np.full(count, noise**2))
    return *truth.draw(n_rows, rng), truth


@pytest.mark.parametrize("offset", [0, 1e6])
@pytest.mark.parametrize("container", [np.asarray, lambda rows: da.from_array(rows, (170, 4))])
def test_pca_agrees_with_scikit_learn(offset, container):
    rows = X + offset
    ours = arm.PCA(n_components=3).fit(container(rows))
    theirs = decomposition.PCA(3, svd_solver="full").fit(rows)
    for name in ("components_", "explained_variance_", "explained_variance_ratio_", "mean_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-6, atol=1e-7)
    assert_allclose(ours.singular_values_, theirs.singular_values_, rtol=1e-6)
    places = theirs.transform(rows)
    assert_allclose(ours.transform(container(rows)), places, atol=1e-5)
    assert_allclose(ours.inverse_transform(places), theirs.inverse_transform(places), atol=1e-5)
    assert ours.noise_variance_ == pytest.approx(theirs.noise_variance_ * 1199 / 1200)
    assert ours.scree().sum() == pytest.approx(1)
    residuals = np.linalg.norm(rows - theirs.inverse_transform(places), axis=1)
    assert_allclose(ours.project(rows)["residual"], residuals, atol=1e-5)


@pytest.mark.parametrize("scale", ["standard", "robust", "none"])
def test_ppca_gives_the_density_and_posterior_of_its_attributes(scale):
    model = arm.PPCA(scale=scale).fit(X)
    units = np.ones(6) if scale == "none" else model.scaling_.scale
    loadings = units[:, None] * model.loadings_
    covariance = loadings @ loadings.T + np.diag(model.noise_variance_ * units**2)
    assert_allclose(model.mean_, X.mean(0), atol=1e-6)
    assert_allclose(model.score_samples(X), multivariate_normal(model.mean_, covariance).logpdf(X))
    assert model.score(X) + np.log(model.scaling_.scale).sum() == pytest.approx(
        model.log_likelihood_
    )
    row = np.where([1, 0, 1, 1, 0, 1], X[0], np.nan)
    seen = ~np.isnan(row)
    pull = np.linalg.solve(covariance[seen][:, seen], (row - model.mean_)[seen])
    assert_allclose(model.transform([row])[0], loadings[seen].T @ pull)
    assert_allclose(model.impute([row])[0], model.mean_ + covariance[:, seen] @ pull)
    assert_allclose(np.cov(model.sample(40_000)[0].T), covariance, atol=0.03 * covariance.max())


def test_gaps_and_errors_leave_the_true_model_to_be_found():
    rows, _, truth = planes(1, 6000, noise=0.3)
    rng = np.random.default_rng(0)
    errors = rng.uniform(0.1, 1.5, rows.shape)
    noisy = with_gaps(rows + errors * rng.standard_normal(rows.shape), 0.3)
    model = arm.PPCA(scale="none").fit(noisy, errors=errors)
    signal = truth.loadings[0] @ truth.loadings[0].T
    assert_allclose(model.loadings_ @ model.loadings_.T, signal, atol=0.06 * signal.max())
    assert model.noise_variance_ == pytest.approx(0.09, rel=0.1)
    assert arm.PCA().fit(noisy).noise_variance_ > 0.6


def test_a_mixture_finds_its_planes_through_gaps():
    rows, source, _ = planes(4, 2000)
    gappy = with_gaps(rows)
    model = arm.MixturePPCA(n_subspaces=4, scale="none").fit(gappy)
    assert adjusted_rand_score(source, model.predict(gappy)) > 0.99
    assert_allclose(model.noise_variance_, 0.01, rtol=0.15)
    assert_allclose(model.responsibilities(gappy).mean(0), model.weights_, atol=1e-3)
    assert np.median(np.abs(model.impute(gappy) - rows)[np.isnan(gappy)]) < 0.1
    assert_allclose(model.components_ @ model.components_.mT, [np.eye(2)] * 4, atol=1e-9)


@pytest.mark.parametrize("rows", [X, with_gaps(X)], ids=["complete", "gaps"])
def test_a_mixture_of_one_is_ppca(rows):
    alone, plain = arm.MixturePPCA(n_subspaces=1, tol=1e-9).fit(rows), arm.PPCA(tol=1e-9).fit(rows)
    assert_allclose(alone.transform(rows), plain.transform(rows), atol=1e-3)
    assert_allclose(alone.score_samples(rows), plain.score_samples(rows), atol=1e-3)
    assert_allclose(alone.scree()[0], plain.explained_variance_ratio_, atol=1e-4)


@KINDS
@pytest.mark.parametrize("rows", [X, with_gaps(X)], ids=["complete", "gaps"])
def test_weight_two_is_a_duplicated_row(kind, rows):
    weights = np.random.default_rng(0).integers(0, 3, len(rows))
    weighted = kind(max_iter=5).fit(rows, sample_weight=weights)
    repeated = kind(max_iter=5).fit(rows.repeat(weights, axis=0))
    assert_allclose(weighted.loadings_, repeated.loadings_, atol=1e-4)


@pytest.mark.parametrize("algorithm", ["auto", "online", "batch"])
def test_sorted_lazy_rows_fit_as_well_as_rows_at_hand(algorithm, monkeypatch, tmp_path):
    rows, source, _ = planes(3, 6000)
    rows = with_gaps(rows[np.argsort(source)])
    best = arm.MixturePPCA(n_subspaces=3).fit(rows).log_likelihood_
    monkeypatch.setattr(base, "MIN_SAMPLE_ROWS", 1000)
    model = arm.MixturePPCA(n_subspaces=3, algorithm=algorithm, max_iter=20)
    model.fit(da.from_array(rows, (1500, 8)), checkpoint=tmp_path)
    assert model.log_likelihood_ == pytest.approx(best, abs=0.01)


@KINDS
def test_a_saved_model_is_the_same_model(kind, tmp_path):
    sky = arm.simulate(rows=1500)
    with pytest.raises(arm.ArmillaryError, match="Declare them as missing values"):
        kind().fit(sky)
    model = kind(missing="mag_*=99", max_iter=5).fit(sky)
    model.save(tmp_path / "model.zarr")
    loaded = arm.load(tmp_path / "model.zarr")
    assert loaded.get_params() == model.get_params()
    ours, theirs = model.project(sky), loaded.project(sky)
    for name in ours.attrs["results"]:
        assert_array_equal(ours[name], theirs[name])


@KINDS
@pytest.mark.parametrize("share", [0, 0.2])
def test_a_singular_covariance_gives_finite_results(kind, share):
    line = np.outer(X[:200, 0], [1, 2, -1, 0.5])
    rows = np.c_[with_gaps(line, share), np.ones(200)]
    model = kind(n_components=3, max_iter=60).fit(rows)
    assert np.isfinite(model.transform(rows)).all()
    assert np.isfinite(model.score_samples(rows)).all()
    informed = ~np.isnan(rows[:, :4]).all(1)
    assert_allclose(model.impute(rows)[informed, :4], line[informed], atol=0.05)


@KINDS
def test_an_empty_row_is_unplaced(kind):
    placed = kind(max_iter=3).fit(X).project(np.r_[X[:1], np.full((1, 6), np.nan)])
    assert np.isnan(placed["coordinates"]).values.tolist() == [[False] * 2, [True] * 2]
    assert np.isnan(placed["log_density"]).values.tolist() == [False, True]


def test_as_many_components_as_features_give_the_full_covariance():
    model = arm.PPCA(n_components=6).fit(X)
    full = multivariate_normal(X.mean(0), np.cov(X.T, bias=True))
    assert_allclose(model.score_samples(X), full.logpdf(X), atol=1e-4)


def test_more_subspaces_than_distinct_rows_still_give_a_density():
    rows = X[:3].repeat(20, axis=0)
    model = arm.MixturePPCA(n_subspaces=5, max_iter=10).fit(rows)
    assert np.isfinite(model.score(rows))
    assert model.weights_.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        (arm.PCA(n_components=7), X, "Choose at most 6"),
        (arm.PPCA(n_components=7), with_gaps(X), "Choose at most 6"),
        (arm.PCA(n_components=None), X, "whole number of at least 1"),
        (arm.PCA(gpu=True), X, "does not run on a GPU"),
        (arm.MixturePPCA(n_subspaces=9), X[:30], "need 4 rows each"),
    ],
)
def test_what_cannot_work_is_refused(model, rows, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        model.fit(rows)


@pytest.mark.parametrize("n_components", [8, 13])
def test_a_few_gaps_do_not_lose_the_weak_components_of_unscaled_features(n_components):
    wine = load_wine().data
    ours = arm.PCA(n_components, missing="none").fit(with_gaps(wine, 0.02))
    theirs = decomposition.PCA(n_components).fit(wine)
    assert_allclose(ours.explained_variance_, theirs.explained_variance_, rtol=0.1)


def test_gaps_among_features_that_are_sums_of_others():
    rows = with_gaps(np.c_[X[:, :2], X[:, 0] + X[:, 1], X[:, 0] - X[:, 1]], 0.2)
    model = arm.PPCA().fit(rows)
    assert np.diff(model.history_["objective"]).min() > -1e-3
    lone = np.isnan(rows).sum(1) == 3
    expected = norm(model.mean_, np.linalg.norm(model.loadings_, axis=1) * model.scaling_.scale)
    densities = np.nansum(expected.logpdf(rows[lone]), axis=1)
    assert_allclose(model.score_samples(rows)[lone], densities, atol=1e-3)


def test_gaps_do_not_bias_features_of_very_unequal_spread(tmp_path):
    rows = load_breast_cancer().data
    holed, truth = with_gaps(rows), decomposition.PCA(2).fit(rows)
    arm.PCA().fit(holed).save(tmp_path / "pca.zarr")
    model = arm.load(tmp_path / "pca.zarr")
    assert_allclose(model.explained_variance_, truth.explained_variance_, rtol=0.15)
    for fitted in model, arm.PCA().fit(rows):
        misses = fitted.transform(holed) - truth.transform(rows)
        assert (misses.var(0) < 0.15 * truth.explained_variance_).all()


def test_the_variances_of_many_rows_with_gaps_and_errors_are_the_true_ones():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(6, 6)) * [300, 100, 10, 1, 1, 0.1]
    errors = rng.uniform(0, 0.5, (25_000, 6)) * np.linalg.norm(mixing, axis=0)
    rows = rng.normal(size=errors.shape) @ mixing + errors * rng.normal(size=errors.shape)
    model = arm.PCA(3).fit(with_gaps(rows), errors=errors)
    assert_allclose(model.explained_variance_, np.linalg.svdvals(mixing)[:3] ** 2, rtol=0.05)


def test_a_full_gaussian_conditions_as_the_textbook_does():
    rng = np.random.default_rng(0)
    mixing, mean = rng.normal(size=(5, 5)), rng.normal(size=5)
    errors = rng.uniform(size=(30, 5)) * rng.integers(2, size=(30, 5))
    rows, covariance = with_gaps(rng.normal(size=(30, 5))), mixing.T @ mixing
    filled, doubt = Gaussian(mean, covariance).fill(Block(rows, errors)), np.zeros((5, 5))
    for at, seen in enumerate(~np.isnan(rows)):
        noisy = (covariance + np.diag(errors[at] ** 2))[seen][:, seen]
        gain = covariance[:, seen] @ np.linalg.inv(noisy)
        doubt += covariance - gain @ covariance[seen]
        assert_allclose(filled.offsets[at], gain @ (rows[at] - mean)[seen], atol=1e-8)
        expected = multivariate_normal(mean[seen], noisy).logpdf(rows[at, seen])
        assert filled.log_density[at] == pytest.approx(expected)
    assert_allclose(filled.uncertainty, doubt, atol=1e-8)


def test_wide_rows_whose_few_large_features_have_gaps_are_refused():
    rows = np.random.default_rng(0).normal(size=(200, 150)) * np.r_[100, 50, np.ones(148)]
    with pytest.raises(arm.ArmillaryError, match='scale="standard"'):
        arm.PCA().fit(with_gaps(rows))


@pytest.mark.parametrize("signal", [0, 1])
def test_a_few_components_of_hundreds_of_features_are_as_good_as_exact(signal):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 500)) + signal * rng.normal(size=(300, 4)) @ rng.random((4, 500))
    ours, theirs = arm.PCA().fit(rows), decomposition.PCA(2, svd_solver="full").fit(rows)
    assert (ours.n_iter_ > 1) == bool(signal)  # noise does not settle, so it is done exactly
    assert_allclose(ours.explained_variance_, theirs.explained_variance_, rtol=1e-6)
    assert_allclose(ours.components_, theirs.components_, atol=1e-5)


def test_wide_float32_rows_far_from_zero_keep_their_weak_components():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(20_000, 60)) * np.geomspace(1, 0.01, 60) @ ortho_group.rvs(60, 1, 0)
    rows = (rows + 25).astype(np.float32)
    exact = np.linalg.eigvalsh(np.cov(rows.T, dtype=np.float64))[::-1]
    assert_allclose(arm.PCA(60).fit(rows).explained_variance_, exact, rtol=1e-3)


def test_a_gap_that_a_glance_misses_still_gets_the_usual_sample():
    rows = np.random.default_rng(0).normal(size=(6000, 100))
    rows[1, 1] = np.nan
    assert arm.PPCA(max_iter=2).fit(rows).history_["rows"].tolist() == [6000] * 2
