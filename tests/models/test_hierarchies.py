"""Hierarchies, against the rule that defines them and against their own roots."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import loadmat
from sklearn.metrics import adjusted_rand_score

import armillary as arm
from armillary.estimators import base, pool

SMALL = {"n_nodes": 64, "basis": 9, "max_iter": 15}
KINDS = pytest.mark.parametrize("kind", ["gtm", "pps", "ppca"])


def blobs(n_rows, seed=0):
    """Two far pairs of flat clumps, each turned its own way."""
    rng, shape = np.random.default_rng(seed), np.random.default_rng(5)
    centres = np.zeros((4, 6))
    centres[:, 0], centres[:, 1], centres[:, 2] = [-20, -20, 20, 20], [-4, 4, 0, 0], [0, 0, -4, 4]
    blob, planes = rng.integers(4, size=n_rows), shape.normal(0, 0.4, (4, 2, 6))
    flat = np.einsum("nq,nqd->nd", rng.normal(size=(n_rows, 2)), planes[blob])
    return centres[blob] + flat + rng.normal(0, 0.05, (n_rows, 6)), blob


X, BLOB = blobs(800)


@KINDS
def test_the_tree_follows_its_rule_and_is_stored(kind, tmp_path):
    model = arm.Hierarchy(kind=kind, depth=3, n_children=2, scale="none", **SMALL).fit(X)
    assert model.leaves_ == ["1.1", "1.2", "2.1", "2.2"]
    assert adjusted_rand_score(BLOB, model.predict(X)) > 0.99

    rng = np.random.default_rng(1)
    rows = np.where(rng.random((200, 6)) < 0.5, np.nan, X[:200])
    rows[:, 5], errors = X[:200, 5], rng.uniform(0, 1, (200, 6))
    joint = {
        name: model.shares_[name] * np.exp(one.score_samples(rows, errors=errors).astype(float))
        for name, one in model.maps_.items()
    }
    expected = [
        joint[top]
        / (joint["1"] + joint["2"])
        * joint[leaf]
        / (joint[f"{top}.1"] + joint[f"{top}.2"] + 1e-300)
        for top, leaf in ((leaf[0], leaf) for leaf in model.leaves_)
    ]
    found = model.responsibilities(rows, errors=errors)
    assert_allclose(found, np.transpose(expected), atol=1e-3)
    assert_allclose(found.sum(1), 1, atol=1e-6)
    density = np.log(sum(joint[leaf] for leaf in model.leaves_))
    assert_allclose(model.score_samples(rows, errors=errors), density, atol=1e-3)

    model.save(tmp_path / "tree.zarr")
    loaded = arm.load(tmp_path / "tree.zarr")
    assert loaded.shares_ == model.shares_
    assert_allclose(loaded.responsibilities(rows, errors=errors), found, atol=1e-6)
    placed = loaded.project(np.r_[X, np.full((1, 6), np.nan)])
    assert placed["leaf"][-1] == ""
    assert np.isnan(placed["leaf_coordinates"][-1]).all()
    own = np.flatnonzero(placed["leaf"] == "2.1")
    assert_allclose(
        placed["leaf_coordinates"][own], model.maps_["2.1"].transform(X[own]), atol=1e-4
    )


def test_an_only_child_is_a_weighted_fit():
    weights = np.random.default_rng(0).uniform(0.2, 2, 800)
    model = arm.Hierarchy(n_children=1, tol=0, **SMALL).fit(X, sample_weight=weights)
    for name, regularization in ("root", 0.1), ("1", 2):
        plain = arm.GTM(training="em", tol=0, regularization=regularization, **SMALL).fit(
            X, sample_weight=weights
        )
        assert_allclose(model.maps_[name].nodes_, plain.nodes_, atol=1e-2)


def test_tiny_weights_are_only_proportions():
    model = arm.Hierarchy(n_children=2, **SMALL)
    expected = model.fit(X).score(X)
    assert model.fit(X, sample_weight=np.full(800, 1e-8)).score(X) == pytest.approx(expected, 0.01)


def test_children_are_chosen_only_where_they_help():
    model = arm.Hierarchy(kind="ppca", depth=3, scale="none").fit(X)
    assert adjusted_rand_score(BLOB, model.predict(X)) > 0.9
    one_plane = blobs(4000)[0][blobs(4000)[1] == 0]
    assert arm.Hierarchy(kind="ppca", scale="none").fit(one_plane).leaves_ == ["root"]


@KINDS
def test_children_start_where_they_are_told(kind):
    places = arm.Hierarchy(kind=kind, depth=1, scale="none", **SMALL).fit(X).transform(X)
    centres = [places[blob == BLOB].mean(0) for blob in (2, 0, 3, 1)]
    model = arm.Hierarchy(kind=kind, depth=1, centres={"root": centres}, scale="none", **SMALL).fit(
        X
    )
    assert np.mean(np.array([2, 0, 3, 1])[model.predict(X)] == BLOB) > 0.98


def test_full_passes_on_workers_with_limits(monkeypatch, client, tmp_path):
    monkeypatch.setattr(base, "MIN_SAMPLE_ROWS", 500)
    monkeypatch.setattr(base, "SAMPLE_ROWS_PER_NODE", 1)
    rows, blob = blobs(3000)
    rows, blob = rows[np.argsort(blob)], np.sort(blob)
    limits = np.where((rows > 0.5) & (np.arange(6) == 5), 1, 0)
    rows = da.from_array(np.where(limits, 0.5, rows), (700, 6))
    model = arm.Hierarchy(depth=3, n_children=2, scale="none", **SMALL)
    predicted = model.fit(rows, limits=limits, checkpoint=tmp_path).predict(rows, limits=limits)
    assert adjusted_rand_score(blob, predicted.compute()) > 0.99
    hits = sorted(model.maps_[leaf].hits_.sum() for leaf in model.leaves_)
    assert_allclose(hits, sorted(np.bincount(blob)), rtol=0.01)
    model.fit(rows, limits=limits, checkpoint=tmp_path)
    assert_array_equal(model.predict(rows, limits=limits), predicted)


@KINDS
def test_it_beats_its_root_on_oil_flow(kind, data):
    oil = loadmat(data / "formats/matlab/oil_3Class.mat")
    model = arm.Hierarchy(kind=kind).fit(oil["DataTrn"])
    assert model.score(oil["DataTst"]) > model.map_.score(oil["DataTst"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"centres": {"root": [(0, 0, 1)]}}, "2 coordinates each"),
        ({"centres": {"root": "0,0; nan,1"}}, "2 coordinates each"),
        ({"centres": {"root": "0,0,0"}, "kind": "pps"}, "3 coordinates each"),
        ({"centres": {"../x": [(0, 0)]}}, "No map called"),
        ({"centres": {"7": [(0, 0)]}, "depth": 1}, "the maps are root"),
        (
            {"centres": {"root": [(0, 0), (90, 90)]}},
            "Centre 2 on map root is the nearest to only 0",
        ),
        ({"depth": 6}, "depth is 6.*at most 5"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.Hierarchy(**settings, **SMALL).fit(X)


def test_deep_maps_take_their_last_step_on_their_own_rows_of_the_pool(monkeypatch):
    monkeypatch.setattr(base, "MIN_SAMPLE_ROWS", 1000)
    monkeypatch.setattr(pool, "MAX_POOL_ROWS", 3000)
    rows, blob = blobs(6000)
    model = arm.Hierarchy(depth=3, n_children=2, scale="none", **SMALL).fit(rows)
    assert adjusted_rand_score(blob, model.predict(rows)) > 0.99
    hits = [model.maps_[name].hits_.sum() for name in model.leaves_]
    assert_allclose(hits, np.bincount(model.predict(rows)), rtol=0.1)
