import json
import warnings

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import armillary as arm
from armillary.parallel.lazy import lazy_column
from armillary.store import columns
from armillary.store.columns import visible
from armillary.store.stores import write_store
from surveying import evaluate

NAMES = ["[Fe/H]", "id", "ID", "zarr.json", "..", "__x", "a b", "µ", "model", "x" * 400, "a%2Fb"]


def sky(n=1000):
    rng = np.random.default_rng(0)
    return xr.Dataset(
        {
            "mag": ("row", rng.normal(size=n).astype("f4"), {"units": "mag"}),
            "id": ("row", 2**60 + np.arange(n), {"mask": "id__null"}),
            "id__null": ("row", np.arange(n) % 7 == 0),
            "name": ("row", np.array([f"é{i}" for i in range(n)], object)),
            "seen": ("row", np.arange(n).astype("M8[s]")),
            "flux": (("row", "band"), rng.normal(size=(n, 3))),
            "scalar": ((), 2.5),
            "nothing": ("none", np.empty(0)),
        },
        coords={"band": ["g", "r", "i"], "wavelength": ("band", [4.7, 6.2, 7.5])},
        attrs={"features": {"features": ["mag"]}, "count": np.int64(3)},
    )


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_ROWS", 16)


@pytest.mark.parametrize("n", [0, 1, 1000])
def test_we_and_plain_xarray_read_back_what_was_written(tmp_path, small_blocks, n):
    write_store(sky(n).chunk(row=77), tmp_path / "a.zarr", kind="catalogue")
    ours = arm.open(tmp_path / "a.zarr")
    xr.testing.assert_equal(ours, sky(n))
    assert ours.attrs["features"] == {"features": ["mag"]}
    assert ours["mag"].attrs == {"units": "mag"}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plain = xr.open_zarr(tmp_path / "a.zarr").load()
    assert set(plain.coords) == {"band", "wavelength"}
    for name in sky().variables:
        assert plain[name].values.tolist() == sky(n)[name].values.tolist()


def test_any_name_survives(tmp_path):
    table = xr.Dataset({name: ("row", [number]) for number, name in enumerate(NAMES)})
    write_store(table, tmp_path / "a.zarr", kind="catalogue")
    xr.testing.assert_equal(arm.open(tmp_path / "a.zarr"), table)
    folders = {path.name.lower() for path in (tmp_path / "a.zarr").iterdir() if path.is_dir()}
    assert len(folders) == len(xr.open_zarr(tmp_path / "a.zarr")) == len(NAMES)


@given(rows=st.slices(100))
def test_any_slice_matches_numpy(rows):
    values = np.arange(200).reshape(100, 2)
    lazy = lazy_column(lambda a, b: values[a:b], (30, 30, 40), values, "slices")
    assert_array_equal(lazy[rows, 1].compute(scheduler="sync"), values[rows, 1])


def test_each_block_is_computed_once(tmp_path, small_blocks):
    calls = []
    pairs = da.zeros((160, 2), chunks=(10, 2)).map_blocks(
        lambda block: calls.append(1) or block, meta=np.empty((0, 0))
    )
    table = xr.Dataset({"a": ("row", pairs[:, 0]), "b": ("row", pairs[:, 1])})
    write_store(table, tmp_path / "a.zarr", kind="catalogue")
    assert len(calls) == 16


def test_worker_processes_write_and_read(tmp_path, small_blocks, client):
    write_store(sky().chunk(row=100), tmp_path / "a.zarr", kind="catalogue")
    xr.testing.assert_equal(arm.open(tmp_path / "a.zarr").compute(), sky())


def test_reading_fuses_into_one_task_a_block(tmp_path, small_blocks):
    write_store(sky(64), tmp_path / "a.zarr", kind="catalogue")
    stored = arm.open(tmp_path / "a.zarr")
    (total,) = dask.optimize(stored["mag"].data + stored["id"].data)
    assert len(total.dask) == 4


def test_nulls_become_nan_and_masks_are_hidden():
    assert visible(sky()) == ["mag", "id", "name", "seen", "flux"]
    assert np.isnan(evaluate(sky(), "id")).sum() == 143


def test_an_open_store_does_not_read_its_replacement(tmp_path):
    write_store(sky(), tmp_path / "a.zarr", kind="catalogue")
    stale = arm.open(tmp_path / "a.zarr")
    write_store(sky(), tmp_path / "a.zarr", kind="catalogue", overwrite=True)
    with pytest.raises(arm.ArmillaryError, match="was replaced"):
        stale["mag"].compute()


def zero_some_bytes(path):
    content = path.read_bytes()
    middle = len(content) // 2
    path.write_bytes(content[:middle] + bytes(32) + content[middle + 32 :])


@pytest.mark.parametrize("column", ["mag", "name", "seen"])
@pytest.mark.parametrize(
    "harm", [lambda p: p.unlink(), lambda p: p.write_bytes(p.read_bytes()[:99]), zero_some_bytes]
)
def test_a_lost_cut_or_altered_chunk_is_an_error_even_for_one_row(tmp_path, harm, column):
    write_store(sky(), tmp_path / "a.zarr", kind="catalogue")
    harm(tmp_path / f"a.zarr/{column}/c.0")
    with pytest.raises(arm.ArmillaryError, match=rf"{column} in .*a.zarr.*damaged.*Copy the store"):
        arm.open(tmp_path / "a.zarr")[column][3].compute()


@pytest.mark.parametrize("value", [0, 1, np.nan, False, True, "", np.datetime64("NaT", "s")])
def test_a_chunk_of_one_value_is_stored(tmp_path, small_blocks, value):
    table = xr.Dataset({"a": ("row", np.full(32, value))})
    write_store(table, tmp_path / "a.zarr", kind="catalogue")
    xr.testing.assert_equal(arm.open(tmp_path / "a.zarr"), table)


def test_the_settings_of_zarr_neither_change_nor_switch_off_checksums(tmp_path):
    before = zarr.config.to_dict()
    write_store(sky(), tmp_path / "a.zarr", kind="catalogue")
    arm.open(tmp_path / "a.zarr").load()
    assert zarr.config.to_dict() == before
    zero_some_bytes(tmp_path / "a.zarr/mag/c.0")
    unchecked = zarr.config.set({"codec_pipeline.validate_checksums": False})
    with unchecked, pytest.raises(arm.ArmillaryError, match="checksum"):
        arm.open(tmp_path / "a.zarr").load()


@pytest.fixture
def sharded(tmp_path, small_blocks):
    """A store as 0.2.0 wrote a large one: several chunks in a file, and no checksums."""
    path = tmp_path / "old.zarr"
    write_store(sky(100)[["mag", "name", "seen"]], path, kind="catalogue")
    root = json.loads((path / "zarr.json").read_text())
    root["attributes"]["format_version"] = 1
    for name in "mag", "name", "seen":
        before = zarr.open_array(path / name)
        values, (serializer, blosc, _) = before[:], before.metadata.codecs
        shards = zarr.codecs.ShardingCodec(
            chunk_shape=(16,), codecs=[serializer, blosc], index_codecs=[zarr.codecs.BytesCodec()]
        )
        zarr.create_array(
            path / name,
            data=values,
            chunks=(64,),
            serializer=shards,
            compressors=None,
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=["row"],
            overwrite=True,
        )
        metadata = json.loads((path / name / "zarr.json").read_text())
        root["consolidated_metadata"]["metadata"][name] = metadata
    (path / "zarr.json").write_text(json.dumps(root))
    return path


@pytest.mark.parametrize("column", ["mag", "name"])
@pytest.mark.parametrize(
    "harm",
    [
        lambda p: p.unlink(),
        lambda p: p.write_bytes(p.read_bytes()[:99]),
        lambda p: p.write_bytes(p.read_bytes()[:-64] + b"\xff" * 64),
        lambda p: p.write_bytes(p.read_bytes()[:-64] + bytes(64)),
    ],
)
def test_a_lost_or_cut_shard_of_an_old_store_is_an_error(sharded, harm, column):
    harm(sharded / column / "c.1")
    with pytest.raises(arm.ArmillaryError, match="missing or damaged"):
        arm.open(sharded)[column].compute()


def test_an_old_store_is_read_and_gains_checksums_when_appended_to(sharded):
    rows = sky(100)[["mag", "name", "seen"]]
    xr.testing.assert_equal(arm.open(sharded), rows)
    grown = arm.ingest(rows, sharded, append=True)
    xr.testing.assert_equal(grown, xr.concat([rows, rows], "row"))
    assert zarr.open_array(sharded / "mag").metadata.codecs[-1] == zarr.codecs.Crc32cCodec()


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("how", ["xarray", "xarray, unconsolidated", "zarr"])
def test_rows_appended_elsewhere_are_refused_and_the_advice_keeps_them(tmp_path, how):
    path = tmp_path / "a.zarr"
    write_store(xr.Dataset({"a": ("row", [1.0, 2.0])}), path, kind="catalogue")
    if how == "zarr":
        zarr.open_array(path / "a").append(np.array([3.0]))
    else:
        more = xr.Dataset({"a": ("row", [3.0])}, attrs=xr.open_zarr(path).attrs)
        more.to_zarr(path, append_dim="row", consolidated=how == "xarray")
    with pytest.raises(arm.ArmillaryError, match=r"another program.*consolidated=False"):
        arm.open(path)
    converted = arm.ingest(xr.open_zarr(path, consolidated=False), tmp_path / "new.zarr")
    assert converted["a"].values.tolist() == [1, 2, 3]


def test_a_pickled_column_is_never_loaded(tmp_path):
    write_store(sky(), tmp_path / "a.zarr", kind="catalogue")
    root = tmp_path / "a.zarr/zarr.json"
    metadata = json.loads(root.read_text())
    codecs = metadata["consolidated_metadata"]["metadata"]["name"]["codecs"]
    codecs[0] = {"name": "numcodecs.pickle", "configuration": {}}
    root.write_text(json.dumps(metadata))
    with pytest.raises(arm.ArmillaryError, match=r"a\.zarr: an array is pickled"):
        arm.open(tmp_path / "a.zarr")


def test_a_newer_format_is_refused(tmp_path):
    write_store(sky(), tmp_path / "a.zarr", kind="model")
    root = tmp_path / "a.zarr/zarr.json"
    metadata = json.loads(root.read_text())
    metadata["attributes"]["format_version"] = 99
    root.write_text(json.dumps(metadata))
    with pytest.raises(arm.ArmillaryError, match=r"version 99.*Upgrade"):
        arm.open(tmp_path / "a.zarr")


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_column_added_with_xarray_is_read(tmp_path):
    write_store(sky(), tmp_path / "a.zarr", kind="catalogue")
    plain = xr.open_zarr(tmp_path / "a.zarr")
    xr.Dataset({"new": ("row", np.arange(1000))}, attrs=plain.attrs).to_zarr(
        tmp_path / "a.zarr", mode="a"
    )
    stored = arm.open(tmp_path / "a.zarr")
    assert_array_equal(stored["new"], np.arange(1000))
    assert_array_equal(stored["mag"], sky()["mag"])


def test_tables_are_not_read_in_search_of_a_model(tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"\xff\xfe")
    with pytest.raises(arm.ArmillaryError, match="is no store, so it holds no model"):
        arm.load(tmp_path)
