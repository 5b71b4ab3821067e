import gzip
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import fisher_exact
from sklearn import metrics

import armillary as arm
from armillary.io.projections import write_projection
from blobs import blobs
from command_line import refusal, type_in

FEATURES = [*"abcde", "distance"]  # the last is also the name of a result


@pytest.fixture(scope="module")
def frame():
    rows, truth = blobs(1200)
    rng = np.random.default_rng(1)
    rows[0] = rows[1, 0] = np.nan
    labels = np.where(
        rng.random(1200) < 0.3, rng.choice(["", "t0", "x"], 1200), [f"t{n}" for n in truth]
    )
    return pd.DataFrame(rows, columns=FEATURES).assign(
        gene_id=[f"Gene{n}" for n in range(1200)], cluster=truth, label=labels
    )


@pytest.fixture(scope="module")
def folder(frame, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clusters")
    genes = arm.ingest(frame, folder / "genes.zarr")
    for name, side in ("placed", 10), ("other", 9):
        model = arm.SOM(grid=(side, side), features=FEATURES).fit(genes)
        write_projection(model.project(genes), folder / f"{name}.zarr")
    type_in(f"cluster {folder}/placed.zarr -o {folder}/clusters.zarr")
    return folder


@pytest.fixture(scope="module")
def clustered(folder):
    return arm.open(folder / "clusters.zarr")


def test_the_command_labels_rows_and_keeps_the_catalogues_own_clusters(folder, clustered, frame):
    assert clustered["cluster"][0] == -1
    assert_array_equal(clustered["catalogue_cluster"], frame["cluster"])
    said = json.loads(type_in(f"cluster {folder}/clusters.zarr --reference cluster --json").out)
    expected = metrics.adjusted_rand_score(frame["cluster"][1:], clustered["cluster"][1:])
    assert said["clusters"] == 5
    assert said["adjusted_rand_index"] == pytest.approx(expected)
    assert expected > 0.95


def test_a_new_cut_needs_no_catalogue(folder, tmp_path):
    shutil.copytree(folder / "clusters.zarr", tmp_path / "clusters.zarr")
    (folder / "genes.zarr").rename(folder / "away.zarr")
    try:
        type_in(f"cluster {tmp_path}/clusters.zarr --clusters 3 -o {tmp_path}/three.zarr")
        assert "catalogue" in refusal(f"cluster {tmp_path}/clusters.zarr --method ward")
    finally:
        (folder / "away.zarr").rename(folder / "genes.zarr")
    three = arm.open(tmp_path / "three.zarr")
    assert {*three["cluster"].values} == {-1, 0, 1, 2}
    assert_array_equal(three["gene_id"], arm.open(folder / "genes.zarr")["gene_id"])


def test_a_tree_serves_only_its_own_map(folder, clustered, tmp_path):
    lent = arm.cluster(folder / "placed.zarr", tree=clustered)
    assert_array_equal(lent["cluster"], clustered["cluster"])
    line = f"cluster {folder}/other.zarr --tree {folder}/clusters.zarr -o {tmp_path}/no.zarr"
    assert "different maps" in refusal(line)
    assert "not a projection" in refusal(f"cluster {folder}/genes.zarr")
    assert "colour" in refusal(
        f"cluster {folder}/clusters.zarr --reference colour -o {tmp_path}/no.zarr"
    )
    assert not [*tmp_path.iterdir()]


def test_a_saved_nec_labels_what_it_projects(folder, clustered, tmp_path):
    arm.NEC(arm.load(clustered)).fit(folder / "genes.zarr").save(tmp_path / "nec.zarr")
    type_in(f"project {tmp_path}/nec.zarr {folder}/genes.zarr -o {tmp_path}/placed.zarr")
    assert_array_equal(arm.open(tmp_path / "placed.zarr")["cluster"], clustered["cluster"])


def test_agreement_is_scikit_learns_on_the_rows_that_have_both(clustered, frame):
    both = frame.assign(found=clustered["cluster"].values).query("found >= 0 and label != ''")
    found, pair = arm.agreement(clustered, "label"), (both["found"], both["label"])
    assert_array_equal(found.table, pd.crosstab(*pair))
    assert found.adjusted_rand == pytest.approx(metrics.adjusted_rand_score(*pair))
    assert found.mutual_information == pytest.approx(metrics.normalized_mutual_info_score(*pair))
    assert sorted(found.matches["best_match"]) == ["t0", "t1", "t2", "t3", "t4"]


def test_prototypes_are_those_of_a_group_by(clustered, frame):
    expected = frame[1:].groupby(clustered["cluster"].values[1:])[FEATURES]
    found = arm.prototypes(clustered)
    for ours, theirs in {
        "count": "count",
        "mean": "mean",
        "deviation": "std",
        "error": "sem",
    }.items():
        assert_allclose(found[ours], expected.agg(theirs).to_numpy().ravel())


def test_enrichment_is_fishers_exact_test_with_benjamini_and_hochberg(clustered, frame, tmp_path):
    sets = {"blob": frame.gene_id[frame.cluster == 3][:30], "any": frame.gene_id[::9]}
    lines = [
        [term, "text", *names.str.lower(), *names[:5], "stranger", ""]
        for term, names in sets.items()
    ]
    text = "\ufeff" + "".join("\t".join(line) + "\r\n" for line in lines)
    (tmp_path / "sets.gmt.gz").write_bytes(gzip.compress(text.encode()))
    tests, clusters = arm.enrich(clustered, tmp_path / "sets.gmt.gz"), clustered["cluster"].values
    assert len(tests) == 10
    for test in tests.itertuples():
        table = pd.crosstab(clusters[1:] == test.cluster, frame.gene_id[1:].isin(sets[test.term]))
        assert test.p == pytest.approx(fisher_exact(table, alternative="greater").pvalue)
    assert_allclose(tests.q, np.minimum.accumulate((10 * tests.p / np.arange(1, 11))[::-1])[::-1])
    assert list(tests.term[tests.q < 0.05]) == ["blob"]


def test_all_sources_are_corrected_as_one_family(clustered, frame):
    tests = arm.enrich(clustered, {"any": frame.gene_id[::9]}, reference="label")
    ranks = np.arange(1, len(tests) + 1)
    assert {*tests.source} == {"sets", "label"}
    assert_allclose(tests.q, np.minimum.accumulate((len(tests) * tests.p / ranks)[::-1])[::-1])


def test_unlike_sets_of_one_name_are_tested_apart(clustered, tmp_path, caplog):
    lines = ["twin\t\tGene1\tGene2", "twin\t\tGene3", "copy\t\tGene4", "copy\t\tgene4\t"]
    (tmp_path / "sets.gmt").write_text("\n".join(lines))
    sizes = arm.enrich(clustered, tmp_path / "sets.gmt").groupby("term")["term_size"].max()
    assert dict(sizes) == {"twin (line 1)": 2, "twin (line 2)": 1, "copy": 1}
    assert "unlike sets named twin." in caplog.text


def test_probes_of_one_gene_count_once(clustered):
    tests = arm.enrich(clustered, {"one": ["t0"]}, ids="label")
    assert (tests["term_size"] == 1).all()
    assert tests["cluster_size"].sum() == 6


def test_sets_that_cannot_be_used(folder, tmp_path):
    (tmp_path / "human.gmt").write_text("cycle\ttext\tTP53\tCDK1\n")
    (tmp_path / "human.txt").write_text("cycle\ttext\tTP53\tCDK1\n")
    line = f"enrich {folder}/clusters.zarr -o {tmp_path}/out.csv --sets {tmp_path}/human"
    assert "It names CDK1, TP53, and the data GENE" in refusal(f"{line}.gmt")
    assert "human.txt, line 1" in refusal(f"{line}.txt")
    assert not (tmp_path / "out.csv").exists()


def assert_prototypes_are_summaries(clustered, expected):
    """`expected` holds the values that both must have read."""
    names, by_cluster = list(expected), expected.groupby(clustered["cluster"].values)
    found = arm.prototypes(clustered, names).unstack()
    summary = arm.summarize(clustered, names, per="cluster")
    for name in names:
        count, mean, deviation = (found[field][name] for field in ("count", "mean", "deviation"))
        assert_array_equal(count, summary[f"{name}_weight"])
        assert_allclose(mean, summary[f"{name}_mean"], rtol=1e-12)
        assert_allclose(deviation * np.sqrt(1 - 1 / count), summary[f"{name}_std"], rtol=1e-6)
        assert_allclose(mean, by_cluster[name].mean(), rtol=1e-5)
        assert_allclose(deviation, by_cluster[name].std(), rtol=1e-5)


def test_prototypes_and_summaries_keep_the_spread_of_dates(frame):
    rows = frame[2:].assign(time=1.7e9 + np.random.default_rng(0).normal(size=len(frame) - 2))
    placed = arm.SOM(grid=(5, 5), features=FEATURES).fit(rows).project(rows)
    assert_prototypes_are_summaries(arm.cluster(placed, n_clusters=3), rows[["time"]])


def test_prototypes_and_summaries_of_a_normalised_fit_are_normalised():
    rng = np.random.default_rng(0)
    rates = rng.gamma(2, 3, (3, 12))[rng.integers(3, size=300)] * rng.uniform(1, 4, (300, 1))
    counts = pd.DataFrame(rng.poisson(rates).astype(float), columns=[f"g{n}" for n in range(12)])
    pca = arm.PCA(n_components=3, library_size=100, transforms="log1p")
    placed = arm.Reduced(pca, arm.SOM(grid=(4, 4))).fit(counts).project(counts)
    normalised = np.log1p(100 * counts.div(counts.sum(axis=1), axis=0))
    assert_prototypes_are_summaries(arm.cluster(placed, n_clusters=3), normalised[["g0", "g7"]])
