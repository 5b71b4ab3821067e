"""The join by position, against astropy's `match_to_catalog_sky`."""

import numpy as np
import pandas as pd
import pytest
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.table import QTable
from hypothesis import given, settings
from hypothesis import strategies as st

import armillary as arm
from armillary.features.schema import Schema
from armillary.features.sky import find_position
from armillary.kernels.sky import SkyIndex
from command_line import type_in
from tables import contents

ARCSEC = 1 / 3600
SKY = {"join_on": "sky", "radius": "1arcsec"}


def scattered(rng, ra, dec, reach, count):
    """Positions up to `reach` degrees from a centre."""
    angles, distances = rng.uniform(0, 360, count), reach * np.sqrt(rng.random(count))
    return SkyCoord(ra, dec, unit="deg").directional_offset_by(
        angles * units.deg, distances * units.deg
    )


@settings(max_examples=40, deadline=None)
@given(
    ra=st.sampled_from([0, 360, 90]) | st.floats(0, 360),
    dec=st.sampled_from([-90, 0, 90]) | st.floats(-90, 90),
    radius=st.floats(-6, 0).map(lambda power: 10**power),
    turns=st.sampled_from([-1, 0, 1]),
    seed=st.integers(0, 99),
)
def test_the_index_finds_astropys_neighbours_anywhere(ra, dec, radius, turns, seed):
    rng = np.random.default_rng(seed)
    ours, theirs = (scattered(rng, ra, dec, 15 * radius, count) for count in (500, 150))
    nearest, first, _ = ours.match_to_catalog_sky(theirs)
    second = ours.match_to_catalog_sky(theirs, nthneighbor=2)[1]
    index = SkyIndex(theirs.ra.deg, theirs.dec.deg, radius)
    found = index.neighbours(ours.ra.deg + 360 * turns, ours.dec.deg)
    assert sorted(found.rows) == np.flatnonzero(first.deg <= radius).tolist()
    assert (found.nearest == nearest[found.rows]).all()
    assert found.separation == pytest.approx(first.deg[found.rows], abs=1e-12)
    assert (found.has_second == (second.deg[found.rows] <= radius)).all()


@pytest.mark.parametrize(("n_ours", "n_theirs", "dec"), [(900, 200, 0), (200, 900, -90)])
def test_either_table_may_be_the_large_one(n_ours, n_theirs, dec, tmp_path):
    rng = np.random.default_rng(0)
    ours, theirs = (scattered(rng, 0, dec, 30 * ARCSEC, count) for count in (n_ours, n_theirs))
    frames = {
        "a": pd.DataFrame({"ra": ours.ra.deg, "dec": ours.dec.deg}),
        "b": pd.DataFrame({"RA": theirs.ra.deg, "DEC": theirs.dec.deg, "n": range(n_theirs)}),
    }
    for name, frame in frames.items():
        frame.to_parquet(tmp_path / f"{name}.parquet", row_group_size=70)
    joined = arm.ingest(
        tmp_path / "a.parquet", tmp_path / "t.zarr", join=tmp_path / "b.parquet", **SKY
    )

    nearest, first, _ = ours.match_to_catalog_sky(theirs)
    second = ours.match_to_catalog_sky(theirs, nthneighbor=2)[1]
    pairs = pd.DataFrame({"n": nearest, "first": first.arcsec, "second": second.arcsec})
    pairs = pairs[pairs["first"] <= 1]
    rivals = pairs.groupby("n")["first"]
    ambiguous = pairs.index[(pairs["second"] <= 1) | (rivals.transform("size") > 1)]
    assert contents(joined)["n"] == [pairs["n"].get(row) for row in range(n_ours)]
    expected = pairs["first"].reindex(range(n_ours)).to_numpy()
    assert joined["separation_arcsec"].values == pytest.approx(expected, abs=1e-8, nan_ok=True)
    assert np.flatnonzero(joined["best_match"]).tolist() == sorted(rivals.idxmin())
    assert np.flatnonzero(joined["ambiguous_match"]).tolist() == ambiguous.tolist()
    assert joined.attrs["ingested"]["matches"] == {
        "matched": len(pairs),
        "ambiguous": len(ambiguous),
        "unmatched": n_ours - len(pairs),
        "joined_rows": n_theirs,
        "joined_rows_matched": rivals.ngroups,
    }
    assert find_position(Schema.of(joined)) == ("ra", "dec")


def test_a_spectrum_can_be_kept_for_its_nearest_row_alone(tmp_path):
    (tmp_path / "z.csv").write_text("RAJ2000,DEJ2000,z\n10:00:00,-00:30:00,1.5\n,,9\n")
    angles = (
        [150, 150, np.nan, 150] * units.deg,
        (-0.5 + np.r_[0.8, 0.2, 0, 5] * ARCSEC) * units.deg,
    )
    ours = QTable([range(4), *(one.to("rad") for one in angles)], names=["id", "x", "y"])
    options = {
        "join": tmp_path / "z.csv",
        "join_on": "sky",
        "radius": units.arcsec * 1,
        "sky": "x,y",
    }
    joined = arm.ingest(ours, tmp_path / "all.zarr", **options)
    assert contents(joined)["z"] == [1.5, 1.5, None, None]
    assert find_position(Schema.of(joined)).ra.startswith("x * 57.29")
    cone = "best_match and separation(150, -0.5) < 1"
    best = arm.ingest(ours, tmp_path / "best.zarr", **options, where=cone, columns="id,z")
    assert contents(best) == {"id": [1], "z": [1.5]}


def test_a_code_for_missing_positions_holds_in_both_tables(tmp_path):
    table = {"ra": [-999.0, 10], "dec": [-999.0, 5], "n": [1, 2]}
    with pytest.raises(arm.ArmillaryError, match="impossible declination of -999"):
        arm.ingest(table, tmp_path / "t.zarr", join=table, **SKY)
    missing = ["ra=-999", "dec=-999", 0]
    joined = contents(arm.ingest(table, tmp_path / "t.zarr", join=table, missing=missing, **SKY))
    assert (joined["n_joined"], joined["separation_arcsec"]) == ([None, 2], [None, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius": 1}, "needs a number and a unit"),
        ({"radius": "1parsec"}, "needs a number and a unit"),
        ({"radius": "0arcsec"}, "above 0 and at most 1 degree"),
        ({"radius": "5deg"}, "above 0 and at most 1 degree"),
        ({"radius": None}, "needs a radius"),
        ({"join_on": "ra"}, "only for a join by position"),
        ({"radius": "1mas"}, "No row of .* lies within 1mas"),
        ({"join": {"ra": [9, 9], "dec": [9, 9]}}, "No row of .* lies within"),
        ({"join": {"x": [1], "y": [2]}}, "no column known as a right ascension"),
        ({"sky": "ra,dec=a,b"}, "no column a"),
        ({"sky": "ra"}, "must name two columns"),
    ],
)
def test_a_doubtful_match_is_refused(options, message, tmp_path):
    given = {"join": {"ra": [1.0001], "dec": [2]}, **SKY, **options}
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.ingest({"ra": [1], "dec": [2]}, tmp_path / "t.zarr", **given)
    assert not list(tmp_path.iterdir())


def test_commands_and_recipes_print_the_counts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("id,ra,dec\n1,359.9999,0\n2,0.0001,0\n3,7,0\n4,,\n")
    (tmp_path / "b.csv").write_text("id,ra,dec\n3,0,0\n8,9,9\n")
    step = (
        'sources = "a.csv", output = "r.zarr", join = "b.csv", join-on = "sky", radius = "1arcsec"'
    )
    (tmp_path / "recipe.toml").write_text(f'steps.one = {{command = "ingest", {step}}}')
    for line in (
        "ingest a.csv -o t.zarr --join b.csv --join-on sky --radius 1arcsec",
        "run recipe.toml",
    ):
        said = "".join(type_in(line)[1:])
        assert "2 matched and 2 are unmatched. The matches are 1 of the 2 rows" in said
        assert "2 matched rows are ambiguous" in said
    by_id = type_in("ingest a.csv -o i.zarr --join b.csv --join-on id")
    assert "1 matched and 3 are unmatched." in by_id.out


def test_appended_rows_are_matched_within_the_same_radius(tmp_path):
    for name, ra in ("a", 1), ("b", 7):
        (tmp_path / f"{name}.csv").write_text(f"ra,dec\n{ra},0\n")
    options = {"join": {"ra": [1], "dec": [0], "z": [3]}, "append": True, **SKY}
    arm.ingest(tmp_path / "a.csv", tmp_path / "t.zarr", **options)
    with pytest.raises(arm.ArmillaryError, match='was made with radius="1arcsec"'):
        arm.ingest(tmp_path / "b.csv", tmp_path / "t.zarr", **options | {"radius": "2arcsec"})
    with pytest.warns(UserWarning, match="No row of|already holds"):
        grown = arm.ingest(
            tmp_path / "b.csv", tmp_path / "t.zarr", **options | {"radius": "1000mas"}
        )
    assert contents(grown)["z"] == [3, None]
