"""The sparse responsibilities of a GTM or PPS, from Python and in a stored projection."""

import anndata
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import softmax

import armillary as arm
from command_line import refusal, type_in
from sheets import sheet

X = sheet(600)[0]


@pytest.fixture(scope="module")
def gtm():
    return arm.GTM(grid=(20, 20), basis=(4, 4), max_iter=8).fit(X)


def test_they_are_the_posterior_of_equal_gaussians(gtm):
    rows = np.vstack([X[:50], np.full(X.shape[1], np.nan)])
    squares = cdist((rows - gtm.scaling_.center) / gtm.scaling_.scale, gtm.scaled_nodes_) ** 2
    expected = np.nan_to_num(softmax(-squares / (2 * gtm.variance_), axis=1))
    found = gtm.responsibilities(rows)
    assert_allclose(found.toarray(), expected, atol=1e-5)
    assert found.nnz < expected.size / 2
    assert_array_equal(gtm.project(rows, responsibilities=True).responsibilities, found.toarray())


def test_project_stores_them_sparsely(gtm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gtm.save("map.zarr")
    arm.ingest({f"x{at}": column for at, column in enumerate(X.T)}, "rows.zarr")
    type_in("project map.zarr rows.zarr --responsibilities -o placed.zarr")
    stored = anndata.io.read_elem(zarr.open_group("placed.zarr/responsibilities", mode="r"))
    assert_allclose(stored.toarray(), gtm.responsibilities(X).toarray(), atol=1e-6)
    placed = arm.open("placed.zarr")
    assert_array_equal(placed["responsibilities"].values.argmax(1), placed["node"])
    assert_allclose(arm.summarize(placed, soft=True)["weight"], stored.toarray().sum(0), atol=1e-3)
    with pytest.warns(UserWarning, match="responsibilities .* is left out"):
        arm.export(placed, "placed.csv")
    assert ".zarr" in refusal("project map.zarr rows.zarr --responsibilities -o more.csv")
