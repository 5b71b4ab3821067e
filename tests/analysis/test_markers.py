import anndata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import armillary as arm
from armillary import views
from command_line import refusal, type_in

GENES = [f"g{number}" for number in range(24)]


@pytest.fixture(scope="module")
def cells():
    rng = np.random.default_rng(0)
    kind = rng.choice(3, 600, p=[0.6, 0.3, 0.1])
    rates = np.ones((3, len(GENES)))
    rates[[0, 1, 2], [3, 4, 5]], rates[:, -2:] = 40, [0.005, 0]
    counts = rng.poisson(rates[kind] * rng.uniform(1, 2, (600, 1))).astype("f4")
    obs = {"kind": kind, "file": rng.choice(["b", "a", ""], 600), "day": rng.choice([10, 9], 600)}
    obs = pd.DataFrame(obs, [f"cell{number}" for number in range(600)])
    return anndata.AnnData(sparse.csr_matrix(counts), obs, pd.DataFrame(index=GENES))


@pytest.fixture(scope="module")
def model(cells):
    pca = arm.PCA(4, library_size=100, transforms="log1p", min_cells=20)
    return arm.Reduced(pca, arm.SOM(grid=(5, 5))).fit(cells)


@pytest.fixture(scope="module")
def clustered(model, cells):
    return arm.cluster(model.project(cells), n_clusters=3)


def assert_welch(table, values, labels):
    for cluster, lines in table.groupby("cluster"):
        assert lines["score"].is_monotonic_decreasing
        lines = lines.set_index("feature").loc[values.columns]
        own, rest = values[labels == cluster], values[labels != cluster]
        test = stats.ttest_ind(own, rest, equal_var=False, nan_policy="omit")
        p = np.nan_to_num(test.pvalue, nan=1)
        expected = {
            "score": np.nan_to_num(test.statistic),
            "effect_size": (
                (own.mean() - rest.mean()) / ((own.var() + rest.var()) / 2) ** 0.5
            ).fillna(0),
            "mean": own.mean(),
            "mean_rest": rest.mean(),
            "share": (own > 0).sum() / own.count(),
            "share_rest": (rest > 0).sum() / rest.count(),
        }
        for name, column in expected.items():
            assert_allclose(lines[name], column, rtol=1e-4, atol=1e-5, err_msg=name)
        assert_allclose(lines[["p", "q"]].T, [p, stats.false_discovery_control(p)], rtol=0.01)


@pytest.mark.parametrize("form", ["sparse", "dense"])
def test_markers_are_welchs_test_on_normalised_counts_of_all_genes(model, cells, form):
    counts = cells.to_df().astype(float)
    given = cells if form == "sparse" else anndata.AnnData(cells.X.toarray(), cells.obs, cells.var)
    clustered = arm.cluster(model.project(given), n_clusters=3)
    values = np.log1p(100 * counts.div(counts.sum(axis=1), axis=0))
    labels, kept = clustered["cluster"].values, cells.obs["day"].to_numpy() == 9
    assert not model.reduction_.kept_.all()
    assert_welch(arm.markers(clustered), values, labels)
    assert_welch(arm.markers(clustered, where="day == 9"), values[kept], labels[kept])
    best = arm.markers(clustered, 1)
    assert list(best["feature"]) == ["g3", "g4", "g5"]
    ratios = np.expm1(best["mean"]) / np.expm1(best["mean_rest"])
    assert_allclose(best["log2_fold_change"], np.log2(ratios), rtol=1e-6)


@pytest.mark.parametrize("reading", [{"transforms": "log1p"}, {"features": "log1p(X)"}])
def test_markers_include_the_genes_that_were_not_variable(cells, reading, tmp_path):
    arm.SOM(grid=(4, 4), variable_genes=3, **reading).fit(cells).save(tmp_path / "map.zarr")
    som, values = arm.load(tmp_path / "map.zarr"), np.log1p(cells.to_df().astype(float))
    clustered = arm.cluster(som.project(cells), n_clusters=3)
    assert len(som.features_) == 3
    assert_welch(arm.markers(clustered), values[GENES[:-1]], clustered["cluster"].values)
    if "transforms" in reading:
        fewer = arm.cluster(som.project(cells[:, 2:6].copy()), n_clusters=3)
        assert_welch(arm.markers(fewer), values[GENES[2:6]], fewer["cluster"].values)


def test_markers_leave_out_missing_values_and_limits_whatever_the_chunks():
    rng = np.random.default_rng(1)
    rows = pd.DataFrame(
        rng.normal(size=(400, 3)) + 6 * np.eye(3)[rng.choice(3, 400)], columns=[*"abc"]
    )
    rows = rows.mask(rng.random(rows.shape) < 0.1).assign(c=lambda it: 1e6 + it["c"])
    rows.iloc[0], is_limit = np.nan, rng.random(400) < 0.1
    table = rows.assign(b=rows["b"].mask(is_limit, 99))
    som = arm.SOM(grid=(4, 4), features=[*"abc"], undetected="b=99", limit="b>1")
    catalogue = arm.open(table.iloc[1:].reindex(range(400))).chunk(row=90)
    clustered = arm.cluster(som.fit(catalogue).project(catalogue), n_clusters=3)
    labels = clustered["cluster"].values
    values = rows.assign(b=rows["b"].mask(is_limit))
    assert_welch(arm.markers(clustered), values[labels >= 0], labels[labels >= 0])


def test_proportions_are_a_crosstab_and_equal_names_are_added(clustered, cells):
    labels, obs = clustered["cluster"].values, cells.obs
    table = arm.proportions(clustered, ["day", "file"], counts=True)
    expected = pd.crosstab([obs["day"], obs["file"].replace("", "z")], labels)
    assert_array_equal(table, expected)
    assert table.index[:2].tolist() == [(9, "a"), (9, "b")]
    named = arm.proportions(arm.cluster(clustered, names={0: "T", 2: "T"}), "day")
    assert list(named) == ["T", 1]
    assert_allclose(named, pd.crosstab(obs["day"], labels == 1, normalize="index"))
    assert list(arm.proportions(arm.cluster(clustered, names={0: "2"}), ["day", "day"])) == ["2", 1]


def test_a_hyphen_in_a_name_gets_advice():
    with pytest.raises(arm.ArmillaryError, match="backticks around a name such as `HLA-DR`"):
        arm.SOM(features="log1p(HLA-DR)").fit(pd.DataFrame({"HLA-DR": [1.0, 2.0]}))


def test_names_are_stored_outlast_a_new_cut_and_export_as_categories(
    model, cells, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    arm.write_projection(model.project(arm.ingest(cells, "cells.zarr")), "placed.zarr")
    type_in("cluster placed.zarr --clusters 3 --name 0=T --name 1=B -o named.zarr")
    three = arm.open("named.zarr")["cluster"].values
    finer = arm.cluster("named.zarr", n_clusters=12, names={11: "rare"})
    twelve = finer["cluster"].values
    expected = np.where(twelve == 11, "rare", np.array(["T", "B", ""])[three])
    assert_array_equal(finer["cluster_name"], expected)
    assert "cluster_name" not in arm.cluster("named.zarr", method="ward")

    copy = cells.copy()
    arm.export(finer, copy)
    assert list(copy.obs["map_cluster"].cat.categories) == [*map(str, range(12))]
    assert_array_equal(copy.obs["map_cluster"].astype(int), twelve)
    assert {*copy.obs["map_cluster_name"].cat.categories} == {"T", "B", "rare"}

    assert "g4" in type_in("markers named.zarr -o markers.csv").out
    assert pd.read_csv("markers.csv").query("name == 'B'")["feature"].iloc[0] == "g4"
    type_in("proportions named.zarr --by day -o shares.csv")
    assert list(pd.read_csv("shares.csv")) == ["day", "T", "B", "2"]
    assert "from 0 to 2" in refusal("cluster named.zarr --name 3=NK")
    assert "CLUSTER=NAME" in refusal("cluster named.zarr --name NK")
    assert "one cluster" in refusal("markers named.zarr --clusters 1")
    assert "--by is missing" in refusal("proportions named.zarr")


def test_a_dots_area_is_the_share_of_cells_that_express_the_gene(clustered):
    plot = views.markers(arm.cluster(clustered, names=["T", "B", "NK"]), ["g4", "g0"])
    dots, texts = plot.Points.I, plot.Labels.I
    shares = arm.markers(clustered).pivot(index="cluster", columns="feature", values="share")
    areas = dots["size"] ** 2 / shares[["g4", "g0"]].to_numpy().ravel()
    assert_allclose(areas, areas[0])
    assert {"B 1", "g4"} <= {*texts["text"]}
    assert {"g20", "g21"} <= {*views.markers(clustered, "g2?").Labels.I["text"]}
    with pytest.raises(arm.ArmillaryError, match="no feature CD3"):
        views.markers(clustered, "CD3")
