import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from anndata import AnnData
from astropy.io import fits

import armillary as arm
from armillary.io import fingerprints
from armillary.io.projections import attach, write_projection
from armillary.store import columns
from tables import contents


@pytest.fixture(autouse=True)
def in_small_blocks(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(columns, "BLOCK_ROWS", 8)


def night(number, **changes):
    ids = range(20 * number, 20 * number + 20)
    frame = pd.DataFrame({"id": ids, "n": 1, "flag": 0, "name": "007"}).assign(**changes)
    frame.to_csv(f"night{number}.csv", index=False)


def append(source="night*.csv", **options):
    return arm.ingest(source, "sky.zarr", append=True, **options)


def test_each_file_is_added_once_even_under_another_name():
    night(0)
    append()
    night(1)
    grown = append()
    shutil.copy("night0.csv", "night7.csv")
    with pytest.warns(UserWarning, match=r"night7\.csv \(a copy of .*night0\.csv"):
        assert append().attrs["id"] == grown.attrs["id"]
    assert contents(grown)["id"] == list(range(40))


def test_full_shards_are_shared_and_only_changed_columns_rewritten():
    night(0)
    append()
    before = {name: Path(f"sky.zarr/{name}/c.1").stat().st_ino for name in ("id", "n")}
    night(1, n=0.5, flag=None, name=8)
    assert contents(append()) == {
        "id": list(range(40)),
        "n": [1] * 20 + [0.5] * 20,
        "flag": [0] * 20 + [None] * 20,
        "name": ["007"] * 20 + ["8"] * 20,
        "file": ["night0.csv"] * 20 + ["night1.csv"] * 20,
    }
    assert Path("sky.zarr/id/c.1").stat().st_ino == before["id"]
    assert Path("sky.zarr/n/c.1").stat().st_ino != before["n"]


def test_the_first_options_hold_for_later_batches():
    night(0)
    append(where="id % 2 == 0", exclude="name", missing="flag=0")
    night(1)
    with pytest.raises(arm.ArmillaryError, match='was made with where="id % 2 == 0"'):
        append(where="id > 5")
    found = contents(append())
    assert (found["id"], found["flag"]) == (list(range(0, 40, 2)), [None] * 20)


def test_a_batch_with_no_chosen_rows_adds_none():
    night(0)
    append(where="id < 5")
    night(1)
    assert contents(append())["id"] == list(range(5))


def test_a_changed_file_stops_an_append_unless_the_store_may_be_remade():
    night(0)
    append()
    night(0, n=2)
    with pytest.raises(arm.ArmillaryError, match=r"night0\.csv has changed"):
        append()
    assert contents(append(overwrite=True))["n"] == [2] * 20


@pytest.mark.parametrize(
    ("changes", "message"), [({"n": "many"}, "'n' is int64 in .*sky.zarr"), ({"z": 1}, "lacks z")]
)
def test_a_batch_that_does_not_fit_changes_nothing(changes, message):
    night(0)
    before = append()
    night(1, **changes)
    with pytest.raises(arm.ArmillaryError, match=message):
        append()
    assert contents(before)["id"] == list(range(20))


def test_an_earlier_projection_keeps_its_rows():
    night(0)
    results = xr.Dataset({"node": ("row", range(20))})
    write_projection(attach(results, append(), xr.Dataset()), "placed.zarr")
    night(1, flag=None)
    append()
    placed = contents(arm.open("placed.zarr"))
    assert (placed["id"], placed["flag"]) == (placed["node"], [0] * 20)
    with pytest.raises(arm.ArmillaryError, match="not a catalogue store"):
        arm.ingest("night1.csv", "placed.zarr", append=True)


def test_overwrite_remakes_a_store_only_from_all_its_files():
    night(0)
    append(where="id < 5")
    night(1)
    with pytest.raises(arm.ArmillaryError, match="name all files"):
        append("night1.csv", where="id > 5", overwrite=True)
    assert append(overwrite=True).sizes["row"] == 40


def test_a_column_that_was_empty_takes_its_type_from_a_later_batch():
    night(0, flag=None)
    append()
    night(1, flag="<")
    assert contents(append())["flag"] == [""] * 20 + ["<"] * 20


def test_a_sample_holds_for_later_batches():
    night(0)
    append(sample=5)
    night(1)
    assert append().sizes["row"] == 10
    assert append(sample=7, overwrite=True).sizes["row"] == 7


def test_a_join_is_neither_forgotten_nor_left_stale():
    night(0)
    Path("z.csv").write_text("id,z\n0,0.5\n")
    joined = {"join": "z.csv", "join_on": "id"}
    append(**joined)
    night(1)
    with pytest.raises(arm.ArmillaryError, match='made with join_on="id"'):
        append()
    with pytest.warns(UserWarning, match="No id of .*night1"):
        assert contents(append(**joined))["z"] == [0.5] + [None] * 39
    Path("z.csv").write_text("id,z\n0,0.7\n20,1\n")
    with pytest.warns(UserWarning, match="keep what was joined"):
        assert contents(append(**joined))["z"][0] == 0.5
    assert contents(append(**joined, overwrite=True))["z"][0] == 0.7


def test_a_join_cannot_be_added_to_rows_that_are_held():
    night(0)
    append()
    with pytest.raises(arm.ArmillaryError, match="made with no `join_on`"):
        append(join={"id": [0], "z": [0.5]}, join_on="id")


@pytest.mark.parametrize("layout", [np.array, scipy.sparse.csr_matrix])
def test_the_columns_of_matrices_are_matched_by_name(layout):
    def cells(genes, counts):
        return AnnData(layout([counts], dtype="f4"), var=pd.DataFrame(index=list(genes)))

    append([cells("abc", [1, 2, 3]), cells("cab", [6, 4, 5])])
    grown = append(cells("bca", [8, 9, 7]))
    assert grown["X"].values.tolist() == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    unlike = [cells("abx", [1, 2, 0]), cells("yba", [0, 4, 3])]
    assert arm.ingest(unlike, "t.zarr", columns=["a", "b"])["X"].values.tolist() == [[1, 2], [3, 4]]


def test_the_decimal_mark_holds_for_later_batches():
    Path("night0.csv").write_text("id;x\n1;1.234\n")
    append(decimal=",")
    Path("night1.csv").write_text("id;x\n2;3.456\n")
    assert contents(append())["x"] == [1234, 3456]
    with pytest.raises(arm.ArmillaryError, match='with decimal=","'):
        append(decimal=".")
    Path("night2.csv").write_text("id;x\n3;0.5\n")
    assert contents(append("night2.csv", decimal="."))["x"] == [1234, 3456, 0.5]


@pytest.mark.parametrize("read", [append, arm.open])
def test_the_files_of_one_run_have_one_decimal_mark(read):
    Path("night0.csv").write_text("id;x\n1;0,5\n")
    Path("night1.csv").write_text("id;x\n2;1.234\n")
    with pytest.raises(arm.ArmillaryError, match=r"night0\.csv has decimal commas, but .*night1"):
        read("night*.csv")
    assert contents(read("night*.csv", decimal=","))["x"] == [0.5, 1234]


def test_text_matrices_have_one_decimal_mark_too():
    Path("night0.csv").write_text("gene;a;b\nLYZ;0,5;1,5\n")
    Path("night1.csv").write_text("gene;a;b\nCD3E;1.234;2.345\n")
    with pytest.raises(arm.ArmillaryError, match=r"night0\.csv has decimal commas, but .*night1"):
        append()
    assert append(decimal=",")["X"].values.tolist() == [[0.5, 1.5], [1234, 2345]]


@pytest.mark.parametrize(
    ("cell", "decimal", "expected"),
    [("0.25", None, 0.25), ("0.25", ",", 0.25), ("1,234", ",", 1.234), ("1.234", ",", None)],
)
def test_a_joined_table_has_its_own_decimal_mark_unless_that_is_in_doubt(cell, decimal, expected):
    Path("night0.csv").write_text("id;x\n1;0,5\n")
    Path("z.csv").write_text(f"id;z\n1;{cell}\n")
    options = {"join": "z.csv", "join_on": "id", "decimal": decimal}
    if expected is None:
        with pytest.raises(arm.ArmillaryError, match=r"points in z\.csv could group thousands"):
            append(**options)
    else:
        assert contents(append(**options))["z"] == [expected]


def test_a_decimal_comma_that_was_recognised_holds_too():
    Path("night0.csv").write_text("id;x\n1;0,5\n")
    append()
    Path("night1.csv").write_text("id;x\n2;1.234\n")
    assert contents(append())["x"] == [0.5, 1234]


def test_another_table_of_a_held_file_is_added_once():
    tables = [fits.BinTableHDU(np.array([(x,)], [("x", "i4")]), name=f"T{x}") for x in (1, 2)]
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto("both.fits")
    for table in ("T1", "T2", "t2", "T1"):
        grown = append("both.fits", table=table)
    assert contents(grown)["x"] == [1, 2]
    with pytest.raises(arm.ArmillaryError, match='with table="T1"'):
        append("both.fits", table=2)


def test_a_new_partition_is_added_although_its_bytes_are_held():
    for number in (1, 2):
        Path(f"lake/night={number}").mkdir(parents=True)
        Path(f"lake/night={number}/part.csv").write_text("x\n5\n")
        append("lake")
    assert contents(append("lake")) == {"x": [5, 5], "night": [1, 2]}


def test_large_files_are_told_apart_by_their_middles():
    values = np.zeros((600_000, 1))
    for name in ("a.npy", "b.npy"):
        values[300_000] += 1
        np.save(name, values)
        os.utime(name, (1e9, 1e9))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(columns, "BLOCK_ROWS", 2**18)
        append("a.npy")
        Path("a.npy").touch()
        assert append("*.npy").sizes["row"] == 1_200_000


def test_overwrite_remakes_a_store_that_is_to_be_read_in_another_way():
    night(0)
    append()
    assert contents(append(text="n", overwrite=True))["n"] == ["1"] * 20


@pytest.mark.parametrize("append", [True, False])
def test_an_edit_within_a_huge_file_is_noticed(tmp_path, monkeypatch, append):
    for size in "MAX_HASHED_BYTES", "SMALL_BYTES", "HEAD_BYTES":
        monkeypatch.setattr(fingerprints, size, 8)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    table, store, values = tmp_path / "sky.npy", tmp_path / "sky.zarr", np.zeros((5, 1))
    np.save(table, values)
    os.utime(table, (1e9, 1e9))
    made = arm.ingest(table, store, append=append).attrs["id"]
    if append:  # its bytes are known, so a new time does not matter
        table.touch()
    assert arm.ingest(table, store, append=True).attrs["id"] == made
    values[2] = 1
    np.save(table, values)
    os.utime(table, (1e9, 1e9))
    with pytest.raises(arm.ArmillaryError, match="has changed" if append else "touched since"):
        arm.ingest(table, store, append=True)
