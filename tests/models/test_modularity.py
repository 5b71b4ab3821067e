from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster import hierarchy
from scipy.sparse import csr_array
from sklearn.metrics import adjusted_rand_score

import armillary as arm
from armillary.models.nec.linkage import Separation
from armillary.models.nec.modularity import louvain
from armillary.models.nec.node_moments import Groups
from armillary.models.nec.tree import tree_of
from blobs import blobs
from command_line import type_in


def clustered(rows, model=None, **settings):
    return arm.cluster((model or arm.SOM(scale="none")).fit(rows).project(rows), **settings)


def test_populations_of_two_rows_in_a_thousand_are_kept_and_strays_are_not():
    truth = np.repeat(range(6), [9000, 4000, 1500, 200, 30, 30])
    rows = 7 * np.eye(8)[truth] + np.random.default_rng(0).normal(size=(len(truth), 8))
    rows[:3, -1] += 12
    counts = pd.crosstab(truth, clustered(rows)["cluster"].values).to_numpy()
    assert counts.shape == (6, 6)
    assert (2 * counts / (counts.sum(0) + counts.sum(1)[:, None])).max(1).min() > 0.9


def test_a_heavy_tail_is_no_cluster():
    rows = np.random.default_rng(1).standard_t(4, (3000, 5))
    assert clustered(rows)["cluster"].max() == 0


@pytest.mark.parametrize(("n_rows", "n_groups"), [(24, 3), (36, 6), (36, 9)])
def test_a_few_dozen_samples_of_many_genes_cluster_as_well_as_by_ward(n_rows, n_groups):
    rng, truth = np.random.default_rng(n_groups), np.arange(n_rows) % n_groups
    rows = rng.normal(size=(n_rows, 2000)) + 0.45 * rng.normal(size=(n_groups, 2000))[truth]
    wards = hierarchy.fcluster(hierarchy.ward(rows), n_groups, "maxclust")
    found = clustered(rows, arm.SOM())["cluster"]
    assert adjusted_rand_score(truth, found) >= adjusted_rand_score(truth, wards) > 0.9


def test_a_resolution_is_stored_and_a_higher_one_gives_more_clusters(tmp_path):
    rows, truth = blobs()
    default = clustered(rows, arm.SOM(grid=(14, 14)))
    assert adjusted_rand_score(truth, default["cluster"]) > 0.95
    coarse, fine = (arm.cluster(default, resolution=value) for value in (1, 4))
    assert default["cluster"].max() < coarse["cluster"].max() < fine["cluster"].max()
    arm.write_projection(fine, tmp_path / "fine.zarr")
    tree = tree_of(arm.open(tmp_path / "fine.zarr"))
    assert (tree.method, tree.resolution) == ("modularity", 4)
    assert hierarchy.is_monotonic(tree.linkage)
    assert_array_equal(tree.cut()[fine["node"]], fine["cluster"])


@pytest.mark.parametrize("resolution", [0.3, 1, 2])
def test_louvain_reaches_the_best_modularity_of_a_small_graph(resolution):
    sides = np.arange(8) // 3
    links = np.random.default_rng(2).random((8, 8)) * np.where(sides == sides[:, None], 1, 0.2)
    links = (links + links.T) / (2 * links.sum())
    gains = links - resolution * np.outer(links.sum(0), links.sum(0))
    every = np.array(list(product(*map(range, range(1, 9)))))
    best = ((every[:, None] == every[..., None]) * gains).sum((1, 2)).max()
    labels = louvain(csr_array(links), resolution, np.random.default_rng(0))
    assert gains[labels == labels[:, None]].sum() == pytest.approx(best)


@pytest.mark.parametrize(
    ("draw", "border", "expected"),
    [
        ("uniform", 0.5, 12**0.5),
        ("uniform", 0.2, 12**0.5),
        ("normal", 0, 2 / (np.pi / 2 - 1) ** 0.5),
    ],
)
def test_the_separation_of_two_parts_of_one_density(draw, border, expected):
    rows = getattr(np.random.default_rng(3), draw)(size=(40_000, 2))
    skewed = rows @ np.array([[1, 0.5], [0, 3]])
    each = Groups(np.ones(len(rows)), skewed, skewed[:, :, None] * skewed[:, None])
    table = Separation(each.pooled((rows[:, 0] > border).astype(int))).table()
    assert_allclose(table[[0, 1], [1, 0]], expected, rtol=0.02)


def test_real_groups_are_stable_and_slices_of_a_blob_are_not(tmp_path):
    truth = np.repeat(range(3), [120, 30, 30])
    rows = 12 * np.eye(10)[truth] + np.random.default_rng(4).normal(size=(180, 10))
    frame = pd.DataFrame(rows).add_prefix("x").assign(use=np.arange(180) % 9 > 0)
    som = arm.SOM(grid=(8, 8), features="x*", where="use", scale="none")
    whole = clustered(frame, som)
    assert_allclose(arm.stability(whole, 2), [1, 1, 1])
    sliced = arm.cluster(whole, n_clusters=6)
    found, small = arm.stability(sliced, 4), sliced["cluster"].values[[130, 170]]
    assert found[small].min() > 0.9
    assert found.drop(small).max() < 0.65
    arm.write_projection(whole, tmp_path / "whole.zarr")
    assert "stability" in type_in(f"cluster {tmp_path}/whole.zarr --stability").out
