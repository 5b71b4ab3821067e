"""A map's account of itself, against plain formulas."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import armillary as arm
from armillary.models.quality import map_neighbors, neighbors_kept
from armillary.parallel.block import Block
from armillary.stats.sampling import keys_of


@pytest.fixture(scope="module")
def cloud():
    return np.random.default_rng(0).normal(size=(600, 4)) * [3, 2, 1.5, 0.1]


def shared_neighbors(among, across, k=15):
    nearest = [(d + np.diag(np.full(len(d), np.inf))).argsort()[:, :k] for d in (among, across)]
    return np.mean([len({*a} & {*b}) / k for a, b in zip(*nearest, strict=True)])


def test_the_measures_equal_their_definitions(cloud):
    som = arm.SOM(grid=(20, 24), scale="none", sigma_end=0.6, projection="triangle").fit(cloud)
    found, places = som.quality_, som.transform(cloud)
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
