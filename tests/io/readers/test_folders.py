"""Folders and globs: which files are read, and the columns that Hive partitions stand for."""

import pickle
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

import armillary as arm
from tables import contents


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*paths):
    for number, path in enumerate(map(Path, paths)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"id,x\n{number},0.5\n")


def test_every_table_is_read_and_the_rest_are_named():
    tables = ["in/_b.csv", "in/_old/c.csv", "in/a.csv", "in/licensed_sample.csv", "far/d.csv"]
    others = [".a.csv", "LICENSE.txt", "_MD5SUM.txt", "_temporary/e.csv", "plot.png"]
    write(*tables, *(f"in/{name}" for name in others))
    Path("in/night").symlink_to("../far")
    Path("in/night/up").symlink_to("..")
    arm.ingest("in/a.csv", "in/out.zarr")
    named = "out.zarr, plot.png, .a.csv, LICENSE.txt, _MD5SUM.txt, _temporary"
    with pytest.warns(UserWarning, match=f"Skipped 6 of the 11 entries in in, .*: {named}\\."):
        assert contents(arm.open("in"))["id"] == [0, 1, 2, 3, 4]
    assert contents(arm.open("in/*/[cd].csv"))["id"] == [1, 4]


def test_a_link_to_a_table_that_is_gone_stops_the_run():
    write("in/a.csv")
    Path("in/b.csv").symlink_to("gone.csv")
    with pytest.raises(arm.ArmillaryError, match=r"b\.csv does not exist"):
        arm.open("in")


def test_text_that_begins_like_a_binary_format_is_text():
    Path("t.csv").write_text("FEA1,name\n" + "1," + "x" * 244 + "mustard\n")
    assert contents(arm.open("t.csv"))["FEA1"] == [1]


def test_a_delta_lake_table_is_not_read_with_its_deleted_rows():
    write("in/old.csv", "in/new.csv", "in/_delta_log/0.json")
    with pytest.raises(arm.ArmillaryError, match="Delta Lake"):
        arm.open("in")


@pytest.mark.parametrize(
    "source",
    ["in", "in/*", "in/*/*.csv", "in/**/*.csv", "in/field=*/a.csv", "in/field=*", "paths", "dirs"],
)
def test_a_partition_has_one_type_however_its_files_are_named(source):
    write(*(paths := ["in/field=0712/a.csv", "in/field=1201/a.csv"]))
    source = {"paths": paths, "dirs": ["in/field=0712", "in/field=1201"]}.get(source, source)
    assert contents(arm.open(source)) == {"id": [0, 1], "x": [0.5] * 2, "field": ["0712", "1201"]}


def test_partitions_of_integers_with_a_null_and_as_text():
    write("v=1/run=7/a.csv", "v=1/run=__HIVE_DEFAULT_PARTITION__/a.csv")
    assert contents(arm.open("v=1/*")) == {"id": [0, 1], "x": [0.5] * 2, "run": [7, None]}
    assert contents(arm.open("v=1", text="run"))["run"] == ["7", ""]


def test_matrices_keep_their_partitions():
    for donor in 3, 4:
        Path(f"in/donor={donor}").mkdir(parents=True)
        anndata.AnnData(np.eye(2)).write_h5ad(f"in/donor={donor}/cells.h5ad")
    assert contents(arm.ingest("in", "out.zarr"))["donor"] == [3, 3, 4, 4]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps(pd.DataFrame({"x": [1]})), "a Python pickle"),
        (b"ARROW1\0\0", "Feather"),
        (b"X\n\0\0\0\3\0\4\3\1", "R data"),
        (np.random.default_rng(0).bytes(2000), "a binary file in no format"),
    ],
    ids=["pickle", "feather", "rds", "noise"],
)
def test_a_file_that_cannot_be_read_is_named_for_what_it_is(content, message):
    Path("table.bin").write_bytes(content)
    with pytest.raises(arm.ArmillaryError, match=f"table.bin is .*{message}"):
        arm.open("table.bin")
