import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.spatial.distance import cdist
from scipy.special import softmax

import armillary as arm
from armillary.analysis import cell_stats, summarize
from armillary.analysis.summarize import as_table
from armillary.stats.histogram import bins_of
from armillary.stats.quantiles import ExactQuantiles


@pytest.fixture(params=["exact", "ranked"])
def tolerance(request, monkeypatch):
    """Of a quantile: with every row at hand, and as in a long catalogue, a column a pass."""
    if request.param == "exact":
        return 0
    monkeypatch.setattr(summarize, "MAX_EXACT_ROWS", 0)
    monkeypatch.setattr(cell_stats, "PASS_SUMS", 2**17)
    return 0.01


def test_each_node_and_group_agrees_with_numpy(placed, rows, tolerance):
    edges = [0, 0.5, 1, 1.5]
    found = arm.summarize(
        placed, ["z + 58000", "z", "kind"], by="field", weights="w", where="b < 0.8", bins=edges
    )
    assert list(found.group.values) == ["north", "south", "(missing)"]
    counted = rows.query("w > 0 and b < 0.8").replace({"field": {"": "(missing)"}})
    for (node, group), own in counted.groupby(["node", "field"]):
        cell, z, w = found.sel(node=node, group=group), own.z, own.w
        assert (cell["rows"], cell["weight"]) == (len(own), w.sum())
        assert_allclose(cell["effective_rows"], w.sum() ** 2 / (w**2).sum())
        assert_allclose(cell["z_mean"], np.average(z, weights=w))
        assert_allclose(cell["z + 58000_std"], np.cov(z, aweights=w, ddof=0) ** 0.5, atol=1e-9)
        exact = np.quantile(z, [0.16, 0.5, 0.84], weights=w, method="inverted_cdf")
        assert_allclose(cell["z_quantile"], exact, atol=tolerance)
        assert_allclose(cell["z_histogram"], np.histogram(z, edges, weights=w)[0])
        assert_allclose(cell["kind_fraction"][0], np.average(own.kind == "high", weights=w))
    empty = found["rows"].values == 0
    assert empty.any()
    assert np.isnan(found["z_quantile"].values[empty]).all()
    assert np.isnan(found["z_mean"].values[empty]).all()
    table = as_table(found).set_index(["node", "group"])
    assert table.loc[(node, group), "z_quantile_0.5"] == cell["z_quantile"][1]


@given(st.integers(0, 2**31), st.integers(1, 400), st.integers(0, 3))
def test_selection_finds_numpys_weighted_quantiles(seed, n_rows, decimals):
    rng = np.random.default_rng(seed)
    cells, weights = rng.integers(4, size=n_rows), rng.random(n_rows) * (rng.random(n_rows) < 0.8)
    values = np.where(rng.random(n_rows) < 0.9, rng.normal(size=n_rows).round(decimals), np.nan)
    levels, counted = np.array([1, *rng.random(3), 1e-9]), weights * np.isfinite(values)
    found = ExactQuantiles.of(cells, values, weights).quantiles(
        levels, np.bincount(cells, counted, 5)
    )
    for cell, line in enumerate(found):
        own, exact = (cells == cell) & (counted > 0), np.nan
        if own.any():
            exact = np.quantile(values[own], levels, weights=weights[own], method="inverted_cdf")
        assert_allclose(line, exact, rtol=0)


def test_quantiles_keep_ties_and_ignore_a_far_value(frame, som, tolerance):
    odd = frame.assign(z=np.where(frame.w > 0, 0, frame.z))
    odd.loc[100, "z"] = 1234567.8
    found = arm.summarize(som.project(odd), "z", n_clusters=1, quantiles=[0.5, 0.9, 1])
    assert_allclose(found["z_quantile"][0], odd.z[5:].quantile([0.5, 0.9, 1]), rtol=0.01)


def test_soft_sums_follow_the_responsibilities(frame, gtm):
    rows = frame[5:]
    scaled = (rows[["a", "b", "c"]] - gtm.scaling_.center) / gtm.scaling_.scale
    shares = softmax(-cdist(scaled, gtm.scaled_nodes_, "sqeuclidean") / 2 / gtm.variance_, 1)
    found = arm.summarize(gtm.project(frame), "z", soft=True)
    assert_allclose(found["weight"], shares.sum(0), rtol=1e-3)
    assert_allclose(found["z_mean"], rows.z @ shares / shares.sum(0), atol=1e-3)


def test_clusters_pool_their_nodes(placed, rows, client):
    clustered = arm.cluster(placed, n_clusters=3)
    found = arm.summarize(clustered, "z", classes="w", per="cluster")
    by_cluster = rows.groupby(clustered["cluster"].values[5:])
    assert_allclose(found["z_mean"], by_cluster.z.mean())
    assert_allclose(found["w_fraction"], by_cluster.w.value_counts(normalize=True).unstack())


def test_carried_values_have_honest_uncertainties(frame, som, placed):
    known = som.project(frame.iloc[::12].query("b < 0.6"))
    found = arm.carry(known, ["z", "kind"], onto=placed).compute()
    supported = found["z_supported"].values
    is_known = np.isin(frame.source_id, known["source_id"])
    others = (found["node"].values[:, None] == known["node"].values).sum(1) - is_known
    assert np.array_equal(supported, (others > 0) & (found["node"] >= 0))
    assert not supported[frame.b > 0.9].any()
    assert np.isnan(found["z_carried"][~supported]).all()
    assert set(found["kind_carried"].values[~supported]) == {""}
    found = found.isel(row=supported)
    assert 0.85 < ((found["z"] - found["z_carried"]) / found["z_uncertainty"]).std() < 1.15
    right = (found["kind"] == found["kind_carried"]).mean()
    assert right > 0.9
    assert abs(right - found["kind_probability"].mean()) < 0.03
    by_chance = arm.carry(known, "field", onto=placed)["field_probability"]
    assert abs(by_chance.mean() - 0.5) < 0.05


@pytest.mark.parametrize("soft", [False, True])
def test_a_known_row_is_left_out_of_what_is_carried_onto_it(frame, gtm, soft):
    few = frame[:120].assign(z=frame.z.where(frame.index % 7 > 0))
    placed, options = gtm.project(few), {"weights": "w", "soft": soft, "min_rows": 0.5}
    found = arm.carry(placed, ["z", "field"], onto=gtm.project(few), **options)
    assert not found["z_supported"][5:].all() or soft
    for row in range(5, 30):
        others = placed.isel(row=few.index != row)
        expected = arm.carry(others, ["z", "field"], onto=placed, **options).isel(row=row)
        assert_allclose(found["z_carried"][row], expected["z_carried"], rtol=1e-5)
        for name in "z_supported", "field_supported", "field_carried":
            assert found[name][row] == expected[name]


@pytest.mark.parametrize("ids", [np.arange(200) + 2**60, [f"cell{n}" for n in range(200)]])
def test_the_rows_of_a_separate_extract_are_left_out_by_their_ids(frame, som, ids):
    rows = frame[:200].assign(source_id=ids)
    whole, extract = som.project(rows), som.project(rows[::-3]).chunk(row=30)
    results = ["z_carried", "z_uncertainty", "z_supported", "kind_carried"]

    def carried(known, **options):
        return arm.carry(known, ["z", "kind"], **options)[results].to_pandas().rename_axis(None)

    within = carried(whole.assign(known=("row", rows.index % 3 == 1)), where="known")
    assert_frame_equal(carried(extract, onto=whole.chunk(row=70)), within)
    assert_frame_equal(carried(whole, onto=extract), carried(whole)[::-3].reset_index(drop=True))
    strangers = whole.assign(source_id=("row", np.arange(200)))
    assert_frame_equal(
        carried(extract, onto=strangers), carried(extract, onto=whole.drop_vars("source_id"))
    )


def test_carried_noise_scores_no_better_than_chance_on_its_own_rows(frame, som):
    rng = np.random.default_rng(2)
    few = frame[5:305].assign(noise=rng.normal(size=300), coin=rng.choice(["a", "b"], 300))
    found = arm.carry(som.project(few), ["noise", "coin"])
    found = found.isel(row=found["coin_supported"].values)
    assert abs((found["coin"] == found["coin_carried"]).mean() - 0.5) < 0.1
    assert ((found["noise"] - found["noise_carried"]) / found["noise_uncertainty"]).std() > 0.85


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "w * 0"}, "weight above 0"),
        ({"weights": "w - 1"}, "cannot be weights"),
        ({"weights": "kind"}, "text in kind"),
        ({"columns": "sqrt(-1 - a)"}, "no value in any row"),
        ({"columns": "q*"}, "no column q"),
        ({"columns": "1 + 1"}, "names no column"),
        ({"per": "cluster"}, "has no clusters"),
        ({"by": "z"}, "too many for classes"),
        ({"soft": True}, "needs a GTM or PPS"),
        ({"quantiles": [50]}, "from 0 to 1"),
        ({"columns": "z", "bins": [1, 0]}, "rising order"),
    ],
)
def test_bad_requests(placed, options, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.summarize(placed, **options)


def test_a_code_for_unknown_must_be_declared(frame, som):
    placed = som.project(frame.assign(z=frame.z.where(frame.w > 0, -99)))
    with pytest.raises(arm.ArmillaryError, match='pass missing="z=-99"; if it is a measurement'):
        arm.summarize(placed, "z")
    found = arm.summarize(placed, "z", missing="z=-99", n_clusters=1)
    assert_allclose(found["z_mean"], frame[5:].query("w > 0").z.mean())


def test_one_quantile_needs_no_list_and_one_edge_makes_no_bin(placed, rows):
    found = arm.summarize(placed, "z", n_clusters=1, quantiles=0.5)
    assert_allclose(found["z_quantile"], [[rows.z.median()]], atol=0.01)
    with pytest.raises(arm.ArmillaryError, match="edges must be two or more"):
        arm.summarize(placed, "z", bins=[1])


def test_globs_name_columns_and_the_columns_of_a_matrix(frame, placed, rows):
    wide = placed.assign(flux=(("row", "band"), frame[["z", "w"]].to_numpy()))
    found = arm.summarize(wide, ["?", "fl*", "a*b"], quantiles=[0, 1])
    means = rows.eval("ab = a * b").groupby("node").mean(numeric_only=True)
    for name, same in {"c": "c", "w": "w", "flux[0]": "z", "a*b": "ab"}.items():
        assert_allclose(found[f"{name}_mean"][means.index], means[same])
    assert_allclose(found["z_quantile"][means.index], rows.groupby("node").z.agg(["min", "max"]))
    assert "flux[1]_carried" in arm.carry(wide, "fl*")


@given(st.sets(st.integers(-9, 9), min_size=2), st.lists(st.integers(-10, 10) | st.just(np.nan)))
def test_bins_are_numpys(edges, values):
    edges = np.array(sorted(edges), float)
    counts = np.bincount(bins_of(edges, np.array(values)) + 1, minlength=len(edges))
    assert counts[1:].tolist() == np.histogram(values, edges)[0].tolist()
