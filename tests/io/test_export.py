import csv
import json
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import qp
import tables_io
import xarray as xr
from astropy.io import fits, votable
from astropy.table import Table
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import random_array
from scipy.stats import norm

import armillary as arm
from armillary.io.projections import attach, write_projection
from armillary.io.readers.arrays import matrix_catalogue
from armillary.store.stores import write_store

pytestmark = pytest.mark.filterwarnings("ignore:It is strongly recommended that column names")

FORMATS = ["parquet", "fits", "vot", "csv", "tsv", "csv.gz", "ecsv"]
TYPED = FORMATS[:3]
IDS = 2**60 + np.arange(5)
MODEL = xr.Dataset(
    {
        "nodes": (("node", "feature"), [[20.0, 1.0], [21.0, 2.0], [22.0, 3.0]]),
        "latent": (("node", "axis"), [[0.0, 0.0], [1.0, 0.0], [2.0, 0.0]]),
        "hits": ("node", [2, 1, 1]),
    },
    {"feature": ["mag", "g - r"], "units": ("feature", ["mag", ""])},
    {"kind": "model", "surface": "plane"},
)


def catalogue():
    return xr.Dataset(
        {
            "id": ("row", IDS),
            "match": ("row", IDS + 1, {"mask": "match__null"}),
            "match__null": ("row", np.array([0, 1, 0, 0, 1], bool)),
            "mag": ("row", [20.5, np.nan, 0.1, 1e-29, 24], {"units": "mag", "description": "Kron"}),
            "[Fe/H]": ("row", np.arange(5, dtype="f4"), {"description": "<Iron> & 'more' " * 9}),
            "name": ("row", np.array(["007", 'a,"b"', "", "x\ty", "NGC 1"], object)),
            "is_star": ("row", np.array([1, 0, 0, 1, 1], bool)),
            "flux": (("row", "band"), np.arange(10.0).reshape(5, 2), {"units": "uJy"}),
        }
    ).chunk(row=2)


def placed(columns=None, coordinates=None, surface="plane"):
    if coordinates is None:
        coordinates = [[0, 0], [np.nan, np.nan], [1, 0.5], [2, 0], [0, 0.25]]
    results = xr.Dataset(
        {
            "coordinates": (("row", "axis"), np.array(coordinates, "f4")),
            "node": ("row", np.array([0, -1, 1, 2, 0], "i4")),
        },
        attrs={"surface": surface},
    )
    return attach(results, catalogue() if columns is None else columns, MODEL)


def read_back(path):
    """The columns as lists with None for nulls, by a library other than the one that wrote them."""
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pydict()
    if path.suffix in (".fits", ".vot", ".ecsv"):
        options = {"use_names_over_ids": True} if path.suffix == ".vot" else {}
        return {name: column.tolist() for name, column in Table.read(path, **options).items()}
    separator = "\t" if ".tsv" in path.name else ","
    options = {"dtype_backend": "pyarrow", "float_precision": "round_trip"}
    frame = pd.read_csv(path, sep=separator, dtype={"name": "string"}, **options)
    return pa.table(frame).to_pydict()


@pytest.fixture
def exported(tmp_path):
    def run(source, suffix, **options):
        arm.export(source, tmp_path / f"out.{suffix}", overwrite=True, **options)
        return read_back(tmp_path / f"out.{suffix}")

    return run


@pytest.mark.parametrize("suffix", FORMATS)
def test_results_and_columns_come_back_exactly(exported, suffix):
    table = exported(placed(), suffix)
    assert list(table)[:4] == ["map_x", "map_y", "node", "id"]
    assert table["map_y"] == [0, None, 0.5, 0, 0.25]
    assert table["node"] == [0, -1, 1, 2, 0]
    assert table["id"] == IDS.tolist()
    assert table["match"] == [2**60 + 1, None, 2**60 + 3, 2**60 + 4, None]
    assert table["mag"] == [20.5, None, 0.1, 1e-29, 24]
    assert table["[Fe/H]"] == [0, 1, 2, 3, 4]
    assert [name or "" for name in table["name"]] == ["007", 'a,"b"', "", "x\ty", "NGC 1"]
    assert table["is_star"] == [True, False, False, True, True]
    second = [pair[1] for pair in table["flux"]] if suffix in TYPED else table["flux[1]"]
    assert second == [1, 3, 5, 7, 9]
    assert "match__null" not in table


def test_units_and_descriptions_survive(tmp_path):
    for suffix in TYPED:
        arm.export(placed(), tmp_path / f"out.{suffix}")
        again = arm.open(tmp_path / f"out.{suffix}")
        assert again["mag"].attrs == {"units": "mag", "description": "Kron"}
        assert again["[Fe/H]"].attrs["description"] == ("<Iron> & 'more' " * 9).strip()
    assert Table.read(tmp_path / "out.fits")["flux"].unit == "uJy"
    assert Table.read(tmp_path / "out.vot")["mag"].description == "Kron"
    for_topcat = pq.read_schema(tmp_path / "out.parquet").metadata[b"IVOA.VOTable-Parquet.content"]
    assert b'name="flux" datatype="double" arraysize="2" unit="uJy"' in for_topcat


def test_ecsv_keeps_types_units_and_descriptions(tmp_path):
    arm.export(placed(), tmp_path / "out.ecsv")
    table = Table.read(tmp_path / "out.ecsv")
    assert (table["mag"].unit, table["mag"].description) == ("mag", "Kron")
    assert (table["flux[1]"].unit, table["[Fe/H]"].dtype, table["node"].dtype) == (
        "uJy",
        "f4",
        "i4",
    )
    arm.export(placed(), tmp_path / "out.ecsv.gz")
    assert arm.open(tmp_path / "out.ecsv.gz")["mag"].attrs == catalogue()["mag"].attrs


def test_hdf5_is_read_by_tables_io_and_comes_back_whole(tmp_path, exported):
    source = catalogue().assign(
        obs=("row", np.array(["α Cen", "", "a", "b", "c"], object)),
        var=(("row", "band"), np.arange(10, dtype="u8").reshape(5, 2), {"mask": "gaps"}),
        gaps=(("row", "band"), np.eye(5, 2, dtype=bool)),
    )
    arm.export(source, path := tmp_path / "out.hdf5")
    table = tables_io.read(str(path))
    assert_array_equal(table["id"], IDS)
    assert_array_equal(table["flux"], source["flux"])
    assert table["match"][table["match__null"]].tolist() == [-(2**63)] * 2
    assert table["obs"][0].decode() == "α Cen"
    assert arm.open(path)["mag"].attrs == source["mag"].attrs
    assert list(exported(path, "parquet").items()) == list(exported(source, "parquet").items())
    assert arm.export(source, tmp_path / "none.hdf5", where="id < 0") == 0


def test_qp_reads_each_row_s_distribution_and_id(tmp_path):
    rng = np.random.default_rng(0)
    parts = {"means": rng.normal(size=(5, 3)), "stds": rng.uniform(0.5, 1, (5, 3))}
    parts["weights"] = rng.dirichlet([1, 1, 1], 5)
    marked = {
        name: (("row", "peak"), values, {"qp": {"pdf_name": "mixmod", "parameter": name}})
        for name, values in parts.items()
    }
    write_store(catalogue().assign(marked), store := tmp_path / "rows.zarr", kind="catalogue")
    arm.export(store, path := tmp_path / "out.qp.hdf5", where="is_star")
    found, kept = qp.read(str(path)), [0, 3, 4]
    densities = parts["weights"] * norm.pdf(0.3, parts["means"], parts["stds"])
    assert_allclose(found.pdf(0.3).ravel(), densities.sum(1)[kept])
    assert_array_equal(found.ancil["id"], IDS[kept])
    assert found.ancil["name"].tolist() == ["007", "x\ty", "NGC 1"]
    with pytest.raises(arm.ArmillaryError, match="lack their stds"):
        arm.export(store, path, exclude="stds", overwrite=True)
    with pytest.raises(arm.ArmillaryError, match="these rows have none"):
        arm.export(catalogue(), path, overwrite=True)


def test_files_meet_their_standards_and_name_their_source(tmp_path):
    source = placed().drop_vars("flux").assign_attrs(id="abc")
    for suffix in TYPED:
        arm.export(source, tmp_path / f"out.{suffix}", exclude="[Fe/H]")
    with fits.open(tmp_path / "out.fits") as file:
        file.verify("exception")
        notes = [file[1].header["PROVENAN"]]
    notes += [
        votable.parse(tmp_path / "out.vot", verify="exception").get_first_table().infos[0].value
    ]
    notes += [pq.read_schema(tmp_path / "out.parquet").metadata[b"provenance"]]
    assert [json.loads(note)["source"] for note in notes] == ["abc"] * 3


def test_pandas_does_not_round_ids_with_nulls(tmp_path):
    arm.export(placed(), tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet")["match"].dropna().tolist()[1] == 2**60 + 3


@pytest.mark.parametrize("suffix", TYPED)
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_extreme_integers_are_never_taken_for_nulls(exported, suffix, dtype):
    values = np.array([np.iinfo(dtype).min, 0, np.iinfo(dtype).max], dtype)
    nulls = np.array([0, 1, 0], bool)
    table = exported(xr.Dataset({"n": ("row", values, {"mask": "m"}), "m": ("row", nulls)}), suffix)
    low, gap, high = table["n"]
    assert (int(low), gap or None, int(high)) == (values[0], None, values[2])


@pytest.mark.parametrize("suffix", FORMATS)
def test_text_beyond_ascii_and_dates(exported, suffix):
    dates = np.array(["2020-01-02T03:04:05", "NaT"], "M8[s]")
    names = np.array(["α Cen", "Ångström"], object)
    table = exported(xr.Dataset({"name": ("row", names), "when": ("row", dates)}), suffix)
    assert table["name"] == names.tolist()
    assert pd.Timestamp(table["when"][0]) == dates[0]
    assert not table["when"][1]


def test_formulas_stay_text_in_a_spreadsheet(tmp_path):
    risky = ["=1+1", "@SUM(A1)", "+cmd|x", "-2+3", " =A1", "\t=A1"]
    harmless = ["-05:12:30.5", "+12", "a=b", "-"]
    table = xr.Dataset({"=name": ("row", np.array(risky + harmless, object))})
    arm.export(table, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        cells = [row[0] for row in csv.reader(file)]
    assert cells == ["'=name", *(f"'{text}" for text in risky), *harmless]
    arm.export(table, tmp_path / "out.parquet")
    assert read_back(tmp_path / "out.parquet") == {"=name": risky + harmless}


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_text_that_was_marked_for_spreadsheets_reads_back_as_it_was(suffix, tmp_path):
    table = {"-log10(p)": [1.5, 2, 3, 4], "'=note": ["-/-", "'=A1", "'quoted'", "@home"]}
    arm.export(table, tmp_path / f"out.{suffix}")
    found = arm.open(tmp_path / f"out.{suffix}")
    assert {name: column.values.tolist() for name, column in found.items()} == table


def test_a_lone_column_keeps_its_empty_rows(exported):
    assert exported(catalogue(), "csv", columns="mag") == {"mag": [20.5, None, 0.1, 1e-29, 24]}
    assert list(exported(catalogue(), "csv", columns="mag, id")) == ["mag", "id"]


@pytest.mark.parametrize("suffix", FORMATS)
def test_columns_and_rows_can_be_chosen(exported, suffix):
    options = {"columns": ["i*", "flux[1]"], "exclude": ["map_*", "is_star"]}
    table = exported(placed(), suffix, where="mag > 1 and node >= 0", **options)
    assert table == {"node": [0, 0], "id": [IDS[0], IDS[4]], "flux[1]": [1, 9]}
    assert exported(placed(), suffix, where="node > 9", **options) == {key: [] for key in table}


def test_a_sentinel_never_passes_a_filter_unnoticed(exported):
    mags = xr.Dataset({"mag": ("row", np.r_[np.linspace(20, 25, 200), [99.0] * 20])})
    with pytest.raises(arm.ArmillaryError, match="99"):
        exported(mags, "csv", where="mag > 24.99")
    assert exported(mags, "csv", where="mag > 24.99", missing=99) == {"mag": [25]}


def test_a_sphere_gets_longitude_and_latitude(exported):
    points = [[1, 0, 0], [0, 1, 0], [0, 0, -1], [0, -(0.5**0.5), 0.5**0.5], [np.nan] * 3]
    table = exported(placed(coordinates=points, surface="sphere"), "parquet", prefix="pps")
    assert_allclose(table["pps_lon"][:4], [0, 90, 0, -90], atol=1e-4)
    assert_allclose(table["pps_lat"][:4], [0, 0, -90, 45], atol=1e-4)
    assert table["pps_z"][2] == -1
    assert table["pps_lon"][4] is None


def test_nodes_of_a_model_or_of_a_projection(exported):
    expected = {"map_x": [0, 1, 2], "map_y": [0, 0, 0], "node": [0, 1, 2], "hits": [2, 1, 1]}
    expected |= {"mag": [20, 21, 22], "g - r": [1, 2, 3]}
    assert exported(MODEL, "fits") == exported(placed(), "csv", nodes=True) == expected
    with pytest.raises(arm.ArmillaryError, match="no nodes"):
        exported(catalogue(), "csv", nodes=True)


def test_nodes_of_fitted_maps(exported, tmp_path):
    rows = np.random.default_rng(0).normal(size=(50, 1000))
    som = arm.SOM(grid=(2, 3), max_iter=2).fit(rows)
    assert_array_equal(exported(som, "fits")["features"], som.nodes_)
    sky = xr.Dataset({name: ("row", rows[:, n], {"units": "mag"}) for n, name in enumerate("ugri")})
    pps = arm.PPS(n_nodes=20, max_iter=2, features="*").fit(sky)
    table = exported(pps, "vot")
    assert_allclose(np.sin(np.radians(table["map_lat"])), pps.latent_[:, 2], atol=1e-6)
    assert_array_equal(table["g"], pps.nodes_[:, 1])
    assert Table.read(tmp_path / "out.vot")["g"].unit == "mag"


def test_a_wide_sparse_matrix_is_written_only_on_request(exported):
    counts = random_array((5, 1000), density=0.5, rng=0)
    source = placed(matrix_catalogue(counts))
    with pytest.warns(UserWarning, match="sparse matrix X"):
        assert list(exported(source, "csv")) == ["map_x", "map_y", "node"]
    assert exported(source, "fits", columns="x7")["x7"] == counts.toarray()[:, 7].tolist()
    assert_array_equal(exported(source, "fits", columns="X")["X"], counts.toarray())


@given(
    sizes=st.lists(st.integers(0, 7), min_size=1, max_size=5),
    suffix=st.sampled_from(FORMATS),
    width=st.integers(1, 4),
)
def test_the_file_does_not_depend_on_the_blocks(tmp_path_factory, sizes, suffix, width):
    numbers = np.arange(sum(sizes))
    names = np.array(["n" * width + str(n) for n in numbers], object)
    table = xr.Dataset({"n": ("row", numbers), "name": ("row", names)}).chunk(row=tuple(sizes))
    path = tmp_path_factory.mktemp("blocks") / f"out.{suffix}"
    assert arm.export(table, path) == len(numbers)
    assert read_back(path) == {"n": numbers.tolist(), "name": names.tolist()}


@pytest.mark.parametrize("suffix", ["parquet", "fits", "vot", "hdf5"])
def test_memory_holds_a_few_blocks(tmp_path, suffix):
    table = xr.Dataset({"x": ("row", da.arange(2**22, chunks=2**15, dtype=float))})
    arm.export(table.head(row=1), tmp_path / f"imports.{suffix}")
    tracemalloc.start()
    arm.export(table, tmp_path / f"out.{suffix}")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 4


def test_stores_are_exported_through_worker_processes(client, tmp_path, exported):
    write_store(catalogue(), tmp_path / "sky.zarr", kind="catalogue")
    write_projection(placed(arm.open(tmp_path / "sky.zarr")), tmp_path / "placed.zarr")
    for suffix in "fits", "csv.gz":
        assert exported(tmp_path / "placed.zarr", suffix, where="node == 0")["id"] == [*IDS[::4]]


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_failure_leaves_the_old_file(tmp_path, suffix):
    def fail_late(block):
        if 90 in block:
            raise OSError("No space left on device")
        return block

    path = tmp_path / f"out.{suffix}"
    path.write_text("old")
    table = xr.Dataset({"x": ("row", da.arange(100, chunks=10).map_blocks(fail_late))})
    with pytest.raises(arm.ArmillaryError, match="overwrite=True"):
        arm.export(table, path)
    with pytest.raises(arm.ArmillaryError, match="No space"):
        arm.export(table, path, overwrite=True)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_the_input_is_never_replaced(tmp_path):
    arm.export(catalogue(), tmp_path / "sky.parquet")
    for source in tmp_path / "sky.parquet", placed(arm.open(tmp_path / "sky.parquet")):
        with pytest.raises(arm.ArmillaryError, match="destroy the input"):
            arm.export(source, tmp_path / "sky.parquet", overwrite=True)


@pytest.mark.parametrize(
    ("source", "name", "options", "message"),
    [
        (placed(), "out.xlsx", {}, "names no format"),
        (placed(), "out.csv", {"columns": "magg"}, "no column magg. The closest: mag"),
        (placed(), "out.csv", {"exclude": "*"}, "No column"),
        (placed(), "out.h5ad", {}, "--into"),
        (placed(catalogue().rename(mag="map_x")), "out.csv", {}, "`prefix`"),
        (catalogue().rename(mag="m" * 70), "out.fits", {}, "68 characters"),
        (xr.Dataset({f"c{n}": ("row", [1]) for n in range(1000)}), "out.fits", {}, "999 columns"),
    ],
)
def test_what_cannot_be_written_is_refused(tmp_path, source, name, options, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.export(source, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
