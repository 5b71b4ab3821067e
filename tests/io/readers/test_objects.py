import datetime

import astropy.units as u
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from astropy.coordinates import SkyCoord
from astropy.table import QTable, Table
from astropy.time import Time
from scipy.sparse import coo_array

import armillary as arm
from tables import contents

ROWS = {"id": [2**60 + 1, 2**60 + 2], "name": ["007", "é"], "g": [19.5, None]}


@pytest.mark.parametrize(
    "make",
    [
        lambda frame: frame,
        lambda frame: frame.set_index("id"),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.astype({"name": "category"}),
        lambda frame: dd.from_pandas(frame, 2),
        lambda frame: frame.to_records(index=False),
        lambda frame: frame.to_dict("list"),
        lambda frame: frame.rename_axis("row").to_xarray(),
        pa.table,
        Table.from_pandas,
    ],
)
def test_python_tables(make, tmp_path):
    table = make(pd.DataFrame(ROWS))
    assert contents(arm.ingest(table, tmp_path / "t.zarr")) == ROWS
    assert contents(arm.open(table)) == ROWS


@pytest.mark.parametrize(
    "matrix",
    [
        np.eye(2),
        da.eye(2, chunks=1),
        da.eye(2, chunks=1)[da.ones(2, dtype=bool, chunks=1)],
        coo_array(np.eye(2)),
    ],
    ids=["numpy", "dask", "of unknown length", "sparse"],
)
def test_an_array_is_a_matrix(matrix, tmp_path):
    assert arm.ingest(matrix, tmp_path / "t.zarr")["X"].values.tolist() == [[1, 0], [0, 1]]


def test_nullable_ids_and_mixed_objects():
    frame = pd.DataFrame({"id": pd.array([2**60 + 1, None]), 5: [1, "a"], "ok": [True, None]})
    assert contents(arm.open(frame)) == {
        "id": [2**60 + 1, None],
        "5": ["1", "a"],
        "ok": [True, None],
    }


def test_a_dask_frame_of_unknown_length_on_workers(tmp_path, client):
    frame = dd.from_pandas(pd.DataFrame({"n": range(100)}), 10)
    sky = arm.ingest(frame[(frame.n % 7 == 0) & (frame.n > 40)], tmp_path / "t.zarr")
    assert contents(sky) == {"n": list(range(42, 100, 7))}


def test_astropy_quantities_coordinates_and_times():
    table = QTable(
        {
            "flux": [[1, 2]] * u.mJy,
            "at": SkyCoord([10], [20], unit="deg"),
            "t": Time(["2020-01-01"]),
        }
    )
    sky = arm.open(table)
    assert contents(sky.drop_vars("t")) == {"flux": [[1, 2]], "at.ra": [10], "at.dec": [20]}
    assert sky["t"].values[0] == np.datetime64(datetime.date(2020, 1, 1))
    assert sky["flux"].attrs["units"] == "mJy"
    assert isinstance(table["t"], Time)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (3, "int is not a table"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "more than one column named a"),
        (pd.DataFrame({"a": []}), "has no rows"),
        (xr.Dataset({"a": ("star", [1])}), "no dimension 'row'"),
    ],
)
def test_what_is_no_catalogue_is_refused(given, message, tmp_path):
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.ingest(given, tmp_path / "t.zarr")


@pytest.mark.parametrize(
    "ids",
    [
        [2**60 + 1, np.nan],
        pd.array([2**60 + 1, None]),
        pd.Series([2**60 + 1, None], dtype="Int64"),
        pa.array([2**60 + 1, None]),
    ],
)
def test_a_dict_keeps_long_ids_beside_gaps(ids):
    found = contents(arm.open({"id": ids, "name": ["a", np.nan], "huge": [2**63 + 1, 1]}))
    assert found == {"id": [2**60 + 1, None], "name": ["a", ""], "huge": [str(2**63 + 1), "1"]}


def test_labels_on_a_datasets_rows_are_kept_unless_they_only_count(tmp_path):
    for number, (labels, kept) in enumerate([([7, 3], {"row_": [7, 3]}), ([0, 1], {})]):
        dataset = xr.Dataset({"x": ("row", [1, 2])}, {"row": labels})
        assert contents(arm.ingest(dataset, tmp_path / f"{number}.zarr")) == {"x": [1, 2], **kept}
