import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import armillary as arm
from command_line import refusal, type_in


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The recipe for redshifts, on fewer rows and nodes."""
    folder = tmp_path_factory.mktemp("photoz")
    recipe = shutil.copy(Path(__file__).parents[2] / "pipelines/photoz.toml", folder)
    type_in(f"run {recipe} --set wide.rows=8000 --set deep.rows=20000 --set map.nodes=64")
    return folder / "photoz"


@pytest.fixture(autouse=True)
def _inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def test_the_recipe_gives_gold_rows_and_their_distributions():
    rows = arm.open("gold.zarr")[["gold", "tomographic_bin", "redshift", "class"]].to_dataframe()
    assert set(rows["class"][rows.gold]) == {"galaxy"}
    truth = rows[rows.gold].groupby("tomographic_bin").redshift.mean()
    shares = pd.read_csv("nz.csv").dropna().eval("share = density * (high - low)")
    means = shares.eval("share * (low + high) / 2").groupby(shares["bin"]).sum()
    np.testing.assert_allclose(means, truth, atol=0.15)


def test_tables_and_projections_are_written():
    type_in("summarize placed.zarr --columns redshift --by class --quantiles 0.5 -o stats.csv")
    assert pd.read_csv("stats.csv").query("group == 'star'")["redshift_quantile_0.5"].max() == 0
    type_in("summarize known.zarr --columns redshift --onto gold.zarr -o carried.zarr")
    carried = arm.open("carried.zarr")
    assert carried["redshift_supported"].values[carried["gold"].values].all()
    type_in("compare placed.zarr known.zarr --write reweighted -o weights.parquet")
    assert pd.read_parquet("weights.parquet").calibration_weight.sum() > 1000
    type_in("crosstab placed.zarr gold.zarr --clusters 5 -o pairs.csv")
    assert pd.read_csv("pairs.csv").share_of_first.tolist() == [1] * 5
    type_in("crosstab placed.zarr gold.zarr -o crossed.zarr")
    assert (arm.open("crossed.zarr")["second_cell"] == carried["node"]).all()

    type_in("outliers placed.zarr -o scored.zarr")
    row = np.nanargmax(arm.open("scored.zarr")["strangeness"].values)
    assert f"\n{row} " in type_in("outliers placed.zarr --count 1").out
    type_in(f"alike placed.zarr --row id={row + 1} --count 4 --columns cla* -o alike.csv")
    assert list(pd.read_csv("alike.csv")) == ["row_number", "id", "class", "difference"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("summarize placed.zarr -o stats.zarr", "names no format"),
        ("summarize placed.zarr --min-rows 3", "no meaning without --onto"),
        ("summarize wide.zarr", "not a projection"),
        ("compare placed.zarr known.zarr --edges low,high", "numbers and commas"),
        ("crosstab placed.zarr known.zarr", "same rows"),
        ("outliers placed.zarr --columns nothing", "nothing"),
        ("alike placed.zarr", "--row is missing"),
    ],
)
def test_refusals(line, message):
    assert message in refusal(line)
