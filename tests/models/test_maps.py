"""What SOM, GTM and PPS share."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import armillary as arm
from armillary.io.projections import write_projection
from sheets import sheet, with_gaps

X = sheet(1200)[0]
KINDS = pytest.mark.parametrize("kind", [arm.SOM, arm.GTM, arm.PPS])


@KINDS
def test_it_serves_in_a_pipeline(kind):
    frame, labels = pd.DataFrame(X, columns=list("abcdef")), X[:, 0] > 0
    on_nodes = kind(max_iter=10, projection="node" if kind is arm.SOM else "mode")
    pipeline = make_pipeline(on_nodes, KNeighborsClassifier()).set_output(transform="pandas")
    name = kind.__name__.lower()
    search = GridSearchCV(pipeline, {f"{name}__n_nodes": [4, 200]}, cv=2).fit(frame, labels)
    assert search.best_params_ == {f"{name}__n_nodes": 200}
    assert search.best_score_ > 0.9
    assert list(search.best_estimator_[0].transform(frame).columns[:2]) == [f"{name}0", f"{name}1"]


@KINDS
def test_weight_two_is_a_duplicated_row(kind):
    weights = np.random.default_rng(0).integers(0, 3, len(X))
    weighted = kind(n_nodes=50, max_iter=3).fit(X, sample_weight=weights)
    repeated = kind(n_nodes=50, max_iter=3).fit(X.repeat(weights, axis=0))
    assert_allclose(weighted.nodes_, repeated.nodes_, atol=2e-3)


@KINDS
def test_a_projection_holds_its_whole_model(kind, tmp_path):
    sky = arm.simulate(rows=3000)
    model = kind(n_nodes=100, max_iter=5, where="redshift < 2").fit(sky)
    model.save(tmp_path / "map.zarr")
    write_projection(model.project(sky), tmp_path / "placed.zarr")
    expected = model.project(sky).compute()
    assert_array_equal(expected.selected, sky.redshift < 2)

    copies = [arm.load(tmp_path / name) for name in ("map.zarr", "placed.zarr")]
    for copy in [*copies, pickle.loads(pickle.dumps(model))]:
        assert copy.get_params() == model.get_params()
        pd.testing.assert_frame_equal(copy.history_, model.history_)
        xr.testing.assert_equal(copy.project(sky), expected)
    assert_array_equal(xr.open_zarr(tmp_path / "map.zarr", consolidated=False).nodes, model.nodes_)


@KINDS
def test_a_fit_to_lazy_rows_with_empty_blocks_is_the_fit_in_memory(kind):
    rows = with_gaps(X)
    lazy = da.from_array(rows, ((0, 500, 0, 700, 0), (4, 2)))
    model = kind(n_nodes=60, max_iter=3, algorithm="batch").fit(lazy)
    assert_allclose(model.nodes_, kind(**model.get_params()).fit(rows).nodes_, atol=2e-3)
    places = model.transform(lazy)
    assert_allclose(model.inverse_transform(places), model.inverse_transform(places.compute()))
    assert model.score(lazy) == pytest.approx(np.nanmean(model.score_samples(rows)), rel=1e-5)


@KINDS
def test_a_row_with_nothing_stays_and_is_marked(kind):
    rows = X.copy()
    rows[7], rows[8, :4] = np.nan, np.nan
    placed = kind(n_nodes=40, max_iter=3).fit(rows).project(rows)
    assert np.flatnonzero(placed.node == -1).tolist() == [7]
    assert np.flatnonzero(placed.coordinates.isnull().any("axis")).tolist() == [7]
    assert not placed.chunks
    assert placed.n_observed[6:9].values.tolist() == [6, 0, 2]


@KINDS
@pytest.mark.parametrize("n_nodes", [None, 400])
def test_a_refit_keeps_the_orientation(kind, n_nodes):
    first = kind(n_nodes=150, features=["x0 - x1", "x1", "x2", "x3", "x4", "x5"]).fit(X)
    later = sheet(2000, seed=5)[0] * [1, 1, 1, 1, 1, 1.1]
    again = kind(n_nodes=n_nodes).fit(later, start_from=first)
    assert len(again.nodes_) == (n_nodes or 150)
    assert again.features_.names == first.features_.names
    same_places = first.inverse_transform(again.geometry_.points_on(first.geometry_))
    for before, after in zip(same_places.T, again.nodes_.T, strict=True):
        assert np.corrcoef(before, after)[0, 1] > 0.9


def test_a_refit_takes_the_features_that_the_first_catalogue_recorded(tmp_path):
    arm.SOM(n_nodes=20, max_iter=2).fit(arm.simulate(rows=2000)).save(tmp_path / "map.zarr")
    first, bare = (
        arm.load(tmp_path / "map.zarr"),
        arm.simulate(rows=2000, seed=1).drop_attrs(deep=False),
    )
    again = arm.SOM(max_iter=2).fit(bare, start_from=first)
    assert again.features_.names == first.features_.names
    assert again.features_.has_errors and again.features_.has_limits


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        (arm.SOM(grid=(5000, 5000)), X, "at most 1,048,576 nodes"),
        (arm.GTM(grid=(1000, 1000), basis=(64, 64)), X, "of memory"),
        (arm.SOM(grid=(3, 4), lattice="hexagonal", toroidal=True), X, "even number of rows"),
        (arm.SOM(grid=(4, 4), n_nodes=16), X, "not both"),
        (arm.SOM(grid=(1, 1)), X, "two nodes"),
        (arm.SOM(algorithm="fast"), X, "Choose from 'auto'"),
        (arm.GTM(grid=(1, 9)), X, "each at least 2"),
        (arm.GTM(tol=float("nan")), X, "finite number"),
        (arm.GTM(), X[:3], "at least 5 rows"),
        (arm.PPS(grid=(8, 8)), X, "A sphere has no grid"),
        (arm.PPS(alpha=3), X, "below half the 6 features"),
        (arm.PPS(), X[:, :2], "at least 3 features"),
    ],
)
def test_what_cannot_work_is_refused(model, rows, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        model.fit(rows)


@KINDS
@pytest.mark.parametrize(
    "rows",
    [
        X[:6],
        X[:3].repeat(50, 0),
        X[:, :1] * [1, 2, 3, 4],
        np.c_[X, np.r_[1.0, 2.0, [np.nan] * 1198]],
    ],
    ids=["few", "repeated", "a line", "nearly empty column"],
)
def test_degenerate_data_gives_a_finite_map(kind, rows):
    model = kind(n_nodes=100, max_iter=60).fit(rows)
    assert np.isfinite(model.nodes_).all()
    assert np.isfinite(model.transform(rows)).all() and np.isfinite(model.score(rows))


def test_errors_and_limits_follow_their_columns():
    rng, names = np.random.default_rng(0), list("abcdef")
    frame = pd.DataFrame(X, columns=names, index=pd.Index(np.arange(1200) + 2**60, name="id"))
    errors = pd.DataFrame(rng.uniform(0.01, 1, X.shape), frame.index, names)
    limits = pd.DataFrame({"b": rng.integers(0, 2, len(X))}, frame.index)
    model = arm.GTM(n_nodes=100, max_iter=5).fit(frame, errors=errors, limits=limits)
    expected = model.predict(frame, errors=errors, limits=limits)
    backwards = names[::-1]
    for given in (errors, errors[backwards], errors[backwards].to_numpy()):
        assert_array_equal(model.predict(frame[backwards], errors=given, limits=limits), expected)
    placed = model.project(frame, limits=limits)
    assert_array_equal(placed.n_limits, limits.b)
    assert_array_equal(placed.id, frame.index)
    assert_array_equal(placed.c, frame.c)


@KINDS
def test_small_weights_count_only_by_their_proportions(kind):
    plain = kind(n_nodes=50, max_iter=4).fit(X)
    faint = kind(n_nodes=50, max_iter=4).fit(X, sample_weight=np.full(len(X), 1e-9))
    assert_allclose(faint.nodes_, plain.nodes_, atol=2e-3)


def test_constant_columns_leave_a_gtm_as_it_is():
    settings = {"n_nodes": 50, "max_iter": 6, "tol": 0}
    padded = arm.GTM(**settings).fit(np.c_[X, np.full((len(X), 5), 3.3)])
    assert_allclose(padded.nodes_[:, :6], arm.GTM(**settings).fit(X).nodes_, atol=1e-3)


@pytest.mark.parametrize("kind", [arm.GTM, arm.PPS])
def test_a_small_catalogue_is_not_learned_by_heart(kind):
    model = kind().fit(X[:57])
    assert model.score(X[57:]) > model.score(X[:57]) - 5


def test_distances_hold_beyond_float32():
    small = arm.SOM(n_nodes=30, scale="none", max_iter=3).fit(X)
    vast = arm.SOM.from_codebook(small.nodes_ * 1e44, grid=small.geometry_.shape)
    assert_allclose(
        vast.project(X * 1e44).distance, small.project(X).distance.astype(float) * 1e44, 1e-4
    )


def test_a_code_among_the_errors_is_no_typical_error():
    errors = np.where(np.arange(len(X))[:, None] % 5 < 3, 99.0, np.full(X.shape, 0.05))
    model = arm.SOM(n_nodes=9, max_iter=1, transforms="asinh").fit(X, errors=errors)
    assert_allclose([feature.softening for feature in model.features_.items], 0.05)


@pytest.mark.parametrize(
    ("settings", "rows", "arrays", "message"),
    [
        ({}, X, {"limits": np.full(X.shape, 26.0)}, "only sides"),
        ({}, X, {"errors": {"a": "b"}}, "go to the estimator"),
        (
            {},
            np.r_[X + 22, 0 * X[:50] + 0.3],
            {"limits": np.r_[0 * X, 0 * X[:50] + 1]},
            "hold errors",
        ),
        ({"scale": "robust"}, np.r_[X, X[:1] * [1e5, 1, 1, 1, 1, 1]], {}, "x0=asinh"),
        ({"scale": "none"}, X * 1e-200, {}, "too small to square"),
    ],
)
def test_what_would_give_a_useless_map_is_refused(settings, rows, arrays, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.GTM(**settings).fit(rows, **arrays)
