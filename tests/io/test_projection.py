import json
import os
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import xarray as xr
from astropy.table import Table

import armillary as arm
from armillary.io import fingerprints
from armillary.io.projections import attach, model_of, write_projection
from armillary.store.stores import write_store

MODEL = xr.Dataset({"nodes": (("node", "feature"), np.eye(2))}, attrs={"model": "SOM"})


def results(n):
    return xr.Dataset(
        {"coordinates": (("row", "axis"), np.ones((n, 2), "f4")), "node": ("row", np.arange(n))},
        attrs={"surface": "plane"},
    )


def table():
    return xr.Dataset(
        {
            "id": ("row", 2**60 + np.arange(10)),
            "node": ("row", -np.arange(10), {"mask": "node__null"}),
            "node__null": ("row", np.arange(10) > 7),
            "axis": ("row", np.arange(10.0)),
            "flux": (("row", "band"), np.ones((10, 2))),
        },
        coords={"band": ["g", "r"]},
    )


@pytest.fixture
def sky(tmp_path):
    write_store(table(), tmp_path / "here/sky.zarr", kind="catalogue")
    return arm.open(tmp_path / "here/sky.zarr")


@pytest.fixture
def stored(sky, tmp_path):
    write_projection(attach(results(10), sky, MODEL), tmp_path / "here/placed.zarr")
    return tmp_path / "here/placed.zarr"


def test_columns_are_linked_and_come_back(sky, stored):
    placed = arm.open(stored)
    xr.testing.assert_equal(placed, attach(results(10), sky, MODEL))
    assert placed["catalogue_node"].values.tolist() == (-np.arange(10)).tolist()
    assert placed.attrs["surface"] == "plane"
    assert set(xr.open_zarr(stored)) == {"coordinates", "node"}
    xr.testing.assert_equal(model_of(placed), MODEL)
    xr.testing.assert_equal(xr.open_zarr(stored / "model"), MODEL)


@pytest.mark.parametrize(
    "change",
    [
        lambda sky: sky.isel(row=slice(None, None, -1)),
        lambda sky: sky.isel(row=slice(2, 6)),
        lambda sky: sky.assign(id=sky["id"] + 1),
        lambda sky: sky.rename(id="name"),
        lambda sky: sky.compute(),
    ],
)
def test_changed_columns_are_stored(sky, tmp_path, change):
    changed = change(sky)
    placed = attach(results(changed.sizes["row"]), changed, MODEL)
    write_projection(placed, tmp_path / "placed.zarr")
    xr.testing.assert_equal(arm.open(tmp_path / "placed.zarr"), placed)


def test_the_link_survives_a_move_of_both(stored, tmp_path):
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert arm.open(tmp_path / "there/placed.zarr")["id"][1] == 2**60 + 1


def test_a_replaced_catalogue_lends_no_ids(stored, tmp_path):
    write_store(table(), tmp_path / "here/sky.zarr", kind="catalogue", overwrite=True)
    with pytest.raises(arm.ArmillaryError, match="since been replaced"):
        arm.open(stored)


def test_results_open_without_their_catalogue(stored, tmp_path):
    shutil.rmtree(tmp_path / "here/sky.zarr")
    with pytest.warns(UserWarning, match="is not there"):
        assert set(arm.open(stored)) == {"coordinates", "node"}


def test_a_projection_never_replaces_its_catalogue(sky, tmp_path):
    with pytest.raises(arm.ArmillaryError, match="destroy the input"):
        write_projection(
            attach(results(10), sky, MODEL), tmp_path / "here/sky.zarr", overwrite=True
        )


@pytest.mark.parametrize("name", ["sky.zarr", "sky.csv"])
@pytest.mark.parametrize("is_reduced", [False, True])
def test_a_model_is_never_saved_over_the_table_of_its_fit(tmp_path, name, is_reduced):
    rows = {column: np.random.default_rng(n).normal(size=40) for n, column in enumerate("abc")}
    arm.export(arm.ingest(rows, tmp_path / "sky.zarr"), tmp_path / "sky.csv")
    model = arm.PCA(n_components=2, features="*")
    model = arm.Reduced(model, arm.SOM(grid=(2, 2))) if is_reduced else model
    with pytest.raises(arm.ArmillaryError, match="destroy the input"):
        model.fit(tmp_path / name).save(tmp_path / name, overwrite=True)
    assert arm.open(tmp_path / name).sizes["row"] == 40


@pytest.mark.filterwarnings("ignore:.*is not there")
def test_an_analysis_of_features_names_the_catalogue_that_is_missing(tmp_path):
    sky = arm.ingest(np.random.default_rng(0).normal(size=(40, 3)), tmp_path / "sky.zarr")
    write_projection(arm.SOM(grid=(2, 2)).fit(sky).project(sky), tmp_path / "placed.zarr")
    shutil.rmtree(tmp_path / "sky.zarr")
    with pytest.raises(arm.ArmillaryError, match=r"lacks its catalogue.*sky\.zarr"):
        arm.outliers(tmp_path / "placed.zarr")


def test_results_that_lack_their_catalogue_are_written_only_on_request(stored, tmp_path):
    shutil.rmtree(tmp_path / "here/sky.zarr")
    with pytest.warns(UserWarning, match="is not there"):
        placed = arm.open(stored)
    for write, name in [(arm.export, "out.csv"), (write_projection, "out.zarr")]:
        with pytest.raises(arm.ArmillaryError, match=r"lacks its catalogue.*sky\.zarr"):
            write(placed.isel(row=slice(None, None, -1)), tmp_path / name)
    assert arm.export(placed, tmp_path / "out.csv", columns="node") == 10


def test_a_projection_of_a_glob_finds_its_catalogue_after_a_move(tmp_path):
    (tmp_path / "here").mkdir()
    for number in (1, 2):
        (tmp_path / f"here/{number}.csv").write_text(f"id\n{number}\n")
    parts = arm.open(tmp_path / "here/*.csv")
    write_projection(attach(results(2), parts, MODEL), tmp_path / "here/placed.zarr")
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert arm.open(tmp_path / "there/placed.zarr")["id"].values.tolist() == [1, 2]


def copy_of_a_large_table(folder):
    """Its projection, once both are copied as by `cp -r` and the originals are gone."""
    (folder / "here").mkdir()
    Table({"id": np.arange(600_000)}).write(folder / "here/sky.fits")
    os.utime(folder / "here/sky.fits", (1e9, 1e9))
    placed = attach(results(600_000), arm.open(folder / "here/sky.fits"), MODEL)
    write_projection(placed, folder / "here/placed.zarr")
    shutil.copytree(folder / "here", folder / "there", copy_function=shutil.copyfile)
    shutil.rmtree(folder / "here")
    return folder / "there/placed.zarr"


@pytest.mark.parametrize("hashed_bytes", [2**28, 0])
def test_a_large_table_is_known_by_its_bytes_and_not_by_its_time(
    tmp_path, monkeypatch, hashed_bytes
):
    monkeypatch.setattr(fingerprints, "MAX_HASHED_BYTES", hashed_bytes)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    copy = copy_of_a_large_table(tmp_path)
    assert arm.open(copy)["id"][300_000] == 300_000
    os.utime(table := copy.with_name("sky.fits"), (1e9, 1e9))
    write_projection(arm.open(copy), beside := copy.with_name("again.zarr"))
    with table.open("r+b") as file:
        file.seek(2_000_000)
        file.write(b"edit")
    os.utime(table, (1e9, 1e9))
    for projection in copy, beside:
        with pytest.raises(arm.ArmillaryError, match="since been replaced"):
            arm.open(projection)


def test_a_huge_table_is_read_whole_only_once_after_each_change(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "MAX_HASHED_BYTES", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprints, "_checksum", reads := Mock(wraps=fingerprints._checksum))
    copy = copy_of_a_large_table(tmp_path)
    assert reads.call_count == 1  # for the link
    arm.open(copy.with_name("sky.fits"))
    assert reads.call_count == 1
    for _ in range(2):
        arm.open(copy)
        assert reads.call_count == 2


def test_an_old_projection_of_a_large_table_survives_a_copy(tmp_path):
    copy = copy_of_a_large_table(tmp_path)
    group = json.loads((copy / "zarr.json").read_text())
    group["attributes"]["format_version"] = 1
    group["attributes"]["catalogue"]["id"] = "0" * 32  # a digest of the original's time
    (copy / "zarr.json").write_text(json.dumps(group))
    with pytest.warns(UserWarning, match="cannot be verified"):
        assert arm.open(copy)["id"][300_000] == 300_000
    Table({"id": np.arange(600_001)}).write(copy.with_name("sky.fits"), overwrite=True)
    with pytest.raises(arm.ArmillaryError, match="since been replaced"):
        arm.open(copy)


def test_a_matrix_whose_labels_changed_lends_no_ids(tmp_path):
    matrix = tmp_path / "matrix.mtx"
    matrix.write_text("%%MatrixMarket matrix coordinate integer general\n1 1 1\n1 1 5\n")
    (tmp_path / "barcodes.tsv").write_text("AAC\n")
    (tmp_path / "genes.tsv").write_text("G1\tg\n")
    write_projection(attach(results(1), arm.open(matrix), MODEL), tmp_path / "placed.zarr")
    assert arm.open(tmp_path / "placed.zarr")["barcode"].values.tolist() == ["AAC"]
    (tmp_path / "barcodes.tsv").write_text("TTG\n")
    with pytest.raises(arm.ArmillaryError, match="since been replaced"):
        arm.open(tmp_path / "placed.zarr")
