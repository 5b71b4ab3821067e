"""What every estimator promises, whatever its model."""

import pickle
from functools import cache

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import check_estimator, estimator_checks_generator

import armillary as arm
from armillary.models import MODULES
from sheets import sheet, with_gaps

X = with_gaps(sheet(300)[0], 0.05)
Y = sheet(300)[1][:, 0] > 0  # only the classifiers and the regressor look at it
FRAME = pd.DataFrame(X, columns=list("abcdef"))

SMALL = {"n_nodes": 25, "max_iter": 3}
ESTIMATORS = {
    type(model).__name__: model
    for model in [
        arm.SOM(**SMALL),
        arm.GTM(**SMALL),
        arm.PPS(**SMALL),
        arm.NeighborEmbedding(**SMALL),
        arm.PCA(max_iter=5),
        arm.PPCA(max_iter=5),
        arm.MixturePPCA(max_iter=5),
        arm.Isomap(),
        arm.Autoencoder(max_iter=1, n_init=1),
        arm.Hierarchy(n_children=2, **SMALL),
        arm.PPSClassifier(n_nodes=16, max_iter=3),
        arm.PPSCommittee(n_members=2, n_nodes=16, max_iter=3),
        arm.MapRegressor(n_nodes=2, n_members=1, folds=2, max_iter=3),
        arm.Reduced(arm.PCA(max_iter=5), arm.SOM(**SMALL)),
        arm.NEC(arm.SOM(grid=(4, 4), max_iter=5)),
    ]
}
PER_ROW = [
    "transform",
    "predict",
    "predict_proba",
    "novelty",
    "responsibilities",
    "score_samples",
    "impute",
]

# Why a weight of two does not give exactly the fit of a repeated row, in scikit-learn's check.
TIES = "nine rows leave many nodes tied, and float32 rounding breaks the ties"
SIZES = "a surface's size follows its class's count of rows, which a weight does not change"
WEIGHTS_DIFFER = dict.fromkeys(["SOM", "GTM", "PPS", "Reduced"], TIES) | {
    "Autoencoder": "repeated rows change the random batches, and which inputs are hidden",
    "NeighborEmbedding": "the check asks for 1e-9, and rows are placed in float32",
    "Hierarchy": "the check has nine rows, and a hierarchy needs ten",
    "MapRegressor": "repeated rows change the folds and the random batches",
    "PPSClassifier": SIZES,
    "PPSCommittee": SIZES,
    "NEC": "weights are relative: the evidence counts (Σw)² / Σw² rows, not Σw",
}
TWO_COLUMN_CHECKS = {
    "check_estimators_fit_returns_self",
    "check_estimators_overwrite_params",
    "check_fit_check_is_fitted",
    "check_fit_idempotent",
    "check_n_features_in",
    "check_readonly_memmap_input",
    "check_sample_weights_not_an_array",
    "check_sample_weights_not_overwritten",
    "check_sample_weights_pandas_series",
    "check_sample_weights_shape",
}

each_estimator = pytest.mark.parametrize("name", ESTIMATORS)
each_fitted = pytest.mark.parametrize("name", [*ESTIMATORS, "LiftedMesh"])


@cache
def fitted(name):
    if name == "LiftedMesh":  # it has no fit of its own
        return arm.diagnose(FRAME, sheet(300)[1][:, :2]).mesh
    return clone(ESTIMATORS[name]).fit(FRAME, Y)


def per_row_methods(model):
    return [getattr(model, method) for method in PER_ROW if hasattr(model, method)]


def test_the_contract_covers_every_public_estimator():
    assert MODULES.keys() - ESTIMATORS.keys() == {"LiftedMesh", "Model"}


@each_estimator
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_checks(name):
    excused = {}
    if reason := WEIGHTS_DIFFER.get(name):
        forms = ("dense", "sparse")
        excused = {f"check_sample_weight_equivalence_on_{form}_data": reason for form in forms}
    if name == "PPS":
        excused |= dict.fromkeys(TWO_COLUMN_CHECKS, "the next test gives it a third feature")
    results = check_estimator(ESTIMATORS[name], expected_failed_checks=excused)
    assert sum(result["status"] == "passed" for result in results) >= 40


def test_a_pps_passes_the_two_column_checks_with_a_third_feature():
    passed = set()
    pps = arm.PPS(features=["x0", "x1", "x0 + x1**2"], **SMALL)
    for model, check in estimator_checks_generator(pps):
        if check.func.__name__ in TWO_COLUMN_CHECKS:
            check(model)
            passed.add(check.func.__name__)
    assert passed == TWO_COLUMN_CHECKS


@each_estimator
def test_an_unfitted_estimator_says_so(name, tmp_path):
    model = ESTIMATORS[name]
    for method in [*per_row_methods(model), model.project]:
        with pytest.raises(NotFittedError):
            method(X)
    with pytest.raises(NotFittedError):
        model.save(tmp_path / "model.zarr")


@each_fitted
def test_a_saved_model_is_the_same_model(name, tmp_path):
    model = fitted(name)
    expected = model.project(FRAME)
    model.save(tmp_path / "model.zarr")
    for copy in arm.load(tmp_path / "model.zarr"), pickle.loads(pickle.dumps(model)):
        assert type(copy) is type(model)
        xr.testing.assert_equal(copy.project(FRAME), expected)
        xr.testing.assert_equal(copy.to_dataset(), model.to_dataset())
    with pytest.raises(arm.ArmillaryError, match="exists"):
        model.save(tmp_path / "model.zarr")


@each_fitted
def test_columns_are_matched_by_name(name):
    model = fitted(name)
    assert model.n_features_in_ == 6
    assert list(model.feature_names_in_) == list(FRAME)
    method = per_row_methods(model)[0]
    assert_array_equal(method(FRAME.iloc[:, ::-1]), method(X))
    with pytest.raises(arm.ArmillaryError):
        method(FRAME.drop(columns="c"))


@each_fitted
def test_lazy_rows_give_lazy_results_and_empty_blocks_do_no_harm(name):
    lazy = da.from_array(X, ((0, 100, 0, 200, 0), (4, 2)))
    for method in per_row_methods(fitted(name)):
        results = method(lazy)
        if scipy.sparse.issparse(results):  # a GTM's responsibilities are lazy only in `project`
            assert_allclose(results.toarray(), method(X).toarray(), atol=1e-4)
        else:
            assert isinstance(results, da.Array)
            assert_allclose(results.compute(), method(X), atol=1e-4)


@each_fitted
def test_a_row_without_values_stays_and_is_marked(name):
    rows = X[:10].copy()
    rows[7], rows[8] = np.nan, [np.nan] * 4 + [0.1, 0.2]
    projection = fitted(name).project(rows)
    assert np.flatnonzero(projection.coordinates.isnull().any("axis")).tolist() == [7]
    assert projection.n_observed[7:9].values.tolist() == [0, 2]
    assert not projection.chunks


@each_estimator
def test_fitting_and_applying_in_one_call_uses_the_errors(name):
    model, errors = clone(ESTIMATORS[name]), np.random.default_rng(0).uniform(0, 2, X.shape)
    for method in "transform", "predict":
        if hasattr(model, f"fit_{method}"):
            at_once = getattr(model, f"fit_{method}")(X, Y, errors=errors)
            assert_array_equal(at_once, getattr(model, method)(X, errors=errors))
