"""`MapRegressor`, on problems whose true distributions are known."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import median_abs_deviation, norm, poisson

import armillary as arm

QUICK = {"folds": 2, "max_iter": 40, "n_members": 2}
COLOURS = {"features": "colors(a, b, c, d)", "errors": "?=e_?"}
SLOPES = np.array([1.5, 0.5, -0.5, -1.5])


def photometry(n_rows, error=0.05, seed=0):
    """Bands that are a brightness, plus a standard normal target times a slope, plus noise."""
    rng = np.random.default_rng(seed)
    y, brightness = rng.normal(size=n_rows), rng.uniform(18, 24, (n_rows, 1))
    bands = brightness + y[:, None] * SLOPES + rng.normal(0, np.hypot(error, 0.2), (n_rows, 4))
    errors = {f"e_{band}": error for band in "abcd"}
    return pd.DataFrame(bands, columns=list("abcd")).assign(y=y, **errors)


def components(projection):
    return (projection[f"pdf_{name}"].values for name in ("weights", "means", "widths"))


def coverage(projection, y, level):
    return np.mean((projection[f"lower_{level}"] < y) & (y < projection[f"upper_{level}"]))


@pytest.fixture(scope="module")
def of_colours():
    return arm.MapRegressor(n_nodes=3, **QUICK, **COLOURS).fit(photometry(4000), "y")


@pytest.mark.parametrize(("error", "lacking"), [(0.05, ""), (0.8, ""), (0.05, "b"), (0.3, "ac")])
def test_noisier_rows_and_missing_bands_get_the_exact_posterior(of_colours, error, lacking):
    """Without b and without a and c, the colours alone would say less, or nothing."""
    rows = photometry(3000, error, seed=1)
    kept = [band not in lacking for band in "abcd"]
    slopes, noise = SLOPES[kept] - SLOPES[kept].mean(), error**2 + 0.2**2
    variance = 1 / (1 + slopes @ slopes / noise)
    mean = variance * rows[list("abcd")].values[:, kept] @ slopes / noise
    found = of_colours.project(rows.assign(**dict.fromkeys(lacking, np.nan)))
    assert np.std(found.predicted - mean) < 0.15 * variance**0.5
    assert_allclose(np.mean(found.upper_68 - found.lower_68) / 2, variance**0.5, rtol=0.06)
    assert abs(coverage(found, rows.y, 68) - 0.68) < 0.03
    assert abs(coverage(found, rows.y, 95) - 0.95) < 0.02


def test_a_band_that_the_table_lacks_is_a_band_of_gaps(of_colours):
    rows = photometry(50, seed=2)
    renamed = rows.drop(columns=["b", "e_b"]).rename(columns={"c": "C"})
    found = of_colours.project(renamed, absent="b", columns={"c": "C"})
    assert_allclose(found.predicted, of_colours.predict(rows.assign(b=np.nan)), atol=1e-5)
    assert_array_equal(of_colours.transform(rows), of_colours.map_.transform(rows))
    with pytest.raises(arm.ArmillaryError, match="reads the bands"):
        of_colours.predict(np.ones((5, 4)))


def test_rows_unlike_the_training_rows_have_no_support(of_colours):
    rows = photometry(2000, seed=3)
    rows.loc[0, "b"] += 3
    rows.loc[1, list("abcd")] = np.nan
    rows.loc[2, "a"] = 1e20
    found = of_colours.project(rows, force=True, missing="none")
    assert found.no_support[:3].all()
    assert found.no_support[3:].mean() < 0.01
    assert np.isfinite([*components(found)]).all()
    assert_allclose([found.lower_68[1], found.upper_68[1]], [-1, 1], atol=0.1)  # the prior


def test_a_limit_gives_the_truncated_distribution():
    x = np.random.default_rng(0).normal(size=(3000, 1))
    y = x[:, 0] + np.random.default_rng(1).normal(0, 0.5, 3000)
    model = arm.MapRegressor(n_nodes=1, **QUICK).fit(x, y)
    found = model.predict([[0.0], [0.0]], limits=[[1], [-1]])
    assert_allclose(found, np.array([1, -1]) * np.sqrt(2 / np.pi), atol=0.06)


def test_two_branches_give_two_peaks_by_the_weights_of_their_rows():
    rng = np.random.default_rng(0)
    x, is_upper = rng.uniform(1, 2, (3000, 1)), rng.random(3000) < 0.5
    y = np.where(is_upper, x[:, 0], -x[:, 0]) + rng.normal(0, 0.1, 3000)
    for weight, side in (3, 1), (1 / 3, -1):
        model = arm.MapRegressor(n_nodes=6, **QUICK).fit(x, y, np.where(is_upper, weight, 1))
        found = model.project([[1.5]])
        weights, means, widths = components(found)
        assert_allclose([found.predicted, found.predicted_mode], 1.5 * side, atol=0.05)
        assert_allclose((weights * norm.sf(0, means, widths)).sum(), 0.5 + side / 4, atol=0.06)
        assert (weights * norm.pdf(0, means, widths)).sum() < 0.01


@pytest.mark.parametrize("name", ["redshift", "mass"])
def test_the_figures_are_those_of_the_out_of_fold_columns(name):
    rows = photometry(1200).assign(**{name: lambda table: np.exp(table.y / 3)})
    rows.loc[::3, name] = np.nan
    model = arm.MapRegressor(n_nodes=4, **QUICK, **COLOURS)
    everything = model.fit_project(rows, name)
    assert_array_equal(everything.held_out, rows[name].notna())
    assert_allclose(everything.predicted[::3], model.predict(rows[::3]), rtol=1e-6)
    found, figures = everything.isel(row=everything.held_out), model.validation_
    assert not np.allclose(found.predicted, model.predict(rows.dropna()), rtol=1e-4)

    true = found.true_value.values
    residuals = (found.predicted.values - true) / (1 + true if name == "redshift" else 1)
    scatter = median_abs_deviation(residuals, scale="normal")
    outliers = np.mean(abs(residuals) > (0.15 if name == "redshift" else 3 * scatter))
    assert_allclose(figures.scatter, scatter, rtol=0.01)
    assert_allclose([figures.bias, figures.outliers], [np.median(residuals), outliers], atol=2e-3)
    assert_allclose(figures.coverage_68, coverage(found, true, 68), atol=2e-3)
    weights, means, widths = components(found)
    assert_allclose(found.pit, (weights * norm.cdf(true[:, None], means, widths)).sum(1), atol=1e-4)
    grid, step = np.linspace(-1, 5, 600, retstep=True)
    below = (weights * norm.cdf(grid[:, None, None], means, widths)).sum(2)
    crps = ((below - (grid[:, None] > true)) ** 2).sum(0).mean() * step
    assert_allclose(figures.crps, crps, rtol=0.02)


@pytest.mark.parametrize(("offset", "unit"), [(2_460_000, 1e-3), (0, 1e44)])
def test_dates_and_luminosities_keep_their_digits(offset, unit):
    rows, model = photometry(300), arm.MapRegressor(n_nodes=2, **QUICK, **COLOURS)
    plain = model.fit_project(rows, "y").predicted
    found = model.fit_project(rows, offset + unit * rows.y).predicted
    assert_allclose((found - offset) / unit, plain, atol=1e-3)


def test_counts_get_a_smooth_distribution():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (2000, 1))
    model = arm.MapRegressor(n_nodes=16, folds=2, n_members=2, max_iter=100)
    weights, means, widths = components(model.fit(x, rng.poisson(2 + x[:, 0])).project(x))
    counts = np.arange(6)[:, None]
    below = (weights * norm.cdf(counts[..., None] + 0.5, means, widths)).sum(2)
    assert_allclose(below.mean(1), poisson.cdf(counts, 2 + x[:, 0]).mean(1), atol=0.03)
    edges = np.arange(12)[:, None, None, None] + np.array([-0.25, 0.25])[:, None, None]
    near_counts = np.diff(weights * norm.cdf(edges, means, widths), axis=1).sum() / len(x)
    assert abs(near_counts - 0.5) < 0.1  # it would be 1 for spikes


def test_the_copies_of_a_row_are_held_out_together():
    rows = pd.concat([photometry(100)] * 3, ignore_index=True)
    predicted = arm.MapRegressor(**QUICK, **COLOURS).fit_project(rows, "y")["predicted"].values
    assert_allclose(predicted.reshape(3, 100), [predicted[:100]] * 3, atol=1e-4)


def test_a_few_wild_values_and_targets_do_no_harm():
    rows = photometry(2000)
    rows.loc[:9, "y"] = 3000 + np.arange(10) * 100
    rows.loc[10:19, "c"] += 30
    model = arm.MapRegressor(n_nodes=8, **QUICK, **COLOURS)
    new = photometry(500, seed=1)
    assert model.fit(rows, "y").score(new, new.y) > 0.98


@pytest.mark.parametrize(
    ("target", "settings", "words"),
    [
        ("kind", {}, "does not hold numbers"),
        ("coded", {}, "-99"),
        ("blank", {}, "Only 0 usable rows"),
        ("a", {"features": list("ab")}, "among the features"),
        ("log10(a)", {}, "made from a, which gives away"),
        ("a", {"features": "colors(a, b, c)"}, "made from a, which gives away"),
        ("e_a", {}, "is 0.05 in all the training rows"),
        ("y", {"residuals": "redshift"}, "no redshift"),
        (np.r_[np.inf, np.arange(99)], {}, "holds inf"),
    ],
)
def test_targets_that_cannot_be_learnt_are_refused(target, settings, words):
    rows = photometry(100).assign(kind="star", blank=np.nan)
    rows["coded"] = rows.y.mask(rows.index < 20, -99)
    with pytest.raises(arm.ArmillaryError, match=words):
        arm.MapRegressor(**{"features": list("abc")} | settings).fit(rows, target)
