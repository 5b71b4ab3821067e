"""Every command that reads a column with flagged limits either stops or follows the flags."""

import numpy as np
import pandas as pd
import pytest

import armillary as arm
from armillary import views

LIMITS = {"limit_flags": "m=l_m", "limit": "m>m"}


@pytest.fixture
def table(tmp_path):
    """The first flag comes after the rows from which a text table's types are guessed."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(24, 1, (400, 3)), columns=["m", "a", "b"])
    frame["l_m"] = np.where(np.arange(400) >= 300, "<", "")
    frame.loc[300:, "m"] = 25
    frame.to_csv(tmp_path / "sky.csv", index=False)
    return tmp_path / "sky.csv", frame["m"][:300]


def ingested(path, where, **options):
    return arm.ingest(path, path.parent / "o.zarr", where=where, overwrite=True, **options).sizes[
        "row"
    ]


def exported(path, where, **options):
    return arm.export(path, path.parent / "o.csv", where=where, overwrite=True, **options)


@pytest.mark.parametrize("count", [ingested, exported])
def test_a_condition_on_a_raw_table(table, count):
    path, measured = table
    for where in "m < 26", "m > 25":
        with pytest.raises(arm.ArmillaryError, match=r"l_m in .* flags .* limit_flags="):
            count(path, where)
    assert count(path, "m < 26", **LIMITS) == (measured < 26).sum()
    assert count(path, "m > 25", **LIMITS) == (measured > 25).sum() + 100
    assert count(path, "m < 26", limit_flags="none") == (measured < 26).sum() + 100
    with pytest.raises(arm.ArmillaryError, match="mag"):
        count(path, "m < 26", undetected="mag=99")


@pytest.mark.parametrize("count", [ingested, exported])
def test_a_condition_may_test_the_flag_itself(table, count):
    path, measured = table
    assert count(path, "l_m != '<' and m < 26") == (measured < 26).sum()


def test_a_store_keeps_its_limits_for_fits_and_later_batches(table):
    path, measured = table
    store = path.with_name("sky.zarr")
    arm.ingest(path, store, columns="m,a", where="m > 25", append=True, **LIMITS)
    pd.read_csv(path)[::-1].to_csv(later := path.with_name("later.csv"), index=False)
    sky = arm.ingest(later, store, append=True)
    assert sky.sizes["row"] == 2 * ((measured > 25).sum() + 100)
    assert arm.export(sky, path.with_name("o.csv"), where="m < 99") == 2 * (measured > 25).sum()
    assert arm.SOM(features=["m", "a"], grid=(2, 2)).fit(sky).features_.has_limits


def test_chosen_columns_keep_their_undeclared_flags(table):
    path, _ = table

    def kept(**options):
        return arm.ingest(path, path.with_name("sky.zarr"), overwrite=True, **options)

    with pytest.raises(arm.ArmillaryError, match=r"l_m in .* flags"):
        arm.GTM(features=["m", "a"]).describe(kept(columns="m,a"))
    assert set(kept(columns="a,b")) == {"a", "b"}
    assert set(kept(columns="m,a", exclude="l_*")) == {"m", "a"}
    assert set(kept(columns="m,a", limit_flags="m=none")) == {"m", "a"}
    for options, flags in ({}, ["l_m"]), (LIMITS, ["l_m"]), ({"exclude": "l_m"}, []):
        exported(path, None, columns="m", **options)
        assert list(pd.read_csv(path.with_name("o.csv"))) == ["m", *flags]


@pytest.mark.parametrize(
    ("name", "cells", "n_limits"),
    [
        ("x_ul", [1, 2, 5, 10], 0),
        ("x_limit", [1, 1, 24, 24], 0),
        ("x_flag", ["A->G", "<NA>", "y", ""], 0),
        ("x_flag", ["<LOD", "", "<NA>", ""], 1),
        ("x_ul", ["yes", "no", "no", "yes"], 2),
        ("x_ul", [0, 1, 0, 0], 1),
    ],
)
def test_only_flags_stop_a_command_and_its_advice_works(name, cells, n_limits, tmp_path):
    pd.DataFrame({"x": [1.5, 2, 3, 4], name: cells}).to_parquet(path := tmp_path / "t.parquet")
    limits = {"limit_flags": f"x={name}", "limit": "x<x"} if n_limits else {}
    if limits:
        with pytest.raises(arm.ArmillaryError, match="flags some values"):
            exported(path, "x > 1")
    assert exported(path, "x > 1", **limits) == 4 - n_limits


def test_row_groups_are_not_skipped_by_their_limits(tmp_path):
    pd.DataFrame({"m": [24.0, 25], "l_m": ["", "<"]}).to_parquet(path := tmp_path / "t.parquet")
    assert ingested(path, "m > 25", **LIMITS) == 1


def test_analyses_of_a_column_that_the_model_does_not_know(table):
    path, measured = table
    placed = arm.SOM(features=["a", "b"], grid=(2, 2)).fit(path).project(path)
    with pytest.raises(arm.ArmillaryError, match=r"l_m in .* flags .* limit_flags="):
        arm.summarize(placed, "m")
    cells = arm.summarize(placed, "m", **LIMITS)
    assert np.average(cells["m_mean"], weights=cells["m_weight"]) == pytest.approx(measured.mean())
    bright = (measured < 26).sum()
    assert arm.crosstab(placed, placed, where="m < 26", **LIMITS)["weight"].sum() == bright
    assert np.isfinite(arm.carry(placed, "m", **LIMITS)["m_carried"]).all()
    assert arm.compare(placed, placed, "m", min_rows=1, tolerance=np.inf, **LIMITS).coverage == 1
    clustered = arm.cluster(placed, n_clusters=2)
    with pytest.raises(arm.ArmillaryError, match=r"l_m in .* flags .* limit_flags="):
        arm.markers(clustered, where="m < 26")
    ranked = arm.markers(clustered, where="m < 26", **LIMITS)
    assert ranked.equals(arm.markers(clustered, where="l_m != '<' and m < 26"))
    counts = arm.proportions(clustered, "l_m", counts=True, where="m < 26", **LIMITS)
    assert counts.sum().sum() == bright
    assert (arm.look_alikes(placed, 0, 399, "m")["l_m"] == "<").sum() == 100
    assert arm.look_alikes(placed, 0, 399, "m", **LIMITS)["m"].isna().sum() == 100
    atlas = views.Atlas(path, embedding=["a", "b"], **LIMITS)
    assert atlas.table.condition("m < 26").sum() == bright


def test_alhambra(data, tmp_path):
    path, limits = data / "survey/alhambra_field2.csv", {"limit_flags": "F*=l_F*", "limit": "F*>F*"}
    with pytest.raises(arm.ArmillaryError, match="l_F365W"):
        arm.ingest(path, tmp_path / "sky.zarr", where="F365W < 26")
    assert arm.ingest(path, tmp_path / "sky.zarr", where="F365W < 26", **limits).sizes["row"] == 579
