from functools import cache

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist, pdist
from scipy.stats import spearmanr
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph

import armillary as arm
from armillary.analysis.drift import drift
from armillary.kernels.forces import repel
from command_line import refusal, type_in
from sheets import sheet, with_gaps

CENTRES = np.random.default_rng(5).normal(0, 4, (5, 8))


def blobs(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=n_rows)
    return CENTRES[labels] + rng.normal(size=(n_rows, 8)), labels


@cache
def fitted():
    return arm.NeighborEmbedding(n_nodes=200, scale="none").fit(blobs(3000)[0])


def neighbors(points, count=15):
    return KDTree(points).query(points, count + 1)[1][:, 1:]


def recall(rows, places):
    return (neighbors(rows)[:, :, None] == neighbors(places)[:, None]).any(2).mean()


def purity(places, labels):
    return (labels[neighbors(places, 5)] == labels[:, None]).mean()


def test_the_repulsion_is_that_of_the_formula():
    rng = np.random.default_rng(0)
    places, masses = rng.normal(0, 3, (2, 48)).astype("f4"), rng.random(48).astype("f4")
    found = np.empty((3, 48), "f4")
    for span in (0, 16), (16, 48):
        repel(places, masses, found, span)
    offsets = places[:, :, None].astype(float) - places[:, None]
    closeness = 1 / (1 + (offsets**2).sum(0))
    assert_allclose(found, [*(offsets * closeness**2) @ masses, closeness @ masses], atol=1e-5)


def test_it_keeps_more_neighbours_of_the_digits_than_umap():
    rows, digits = load_digits(return_X_y=True)
    places = arm.NeighborEmbedding(scale="none", missing="none").fit_transform(rows)
    # umap-learn 0.6 reaches at most 0.53 in both measures.
    assert recall(rows, places) > 0.57
    assert spearmanr(pdist(rows[:300]), pdist(places[:300]))[0] > 0.53
    assert purity(places, digits) > 0.97


def test_new_rows_lie_between_the_nodes_and_keep_their_neighbours():
    model, rows = arm.NeighborEmbedding(n_nodes=100).fit(sheet(3000)[0]), sheet(2000, seed=1)[0]
    places = model.transform(rows)
    assert recall(rows, places) > 1.3 * recall(rows, model.latent_[model.predict(rows)])
    assert len(np.unique(places, axis=0)) == len(rows)
    assert np.median(np.abs(model.inverse_transform(places) - rows)) < 0.1


@pytest.mark.parametrize("n_nodes", [300, 1500])
def test_a_thousandth_of_the_rows_keeps_its_own_island(n_nodes):
    rows = blobs(30_000)[0]
    rows[:30] = CENTRES[4] + np.random.default_rng(1).normal(size=(30, 8))
    places = arm.NeighborEmbedding(n_nodes=n_nodes, scale="none").fit_transform(rows)
    gap = cdist(places[:30], places[30:]).min()
    assert gap > pdist(places[:30]).max()
    assert gap > 0.03 * np.ptp(places, axis=0).max()


def test_rows_unlike_the_training_rows_are_flagged_and_others_are_not():
    rows = blobs(4000, seed=1)[0]
    rows[:20] = CENTRES[4] + np.random.default_rng(1).normal(size=(20, 8))
    for model in fitted(), arm.NeighborEmbedding(scale="none").fit(blobs(1000)[0]):
        flagged = model.project(rows)["unlike_any"].values
        assert flagged[:20].all()
        assert 0.003 < flagged[20:].mean() < 0.03
        assert_array_equal(model.novelty(rows) > 1, flagged)


def test_large_errors_do_not_make_a_row_novel():
    rows = blobs(500, seed=1)[0] + np.random.default_rng(2).normal(0, 4, (500, 8))
    assert (fitted().novelty(rows) > 1).mean() > 0.8
    assert (fitted().novelty(rows, errors=np.full(rows.shape, 4.0)) > 1).mean() < 0.01


def test_no_row_lands_between_islands():
    model, shares = fitted(), np.linspace(0, 1, 500)[:, None]
    places = model.transform(shares * CENTRES[0] + (1 - shares) * CENTRES[1])
    assert KDTree(model.latent_).query(places)[0].max() < 0.05 * np.ptp(model.latent_)


@pytest.mark.parametrize("n_nodes", [100, 1000])
def test_missing_values_errors_and_limits_are_used(n_nodes):
    (rows, labels), rng = blobs(1000), np.random.default_rng(3)
    model = arm.NeighborEmbedding(n_nodes=n_nodes, scale="none", missing="none")
    assert purity(model.fit_transform(with_gaps(rows, 0.25)), labels) > 0.98

    errors = np.where(rng.random(rows.shape) < 0.2, 12.0, 0.1)
    noisy = rows + errors * rng.normal(size=rows.shape)
    assert purity(model.fit_transform(noisy), labels) < 0.95
    assert purity(model.fit_transform(noisy, errors=errors), labels) > 0.98

    limits = -(rng.random(rows.shape) < 0.2).astype(np.int8)
    bounds = np.where(limits, rows + rng.uniform(0, 30, rows.shape), rows)
    assert purity(model.fit_transform(bounds), labels) < 0.95
    assert purity(model.fit_transform(bounds, limits=limits), labels) > 0.98


def test_weights_set_the_share_of_the_nodes():
    rows, labels = blobs(4000)
    weights = np.array([9.0, 1, 1, 0])[labels]
    model = arm.NeighborEmbedding(n_nodes=200, scale="none").fit(rows, sample_weight=weights)
    counts = np.bincount(cdist(model.nodes_, CENTRES).argmin(1), minlength=4)
    assert counts[0] > 4 * counts[1] > counts[3] == 0
    assert_allclose(model.hits_.sum(), weights.sum())


def test_a_weight_counts_as_repeated_rows():
    rng = np.random.default_rng(0)
    rows, counts = rng.random((15, 30)), rng.integers(5, size=15)
    weighted = arm.NeighborEmbedding().fit(rows, sample_weight=counts)
    repeated = arm.NeighborEmbedding().fit(rows.repeat(counts, 0))
    assert_allclose(weighted.transform(rows), repeated.transform(rows), atol=1e-5)


def test_a_row_is_placed_exactly_alike_in_any_company():
    rows = with_gaps(blobs(300, seed=1)[0], 0.05)
    together = fitted().transform(rows)
    assert_array_equal(fitted().transform(rows[::-1]), together[::-1])
    assert_array_equal(
        np.vstack([fitted().transform(row[None]) for row in rows[:20]]), together[:20]
    )


def test_the_seed_fixes_the_fit_on_any_scheduler(client):
    rows = da.from_array(blobs(3000)[0], (700, 8))
    model = arm.NeighborEmbedding(n_nodes=100, algorithm="batch")
    on_cluster = model.fit(rows).transform(rows).compute()
    with dask.config.set(scheduler="synchronous"):
        assert_array_equal(model.fit(rows).transform(rows).compute(), on_cluster)
        assert (model.set_params(random_state=1).fit(rows).transform(rows) != on_cluster).any()


@pytest.mark.parametrize(
    "rows",
    [np.eye(2), np.eye(3), np.arange(50.0)[:, None], np.eye(4).repeat(3000, 0), np.eye(40)],
    ids=["two", "three", "line", "repeats", "equidistant"],
)
def test_degenerate_rows_get_distinct_places(rows):
    model = arm.NeighborEmbedding(missing="none").fit(rows)
    places = model.transform(rows)
    assert np.isfinite(places).all()
    assert len(np.unique(places, axis=0)) == len(np.unique(rows, axis=0))
    assert np.isfinite([model.u_matrix(), model.magnification(), model.node_density()]).all()
    assert not (model.novelty(rows) > 1).any()


def test_the_graph_is_symmetric_and_saved(tmp_path):
    fitted().save(tmp_path / "model.zarr")
    graph, home = (
        arm.load(tmp_path / "model.zarr").graph_,
        cdist(fitted().nodes_, CENTRES).argmin(1),
    )
    assert (graph != fitted().graph_).nnz == (graph != graph.T).nnz == 0
    assert graph.multiply(home[:, None] == home).sum() > 0.999 * graph.sum()


def test_analyses_work_on_its_nodes():
    rows, labels = blobs(2000, seed=1)
    table = pd.DataFrame(rows, columns=list("abcdefgh")).assign(value=labels * 1.0)
    model = arm.NeighborEmbedding(n_nodes=60, features=list("abcdefgh")).fit(table[100:])
    placed = model.project(table)
    assert adjusted_rand_score(labels, arm.cluster(placed)["cluster"]) > 0.99
    means = table["value"].groupby(placed["node"].values).mean()
    assert_allclose(arm.summarize(placed, "value")["value_mean"][means.index], means)
    biased = model.project(table[(labels > 0) | (table.index < 1000)])
    assert_allclose(arm.compare(placed, biased, "value").bins["mean"], labels.mean(), atol=0.1)
    table.loc[7, "a"] += 30
    assert arm.outliers(model.project(table)).scored["strangeness"].values.argmax() == 7


def test_an_even_sheet_with_errors_does_not_break_into_islands():
    rng = np.random.default_rng(3)
    truth = 3 * rng.random((1000, 2)) @ rng.normal(size=(2, 6))
    errors = 0.3 * rng.lognormal(0, 0.6, truth.shape)
    rows = rng.normal(truth, errors)
    places = arm.NeighborEmbedding().fit(rows, errors=errors).transform(rows, errors=errors)
    assert connected_components(kneighbors_graph(places, 15))[0] == 1


@cache
def placed_with_a_node_for_each_row():
    """The rows of the fit, and as many others of the same populations."""
    rows, labels = blobs(1200, seed=2)
    table = pd.DataFrame(rows, columns=list("abcdefgh")).assign(value=labels * 1.0)
    model = arm.NeighborEmbedding(features=list("abcdefgh")).fit(table[:600])
    assert len(model.nodes_) == 600
    return model, table[600:], model.project(table[:600]), model.project(table[600:])


def test_values_are_carried_although_each_row_is_alone_at_its_node():
    _, _, own, new = placed_with_a_node_for_each_row()
    for onto in own, new:
        assert (arm.carry(own, "value", onto=onto)["value_carried"] == onto["value"]).mean() > 0.97
    assert not arm.carry(own, "value", per="node")["value_supported"].any()


def test_a_reference_covers_a_target_whose_rows_are_alone_at_their_nodes():
    model, table, own, _ = placed_with_a_node_for_each_row()
    biased = model.project(table[(table["value"] > 0) | (table.index % 2 == 0)])
    found = arm.compare(own, biased, "value")
    assert found.coverage > 0.85
    assert_allclose(found.bins["mean"], own["value"][found.gold["gold"]].mean(), atol=0.01)
    assert arm.compare(own, biased, "value", per="node").coverage == 0


def test_the_rows_of_the_fit_can_be_the_reference_for_drift():
    model, table, own, new = placed_with_a_node_for_each_row()
    same = drift(own, new)
    assert abs(same["score_shift"]) < 0.2
    assert same["occupancy_shift"] < 0.05
    assert drift(own, model.project(table[table["value"] > 1]))["occupancy_shift"] > 0.3
    assert drift(own, model.project(table.assign(a=table["a"] + 8)))["score_shift"] > 1
    gaps = table.mask(pd.Series(table.index < 700, table.index), axis=0)
    report = drift(own, model.project(gaps), slice(50, None))
    assert (report["rows"], report["unplaced_rows"]) == (550, 50)


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, labels = blobs(400)
    pd.DataFrame(rows, columns=list("abcdefgh")).to_csv("rows.csv", index=False)
    type_in("fit embedding rows.csv -o map.zarr --features '*' --reduce 4 --perplexity 10")
    type_in("project map.zarr rows.csv -o placed.zarr")
    assert purity(arm.open("placed.zarr")["coordinates"].values, labels) == 1
    assert arm.load("placed.zarr").map_.perplexity == 10
    assert "at least 1" in refusal("fit embedding rows.csv -o other.zarr --perplexity 0")
    assert "another --model" in refusal("map rows.csv -o other.zarr --start-from map.zarr")
    assert "hold a single row" in type_in("summarize placed.zarr --columns a -o nodes.csv").out
    assert "larger cells" in type_in("compare placed.zarr placed.zarr --per node").out
