import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster import hierarchy
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import adjusted_rand_score

import armillary as arm
from armillary.estimators.inputs import accept
from armillary.models.nec.linkage import Negentropy, Ward, agglomerate, negentropy
from armillary.models.nec.nec import moments
from armillary.models.nec.node_moments import Groups
from armillary.models.nec.tree import ClusterTree
from armillary.options.models import LINKAGES
from blobs import blobs

MAPS = {
    "SOM": arm.SOM(),
    "torus": arm.SOM(grid=(10, 12), lattice="hexagonal", toroidal=True),
    "GTM": arm.GTM(grid=(16, 16), max_iter=20),
    "PPS": arm.PPS(n_nodes=300, max_iter=20, projection="triangle"),
}
ROWS, TRUTH = blobs()


@pytest.fixture(scope="module")
def som():
    return arm.SOM(grid=(12, 12)).fit(ROWS)


def counts_of(model, rows, **arrays):
    """The numbers of clusters that negentropy and modularity choose on one map."""
    nec = arm.NEC(model).fit(rows, **arrays)
    other = arm.NEC(nec.model_, method="modularity").fit(rows, **arrays)
    return {nec.n_clusters_, other.n_clusters_}


def groups_of(rows, labels):
    each = Groups(np.ones(len(rows)), rows, rows[:, :, None] * rows[:, None])
    return each.pooled(labels)


@pytest.mark.parametrize("kind", MAPS)
@pytest.mark.parametrize("n_features", [6, 40])
def test_blobs_come_out_without_a_count(kind, n_features):
    rows, truth = blobs(n_features=n_features, seed=n_features)
    assert adjusted_rand_score(truth, arm.NEC(MAPS[kind]).fit_predict(rows)) >= 0.95


@pytest.mark.parametrize("kind", MAPS)
@pytest.mark.parametrize("gaps", [0, 0.3])
def test_one_gaussian_is_one_cluster(kind, gaps):
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(3000, 5)) @ (np.eye(5) + 0.3 * rng.normal(size=(5, 5)))
    rows[rng.random(rows.shape) < gaps] = np.nan
    assert counts_of(MAPS[kind], rows) == {1}


@pytest.mark.parametrize("kind", ["SOM", "GTM", "PPS", "reduced"])
@pytest.mark.parametrize("shape", [(15, 40), (40, 30), (100, 500)])
def test_noise_with_few_rows_for_its_features_is_one_cluster(kind, shape):
    rng = np.random.default_rng(shape)
    rows = rng.normal(size=shape) * rng.lognormal(0, 0.5, shape[1])
    model = MAPS.get(kind) or arm.Reduced(arm.PCA(min(shape) - 2), arm.SOM())
    assert counts_of(model, rows) == {1}


@pytest.mark.parametrize("shape", [(60, 1000), (300, 600), (1500, 10)])
def test_noise_whose_size_varies_between_rows_is_one_cluster(shape):
    rng = np.random.default_rng(shape)
    rows = rng.normal(size=shape) * rng.lognormal(0, 0.25, (shape[0], 1))
    assert counts_of(arm.SOM(), rows) == {1}


def test_a_handful_of_noisy_rows_is_one_cluster():
    tables = np.random.default_rng(7).normal(size=(12, 10, 3))
    assert all(counts_of(arm.SOM(grid=(5, 5)), rows) == {1} for rows in tables)


@pytest.mark.parametrize("shape", [(100, 300), (600, 50)])
def test_gaps_and_errors_make_no_clusters_in_wide_noise(shape):
    rng = np.random.default_rng(8)
    rows = rng.normal(size=shape)
    assert counts_of(MAPS["GTM"], rows, errors=np.full(shape, 0.9)) == {1}
    rows[rng.random(shape) < 0.5] = np.nan
    assert counts_of(arm.SOM(), rows) == {1}


@pytest.mark.parametrize("n_rows", [15, 120])
@pytest.mark.parametrize("most_gaps", [0, 0.4])
def test_three_groups_in_a_wide_table_are_three(n_rows, most_gaps):
    rng, truth = np.random.default_rng(9), np.arange(n_rows) % 3
    rows = rng.normal(size=(n_rows, 1000)) + 0.7 * rng.normal(size=(3, 1000))[truth]
    rows[rng.random(rows.shape) < rng.uniform(0, most_gaps, (n_rows, 1))] = np.nan
    assert adjusted_rand_score(truth, arm.NEC(arm.SOM()).fit_predict(rows)) == 1


def test_copies_of_one_wide_row_are_one_cluster():
    rows = np.random.default_rng(10).normal(size=(20, 900))
    model = arm.SOM(grid=(4, 4)).fit(rows)
    assert all(counts_of(model, rows[[0] * n]) == {1} for n in (1, 4, 300))


def test_parallel_cigars_stay_whole_and_a_far_blob_hides_nothing():
    rng = np.random.default_rng(2)
    truth = rng.choice(4, 3000)
    rows = rng.normal(size=(3000, 3)) * [8, 1, 1] + np.outer([0, 7, 14, 150], [0, 1, 0])[truth]
    assert adjusted_rand_score(truth, arm.NEC(arm.SOM(scale="none")).fit_predict(rows)) >= 0.95


def test_tight_blobs_part_before_a_wide_one_breaks():
    rng = np.random.default_rng(4)
    truth = np.repeat(range(4), [1000, 1000, 2000, 1000])
    centres = np.array([[0, 0, 0, 0], [3, 0, 0, 0], [25, 0, 5, 0], [0, 25, 0, 9]])
    rows = centres[truth] + np.array([0.1, 0.3, 3, 2])[truth, None] * rng.normal(size=(5000, 4))
    assert adjusted_rand_score(truth, arm.NEC(arm.SOM()).fit_predict(rows)) >= 0.95


@pytest.mark.parametrize("kind", ["SOM", "PPS"])
def test_two_small_tight_blobs_stay_apart_beside_a_very_wide_one(kind):
    truth = np.repeat(range(3), [3000, 150, 150])
    noise = np.random.default_rng(5).normal(size=(len(truth), 3))
    rows = np.array([[0, 0, 0], [8, 0, 0], [8, 0.6, 0]])[truth]
    rows += np.array([1.5, 0.05, 0.05])[truth, None] * noise
    model = getattr(arm, kind)(scale="none", max_iter=25)
    assert adjusted_rand_score(truth, arm.NEC(model).fit_predict(rows)) > 0.999


def test_touching_blobs_get_the_borders_of_fishers_discriminant():
    rng = np.random.default_rng(6)
    truth = rng.choice(4, 3000)
    rows = 2.8 * np.eye(6)[truth] + rng.normal(size=(3000, 6))
    nec = arm.NEC(arm.SOM(scale="none")).fit(rows)
    ideal = adjusted_rand_score(truth, rows[:, :4].argmax(1))
    assert nec.n_clusters_ == 4
    assert adjusted_rand_score(truth, nec.labels_) > ideal - 0.05
    assert hierarchy.is_valid_linkage(nec.tree_.linkage)
    assert hierarchy.is_monotonic(nec.tree_.linkage)


@pytest.mark.parametrize("seed", range(3))
def test_a_threshold_can_give_the_default_cut_of_a_continuum(seed):
    rows = np.random.default_rng(seed).lognormal(0, 0.6, (1500, 4))
    tree = arm.NEC(arm.SOM(grid=(12, 12))).fit(rows).tree_
    assert tree.count(threshold=tree.thresholds[tree.n_clusters - 1]) == tree.n_clusters > 1


def test_errors_and_limits_make_no_clusters():
    rng = np.random.default_rng(3)
    errors = np.where(rng.random(ROWS.shape) < 0.1, 30, 0.1)
    noisy = ROWS + errors * rng.normal(size=ROWS.shape)
    limits = (noisy > 9).astype(np.int8)
    nec = arm.NEC(MAPS["GTM"])
    found = nec.fit_predict(np.minimum(noisy, 9), errors=errors, limits=limits)
    assert adjusted_rand_score(TRUTH, found) > 0.9


def test_moments_are_those_of_each_nodes_rows_however_they_are_chunked(som):
    rows, nodes = (ROWS - som.scaling_.center) / som.scaling_.scale, som.predict(ROWS)
    busiest = np.bincount(nodes).argmax()
    for given_rows in ROWS, da.from_array(ROWS, chunks=((700, 0, 1300), 6)):
        found = moments(som, accept(given_rows))
        assert_allclose(found.weight, np.bincount(nodes, minlength=144))
        assert_allclose(found.whole.scatter, len(rows) * np.cov(rows.T, bias=True), atol=1e-2)
        assert_allclose(found[busiest].means, rows[nodes == busiest].mean(0), atol=1e-6)


def test_rows_of_no_weight_do_not_count_and_the_unit_of_weights_does_not_matter(som):
    kept = TRUTH < 2
    trees = [arm.NEC(som).fit(ROWS, sample_weight=unit * kept).tree_ for unit in (1e-6, 1e6)]
    trees.append(arm.NEC(som).fit(ROWS[kept]).tree_)
    assert [tree.n_clusters for tree in trees] == [2, 2, 2]
    assert_allclose(trees[0].thresholds, trees[2].thresholds, rtol=1e-5)
    with pytest.raises(ValueError, match=r"weigh"):
        arm.NEC(som).fit(ROWS, sample_weight=np.zeros(len(ROWS)))


def test_the_fits_own_weights_and_condition_hold():
    frame = pd.DataFrame(ROWS, columns=[*"abcdef"]).assign(w=1.0 * (TRUTH != 0), truth=TRUTH)
    model = arm.SOM(grid=(9, 9), features=[*"abcdef"], weights="w", where="truth != 1")
    assert arm.NEC(model).fit(frame).n_clusters_ == 3


def test_negentropy_is_hyvarinens_formula_on_draws():
    shares, means, variances = np.array([[0.7, 0.3], [0, 4], [1, 0.25]])
    rng = np.random.default_rng(0)
    part = rng.choice(2, 10**6, p=shares)
    draws = rng.normal(means[part], np.sqrt(variances[part]))
    z = (draws - draws.mean()) / draws.std()
    bump = np.exp(-(z**2) / 2)
    literal = 7.4129 * np.mean(z * bump) ** 2 + 33.669 * (bump.mean() - 0.5**0.5) ** 2
    assert negentropy(shares, means, variances) == pytest.approx(literal, rel=0.02)
    assert negentropy(shares, np.zeros(2), np.ones(2)) == pytest.approx(0, abs=1e-12)


def test_an_absorbed_seed_leaves_the_moments_of_the_pooled_rows():
    cost = Negentropy(groups_of(ROWS, TRUTH))
    cost.absorb(1, 3)
    both = ROWS[np.isin(TRUTH, (1, 3))]
    assert_allclose(cost.means[1], both.mean(0))
    assert_allclose(cost.scatter[1], len(both) * np.cov(both.T, bias=True))


@given(st.integers(0, 1000), st.integers(2, 25))
def test_merging_and_cutting_agree_with_scipy(seed, n_points):
    points = np.random.default_rng(seed).normal(size=(n_points, 3))
    pairs = np.column_stack(np.triu_indices(n_points, 1))
    merges = agglomerate(Ward(groups_of(points, np.arange(n_points))), pairs)
    tree, theirs = ClusterTree.of(merges, np.ones(n_points), "ward", False), hierarchy.ward(points)
    assert hierarchy.is_valid_linkage(tree.linkage)
    assert_allclose(np.sqrt(2 * tree.linkage[:, 2]), theirs[:, 2])
    for count, threshold in enumerate(tree.thresholds, 1):
        labels, expected = tree.cut(count), hierarchy.fcluster(theirs, count, "maxclust")
        assert len({*zip(labels, expected, strict=True)}) == len({*labels}) == count
        assert_array_equal(tree.cut(threshold=threshold), labels)
        assert {*labels[labels != tree.cut(max(count - 1, 1))]} <= {count - 1}


@pytest.mark.parametrize("method", ["modularity", *LINKAGES])
def test_every_method_labels_every_node_and_finds_the_blobs(som, method):
    nec = arm.NEC(som, method=method).fit(ROWS)
    assert (som.hits_ == 0).any()
    assert nec.tree_.shares(nec.tree_.most_clusters).all()
    assert {*nec.node_labels_} == {*range(nec.n_clusters_)}
    assert adjusted_rand_score(TRUTH, nec.predict(ROWS)) > 0.9


@pytest.mark.parametrize("seed", [1, 2, 6])
def test_wards_default_cut_leaves_the_widest_blob_whole(seed):
    rows, truth = blobs(seed=seed)
    labels = arm.NEC(arm.SOM(grid=(20, 20)), method="ward").fit_predict(rows)
    assert adjusted_rand_score(truth, labels) > 0.9


@pytest.mark.parametrize("method", ["negentropy", "average"])
def test_connected_clusters_are_one_piece_of_the_map(method):
    rows = np.random.default_rng(0).normal(size=(300, 4))
    model = arm.SOM(grid=(15, 15)).fit(rows)

    def pieces(connected):
        labels = arm.NEC(model, 8, method=method, connected=connected).fit(rows).node_labels_
        edges = model.geometry_.edges
        inner = edges[labels[edges[:, 0]] == labels[edges[:, 1]]]
        return connected_components(coo_array((np.ones(len(inner)), inner.T), (225, 225)))[0]

    assert pieces(True) == 8 < pieces(False)


def test_a_fitted_map_is_used_as_it_is_and_an_unfitted_one_is_cloned(som):
    assert arm.NEC(som).fit(ROWS[:500]).model_.parameters_ is som.parameters_
    unfitted = arm.SOM(grid=(5, 5))
    assert arm.NEC(unfitted).fit(ROWS).node_labels_.shape == (25,)
    assert not hasattr(unfitted, "parameters_")


@pytest.mark.parametrize("reduced", [False, True])
def test_a_saved_tree_is_cut_without_data(som, tmp_path, reduced):
    model = arm.Reduced(arm.PCA(n_components=4), arm.SOM(grid=(9, 9))) if reduced else som
    nec = arm.NEC(model).fit(ROWS)
    nec.save(tmp_path / "nec.zarr")
    loaded, rows = arm.load(tmp_path / "nec.zarr"), np.vstack([ROWS, np.full(6, np.nan)])
    assert nec.n_clusters_ == 5
    assert_array_equal(loaded.project(rows)["cluster"], [*nec.predict(ROWS), -1])
    assert_array_equal(loaded.cut(3).node_labels_, arm.NEC(nec.model_, 3).fit(ROWS).node_labels_)


def test_workers_grow_the_same_tree(som, client):
    lazy = da.from_array(ROWS, chunks=(500, 6))
    nec = arm.NEC(som).fit(lazy)
    assert_array_equal(nec.predict(lazy).compute(), arm.NEC(som).fit_predict(ROWS))


@pytest.mark.parametrize("n_rows", [1, 2, 3])
def test_a_handful_of_rows(som, n_rows):
    for rows in ROWS[:n_rows], ROWS[[0] * n_rows]:
        assert counts_of(som, rows) <= {*range(1, len(np.unique(rows, axis=0)) + 1)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_clusters": 3, "threshold": 0.1}, "not both"),
        ({"n_clusters": 0}, "at least 1"),
        ({"n_clusters": 144}, "nodes hold rows"),
        ({"threshold": float("nan")}, "finite"),
        ({"method": "median", "connected": True}, "Choose from"),
        ({"resolution": 1}, "needs"),
        ({"method": "modularity", "resolution": 0}, "above 0"),
        ({"model": arm.PCA()}, "none of these"),
    ],
)
def test_bad_settings(som, settings, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.NEC(**{"model": som} | settings).fit(ROWS)
