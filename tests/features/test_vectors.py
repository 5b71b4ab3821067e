"""Vectors in expressions, against plain NumPy."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

import armillary as arm
from armillary.errors import ArmillaryError
from armillary.features.definition import Features
from armillary.features.reader import ColumnReader
from command_line import type_in
from surveying import catalogue, check_sentinels, evaluate, extracted, reread, select, surveyed

RNG = np.random.default_rng(0)
V, ERRORS = RNG.uniform(1, 5, (40, 7)), RNG.uniform(0.5, 2, (40, 7))
A = RNG.uniform(1, 5, 40)
TABLE = catalogue(V=V, a=A, CD3=V[:, 0], CD4=V[:, 1], CD45=V[:, 2], b=V[:, 3], axb=V[:, 4])


def along(function):
    return lambda values: function(values, axis=1, keepdims=True)


total, mean, median, std = map(along, (np.nansum, np.nanmean, np.nanmedian, np.nanstd))
lowest, highest = map(along, (np.nanmin, np.nanmax))
FORMULAS = {
    "V - mean(V)": lambda v, a: v - mean(v),
    "log2(V) - mean(log2(V))": lambda v, a: np.log2(v) - mean(np.log2(v)),
    "V / median(V)": lambda v, a: v / median(v),
    "(V - mean(V)) / std(V)": lambda v, a: (v - mean(v)) / std(v),
    "V[2:5] / sum(V[:3]) * a": lambda v, a: v[:, 2:5] / total(v[:, :3]) * a,
    "V[1:] - V[:-1]": lambda v, a: np.diff(v),
    "V - V[2]": lambda v, a: v - v[:, 2:3],
    "max(V) - min(V) + sum(V * a)": lambda v, a: highest(v) - lowest(v) + total(v * a),
    "max(V, a, 2) + min(a, 3)": lambda v, a: np.maximum(np.maximum(v, a), 2) + np.minimum(a, 3),
    "where(V > a, V, 2 * a)": lambda v, a: np.where(v > a, v, 2 * a) + 0 * v,
    "sum(V > 3) + a": lambda v, a: total(v > 3) + a,
}


@pytest.mark.parametrize("text", FORMULAS)
def test_values_are_numpy_s_and_missing_elements_are_skipped(text):
    holed = V.copy()
    holed[::3, 4] = np.nan
    table, expected = catalogue(V=holed, a=A), FORMULAS[text](holed, A[:, None])
    fitted = surveyed(table, features=text)
    found = reread(table, fitted).values
    varies = np.nanstd(expected, axis=0) > 0
    assert_allclose(found, expected[:, varies], atol=1e-12)
    # Each feature's name is an expression for it, and its definition can be stored.
    assert ColumnReader(table).expand(text)[-1] == fitted.features.names[-1]
    assert_allclose(evaluate(table, fitted.features.names[-1]), expected[:, -1], atol=1e-12)
    assert Features.from_dict(fitted.features.to_dict()) == fitted.features


@pytest.mark.parametrize("text", FORMULAS)
def test_errors_follow_numerical_derivatives(text):
    both, sigmas, step = np.column_stack([V, A]), 1e-5 * np.column_stack([ERRORS, A]), 1e-7

    def at(values):
        return FORMULAS[text](values[:, :7], values[:, 7:])

    shifts = [
        (at(both + step * one) - at(both)) / step * (sigmas @ one)[:, None] for one in np.eye(8)
    ]
    expected = np.sqrt(np.sum(np.square(shifts), axis=0))[:, at(both).std(axis=0) > 0]
    table = catalogue(V=V, a=A, E=sigmas[:, :7], e=sigmas[:, 7])
    found = extracted(table, features=text, errors=["V=E", "a=e"])
    assert_allclose(found.errors, expected, rtol=1e-3, atol=1e-10)


def test_the_median_of_a_flat_spectrum_is_far_surer_than_a_pixel():
    flux = 10 + np.random.default_rng(1).normal(size=(2000, 101))
    found = extracted(catalogue(F=flux), features="median(F)", errors=1e-9 + 1, missing="none")
    assert 0.8 < found.errors.mean() / np.median(flux, axis=1).std() < 1.1


@pytest.mark.parametrize(
    ("text", "sides"),
    [
        ("mean(M)", [0, 1, 1, -1, None]),
        ("median(M)", [0, 0, 1, 0, 0]),
        ("min(M)", [0, 0, 1, -1, -1]),
        ("max(M)", [0, 1, 1, 0, 1]),
        ("max(M[0], M[2])", [0, 1, 1, 0, 1]),
        ("std(M)", [0, None, None, None, None]),
        ("where(M[1] > 0, -M[0], 0)", [0, 0, -1, 1, 1]),
    ],
)
def test_a_limit_counts_where_it_could_change_the_result(text, sides):
    flags = [[0, 0, 0], [0, 0, 1], [1, 0, 0], [-1, 0, 0], [-1, 0, 1], [0, 0, 0]]
    table = catalogue(M=[1.0, 2, 4] * np.arange(1, 7)[:, None], L=flags)
    found = extracted(table, features=text, limit_flags="M=L", limit="M<>")
    assert np.where(np.isnan(found.values), None, found.limits)[:5, 0].tolist() == sides


def test_a_star_multiplies_wherever_it_did():
    assert_allclose(evaluate(TABLE, "a*b + 1"), A * V[:, 3] + 1)
    assert_allclose(evaluate(TABLE, "CD4* - 1"), -V[:, 1])
    assert_allclose(evaluate(TABLE, "2*a *b/sum(CD*)*3"), 6 * A * V[:, 3] / V[:, :3].sum(1))
    assert_allclose(extracted(TABLE, features="`CD4*` - 1").values, V[:, 1:3] - 1)
    fitted = surveyed(TABLE, features="asinh(CD* / 5)")
    assert fitted.features.names == ["asinh(CD3 / 5)", "asinh(CD4 / 5)", "asinh(CD45 / 5)"]
    assert_allclose(reread(TABLE, fitted).values, np.arcsinh(V[:, :3] / 5))


def test_slices_exclusions_and_arrays():
    assert surveyed(TABLE, features="V[2:-1]", exclude="V[3:5]").features.names == ["V[2]", "V[5]"]
    found = extracted(TABLE, features="V - mean(V)", exclude="V[0]")
    assert_allclose(found.values, V[:, 1:] - mean(V[:, 1:]))
    assert_allclose(
        extracted(V, features="X / sum(X)", transforms="log2").values, np.log2(V / total(V))
    )


def test_globs_pair_by_their_wildcards_and_skip_error_columns():
    table = catalogue(f_g=V[:, 0], f_r=V[:, 1], w_r=V[:, 2], w_g=V[:, 3], f_g_err=V[:, 4] / 99)
    found = extracted(table, features="f_* / w_*", errors="f_g=f_g_err")
    assert_allclose(found.values, V[:, :2] / V[:, [3, 2]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("V + 1", r"V in .* has 7 elements.*mean\(V\)"),
        ("sum(V + CD*)", r"V has 7, CD\* has 3"),
        ("mean(a)", "needs a matrix, a vector column or a glob"),
        ("sum(MT-*)", r"no column MT-\*"),
        ("sum(V[5:2])", "No element of V"),
        ("V[1:2:3]", "a slice such as"),
        ("where(a, 'x', 1)", "cannot take"),
    ],
)
def test_mistakes_are_explained(text, message):
    with pytest.raises(ArmillaryError, match=message):
        evaluate(TABLE, text)


def test_a_sentinel_in_a_vector_is_found():
    table = catalogue(V=np.where(V > 4.9, -99, V))
    with pytest.raises(ArmillaryError, match=r"V\[\d\] .* holds -99"):
        check_sentinels(table, "mean(V)")
    expected = np.nanmean(np.where(V > 4.9, np.nan, V), axis=1)
    assert_allclose(evaluate(table, "mean(V)", missing=-99), expected)


def test_a_saved_model_reads_other_columns_and_stores_its_vector_once(tmp_path):
    arm.PCA(2, features="CD* - mean(CD*)").fit(TABLE).save(tmp_path / "pca.zarr")
    model = arm.load(tmp_path / "pca.zarr")
    assert len(model.features_.trees) == 1
    other = catalogue(**{f"m{n}": TABLE[f"CD{n}"].values / 2 for n in (45, 3, 4)})
    projected = model.project(other, columns="CD*=2 * m*")
    assert_allclose(projected["coordinates"], model.transform(TABLE), atol=1e-5)


@pytest.fixture
def cells():
    counts = np.random.default_rng(2).poisson(np.linspace(0.1, 1, 120), (90, 120))
    genes = pd.DataFrame(index=[f"MT-{n}" if n % 20 == 19 else f"G{n}" for n in range(120)])
    return anndata.AnnData(scipy.sparse.csr_array(counts.astype("f4")), var=genes), counts


def only_if_square(matrix):
    """Stands in for `toarray`, which only a covariance matrix may need."""
    assert matrix.shape[0] == matrix.shape[1]
    return scipy.sparse.coo_array(matrix).toarray()


def test_sparse_counts_stay_sparse(cells, monkeypatch):
    adata, counts = cells
    table, where = arm.open(adata), "sum(MT-*) / sum(X) < 0.1 and sum(X > 0) > 45"
    passes = (counts[:, 19::20].sum(1) / counts.sum(1) < 0.1) & ((counts > 0).sum(1) > 45)
    assert 10 < passes.sum() < 80
    for kind in (scipy.sparse.csr_array, scipy.sparse.csc_array):
        monkeypatch.setattr(kind, "toarray", only_if_square)
    assert_array_equal(select(table, where), passes)
    assert_allclose(evaluate(table, "mean(X['MT-*'])"), counts[:, 19::20].mean(1))
    model = arm.PCA(2, features="log2(1 + 50 * X / sum(X))", where=where).fit(table)
    assert_allclose(model.mean_, np.log2(1 + 50 * counts / total(counts))[passes].mean(0))
    monkeypatch.undo()
    assert_allclose(extracted(table, features="X - mean(X)").values, counts - mean(counts))
    assert_array_equal(model.project(table)["selected"], passes)


def test_ingest_filters_cells_by_their_mitochondrial_share(cells, tmp_path):
    adata, counts = cells
    adata.write_h5ad(tmp_path / "cells.h5ad")
    command = f"ingest {tmp_path}/cells.h5ad -o {tmp_path}/a.zarr --where 'sum(MT-*)/sum(X) < 0.1'"
    type_in(command)
    passes = counts[:, 19::20].sum(1) / counts.sum(1) < 0.1
    assert_array_equal(arm.open(tmp_path / "a.zarr")["X"], counts[passes])
    with pytest.raises(ArmillaryError, match="needs MT-"):
        arm.ingest(adata, tmp_path / "b.zarr", where="sum(X) > 9", exclude="MT-*")


def test_a_projection_s_vectors_are_normalised_as_its_genes_are(cells):
    adata, counts = cells
    placed = arm.PCA(2, library_size=50, transforms="log1p").fit(adata).project(adata)
    expected = np.log1p(50 * counts / total(counts))[:, 19::20].mean(1)
    assert_allclose(evaluate(placed, "mean(MT-*)"), expected, rtol=1e-5)


def test_variable_genes_are_those_of_greatest_variance():
    values = V * np.array([1, 9, 1, 5, 1, 7, 1])
    assert surveyed(values, variable_genes=3).features.names == ["x1", "x3", "x5"]
    pca = arm.PCA(2, variable_genes=3).fit(scipy.sparse.csr_array(values))
    assert np.flatnonzero(pca.kept_).tolist() == [1, 3, 5]


def test_variable_counts_are_judged_against_genes_of_their_mean():
    rng = np.random.default_rng(3)
    rates = np.tile(np.geomspace(2, 60, 600), (400, 1))
    # Twenty genes, of every abundance, tell two types apart and keep their means.
    rates[:, 10::30] *= np.repeat([0.2, 1.8], 200)[:, None]
    counts = scipy.sparse.csr_array(rng.poisson(rates))
    pca = arm.PCA(2, normalize=True, transforms="log1p", variable_genes=30).fit(counts)
    assert pca.kept_.sum() == 30
    assert pca.kept_[10::30].all()


def test_template_spectra_are_recovered_once_divided_by_their_median():
    rng, x = np.random.default_rng(4), np.linspace(0, 1, 200)
    lines = 1.5 * np.exp(-0.5 * ((x - np.array([[0.2], [0.4], [0.6], [0.8]])) / 0.01) ** 2)
    templates = 1 + np.array([[-0.6], [-0.2], [0.2], [0.6]]) * (x - 0.5) + lines
    kinds, brightness = rng.integers(4, size=1500), rng.lognormal(0, 0.7, (1500, 1))
    table = catalogue(FLUX=brightness * templates[kinds] + rng.normal(0, 0.08, (1500, 200)))

    def recovery(features):
        som = arm.SOM(grid=(8, 8), features=features, transforms="none", random_state=0).fit(table)
        groups = KMeans(4, n_init=5, random_state=0).fit(som.scaled_nodes_, sample_weight=som.hits_)
        return adjusted_rand_score(kinds, groups.labels_[som.predict(table)])

    assert recovery("FLUX") < 0.6
    assert recovery("FLUX / median(FLUX)") > 0.95
