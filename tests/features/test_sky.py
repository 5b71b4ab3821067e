"""Finding a table's position on the sky, and the functions of positions in expressions."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Column, Table
from astropy_healpix import HEALPix

import armillary as arm
from armillary.errors import ArmillaryError
from armillary.features.reader import ColumnReader
from armillary.features.schema import Schema
from armillary.features.sky import find_position
from command_line import type_in

RNG = np.random.default_rng(0)
RA = np.r_[0, 360, 0, 180, 359.9999999, RNG.uniform(0, 360, 300)]
DEC = np.r_[0, 0, 90, -90, -0.3, np.degrees(np.arcsin(RNG.uniform(-1, 1, 300)))]
SKY = SkyCoord(RA, DEC, unit="deg")


def position_of(*names, **attrs):
    columns = {name: ("row", [1.0], attrs.get(name, {})) for name in (*names, *attrs)}
    return find_position(Schema.of(xr.Dataset(columns)))


def reader_of(**columns):
    return ColumnReader(xr.Dataset({name: ("row", *given) for name, given in columns.items()}))


@pytest.mark.parametrize(
    "names",
    [
        "ra dec ra_err dec_err pmra pmdec",
        "RA Dec",
        "RAJ2000 DEJ2000 e_RAJ2000",
        "_RAJ2000 _DEJ2000 RAJ2000 DEJ2000",
        "ALPHA_J2000 DELTA_J2000 ALPHAWIN_J2000 DELTAWIN_J2000",
        "RA_ICRS DE_ICRS",
        "coord_ra coord_dec",
        "raMean decMean",
        "ra dec ra_joined dec_joined",
    ],
)
def test_the_usual_names_are_found(names):
    assert position_of(*names.split()[::-1]) == tuple(names.split()[:2])


def test_ucds_and_units_tell_what_names_do_not():
    main = {"a": {"ucd": "pos.eq.ra;meta.main"}, "d": {"ucd": "POS_EQ_DEC_MAIN"}}
    assert position_of("ra", "dec", **main, e={"ucd": "stat.error;pos.eq.ra"}) == ("a", "d")
    degrees = {"units": "deg"}
    found = position_of(in_ra=degrees, in_dec=degrees, in_ra_err=degrees, ra_a={"units": "mas"})
    assert found == ("in_ra", "in_dec")
    old = {"RA1950": main["a"], "DE1950": main["d"]}
    assert position_of("_RAJ2000", "_DEJ2000", **old) == ("_RAJ2000", "_DEJ2000")


@pytest.mark.parametrize(
    ("names", "attrs", "message"),
    [
        ("ra dec RAJ2000 DEJ2000", {}, "could be any of ra, RAJ2000"),
        ("ra", {}, "no column known as a declination"),
        ("alpha delta ra_err dec_err", {}, "no column known as a right ascension"),
        ("dec", {"ra": {"units": "Bq"}}, "is in Bq"),
    ],
)
def test_a_doubtful_position_is_refused(names, attrs, message):
    with pytest.raises(ArmillaryError, match=message):
        position_of(*names.split(), **attrs)


@pytest.mark.parametrize("suffix", ["vot", "ecsv", "fits", "parquet"])
def test_units_and_ucds_survive_a_file_a_store_and_an_export(suffix, tmp_path):
    ucds, path = ["pos.eq.ra", "pos.eq.dec"], tmp_path / f"a.{suffix}"
    columns = [
        Column([0.5], n, unit="rad", meta={"ucd": u}) for n, u in zip("ab", ucds, strict=True)
    ]
    Table(columns).write(path, format="votable" if suffix == "vot" else None)
    for number, ucd in enumerate(ucds * (suffix == "fits"), 1):
        fits.setval(path, f"TUCD{number}", value=ucd, ext=1)
    arm.export(arm.ingest(path, tmp_path / "a.zarr"), tmp_path / f"b.{suffix}")
    reader = ColumnReader(arm.open(tmp_path / f"b.{suffix}"))
    for text in find_position(reader.schema):
        assert np.asarray(reader.evaluate(text)) == pytest.approx([np.degrees(0.5)], rel=1e-15)


def sexagesimal(separator):
    text = {"sep": separator, "precision": 7}
    return {
        "RA": (SKY.ra.to_string("hour", **text).astype(object),),
        "Dec": (SKY.dec.to_string(alwayssign=True, **text).astype(object),),
    }


def in_parts():
    hours, degrees = SKY.ra.hms, SKY.dec.signed_dms
    values = [*hours, np.where(degrees.sign < 0, "-", "+").astype(object), *degrees[1:]]
    names = ["RAh", "RAm", "RAs", "DE-", "DEd", "DEm", "DEs"]
    return {name: (one,) for name, one in zip(names, values, strict=True)}


@pytest.mark.parametrize(
    "columns",
    [
        {"ra": (RA,), "dec": (DEC,)},
        {"ra": (SKY.ra.rad, {"units": "rad"}), "dec": (SKY.dec.rad, {"units": "rad"})},
        {"ra": (SKY.ra.hour, {"units": "h"}), "dec": (DEC, {"units": "deg"})},
        *map(sexagesimal, [":", " ", "fromunit"]),
        in_parts(),
    ],
)
def test_separations_are_astropys_in_any_unit(columns):
    reader, expected = reader_of(**columns), SKY.separation(SkyCoord(0.25, -0.5, unit="deg")).deg
    own = f"{', '.join(columns)}, " * (len(columns) == 2)
    for given in ("0.25, -0.5", "'00:01:00', '-00:30'", f"{own}0.25, -0.5"):
        assert reader.evaluate(f"separation({given})") == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("order", [0, 6, 29])
def test_pixels_are_exact_in_comparisons(order):
    reader = reader_of(ra=(np.r_[RA, np.nan],), dec=(np.r_[DEC, 0],))
    pixels = HEALPix(2**order, "nested").lonlat_to_healpix(SKY.ra, SKY.dec)
    for chosen in (pixels[-3:], pixels[-3:] + 1):
        selected = reader.select(f"healpix({order}) in {chosen.tolist()}")
        assert selected.tolist() == [*np.isin(pixels, chosen), False]
    others = reader.select(f"healpix(ra, dec, {order}) != {pixels[7]}")
    assert others.tolist() == [*(pixels != pixels[7]), False]


def test_missing_positions_give_missing_values():
    reader = reader_of(ra=([1, -999, np.nan, 1],), dec=(np.array(["1:00"] * 3 + [""], object),))
    for text in ("separation(0, 0)", "healpix(3)"):
        values = reader.with_missing({"ra": -999}).evaluate(text)
        assert np.isnan(values).tolist() == [False, True, True, True]


@pytest.mark.parametrize(
    ("dec", "text", "message"),
    [
        (120.0, "healpix(3)", "ra, dec has the impossible declination of 120"),
        (0.0, "separation(10, 91)", "impossible declination of 91"),
        ("12.5x", "healpix(3)", "dec holds '12.5x', which is not an angle"),
        ("+10:75:00", "healpix(3)", "not an angle"),
        (0.0, "separation('150:00:00', 2)", "in hours"),
        (0.0, "healpix(64)", "an order from 0 to 29"),
        (0.0, "healpix(5, ra, dec)", "an order from 0 to 29"),
    ],
)
def test_impossible_positions_and_orders_are_refused(dec, text, message):
    cells = np.array([dec], object if isinstance(dec, str) else float)
    with pytest.raises(ArmillaryError, match=message):
        reader_of(ra=([1.0],), dec=(cells,)).evaluate(text)


@pytest.mark.parametrize("order", [5, 29])
def test_rows_are_counted_by_pixel_in_a_catalogue_and_in_a_projection(order, tmp_path):
    rng = np.random.default_rng(order)
    rows = pd.DataFrame(
        rng.uniform([0, -90, 0], [360, 90, 1], (9000, 3)), columns=["ra", "dec", "z"]
    )
    rows.loc[::100, "ra"] = np.nan
    known = rows.dropna()
    pixels = HEALPix(2**order, "nested").lonlat_to_healpix(
        known["ra"].to_numpy() * units.deg, known["dec"].to_numpy() * units.deg
    )
    expected = known.groupby(pixels)["z"].agg(["size", "mean"])
    assert len(expected) > 5000
    catalogue = arm.ingest(rows, tmp_path / "a.zarr")
    placed = arm.SOM(features=["dec", "z"], grid=(2, 2), max_iter=1).fit(rows).project(catalogue)
    arm.write_projection(placed, tmp_path / "b.zarr")
    for source, flag in ("a.zarr", "--by"), ("b.zarr", "--per"):
        output = tmp_path / f"{source}.parquet"
        type_in(f"summarize {tmp_path / source} {flag} healpix({order}) --columns z -o {output}")
        found = pd.read_parquet(output)
        assert found[f"healpix({order})"].tolist() == expected.index.tolist()
        assert found["rows"].tolist() == expected["size"].tolist()
        assert found["z_mean"].to_numpy() == pytest.approx(expected["mean"].to_numpy())


def test_cells_of_any_column_combine_with_groups_and_conditions():
    rows = {"group": ["b", "a", "", "a", "c"], "kind": [1, 1, 1, 2, 1], "z": [1.0, 2, 3, 4, 5]}
    found = arm.summarize(rows, "z", per="group", by="kind", where="z < 5")
    assert found["group_"].values.tolist() == ["a", "b"]
    assert found["z_mean"].fillna(0).values.tolist() == [[2, 4], [1, 0]]
