"""Wide and sparse rows, raw counts, and maps of their components."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn import decomposition
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import armillary as arm
from armillary import views
from armillary.models.linear import spectrum
from command_line import refusal, type_in

PREPARATION = {"library_size": 1e3, "transforms": "log1p", "min_genes": 30, "min_cells": 8}


def cells(n_cells, n_genes, n_types=4):
    rng = np.random.default_rng(0)
    rates = rng.lognormal(-2.5, 1.5, n_genes) * rng.lognormal(0, 0.8, (n_types, n_genes))
    types = rng.integers(n_types, size=n_cells)
    return rng.poisson(rates[types] * rng.lognormal(0, 0.7, (n_cells, 1))), types


COUNTS, TYPES = cells(500, 300)
SPARSE = csr_array(COUNTS)
CONTAINERS = {
    "dense": COUNTS,
    "sparse": SPARSE,
    "lazy": da.from_array(COUNTS, (120, 300)).map_blocks(csr_array, meta=SPARSE[:0]),
}


@pytest.fixture(params=["exact", "by passes"])
def route(request, monkeypatch):
    if request.param == "by passes":
        monkeypatch.setattr(spectrum, "MAX_EXACT_FEATURES", 10)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("container", CONTAINERS)
def test_counts_are_filtered_normalised_and_logged(container):
    good = (COUNTS > 0).sum(1) >= 30
    kept = (COUNTS[good] > 0).sum(0) >= 8
    assert not (good.all() or kept.all())
    logs = np.log1p(1e3 * COUNTS / COUNTS.sum(1, keepdims=True))[:, kept]
    theirs = decomposition.PCA(3, svd_solver="full").fit(logs[good])

    ours = arm.PCA(n_components=3, tol=0, **PREPARATION).fit(CONTAINERS[container])
    assert_array_equal(ours.kept_, kept)
    assert_allclose(ours.explained_variance_, theirs.explained_variance_, rtol=1e-5)
    assert_allclose(ours.explained_variance_ratio_, theirs.explained_variance_ratio_, rtol=1e-5)
    placed = ours.project(CONTAINERS[container])
    assert_allclose(placed["coordinates"], theirs.transform(logs), atol=2e-3)
    assert_array_equal(placed["selected"], good)
    assert_array_equal(placed["n_observed"], kept.sum())
    assert ours.score(CONTAINERS[container]) == pytest.approx(theirs.score(logs), abs=0.1)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("scale", ["none", "standard"])
def test_sparse_rows_give_what_dense_ones_do(scale):
    weights = np.random.default_rng(0).integers(0, 3, len(COUNTS))
    model = arm.PPCA(scale=scale, transforms="log1p", tol=0)
    dense = model.fit(COUNTS.repeat(weights, axis=0)).project(COUNTS)
    sparse = model.fit(SPARSE, sample_weight=weights).project(SPARSE)
    for name in ("coordinates", "residual", "log_density"):
        assert_allclose(sparse[name], dense[name], rtol=1e-4, atol=1e-3)


def test_twenty_thousand_genes_are_never_made_dense(monkeypatch):
    rng = np.random.default_rng(0)
    places = np.arange(300).repeat(100), rng.integers(20_000, size=30_000)
    rows = csr_array((rng.integers(1, 9, 30_000), places), (300, 20_000))
    with monkeypatch.context() as patch:
        patch.setattr(csr_array, "toarray", lambda *_: pytest.fail("made dense"))
        model = arm.PCA(n_components=50).fit(rows)
        found = model.transform(da.from_array(rows, (100, -1), asarray=False)).compute()
    singular = np.linalg.svd(rows.toarray() - rows.mean(0), compute_uv=False)[:50]
    assert_allclose(np.linalg.norm(found, axis=0), singular, rtol=1e-4)


def test_a_sparse_matrix_with_gaps_is_fitted_by_em():
    rows = COUNTS[:, :20].astype(float)
    rows[::7, 3] = np.nan
    assert_allclose(arm.PCA().fit(csr_array(rows)).loadings_, arm.PCA().fit(rows).loadings_)


def test_normalising_frees_the_first_component_from_depth(data, caplog):
    sample = arm.open(data / "formats/10x_mtx")
    depth = np.asarray(sample["X"].sum("column"))

    def agreement(model):
        return abs(np.corrcoef(np.asarray(model.fit_transform(sample))[:, 0], depth)[0, 1])

    assert agreement(arm.PCA()) > 0.8
    assert "looks like raw counts" in caplog.text
    assert agreement(normalised := arm.PCA(normalize=True, transforms="log1p")) < 0.5
    assert normalised.library_size_ == pytest.approx(41_549 / 1107)


@pytest.mark.parametrize(
    ("settings", "rows", "message"),
    [
        ({"library_size": 1}, -COUNTS, "cannot be negative"),
        ({"normalize": True}, np.where(COUNTS == 3, np.nan, COUNTS), "with missing"),
        ({"library_size": 1, "transforms": "asinh"}, SPARSE, "other than log1p"),
        ({"min_cells": 2, "scale": "robust"}, SPARSE, 'scale="robust"'),
        ({"min_genes": 999, "normalize": True}, SPARSE, "leave 0 of the 500 rows"),
        ({"min_cells": 999}, SPARSE, "0 features"),
    ],
)
def test_what_counts_cannot_be_is_refused(settings, rows, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.PCA(**settings).fit(rows)


def test_a_code_among_the_weights_of_counts_is_refused():
    weights = np.where(np.arange(len(COUNTS)) % 10, np.linspace(0.5, 2, len(COUNTS)), 9999)
    frame = pd.DataFrame(COUNTS[:, :50]).add_prefix("gene").assign(w=weights)
    model = arm.PCA(features="gene*", weights="w", normalize=True)
    with pytest.raises(arm.ArmillaryError, match="9999"):
        model.fit(frame)
    declared = model.set_params(missing={"w": 9999}).fit(frame).components_
    assert_allclose(declared, model.fit(frame[weights < 9999]).components_, atol=1e-5)


def test_a_map_of_components_is_the_two_fits_in_turn(client):
    weights = np.random.default_rng(0).uniform(0, 2, len(COUNTS))
    reduction, som = arm.PCA(n_components=3, **PREPARATION), arm.SOM(grid=(3, 4), max_iter=3)
    model = arm.Reduced(reduction, som).fit(CONTAINERS["lazy"], sample_weight=weights)
    placed = reduction.fit(SPARSE, sample_weight=weights).project(SPARSE).compute()
    som.set_params(scale="none")
    som.fit(placed["coordinates"].values, sample_weight=weights * placed["selected"].values)
    assert_allclose(model.map_.nodes_, som.nodes_, atol=1e-3)
    assert_array_equal(model.predict(SPARSE), som.predict(placed["coordinates"].values))
    assert model.inverse_transform(model.map_.latent_).shape == (12, 300)
    with pytest.raises(arm.ArmillaryError, match="Give where to the PCA"):
        arm.Reduced(reduction, arm.SOM(where="x0 > 0")).fit(SPARSE)


def test_one_command_maps_counts_and_its_model_places_other_cells(tmp_path, monkeypatch):
    from anndata import AnnData

    monkeypatch.chdir(tmp_path)
    genes, rows = (pd.DataFrame(index=[f"n{i}" for i in range(n)]) for n in (300, 500))
    rows["type"] = TYPES
    AnnData(SPARSE, rows, genes).write_h5ad("cells.h5ad")
    AnnData(SPARSE[:, ::-1], rows, genes[::-1]).write_h5ad("reversed.h5ad")
    fit = "fit gtm cells.h5ad -o map.zarr --nodes 64 --normalize --transform log1p"
    assert "prepares counts for --reduce" in refusal(fit)
    assert "5 components and 64 nodes" in type_in(f"{fit} --reduce 5 --min-cells 3").out
    type_in("project map.zarr reversed.h5ad -o placed.zarr --projection mode")

    placed, model = arm.open("placed.zarr"), arm.load("placed.zarr")
    assert_allclose(placed["PC2"], model.reduction_.transform("cells.h5ad")[:, 1], atol=1e-4)
    assert cross_val_score(KNeighborsClassifier(), placed["coordinates"].values, TYPES).mean() > 0.9
    atlas = views.Atlas("placed.zarr")
    assert atlas.vectors.names == ["PC1", "PC2", "PC3", "PC4", "PC5"]
    assert len(views.loadings(atlas, 2)) > 1
