import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import cdist, pdist, squareform
from sklearn import manifold
from sklearn.datasets import make_swiss_roll
from sklearn.neighbors import NearestNeighbors

import armillary as arm
from armillary.kernels.neighbors import Balls
from armillary.models.isomap import geodesics
from armillary.models.isomap.isomap import Isomap
from command_line import refusal, type_in
from sheets import sheet, with_gaps

ROLL, ALONG = make_swiss_roll(800, noise=0.05, random_state=0)
SHEET = sheet(300)[0]
DISTANCES = squareform(pdist(SHEET))
APART = np.r_[SHEET, SHEET[:40] + 30]


def assert_same_but_for_signs(ours, theirs, share=1e-5):
    signs = np.sign((ours * theirs).sum(axis=0))
    assert_allclose(ours * signs, theirs, atol=share * abs(theirs).max())


def shift(places, others):
    """How far rows have moved, over the map's spread."""
    return np.sqrt(np.mean((places - others) ** 2)) / others.std()


@pytest.mark.parametrize("graph", [{"n_neighbors": 8}, {"n_neighbors": None, "radius": 4}])
def test_it_is_scikit_learns_isomap(graph):
    ours, theirs = (kind(n_components=3, **graph).fit(ROLL) for kind in (Isomap, manifold.Isomap))
    assert_same_but_for_signs(ours.transform(ROLL), theirs.embedding_)
    fresh = make_swiss_roll(100, random_state=1)[0]
    assert_same_but_for_signs(ours.transform(fresh), theirs.transform(fresh))
    straight = squareform(pdist(theirs.embedding_[:, :2]))
    left = 1 - np.corrcoef(theirs.dist_matrix_.ravel(), straight.ravel())[0, 1] ** 2
    assert ours.residual_variance_.residual_variance[1] == pytest.approx(left, rel=1e-3)


@pytest.mark.parametrize("rows", [ROLL, APART])
def test_paths_are_dijkstras(rows):
    graph = geodesics.neighbour_graph(geodesics.Euclidean(rows.astype(float)), 5, None)
    sources = np.random.default_rng(0).permutation(len(rows))[:150]
    expected = dijkstra(graph, indices=sources).T.astype(np.float32)
    assert_array_equal(geodesics.shortest_paths(graph, sources), expected)


def test_many_features_give_the_same_map():
    wide = SHEET @ np.linalg.qr(np.random.default_rng(0).normal(size=(60, 6))).Q.T
    assert_same_but_for_signs(Isomap().fit_transform(wide), Isomap().fit_transform(SHEET))


def test_a_plane_is_recovered_and_has_no_third_axis():
    places = Isomap(n_components=3, n_neighbors=1000, n_landmarks=12).fit_transform(SHEET[:, :2])
    assert_allclose(pdist(places), pdist(SHEET[:, :2]), atol=1e-4)
    assert not places[:, 2].any()


def test_a_swiss_roll_has_its_elbow_at_two_unless_the_graph_cuts_across():
    table = Isomap(n_neighbors=8, compare=[60]).fit(ROLL).residual_variance_
    left = table.pivot(index="dimensions", columns="neighbors", values="residual_variance")
    assert left[8][1] > 5 * left[8][2]
    assert left[8][2] < min(0.005, 2 * left[8][10])
    assert left[60][2] > 0.05


def test_landmarks_among_anchors_place_all_rows_lazily():
    rows, along = make_swiss_roll(20_000, random_state=0)
    lazy = da.from_array(rows[along.argsort()], (6000, 3))
    places = Isomap(n_anchors=3000, n_landmarks=40).fit(lazy).transform(lazy)
    assert isinstance(places, da.Array)
    assert abs(np.corrcoef(places[:, 0], np.sort(along) ** 2)[0, 1]) > 0.999


def test_a_weight_of_two_is_a_repeated_row():
    counts = np.arange(300) % 3 + 20 * (SHEET[:, 0] > 1)
    weighed, repeated = (
        Isomap().fit(SHEET, sample_weight=counts),
        Isomap().fit(SHEET.repeat(counts, 0)),
    )
    assert_allclose(weighed.transform(SHEET), repeated.transform(SHEET), atol=1e-4)
    assert_allclose(np.average(weighed.transform(SHEET), 0, counts), 0, atol=1e-4)


def test_a_disconnected_graph_is_reported_or_bridged(caplog):
    model = Isomap().fit(APART)
    assert "2 components, of 300, 40 distinct rows" in caplog.text
    assert model.component_sizes_.tolist() == [300, 40]
    assert np.isnan(model.transform(APART[300:])).all()
    assert_same_but_for_signs(model.transform(SHEET), Isomap().fit_transform(SHEET))

    with warnings.catch_warnings(action="ignore"):
        theirs = manifold.Isomap(n_neighbors=10).fit_transform(APART)
    assert_same_but_for_signs(Isomap(bridge=True).fit_transform(APART), theirs, 1e-3)


def test_gaps_errors_and_limits():
    model, rows = Isomap().fit(SHEET), SHEET.copy()
    whole, first = model.transform(SHEET), np.eye(6)[[0] * 300]
    gappy = with_gaps(SHEET, 0.15)
    assert shift(model.transform(gappy), whole) < 0.2
    assert np.corrcoef(pdist(Isomap().fit_transform(gappy)), pdist(whole))[0, 1] > 0.9
    assert np.isnan(model.transform(np.full((1, 6), np.nan))).all()

    rows[:, 0] = rows[:, 0] / 1000 - 4  # one repeated value would be a sentinel
    assert shift(model.transform(rows), whole) > 0.4
    assert shift(model.transform(rows, errors=1e-3 + 100 * first), whole) < 0.15
    assert shift(model.transform(rows, limits=first), whole) < 0.15
    assert_allclose(model.transform(rows, limits=-first), model.transform(rows), atol=1e-5)


def test_distances_give_the_map_that_their_rows_do():
    half = np.where(np.tri(300) > 0, DISTANCES, np.nan)
    half[0, -1] = DISTANCES[0, -1]
    plain, fresh = Isomap().fit(SHEET), sheet(20, seed=3)[0]
    for matrix in DISTANCES, half:
        model = Isomap(metric="precomputed").fit(matrix)
        assert_same_but_for_signs(model.transform(cdist(fresh, SHEET)), plain.transform(fresh))


def test_a_sparse_graph_of_neighbours(tmp_path):
    expected = manifold.Isomap(n_neighbors=10).fit(SHEET)
    model, search = Isomap(metric="precomputed"), NearestNeighbors(n_neighbors=10).fit(SHEET)
    graph = search.kneighbors_graph(mode="distance")
    for given in graph, arm.ingest(graph, tmp_path / "graph.zarr"):
        assert_same_but_for_signs(np.asarray(model.fit_transform(given)), expected.embedding_)
    fresh = sheet(20, seed=3)[0]
    places = model.transform(search.kneighbors_graph(fresh, mode="distance"))
    assert_same_but_for_signs(places, expected.transform(fresh))


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (DISTANCES + np.eye(300, k=5), "not symmetric: row 1 has .* in column 6"),
        (DISTANCES[1:], "is square, but X has 299 usable rows"),
        (-DISTANCES, "Negative values"),
        (np.exp(-DISTANCES), "similarities"),
        (DISTANCES * (DISTANCES < 1), "unknown ones as NaN"),
    ],
)
def test_what_is_no_distance_matrix_is_refused(matrix, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        Isomap(metric="precomputed").fit(matrix)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compare": 5}, "Give a list"),
        ({"n_components": None}, "Give a whole number"),
        ({"n_neighbors": 5, "radius": 1}, "not both"),
        ({"radius": 1e-9}, "larger radius"),
        ({"radius": 0.2, "bridge": True}, "at most 100 can be bridged"),
        ({"compare": [2.5]}, "whole numbers"),
        ({"n_anchors": 10**6}, "at most 100,000"),
        ({"gpu": True}, "does not run on a GPU"),
    ],
)
def test_settings_that_cannot_work(settings, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        Isomap(**settings).fit(SHEET)


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(with_gaps(SHEET, 0.05), columns=list("abcdef")).to_csv("rows.csv", index=False)
    type_in("fit isomap rows.csv -o map.zarr --features '*' --components 3 --compare 20")
    type_in("project map.zarr rows.csv -o placed.zarr")
    again = Isomap(n_components=3, compare=[20], features="*").fit("rows.csv")
    assert_array_equal(
        arm.open("placed.zarr")["coordinates"], again.project("rows.csv").coordinates
    )
    assert_allclose(arm.load("placed.zarr").residual_variance_, again.residual_variance_)

    names = [f"city {number}" for number in range(300)]
    pd.DataFrame(DISTANCES, names, names).to_csv("between.csv")
    type_in("fit isomap between.csv -o cities.zarr --metric precomputed")
    places = arm.load("cities.zarr").transform("between.csv").compute()
    assert_same_but_for_signs(places, Isomap().fit_transform(SHEET))
    pd.DataFrame(DISTANCES + np.eye(300, k=1), names, names).to_csv("oneway.csv")
    assert "oneway.csv is not symmetric" in refusal(
        "fit isomap oneway.csv -o x --metric precomputed"
    )


@pytest.mark.parametrize("n_anchors", [1, 64, 65, 700])
@pytest.mark.parametrize("n_features", [1, 6, 21])
def test_the_search_is_exact(n_anchors, n_features):
    rng = np.random.default_rng(0)
    clumps = 5 * rng.normal(size=(6, n_features))
    points = (clumps[rng.integers(6, size=800)] + rng.normal(size=(800, n_features))).round(1)
    anchors, rows = points[:n_anchors], points[-150:]
    distances = cdist(rows, anchors)
    for count in {min(10, n_anchors), n_anchors}:
        found, which = Balls.of(anchors).nearest(rows, count)
        assert_allclose(found, np.sort(distances)[:, :count], atol=1e-5)
        assert_allclose(found, np.take_along_axis(distances, which, 1), atol=1e-5)
        assert all(len(set(row)) == count for row in which)
