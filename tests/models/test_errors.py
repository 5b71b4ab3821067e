"""Small errors change nothing, and true errors neglect no feature of a linear or neural model."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal
from sklearn.base import clone
from sklearn.linear_model import LinearRegression

import armillary as arm

MODELS = [
    arm.PCA(scale="standard"),
    arm.PPCA(),
    arm.MixturePPCA(),
    arm.Isomap(bridge=True, n_landmarks=50),
    arm.Hierarchy(kind="ppca", n_children=2),
    arm.Autoencoder(max_iter=10, n_init=1),
]


def name_of(model):
    return type(model).__name__


def dropouts():
    """As with quasars, a tail of rows is extreme in one feature, and has large errors in it."""
    rng = np.random.default_rng(0)
    depth = rng.exponential(size=1000) ** 2
    true = np.c_[depth, depth, np.zeros((1000, 3))] * [1, 0.02, 1, 1, 1]
    true += 0.3 * rng.normal(size=true.shape) + np.outer(rng.normal(size=1000), [0, 0, 1, 1, 1])
    errors = np.full(true.shape, 0.02)
    errors[:, 0] += 0.2 * depth
    return rng.normal(true, errors), errors, true


ROWS, ERRORS, TRUE = dropouts()


@pytest.mark.parametrize("model", MODELS, ids=name_of)
def test_errors_far_below_the_spread_change_nothing(model):
    errors = ROWS.std(0) * np.geomspace(1e-7, 1e-4, 5) * np.ones(ROWS.shape)
    plain = clone(model).fit_transform(ROWS)
    assert_allclose(clone(model).fit_transform(ROWS, errors=errors), plain, atol=0.01)


@pytest.mark.parametrize("model", [arm.PCA(), arm.PPCA(), MODELS[3]], ids=name_of)
def test_a_tail_with_large_errors_stays_on_the_map(model):
    def explained(**told):
        places = clone(model).fit_transform(ROWS, **told)
        return LinearRegression().fit(places, TRUE[:, 0]).score(places, TRUE[:, 0])

    assert explained(errors=ERRORS) > explained() - 0.05


def test_a_density_takes_the_errors_as_they_are(tmp_path):
    arm.PPCA().fit(ROWS, errors=ERRORS).save(tmp_path / "model.zarr")
    model = arm.load(tmp_path / "model.zarr")
    assert np.isfinite(model.scaling_.tail_spreads).tolist() == [True, False, False, False, False]
    true = model.loadings_ @ model.loadings_.T + model.noise_variance_ * np.eye(5)
    true *= np.outer(model.scaling_.scale, model.scaling_.scale)
    densities = [
        multivariate_normal(model.mean_, true + np.diag(errors**2)).logpdf(row)
        for row, errors in zip(ROWS[:50], ERRORS, strict=False)
    ]
    assert_allclose(model.score_samples(ROWS[:50], errors=ERRORS[:50]), densities)


@pytest.mark.parametrize("model", [arm.PPCA(), arm.Autoencoder(max_iter=30, n_init=2)], ids=name_of)
def test_errors_neglect_no_colour_of_the_quasars(model, data):
    table = pd.read_csv(data / "survey/sdss_dr5_quasars.tab.gz", sep=r"\s+")[::8]
    table = table[(table.filter(regex="^._mag") > 0).all(axis=1)]
    bands, errors = (table.filter(regex=start).to_numpy() for start in ("^._mag", "^sig_"))
    rows = np.c_[-np.diff(bands), bands[:, 3]]
    errors = np.c_[np.hypot(errors[:, 1:], errors[:, :-1]), errors[:, 3]]

    def explained(**told):
        restored = model.inverse_transform(model.fit_transform(rows, **told))
        return 1 - (rows - restored).var(0) / rows.var(0)

    noise_shares = np.mean(errors**2, axis=0) / rows.var(0)
    assert (explained(errors=errors) > explained() * (1 - noise_shares) - 0.08)[:4].all()
