import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from astropy.table import Table
from numpy.testing import assert_array_equal

import armillary as arm
from armillary.io.readers import parquet
from armillary.store import columns
from tables import contents


@pytest.fixture
def reads(monkeypatch):
    """The row group and the columns of each read."""
    seen, batches = [], parquet._RowGroup.batches

    def watched(self, fields, start=0):
        seen.append((self.number, *(field.name for field in fields)))
        return batches(self, fields, start)

    monkeypatch.setattr(parquet._RowGroup, "batches", watched)
    return seen


def write(path, n=1000, group=100, first=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    ids = np.arange(first, first + n)
    pq.write_table(pa.table({"id": ids, "x": (ids / 10).astype("f4"), "y": -ids}), path, group)
    return path


def test_every_kind_of_column(tmp_path):
    noon = datetime.datetime(2020, 1, 1, 12)
    table = {
        "id": [2**60 + 1, None],
        "class": pa.array(["STAR", None]).dictionary_encode(),
        "raw": [b"a", b"b"],
        "long id": pa.array([Decimal(2**60 + 1), Decimal(2)], pa.decimal128(20, 0)),
        "price": [Decimal("1.50"), None],
        "half": np.array([1.5, 2], "f2"),
        "seen": pa.array([noon, None], pa.timestamp("ms", "UTC")),
        "day": [noon.date(), noon.date()],
        "flux": [[1.0, None], None],
        "stamp": [[[1, 2], [3, 4]], [[5, 6], [7, 8]]],
        "nothing": [None, None],
        "curve": [[1], [1, 2]],
        "record": [{"a": 1}, {"a": 2}],
    }
    pq.write_table(pa.table(table), tmp_path / "t.parquet")
    with pytest.warns(UserWarning, match="left out curve\\."):
        sky = arm.ingest(tmp_path / "t.parquet", tmp_path / "t.zarr")
    assert contents(sky) == {
        "id": [2**60 + 1, None],
        "class": ["STAR", ""],
        "raw": ["a", "b"],
        "long id": [2**60 + 1, 2],
        "price": [1.5, None],
        "half": [1.5, 2],
        "seen": [noon, None],
        "day": [noon.replace(hour=0)] * 2,
        "flux": [[1, None], [None, None]],
        "stamp": table["stamp"],
        "nothing": [None, None],
        "record.a": [1, 2],
    }


def test_the_fields_of_records_are_columns(tmp_path):
    places = [{"ra": 1.5, "pixel": {"id": 2**60 + 1}}, None, {"ra": 3.5, "pixel": {"id": 4}}]
    table = pa.table({"at": places, "g.r": [1, 2, 3]})
    pq.write_table(table, tmp_path / "t.parquet", 2)
    wanted = {"at.ra": [1.5, None, 3.5], "at.pixel.id": [2**60 + 1, None, 4], "g.r": [1, 2, 3]}
    for source in table, tmp_path / "t.parquet":
        assert contents(arm.open(source)) == wanted
        kept = arm.ingest(
            source,
            tmp_path / "t.zarr",
            columns="g.r, at.pixel.id",
            where="at.ra > 2",
            overwrite=True,
        )
        assert contents(kept) == {"at.pixel.id": [4], "g.r": [3]}


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize(
    ("ids", "wanted"),
    [
        ([-1, None, 2**63 - 1], [-1, None, 2**63 - 1]),
        ([1, None, 2**64 - 1], [1, None, 2**64 - 1]),
        ([1, None, 10**20 - 1], ["1", "", "9" * 20]),
    ],
)
def test_decimal_ids_stay_exact(ids, wanted, statistics, tmp_path):
    table = pa.table({"id": pa.array(ids, pa.decimal128(20, 0))})
    pq.write_table(table, path := tmp_path / "t.parquet", 1, write_statistics=statistics)
    for sky in arm.open(table), arm.open(path), arm.ingest(path, tmp_path / "t.zarr", sample=3):
        assert contents(sky) == {"id": wanted}
    assert contents(arm.open(path, text="id"))["id"][2] == str(ids[2])


def test_a_list_that_grows_late_is_named(tmp_path):
    pq.write_table(pa.table({"v": [[1, 2]] * 2000 + [[1, 2, 3]]}), tmp_path / "t.parquet")
    with pytest.raises(arm.ArmillaryError, match=r"'v' of .*t\.parquet holds lists of different"):
        arm.ingest(tmp_path / "t.parquet", tmp_path / "t.zarr")


def test_units_from_astropy_and_no_row_numbers_from_pandas(tmp_path):
    Table({"g": [1.0]}, units={"g": "mag"}, descriptions={"g": "Green"}).write(
        tmp_path / "a.parquet"
    )
    assert arm.open(tmp_path / "a.parquet")["g"].attrs == {"units": "mag", "description": "Green"}
    pd.DataFrame({"g": [1, 2, 3]}, index=[4, 9, 5]).to_parquet(tmp_path / "b.parquet")
    assert contents(arm.open(tmp_path / "b.parquet")) == {"g": [1, 2, 3]}


def test_ids_that_pandas_stored_as_a_range_are_a_column(tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_ROWS", 8)
    ids, path = range(2**60, 2**60 + 90, 3), tmp_path / "t.parquet"
    pd.DataFrame({"g": range(30)}, pd.RangeIndex(ids, name="id")).to_parquet(
        path, row_group_size=13
    )
    assert contents(arm.open(path)) == {"id": list(ids), "g": list(range(30))}
    kept = arm.ingest(path, tmp_path / "t.zarr", columns="id", where=f"id > {ids[19]}")
    assert contents(kept) == {"id": list(ids[20:])}


@pytest.mark.parametrize("group", [7, 64, 100, 1000])
def test_row_groups_need_not_match_blocks(group, tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_ROWS", 32)
    path = write(tmp_path / "t.parquet", group=group)
    for sky in arm.open(path), arm.ingest(path, tmp_path / "t.zarr"):
        assert_array_equal(sky["id"], np.arange(1000))


def test_in_place_only_what_is_used_is_read(tmp_path, monkeypatch, reads):
    monkeypatch.setattr(columns, "BLOCK_ROWS", 100)
    sky = arm.open(write(tmp_path / "t.parquet"))
    assert not reads
    assert sky["y"][250].compute() == -250
    assert reads == [(2, "y")]


def test_columns_and_filters_reach_the_reader(tmp_path, reads):
    path = write(tmp_path / "t.parquet")
    sky = arm.ingest(path, tmp_path / "t.zarr", columns="id", where="29.9 <= x < 30.1 or x == 90.3")
    assert contents(sky) == {"id": [299, 300, 903]}
    assert sorted(reads) == [(2, "id", "x"), (3, "id", "x"), (9, "id", "x")]


def test_a_file_changed_while_open_is_not_read(tmp_path):
    sky = arm.open(write(tmp_path / "t.parquet"))
    write(tmp_path / "t.parquet", first=5000)
    with pytest.raises(arm.ArmillaryError, match="changed while open"):
        sky["id"].compute()


def test_a_cut_file_is_named(tmp_path):
    path = write(tmp_path / "t.parquet")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(arm.ArmillaryError, match=r"t\.parquet.*corrupted"):
        arm.open(path)


def test_hats_partitions_come_in_sky_order_and_must_all_be_there(tmp_path):
    root = tmp_path / "collection/objects"
    for first, (order, pixel) in enumerate([(1, 3), (0, 1), (1, 9), (1, 10)]):
        write(root / f"dataset/Norder={order}/Dir=0/Npix={pixel}.parquet", 1, first=first)
    write(root / "statistics.parquet")
    (root / "hats.properties").write_text("obs_collection=objects\n")
    (root / "partition_info.csv").write_text("Norder,Npix\n1,3\n0,1\n1,9\n1,10\n")
    (root.parent / "collection.properties").write_text("hats_primary_table_url=objects\n")
    for folder in root, root.parent:
        assert contents(arm.open(folder))["id"] == [0, 1, 2, 3]
    (root / "dataset/Norder=0/Dir=0/Npix=1.parquet").unlink()
    with pytest.raises(arm.ArmillaryError, match="lists 4 partitions but holds 3"):
        arm.open(root)


def test_folders_named_for_values_are_columns(tmp_path):
    frame = pd.DataFrame({"x": [1, 2], "class": ["QSO", "White dwarf"], "run": [7, 8]})
    frame.to_parquet(tmp_path / "parts", partition_cols=["class", "run"])
    assert contents(arm.open(tmp_path / "parts")) == frame.to_dict("list")
    assert contents(arm.ingest(tmp_path / "parts", tmp_path / "t.zarr", where="run > 7"))["x"] == [
        2
    ]
