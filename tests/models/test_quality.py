"""A map's account of itself, against plain formulas."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

import armillary as arm
from armillary.models.embedding.layout import drawn_in
from armillary.models.quality import map_neighbors, neighbors_kept
from armillary.parallel.block import Block
from armillary.stats.sampling import keys_of


@pytest.fixture(scope="module")
def cloud():
    return np.random.default_rng(0).normal(size=(600, 4)) * [3, 2, 1.5, 0.1]


def shared_neighbors(among, across, k=15, rows=slice(None)):
    nearest = [(d + np.diag(np.full(len(d), np.inf))).argsort()[rows, :k] for d in (among, across)]
    return np.mean([len({*a} & {*b}) / k for a, b in zip(*nearest, strict=True)])


def test_the_measures_equal_their_definitions(cloud):
    som = arm.SOM(grid=(20, 24), scale="none", sigma_end=0.6, projection="triangle").fit(cloud)
    found, places = arm.SOM.from_dataset(som.to_dataset()).quality_, som.transform(cloud)
    first, second = cdist(cloud, som.nodes_).argsort()[:, :2].T
    apart = np.linalg.norm(som.latent_[first] - som.latent_[second], axis=1)

    kept = shared_neighbors(cdist(cloud, cloud), cdist(places, places))
    assert found.neighbors_kept == pytest.approx(kept, abs=0.003)  # some rows tie on a node
    assert 0 < found.folded == pytest.approx(np.mean(apart > 4), abs=1e-4)
    assert 0 < found.empty_nodes == 480 - len(set(first))
    beside = (cdist(places, places) + np.diag(np.full(600, np.inf))).argsort()[:, :15]
    left = ((cloud - cloud[beside].mean(1)) ** 2).mean(0) / cloud.var(0)
    np.testing.assert_allclose(list(found.explained.values()), (1 - left).clip(0), atol=2e-3)
    assert "600 rows of the fit, not held out" in str(found)


@pytest.mark.parametrize(
    "model",
    [arm.NeighborEmbedding(), arm.SOM(grid=(20, 24), sigma_end=0.4)],
    ids=["islands", "som"],
)
def test_the_neighbours_kept_are_those_of_rows_that_a_fit_has_not_seen(model):
    rows = np.random.default_rng(2).normal(size=(600, 8))
    places = model.set_params(scale="none").fit_transform(rows)
    unasked = type(model).from_dataset(model.to_dataset()).quality_
    found = pickle.loads(pickle.dumps(model)).quality_
    assert found == model.quality_
    assert "neighbours on 120 held out of a second fit to 480" in str(found)
    assert (found.explained, found.empty_nodes) == (unasked.explained, unasked.empty_nodes)
    np.testing.assert_array_equal(model.transform(rows), places)

    held, rest = np.split(keys_of(0, len(rows), 0).argsort(), [120])
    places = model.fit(rows[rest]).transform(rows)
    kept = shared_neighbors(cdist(rows, rows), cdist(places, places), rows=held)
    assert found.neighbors_kept == pytest.approx(kept, abs=0.02)  # the two fits start differently
    assert unasked.neighbors_kept > kept + 0.03


def test_a_large_table_gets_the_figure_of_rows_from_outside_it():
    rows = np.random.default_rng(3).normal(size=(35_000, 3)) * [3, 2, 1]
    new, som = rows[:5000], arm.SOM(grid=(16, 24), scale="none").fit(rows[5000:])
    places = som.transform(new)
    near = [KDTree(points).query(points, 16)[1][:, 1:] for points in (new, places)]
    kept = np.mean([len({*a} & {*b}) / 15 for a, b in zip(*near, strict=True)])
    assert (som.quality_.n_held_out, som.quality_.n_refitted) == (5000, 20_000)
    assert som.quality_.neighbors_kept == pytest.approx(kept, abs=0.02)


def test_where_no_rows_can_be_held_out_the_lines_say_so(cloud):
    few = arm.SOM(grid=(4, 4)).fit(cloud[:40])
    assert "40 rows of the fit, not held out" in str(few.quality_)
    assert "600 rows of the fit, not held out" in str(arm.SOM().fit(cloud, start_from=few).quality_)


def test_specks_are_drawn_in_but_the_body_and_a_large_island_stay():
    rng = np.random.default_rng(0)
    body, island = rng.random((900, 2)), rng.uniform([3, 0], [4, 1], (98, 2))
    speck = [[0, 50], [0.01, 50.01]]
    places, masses = np.r_[body, island, speck], np.r_[np.full(998, 0.9998 / 998), 1e-4, 1e-4]
    moved = drawn_in(places - masses @ places, masses)
    for part in slice(998), slice(998, None):
        np.testing.assert_allclose(np.ptp((moved - places)[part], axis=0), 0, atol=1e-9)
    assert 0.1 < moved[998, 1] - moved[:998, 1].max() < 0.3


def test_neighbours_are_found_around_a_torus_and_despite_missing_values():
    rng = np.random.default_rng(1)
    places = rng.uniform(-0.5, 9.5, (300, 2))
    values = np.c_[np.sin(places * np.pi / 5), np.cos(places * np.pi / 5), rng.normal(size=300)]
    values[:, :4][rng.random((300, 4)) < 0.1] = np.nan
    steps = np.abs(places[:, None] - places)
    across = (np.minimum(steps, 10 - steps) ** 2).sum(2)
    among = np.nanmean((values[:, None] - values) ** 2, axis=2)
    found = neighbors_kept(Block(values), map_neighbors(places, np.array([10.0, 10.0])))
    assert found == pytest.approx(shared_neighbors(among, across))


def test_a_store_keeps_the_quality_and_one_without_it_opens(cloud, tmp_path):
    gtm = arm.GTM(grid=(8, 8), max_iter=10).fit(cloud)
    assert gtm.quality_.n_held_out == 120
    gtm.save(tmp_path / "map.zarr")
    assert arm.load(tmp_path / "map.zarr").quality_ == gtm.quality_
    assert gtm.quality_.neighbors_kept > 0.2

    older = gtm.to_dataset()
    del older.attrs["quality"]
    assert arm.GTM.from_dataset(older).quality_ is None
    moved = arm.GTM.from_dataset(gtm.set_params(projection="mode").to_dataset())
    assert moved.quality_.neighbors_kept is None


def test_a_feature_or_brightness_that_owns_the_map_is_named(cloud):
    def remarks(values, **settings):
        return " ".join(arm.SOM(grid=(8, 8), **settings).fit(values).quality_.remarks())

    assert "little but x2" in remarks(cloud * [1, 1, 30, 1], scale="none")
    assert not remarks(cloud * [1, 1, 30, 1])
    magnitudes = 20 + cloud[:, :1] + 0.1 * cloud
    assert "little but brightness" in remarks(magnitudes)
    reddened = pd.DataFrame(np.cumsum(magnitudes, axis=1), columns=list("ugri"))
    assert not remarks(reddened, features="colors(u, g, r, i)")


def test_raw_magnitudes_get_the_remark_and_its_advice_removes_it(data):
    sdss = arm.open(data / "survey/sdss_dr14_star_galaxy_qso.csv")
    (remark,) = arm.SOM(grid=(10, 10), features=list("ugriz")).fit(sdss).quality_.remarks()
    assert 'features="colors(u, g, r, i, z)"' in remark
    better = arm.SOM(grid=(10, 10), features=["colors(u, g, r, i, z)", "r"]).fit(sdss)
    assert not better.quality_.remarks()


def test_a_geo_series_gets_the_remark_and_its_advice_removes_it(data):
    series = arm.open(data / "formats/geo/GSE285754_series_matrix.txt.gz")
    (remark,) = arm.SOM(grid=(10, 10)).fit(series).quality_.remarks()
    assert 'features="log2(X) - mean(log2(X))"' in remark
    better = arm.SOM(grid=(10, 10), features="log2(X) - mean(log2(X))").fit(series)
    assert not better.quality_.remarks()


def test_sizes_are_compared_on_rows_that_the_maps_have_not_seen(cloud):
    rows, som = cloud[:200], arm.SOM(scale="none", sigma_end=0.3, projection="node")
    table = som.compare_sizes(rows, [900, 4]).set_index("nodes")
    assert not hasattr(som, "parameters_")
    assert table.neighbors_kept[900] > table.neighbors_kept[4]
    # With four nodes for each row, the rows of the fit lie on nodes and new ones do not.
    trained = -np.median(som.set_params(n_nodes=900).fit(rows).score_samples(rows))
    nearest_other = np.median(np.sort(cdist(rows, rows))[:, 1])
    assert 3 * trained < -table.median_score[900] == pytest.approx(nearest_other, rel=0.3)


def test_a_wild_row_does_not_swing_the_score(cloud):
    wild = cloud.copy()
    wild[keys_of(0, len(wild), 0).argmin(), 3] = 8  # the first row to be held out
    gtm = arm.GTM(scale="none", max_iter=10)
    before, after = (gtm.compare_sizes(X, [64]).median_score[0] for X in (cloud, wild))
    assert after == pytest.approx(before, abs=0.1)
    fitted = gtm.set_params(n_nodes=64).fit(cloud)
    assert before == pytest.approx(np.median(fitted.score_samples(cloud)), abs=0.4)
