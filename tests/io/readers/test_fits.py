import gzip

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from numpy.testing import assert_array_equal

import armillary as arm
from armillary.io.readers import fits as reader
from armillary.store import columns
from tables import contents


def write(path, *tables):
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(path)
    return path


def stars(name="STARS", n=3):
    return fits.BinTableHDU(Table({"x": np.arange(n) + len(name)}), name=name)


def test_every_kind_of_column(tmp_path):
    hdu = fits.BinTableHDU.from_columns(
        [
            fits.Column("id", "K", null=-1, array=[2**60 + 1, -1]),
            fits.Column("u16", "I", bzero=2**15, array=np.array([0, 65535], "u2")),
            fits.Column("u64", "K", bzero=2**63, array=np.array([1, 2**64 - 1], "u8")),
            fits.Column("packed", "I", array=[4, -32768], null=-32768),
            fits.Column("tiny", "B", array=[0, 255]),
            fits.Column("name", "6A", array=["M 31", ""]),
            fits.Column("good", "L", array=[True, False]),
            fits.Column("bits", "3X", array=[[True, False, True], [False, True, True]]),
            fits.Column("[Fe/H]", "E", unit="dex", array=[0.5, np.nan]),
            fits.Column("flux", "2J", null=9, array=[[1, 9], [3, 4]]),
            fits.Column("stamp", "6E", dim="(3,2)", array=np.arange(12).reshape(2, 2, 3)),
            fits.Column("curve", "PE()", array=[np.ones(2), np.ones(3)]),
            fits.Column("last", "D", array=[1e-300, 2]),
        ]
    )
    path = write(tmp_path / "t.fits", hdu)
    for key, value in {"TSCAL4": 0.5, "TZERO4": 10, "TZERO5": -128, "TCOMM9": "Iron"}.items():
        fits.setval(path, key, value=value, ext=1)
    with pytest.warns(UserWarning, match="left out curve"):
        sky = arm.ingest(path, tmp_path / "t.zarr")
    assert contents(sky) == {
        "id": [2**60 + 1, None],
        "u16": [0, 65535],
        "u64": [1, 2**64 - 1],
        "packed": [12.0, None],
        "tiny": [-128, 127],
        "name": ["M 31", ""],
        "good": [True, False],
        "bits": [[True, False, True], [False, True, True]],
        "[Fe/H]": [0.5, None],
        "flux": [[1, None], [3, 4]],
        "stamp": np.arange(12).reshape(2, 2, 3).tolist(),
        "last": [1e-300, 2],
    }
    assert sky["[Fe/H]"].attrs == {"units": "dex", "description": "Iron"}
    assert sky["[Fe/H]"].dtype == np.float32


@pytest.mark.parametrize("name", ["t.fits", "t.fits.gz"])
def test_many_pieces_agree_with_astropy(name, tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_ROWS", 1500)
    monkeypatch.setattr(reader, "PIECE_BYTES", 70_000)
    monkeypatch.setattr(reader, "TILE_BYTES", 1)
    rng = np.random.default_rng(0)
    table = Table({"id": np.arange(9999), "flux": rng.normal(size=(9999, 3)).astype("f4")})
    table.write(tmp_path / name)
    for sky in arm.open(tmp_path / name), arm.ingest(tmp_path / name, tmp_path / "t.zarr"):
        assert_array_equal(sky["id"], table["id"])
        assert_array_equal(sky["flux"], table["flux"])


def test_one_of_several_tables_is_chosen_not_guessed(tmp_path):
    path = write(tmp_path / "t.fits", stars(), fits.ImageHDU(np.ones((2, 2))), stars("GALAXIES"))
    with pytest.raises(arm.ArmillaryError, match=r"several tables.*`table`: 1 STARS, 3 GALAXIES"):
        arm.open(path)
    for table in 3, "3", "galaxies":
        assert contents(arm.open(path, table=table)) == {"x": [8, 9, 10]}
    with pytest.raises(arm.ArmillaryError, match="no table 2"):
        arm.open(path, table=2)


def test_the_chips_of_an_ldac_mosaic_make_one_catalogue(tmp_path):
    chips = [stars(name, n) for n in (1, 2) for name in ("LDAC_IMHEAD", "LDAC_OBJECTS")]
    path = write(tmp_path / "t.cat", *chips)
    assert contents(arm.open(path)) == {"x": [12, 12, 13]}
    assert contents(arm.open(path, table=4)) == {"x": [12, 13]}


def test_a_text_extension(tmp_path):
    hdu = fits.TableHDU.from_columns(
        [
            fits.Column("n", "I4", array=[1, 2]),
            fits.Column("x", "F6.2", unit="mag", array=[1.25, 3]),
        ]
    )
    assert contents(arm.open(write(tmp_path / "t.fits", hdu))) == {"n": [1, 2], "x": [1.25, 3]}


@pytest.mark.parametrize(
    ("spoil", "name", "message"),
    [
        (lambda whole: whole[:9000], "t.fits", "cut short"),
        (lambda whole: gzip.compress(whole[:9000]), "t.fits.gz", "cut short"),
        (lambda whole: whole[:4000], "t.fits", "cut short"),
        (lambda whole: whole[:2880], "t.fits", "holds no table"),
        (lambda whole: b"a,b\n1,2\n" * 999, "t.fits", "is not FITS.*`format`"),
    ],
)
def test_damage_is_named(spoil, name, message, tmp_path):
    whole = write(tmp_path / "whole.fits", stars(n=2000)).read_bytes()
    (tmp_path / name).write_bytes(spoil(whole))
    with pytest.raises(arm.ArmillaryError, match=f"{name}.*{message}"):
        arm.ingest(tmp_path / name, tmp_path / "t.zarr")
    assert not (tmp_path / "t.zarr").exists()


def test_text_ends_at_a_nul(tmp_path):
    names = np.array([b"M 31 \0old", b"\0stale", b"NGC 12345"])
    path = tmp_path / "t.fits"
    hdu = fits.BinTableHDU(Table({"name": [b"#" * 9] * 3, "pair": [[b"#" * 9, b"b"]] * 3}))
    content = write(path, hdu).read_bytes()
    for name in np.repeat(names, 2):
        content = content.replace(b"#" * 9, name.ljust(9, b"\0"), 1)
    path.write_bytes(content)
    wanted = ["M 31", "", "NGC 12345"]
    assert contents(arm.open(path)) == {"name": wanted, "pair": [[name, "b"] for name in wanted]}


@pytest.mark.parametrize(
    ("card", "message"),
    [
        ("TTYPE2  = 'x'", "Column 2 of .* is named 'x', as column 1 is"),
        ("COMMENT", "Column 2 of .* has no name"),
        ("ZTABLE  =                    T", "compressed by fpack"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(card, message, tmp_path):
    content = write(tmp_path / "t.fits", fits.BinTableHDU(Table({"x": [1], "y": [2]}))).read_bytes()
    start = content.index(b"TTYPE2")
    (tmp_path / "t.fz").write_bytes(
        content[:start] + card.ljust(80).encode() + content[start + 80 :]
    )
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.open(tmp_path / "t.fz")
