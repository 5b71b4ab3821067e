import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import armillary as arm
from armillary.models.autoencoder import Autoencoder, Batch, Network
from armillary.parallel.block import Block
from command_line import type_in
from sheets import sheet, with_gaps

X, CLEAN = sheet(1500)
QUICK = {"max_iter": 15, "n_init": 1, "batch_size": 128}


def rms(values):
    return np.sqrt(np.mean(values**2))


def accuracy(codes, labels):
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    return cross_val_score(KNeighborsClassifier(), codes, labels, cv=folds).mean()


def test_gradients_match_finite_differences():
    rng, shape = np.random.default_rng(0), (12, 6)
    limits = rng.integers(-1, 2, shape, np.int8)
    batch = Batch.of(Block(with_gaps(X[:12]), rng.random(shape), limits, rng.random(12)), float)
    network = Network((6, 5, 2), rng.normal(0, 0.5, len(Network.start((6, 5, 2), rng).flat)))
    network.differentiate(batch, gradient := network.copy(float))

    def objective(step):
        return Network(network.widths, network.flat + step).loss(batch) * batch.weights.sum() / 2

    steps = 1e-6 * np.eye(len(network.flat))
    assert_allclose(
        gradient.flat, [(objective(s) - objective(-s)) / 2e-6 for s in steps], atol=1e-7
    )


def test_one_component_follows_a_parabola():
    along = np.linspace(-1, 1, 300)
    rows, line = np.c_[along, 1.5 * along**2], PCA(1)
    model = Autoencoder(n_components=1, scale="none", dropout=0, max_iter=20).fit(rows)
    straight = rms(line.inverse_transform(line.fit_transform(rows)) - rows)
    gaps = model.inverse_transform(model.transform(rows)) - rows
    assert rms(gaps) < straight / 5
    assert_allclose(-model.score_samples(rows), np.linalg.norm(gaps, axis=1), atol=1e-6)


def test_olive_areas_are_told_apart_better_than_by_pca(data):
    oils = pd.read_csv(data / "classic/olive_oils.csv")
    codes = Autoencoder().fit_transform(oils.drop(columns=["region", "area"]))
    assert accuracy(codes, oils.area) > 0.857


def test_versicolor_lies_between_the_other_irises():
    rows, species = load_iris(return_X_y=True)
    codes = Autoencoder().fit_transform(rows)
    setosa, versicolor, virginica = pd.Series(codes[:, 0]).groupby(species).mean()
    assert 0.5 < (versicolor - setosa) / (virginica - setosa) < 1
    assert accuracy(codes, species) >= 0.9
    assert_allclose(codes.mean(axis=0), 0, atol=1e-5)
    assert abs(np.corrcoef(codes.T)[0, 1]) < 1e-4


def test_gaps_are_filled():
    gappy = with_gaps(X)
    gappy[0] = np.nan
    model, lost = Autoencoder(**QUICK).fit(gappy), np.isnan(gappy)
    filled = model.impute(gappy)
    assert_array_equal(filled[~lost], X[~lost])
    linear = IterativeImputer(max_iter=20, tol=0.05).fit_transform(gappy)
    assert rms((filled - CLEAN)[lost]) < rms((linear - CLEAN)[lost])
    assert np.isnan(model.transform(gappy[:2])).tolist() == [[True, True], [False, False]]


def test_errors_keep_noisy_values_from_the_map():
    rng = np.random.default_rng(1)
    errors = np.where(rng.random(X.shape) < 0.2, 3, 0.1)
    noisy = CLEAN + rng.normal(0, errors)

    def miss(**told):
        model = Autoencoder(**QUICK).fit(noisy, **told)
        return rms(model.inverse_transform(model.transform(noisy, **told)) - CLEAN)

    assert miss(errors=errors) < 0.5 * miss()


def test_limits_are_imputed_beyond_their_bounds():
    limits = (X > 1) & (np.arange(6) == 3)
    cut = np.where(limits, 1, X)
    filled = Autoencoder(**QUICK).fit(cut, limits=limits).impute(cut, limits=limits)
    assert filled[limits].min() >= 1 - 1e-9
    assert rms((filled - X)[limits]) < 0.9 * rms((cut - X)[limits])


def test_heavy_rows_are_fitted_better():
    rows, heavy = np.random.default_rng(0).normal(size=(60, 6)), np.arange(60) < 6
    model = Autoencoder(**QUICK).fit(rows, sample_weight=np.where(heavy, 100, 1))
    assert model.score(rows[heavy]) > 0.5 * model.score(rows[~heavy])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_components": 7}, "Choose fewer"),
        ({"n_hidden": 10**8}, "fewer hidden units"),
        ({"dropout": 1}, "below 1"),
        ({"learning_rate": 1e30, "max_iter": 1}, "diverged"),
    ],
)
def test_settings_that_cannot_work(settings, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        Autoencoder(**settings).fit(X)


def test_the_command_takes_a_survey_with_errors_and_limits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sky = arm.ingest(arm.simulate(rows=1200), "sky.zarr")
    type_in("fit autoencoder sky.zarr -o map.zarr --max-iter 2 --hidden 8 --starts 2")
    type_in("project map.zarr sky.zarr -o placed.zarr")
    again = Autoencoder(max_iter=2, n_hidden=8, n_init=2).fit(sky)
    assert_array_equal(arm.open("placed.zarr")["coordinates"], again.project(sky)["coordinates"])
    assert len(arm.load("map.zarr").history_) == 2


@pytest.mark.parametrize(("kind", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_exact_rows_get_the_results_of_rows_with_errors_of_zero(kind, tolerance):
    model, rows = Autoencoder(max_iter=1, n_init=1).fit(X), X.astype(kind)
    for method in model.transform, model.score_samples, model.impute:
        assert_allclose(method(rows), method(rows, errors=0 * rows), atol=tolerance)
