"""Zarr stores that other programs wrote."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import armillary as arm
from tables import contents

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
IDS = [2**60 + 1, 0, 7]


@pytest.fixture(params=["open", "ingest"])
def read(request, tmp_path):
    if request.param == "open":
        return arm.open
    return lambda path, **more: arm.ingest(path, tmp_path / "out.zarr", overwrite=True, **more)


@pytest.mark.parametrize("version", [2, 3])
def test_a_group_of_arrays_is_a_table(version, read, tmp_path):
    group = zarr.open_group(tmp_path / "t.zarr", mode="w", zarr_format=version)
    group.create_array("id", data=np.array(IDS), chunks=(2,))
    group.create_array("flux", data=np.eye(3, 2))
    group.create_array("name", shape=(3,), dtype=str)[:] = ["a", "µ", "c"]
    wanted = {"flux": np.eye(3, 2).tolist(), "id": IDS, "name": ["a", "µ", "c"]}
    assert contents(read(tmp_path / "t.zarr")) == wanted
    assert_array_equal(read(tmp_path / "t.zarr", table="flux", transpose=True)["X"], np.eye(2, 3))
    assert_array_equal(read(tmp_path / "t.zarr/flux")["X"], np.eye(3, 2))


@pytest.mark.parametrize(("version", "dim"), [(2, "index"), (3, "index"), (2, "row")])
def test_what_xarray_encoded_is_decoded(version, dim, read, tmp_path):
    days = pd.date_range("2024-01-31", periods=3, unit="s")
    table = xr.Dataset(
        {"id": (dim, IDS), "mag": (dim, [1.5, np.nan, 2], {"units": "mag"}), "day": (dim, days)},
        {dim: np.array(["a", "b", "c"], object)},
    )
    packed = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    encoding = {"id": {"_FillValue": 7}, "mag": packed}
    table.to_zarr(tmp_path / "t.zarr", zarr_format=version, encoding=encoding)
    sky = read(tmp_path / "t.zarr")
    assert_array_equal(sky["day"], days)
    assert contents(sky.drop_vars("day")) == {
        "id": [2**60 + 1, 0, None],
        "mag": [1.5, None, 2],
        dim.replace("row", "row_"): ["a", "b", "c"],
    }
    assert sky["mag"].attrs["units"] == "mag"


def test_pickled_chunks_are_never_loaded(tmp_path):
    zarr.open_group(tmp_path / "t.zarr", mode="w", zarr_format=2).create_array("x", data=np.ones(2))
    metadata = tmp_path / "t.zarr/x/.zarray"
    metadata.write_text(
        json.dumps(json.loads(metadata.read_text()) | {"filters": [{"id": "pickle"}]})
    )
    with pytest.raises(arm.ArmillaryError, match="pickled Python objects"):
        arm.open(tmp_path / "t.zarr")


def test_damaged_metadata_is_named(tmp_path):
    arm.ingest({"x": [1]}, tmp_path / "t.zarr")
    (tmp_path / "t.zarr/zarr.json").write_text("{")
    with pytest.raises(arm.ArmillaryError, match=r"t\.zarr is cut short, damaged"):
        arm.open(tmp_path / "t.zarr")
