import json

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist, pdist, squareform
from sklearn.manifold import trustworthiness

import armillary as arm
from armillary.analysis.diagnostics import neighborhoods
from armillary.io.projections import write_projection
from armillary.models.mesh import HexGrid, MeshRows
from armillary.parallel.block import Block
from command_line import refusal, type_in
from sheets import sheet, with_gaps

X, CLEAN = sheet(600)
PLACES = CLEAN[:, :2]
SCORES = ["error", "hbe", "own_bin_rmse"]


@pytest.fixture(scope="module")
def quollr(data):
    return lambda name: pd.read_csv(data / "quollr" / f"{name}.csv", float_precision="round_trip")


def test_quollrs_errors_for_four_layouts(quollr):
    stored = quollr("scurve_errors_by_b1")
    names = dict(zip(stored.method.unique(), ["", "2", "3", "4"], strict=True))
    layouts = {name: quollr(f"scurve_umap{number}") for name, number in names.items()}
    found = arm.diagnose(quollr("scurve"), layouts, features="x*", sweep=stored.b1.unique()).errors
    both = stored.merge(found, left_on=["method", "b1"], right_on=["layout", "across"])
    assert len(both) == 94
    assert_array_equal(both[["b2", "m"]], both[["up", "kept"]])
    assert_allclose(both[["Error", "HBE"]], both[["error", "hbe"]], rtol=1e-12)
    assert found.own_bin_rmse[0] == pytest.approx(0.443587, abs=1e-6)


def test_quollrs_errors_for_blood_cells(quollr, data):
    stored = quollr("pbmc3k_umap_errors_by_b1")
    cells, features = data / "expression/pbmc3k_pca50.csv", [f"PC_{n}" for n in range(1, 10)]
    found = arm.diagnose(cells, quollr("pbmc3k_umap"), features=features, sweep=stored.b1).errors
    assert_array_equal(stored.b2, found.up)
    assert_allclose(stored[["Error", "RMSE"]], found[["error", "hbe"]], rtol=1e-8)


def test_quollrs_model(quollr):
    rows, layout = quollr("scurve"), quollr("model_points_scaled_binned")
    found = arm.diagnose(rows, layout[["emb1", "emb2"]], features="x*", bins=15, sweep=[])
    mesh, grid = found.mesh, found.mesh.parameters_.grid
    assert_array_equal(found.placed["bin"] + 1, layout.h)
    assert_allclose(
        grid.centres(np.arange(300)), quollr("model_all_centroids")[["c_x", "c_y"]], atol=1e-14
    )
    corners = quollr("model_hexagon_vertices")[["x", "y"]].to_numpy().reshape(300, 6, 2)
    assert_allclose(np.sort(grid.corners(np.arange(300)), 1), np.sort(corners, 1), atol=1e-14)
    assert_allclose(mesh.bins_ + np.eye(4)[0], quollr("model_bins_2d")[["h", "n_h", "c_x", "c_y"]])
    assert_allclose(mesh.vertices_, quollr("model_bins_highd").drop(columns="h"), atol=1e-13)
    ours, theirs = mesh.edges_[["start", "end"]] + 1, quollr("model_edges")[["from", "to"]]
    assert {*map(frozenset, ours.to_numpy())} == {*map(frozenset, theirs.to_numpy())}
    assert (mesh.predict(rows[:3]) + 1).tolist() == [215, 145, 116]
    assert abs(mesh.residuals(rows)).sum() == pytest.approx(264.96698, abs=1e-5)
    assert (found.placed["distance"] ** 2).mean() ** 0.5 == pytest.approx(0.157408, abs=1e-6)


@given(st.integers(2, 12), st.floats(0, 3), st.floats(0, 0.99), st.floats(0, 0.99))
def test_bins_are_the_nearest_centres_and_edges_join_neighbours(columns, height, across, up):
    grid = HexGrid.over((0, 0), (1, height), columns, shift=(across, up))
    points, bins = np.random.default_rng(0).random((200, 2)) * (1, height), np.arange(len(grid))
    assert_array_equal(grid.locate(points), cdist(points, grid.centres(bins)).argmin(axis=1))
    some = bins[bins % 5 > 0]
    touching = np.triu(squareform(pdist(grid.centres(some)) < 1.3 * grid.width))
    assert sorted(grid.edges(some).tolist()) == np.argwhere(touching).tolist()


def test_neighbourhood_scores_are_scikit_learns():
    (found,) = arm.diagnose(X, PLACES, sweep=[]).neighbourhoods.itertuples()
    assert found.trustworthiness == pytest.approx(trustworthiness(X, PLACES, n_neighbors=10))
    assert found.continuity == pytest.approx(trustworthiness(PLACES, X, n_neighbors=10))


def test_a_torus_wraps():
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, (500, 2))
    rows = MeshRows.of(Block(np.c_[np.cos(angles), np.sin(angles)]))
    assert neighborhoods.scores(rows, angles, 10, np.full(2, 2 * np.pi)).min() > 0.9999
    assert neighborhoods.scores(rows, angles, 10)[1] < 0.97


def test_large_tables_are_scored_in_samples(monkeypatch):
    monkeypatch.setattr("armillary.analysis.diagnostics.neighborhoods.SAMPLE_ROWS", 100)
    noise = np.random.default_rng(5).random((600, 2))
    found = arm.diagnose(X, {"noise": noise}, sweep=[]).neighbourhoods.iloc[0]
    assert (found.samples, found.sample_rows) == (5, 100)
    assert abs(found.trustworthiness - 0.5) < 0.05
    assert 0 < found.continuity_sd < 0.05


def test_chunks_and_workers_change_nothing(client):
    rows = with_gaps(X)
    whole = arm.diagnose(rows, PLACES, sweep=[5, 9])
    lazy = arm.diagnose(da.from_array(rows, ((0, 250, 350), 6)), PLACES, sweep=[5, 9])
    assert_allclose(lazy.errors[SCORES], whole.errors[SCORES])
    assert_array_equal(lazy.placed["predicted_bin"], whole.placed["predicted_bin"])
    means = pd.DataFrame(rows).groupby(whole.placed["bin"].values).mean()
    assert_allclose(whole.mesh.vertices_, means.fillna(pd.DataFrame(rows).mean()))


def test_a_weight_of_two_is_a_repeated_row():
    counts = np.arange(600) % 3
    options = {"bins": 8, "sweep": [6], "min_rows": 1, "centroids": "mean"}
    weighed = arm.diagnose(X, PLACES, sample_weight=counts, **options)
    repeated = arm.diagnose(X.repeat(counts, 0), PLACES.repeat(counts, 0), **options)
    assert_allclose(weighed.errors[SCORES], repeated.errors[SCORES])
    assert_allclose(weighed.mesh.bins_[["x", "y"]], repeated.mesh.bins_[["x", "y"]])
    assert (weighed.errors.hbe <= weighed.errors.own_bin_rmse).all()


def test_errors_and_limits_count():
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(e_a=0.01, x=PLACES[:, 0], y=PLACES[:, 1])
    options = {"layout": ["x", "y"], "features": list("abcdef"), "sweep": [8]}
    plain = arm.diagnose(frame, **options)
    spoilt = frame.copy()
    spoilt.loc[::10, "a"] += 5
    spoilt.loc[::10, "e_a"] = 500
    assert arm.diagnose(spoilt, **options).errors.hbe[0] > 2 * plain.errors.hbe[0]
    weighed = arm.diagnose(spoilt, errors="a=e_a", **options)
    assert weighed.errors.hbe[0] == pytest.approx(plain.errors.hbe[0], rel=0.05)

    mesh, rows = arm.diagnose(X, PLACES, sweep=[]).mesh, X[:50].copy()
    rows[:, 0], limits = -100, np.eye(6, dtype=int)[[0] * 50]
    assert (mesh.residuals(rows, limits=limits)[:, 0] == 0).all()
    assert_array_equal(mesh.predict(rows, limits=limits), mesh.predict(rows * [np.nan, *[1] * 5]))


def test_sparse_bins_and_long_edges_go():
    def mesh(**options):
        return arm.diagnose(X, PLACES, bins=14, sweep=[], **options).mesh

    whole = mesh()
    assert whole.bins_.rows.sum() == 600
    assert_array_equal(mesh(min_rows=4).bins_, whole.bins_.query("rows >= 4"))
    short = whole.edges_[whole.edges_.length <= 1.5 * whole.edges_.length.median()]
    assert len(short) < len(whole.edges_)
    assert_array_equal(mesh(max_edge=1.5).edges_, short)

    near = squareform(pdist(whole.bins_[["x", "y"]]) < 1.3 * whole.parameters_.grid.width)
    crowded = near @ whole.bins_.rows >= 0.7 * whole.bins_.rows.mean() * near.sum(1).clip(1)
    assert 0 < crowded.mean() < 1
    assert_array_equal(mesh(min_density=0.7).bins_, whole.bins_[crowded])


def test_a_projection_is_read_as_its_model_reads_it():
    model = arm.PCA(scale="standard").fit(X)
    standard = (X - X.mean(axis=0)) / X.std(axis=0)
    own = arm.diagnose(model.project(X), sweep=[7]).errors
    assert_allclose(
        own[SCORES], arm.diagnose(standard, model.transform(X), sweep=[7]).errors[SCORES], rtol=1e-5
    )
    reduced = arm.Reduced(arm.PCA(n_components=3), arm.SOM(grid=(6, 6), max_iter=5)).fit(X)
    assert arm.diagnose(reduced.project(X), sweep=[]).mesh.features_.names == ["PC1", "PC2", "PC3"]


def test_warnings(caplog):
    places = PLACES * (1, 0.1)
    places[:7] = np.nan
    assert arm.diagnose(X, places, sweep=[5]).placed["bin"][:7].values.tolist() == [-1] * 7
    assert "7 rows lack a place" in caplog.text
    assert "stop short" in caplog.text


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        (PLACES[1:], {}, "599 rows.* has 600"),
        (X[:, :3], {}, "Give two"),
        (None, {}, "no layout of its own"),
        (PLACES * (0, 1), {}, "first axis of layout is -?0 in every row"),
        (PLACES * np.nan, {}, "Only 0 rows"),
        (PLACES * (1, 1e9), {}, "longer axis first"),
        (PLACES, {"bins": 1}, "at least 2"),
        (PLACES, {"shift": (0, 1)}, "shares of a bin"),
        (PLACES, {"min_rows": 601}, "No bin is left"),
    ],
)
def test_refusals(layout, options, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.diagnose(X, layout, **options)


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sky = arm.simulate(rows=1500).compute()
    sky = arm.ingest(sky, "sky.zarr")
    write_projection(arm.PPS(n_nodes=80, max_iter=3).fit(sky).project(sky), "sphere.zarr")
    torus = arm.SOM(grid=(6, 8), toroidal=True, max_iter=5).fit(sky)
    write_projection(torus.project(sky), "torus.zarr")
    noise = pd.DataFrame(np.random.default_rng(0).random((1500, 2)), columns=["u", "v"])
    noise.assign(id=sky["id"].values).to_csv("noise.csv", index=False)

    line = "diagnose sphere.zarr --layout torus.zarr --layout noise.csv --embedding 'ra;dec'"
    report = json.loads(type_in(f"{line} --sweep 8 --shift 0.5,0 -o judged.zarr --json").out)
    scores = {one["layout"]: one["trustworthiness"] for one in report["neighbourhoods"]}
    assert min(scores["sphere"], scores["torus"]) > 0.8 > max(scores["noise"], scores["ra;dec"])
    assert report["features"] == torus.features_.names

    type_in("project judged.zarr sky.zarr -o predicted.zarr")
    judged, predicted = arm.open("judged.zarr"), arm.open("predicted.zarr")
    assert_array_equal(predicted["coordinates"], judged["predicted_coordinates"])
    assert_array_equal(judged["id"], sky["id"])

    noise.assign(id=sky["id"].values[::-1]).to_csv("turned.csv", index=False)
    assert "rows do not match" in refusal("diagnose sky.zarr --layout turned.csv")
    assert "0.1,0.5" in refusal("diagnose sphere.zarr --shift left")


def test_a_layout_whose_index_is_in_another_order_is_refused():
    frame, layout = pd.DataFrame(X).add_prefix("f"), pd.DataFrame(PLACES, columns=["u", "v"])
    order = np.random.default_rng(0).permutation(len(X))
    for rows in X, frame, frame[::-1]:
        with pytest.raises(arm.ArmillaryError, match="in another order"):
            arm.diagnose(rows, layout.iloc[order])
    with pytest.raises(arm.ArmillaryError, match="in another order"):
        arm.diagnose(frame.iloc[order], layout)
    expected = arm.diagnose(X, PLACES, sweep=[5]).errors
    for places in layout.iloc[order], PLACES[order].tolist():
        found = arm.diagnose(frame.iloc[order], places, sweep=[5]).errors
        assert_allclose(found[SCORES], expected[SCORES], rtol=1e-5)


def test_a_layout_of_whole_numbers_is_refused():
    with pytest.raises(arm.ArmillaryError, match="no column of floats"):
        arm.diagnose(X, pd.DataFrame(PLACES.astype(int)))
