import numpy as np
import pandas as pd
import pytest
import qp
from numpy.testing import assert_allclose

import armillary as arm

EDGES = [-1, 0.7, 1.3, 3]


def true_means(found):
    gold = found.gold[["z", "gold", "tomographic_bin"]].to_dataframe().query("gold")
    return gold.groupby("tomographic_bin").z.mean()


def test_reweighting_agrees_with_pandas(frame, som, placed, rows):
    known = rows.iloc[::3].query("c < 0.7")
    found = arm.compare(
        placed,
        som.project(known.drop(columns="node")),
        "z",
        edges=[0, 0.5, 1],
        bin_by="b",
        weights="w",
        reference_weights="a",
        tolerance=np.inf,
        bins=[-1, 1, 3],
    )
    target, known = (one.assign(bin=(one.b >= 0.5).astype(int)) for one in (rows, known))
    strata = known.groupby(["node", "bin"]).a.agg(["size", "sum"])
    strata = strata.join(target.groupby(["node", "bin"]).w.sum()).query("size >= 10")
    gain = (strata.w / strata["sum"]).rename("gain")
    known = known.join(gain, on=["node", "bin"]).fillna({"gain": 0}).eval("weight = gain * a")
    assert_allclose(found.reweighted["calibration_weight"], known.weight)
    is_gold = target.join(gain, on=["node", "bin"]).gain.notna() & (target.w > 0)
    assert found.gold["gold"].values.tolist() == [False] * 5 + is_gold.tolist()
    assert_allclose(found.coverage, target.w[is_gold].sum() / target.w.sum())
    assert_allclose(found.effective_rows, known.weight.sum() ** 2 / (known.weight**2).sum())
    for number, own in known.groupby("bin"):
        assert_allclose(found.bins["mean"][number], np.average(own.z, weights=own.weight))
        density = np.histogram(own.z, [-1, 1, 3], weights=own.weight, density=True)[0]
        assert_allclose(found.distribution.query(f"bin == {number}").density, density)
    assert found.coarseness.sampled.is_monotonic_decreasing
    assert found.coarseness.coverage.iloc[[0, -1]].tolist() == [1, found.coverage]


def test_qp_reads_the_distribution_and_its_replicas(placed, tmp_path):
    found = arm.compare(placed, placed, "z", edges=[0, 0.5, 1], bin_by="b", bins=6, n_bootstrap=8)
    arm.export(found.replicas, tmp_path / "nz.qp.hdf5")
    ensemble, table = qp.read(str(tmp_path / "nz.qp.hdf5")), found.distribution
    assert ensemble.ancil["bin"].tolist() == [0, 1] * 9
    densities = ensemble.pdf(((table.low + table.high) / 2).to_numpy()[:6])
    is_replica = ensemble.ancil["replica"] > 0
    assert_allclose(densities[~is_replica].ravel(), table.density)
    assert_allclose(densities[is_replica].reshape(8, -1).std(0, ddof=1), table.error)


def test_bootstrap_errors_match_the_scatter_between_samples(frame, placed):
    rng, whole = np.random.default_rng(1), placed.compute()
    whole.encoding = placed.encoding
    tables = [
        arm.compare(
            whole,
            whole.isel(row=rng.integers(len(frame), size=2000)),
            "z",
            tolerance=np.inf,
            min_rows=1,
            n_bootstrap=30,
        ).bins
        for _ in range(30)
    ]
    lines = pd.concat(tables)
    assert 0.7 < lines["error"].mean() / lines["mean"].std() < 1.4


def test_the_adjusted_mean_is_the_regression_estimate(frame, som, placed, rows):
    known = rows.iloc[::4].query("w > 0 or a > 0.5")
    found = arm.compare(
        placed, som.project(known), "z", reference_weights="1 + b", n_clusters=5, tolerance=9
    )
    cells = pd.get_dummies(found.node_cells[rows.node]).set_index(rows.index)
    terms, root = (
        pd.concat([cells, rows[["a", "b", "c"]]], axis=1).astype(float),
        (1 + known.b) ** 0.5,
    )
    fit = np.linalg.lstsq(terms.loc[known.index].mul(root, axis=0), known.z * root)[0]
    (line,) = found.bins.itertuples()
    assert_allclose(line.adjusted_mean, (terms @ fit).mean(), rtol=1e-6)
    assert abs(line.adjusted_mean - rows.z.mean()) < 3 * line.adjusted_error < line.error
    assert abs(line.mean - rows.z.mean()) > 3 * line.adjusted_error


def test_codes_for_gaps_apply_on_the_side_that_has_the_column(frame, som):
    coded = frame.w.where(frame.w > 0, -99)
    target, known = som.project(frame.assign(size=coded)), som.project(frame.assign(spec=coded))
    found = arm.compare(target, known, "spec", weights="size", missing=["size=-99", "spec=-99"])
    assert found.bins.target_rows[0] == found.bins.reference_rows[0] == (frame.w[5:] > 0).sum()
    with pytest.raises(arm.ArmillaryError, match="no column nothing"):
        arm.compare(target, known, "z", missing="nothing=-99")


def test_removed_spectra_cost_coverage_and_leave_no_bias(frame, som, placed):
    """The cut runs through cells, which keep spectra of one side."""
    whole = arm.compare(placed, placed, "z", edges=EDGES)
    assert whole.coverage > 0.99
    options = {"edges": EDGES, "reference_where": "a < 0.72"}
    naive = arm.compare(placed, placed, "z", tolerance=np.inf, **options)
    assert abs(naive.bins["mean"] - true_means(naive)).max() > 0.02
    found = arm.compare(placed, placed, "z", **options)
    assert abs(found.bins["mean"] - true_means(found)).max() < 0.01
    assert found.coverage < 0.75
    assert not found.gold["gold"].values[frame.a > 0.8].any()


@pytest.fixture(scope="module")
def gaussian_map():
    return arm.SOM(n_nodes=400, max_iter=10).fit(np.random.default_rng(0).normal(size=(8000, 6)))


@pytest.mark.parametrize(
    ("n_target", "n_reference"),
    [(400, 20_000), (2000, 20_000), (12_000, 12_000), (30_000, 30_000), (100_000, 12_000)],
)
def test_a_fair_sample_loses_little_at_any_ratio_of_sizes(gaussian_map, n_target, n_reference):
    rng = np.random.default_rng(1)
    both = (gaussian_map.project(rng.normal(size=(n, 6))) for n in (n_target, n_reference))
    assert arm.compare(*both).coverage > 0.95


@pytest.mark.parametrize("bin_by", [None, "z"])
def test_cells_outside_the_bins_keep_their_rows(placed, rows, bin_by):
    cells = arm.compare(placed, placed, "z", edges=[0, 0.5, 1], bin_by=bin_by).cells
    expected = rows.groupby("node").z.agg(["size", "mean"])
    cells = cells.loc[expected.index]
    assert cells.reference_rows.tolist() == cells.target_rows.tolist() == expected["size"].tolist()
    assert_allclose(cells["mean"], expected["mean"])
    assert cells.coverage[expected["mean"] > 1.5].isna().all()


def test_a_biased_sample_of_the_simulated_survey_is_calibrated():
    sky = arm.simulate(rows=250_000).rename(redshift="z")
    features = [f"mag_{a} - mag_{b}" for a, b in zip("UBVRIJ", "BVRIJK", strict=True)]
    som = arm.SOM(features=[*features, "mag_I"], grid=(30, 30), max_iter=15)
    sky = sky.drop_vars(
        [name for name in sky if name.startswith(("flux", "kron", "true"))]
    ).compute()
    placed = som.fit(sky.isel(row=slice(0, None, 10))).project(sky)
    found = arm.compare(
        placed,
        placed,
        "z",
        edges=[0.1, 0.6, 1.0, 2],
        where="class == 'galaxy'",
        reference_where="class == 'galaxy' and id % 100 < 80 / (1 + 10 ** (0.6 * (mag_I - 23.5)))",
    )
    truth = true_means(found)
    assert abs(found.bins["unweighted_mean"] - truth).max() > 0.015
    assert abs(found.bins["mean"] - truth).max() < 0.01
    assert found.coverage > 0.5


def test_two_maps_are_cross_tabulated(frame, gtm, placed, rows):
    other = gtm.project(frame)
    found = arm.crosstab(placed, other, weights="w").set_index(["first", "second"])
    expected = rows.groupby(["node", other["node"].values[5:]]).w.sum().loc[lambda w: w > 0]
    assert found.weight.to_dict() == expected.to_dict()
    assert_allclose(found.groupby("second").share_of_second.sum(), 1)
    crossed = arm.crossed(placed, other, weights="w")[["first_cell", "second_cell", "pair_weight"]]
    weights = crossed.to_dataframe().groupby(["first_cell", "second_cell"]).pair_weight.sum()
    assert weights.to_dict() == expected.to_dict() | {(-1, -1): 0}
    with pytest.raises(arm.ArmillaryError, match="weighs above 0"):
        arm.crosstab(placed, other, weights="0 * w")
    with pytest.raises(arm.ArmillaryError, match="same rows"):
        arm.crosstab(placed, gtm.project(frame[1:]))


def test_what_cannot_be_compared(frame, gtm, placed):
    with pytest.raises(arm.ArmillaryError, match="different maps"):
        arm.compare(placed, gtm.project(frame))
    with pytest.raises(arm.ArmillaryError, match="different maps"):
        arm.carry(placed, "z", onto=gtm.project(frame))
    with pytest.raises(arm.ArmillaryError, match="not a projection"):
        arm.compare(placed, frame)
    with pytest.raises(arm.ArmillaryError, match="weight above 0"):
        arm.compare(placed, placed, reference_weights="0 * w")
    with pytest.raises(arm.ArmillaryError, match="need `edges`"):
        arm.compare(placed, placed, bin_by="a")
    nothing = arm.compare(placed, placed, "z", min_rows=10_000)
    assert nothing.coverage == 0
    assert nothing.bins[["mean", "error"]].isna().all(axis=None)
    assert not nothing.gold["gold"].any()
