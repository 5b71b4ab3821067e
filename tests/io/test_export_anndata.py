import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from scipy.sparse import csr_matrix

import armillary as arm
from armillary.io.projections import attach


def cells():
    obs = pd.DataFrame({"kind": pd.Categorical(list("abab"))}, list("wxyz"))
    var = pd.DataFrame(index=["CD3", "CD4", "CD8"])
    return anndata.AnnData(csr_matrix(np.eye(4, 3)), obs, var, obsm={"X_pca": np.ones((4, 2))})


def placed(source, **reading):
    catalogue = arm.open(source, **reading)
    node = np.arange(catalogue.sizes["row"], dtype="i4")
    coordinates = (("row", "axis"), np.c_[node, -node].astype("f4"))
    return attach(
        xr.Dataset({"coordinates": coordinates, "node": ("row", node)}), catalogue, xr.Dataset()
    )


def test_results_go_to_obs_and_obsm():
    adata = cells()
    assert arm.export(placed(adata), adata) == 4
    assert list(adata.obs) == ["kind", "map_node"]
    assert adata.obs["map_node"].tolist() == [0, 1, 2, 3]
    assert_array_equal(adata.obsm["X_map"], [[0, 0], [1, -1], [2, -2], [3, -3]])


def test_cells_are_matched_by_name():
    adata = cells()
    assert arm.export(placed(adata[["z", "x"]]), adata) == 2
    assert adata.obs["map_node"].tolist() == [pd.NA, 1, pd.NA, 0]
    assert_array_equal(adata.obsm["X_map"][:, 1], [np.nan, -1, np.nan, 0])
    fewer = cells()[["y"]].copy()
    arm.export(placed(cells()), fewer)
    assert fewer.obs["map_node"].tolist() == [2]


def test_a_map_of_genes_goes_to_var():
    adata = cells()
    arm.export(placed(adata, transpose=True), adata, prefix="som")
    assert adata.var["som_node"].tolist() == [0, 1, 2]
    assert adata.varm["X_som"].shape == (3, 2)


def test_other_cells_and_taken_keys_are_refused():
    adata, others = cells(), cells()
    others.obs_names = list("wxyq")
    with pytest.raises(arm.ArmillaryError, match="lacks z"):
        arm.export(placed(adata), others)
    with pytest.raises(arm.ArmillaryError, match="already has X_pca"):
        arm.export(placed(adata), adata, prefix="pca")
    assert list(adata.obs) == list(others.obs) == ["kind"]
    arm.export(placed(adata), adata, prefix="pca", overwrite=True)
    assert adata.obsm["X_pca"][3, 0] == 3


def test_a_file_gains_results_and_loses_nothing(tmp_path):
    original = tmp_path / "cells.h5ad"
    cells().write_h5ad(original)
    with pytest.raises(arm.ArmillaryError, match="would destroy the input"):
        arm.export(placed(original), original, into=original, overwrite=True)
    arm.export(placed(original), tmp_path / "mapped.h5ad", into=original, where="node > 0")
    mapped = anndata.read_h5ad(tmp_path / "mapped.h5ad")
    assert mapped.obs.to_dict("list") == {"kind": list("abab"), "map_node": [None, 1, 2, 3]}
    assert sorted(mapped.obsm) == ["X_map", "X_pca"]
    assert_array_equal(mapped.X.toarray(), np.eye(4, 3))


def test_a_file_in_an_old_layout(data, tmp_path):
    original = data / "formats/h5ad/pbmc68k_reduced.h5ad"
    arm.export(placed(original), tmp_path / "mapped.h5ad", into=original)
    mapped = anndata.read_h5ad(tmp_path / "mapped.h5ad")
    assert mapped.obs["map_node"].tolist() == list(range(700))
    assert (mapped.obs["bulk_labels"] == "Dendritic").sum() == 240
    assert mapped.raw.shape == (700, 765)
