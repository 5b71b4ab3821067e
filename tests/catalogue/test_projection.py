import shutil

import numpy as np
import pytest
import xarray as xr

import armillary as arm
from armillary.catalogue.projection import attach, model_of, write_projection
from armillary.catalogue.store import write_store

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
