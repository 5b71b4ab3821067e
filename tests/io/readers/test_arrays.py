"""HDF5, NumPy and MATLAB files."""

import pickle

import h5py
import numpy as np
import pytest
from astropy.table import Table
from numpy.testing import assert_array_equal
from scipy.io import savemat
from scipy.sparse import csc_array, save_npz

import armillary as arm
from armillary.store import columns

IDS = 2**60 + np.arange(5)
MATRIX = np.arange(15.0).reshape(5, 3) % 4
NAMES = ["007", "α Cen", "", "d", "e"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_ROWS", 2)


def save_hdf5(path, datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)


def save_mat73(path, arrays):
    """As MATLAB lays them out: after a header, transposed, and text in 16-bit units."""

    def put(group, name, values, kind):
        group[name] = values
        group[name].attrs["MATLAB_class"] = np.bytes_(kind)
        return group[name]

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            if isinstance(array, csc_array):
                group = file.create_group(name)
                group.update(
                    data=array.data, ir=array.indices.astype("u8"), jc=array.indptr.astype("u8")
                )
                group.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=array.shape[0])
            elif array.dtype == object:
                units = (np.frombuffer(text.encode("utf-16-le"), "<u2")[:, None] for text in array)
                cells = [put(file, f"#refs#/{n}", text, "char").ref for n, text in enumerate(units)]
                put(file, name, np.array([cells], h5py.ref_dtype), "cell")
            else:
                put(file, name, np.atleast_2d(array).T, array.dtype.name)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


SAVERS = {
    "a.h5": save_hdf5,
    "a.npz": lambda path, arrays: np.savez(
        path, **{n: a.astype(str) if a.dtype == object else a for n, a in arrays.items()}
    ),
    "a.mat": savemat,
    "v73.mat": save_mat73,
}


@pytest.mark.parametrize("name", SAVERS)
def test_each_array_is_a_column(tmp_path, name):
    arrays = {"id": IDS, "name": np.array(NAMES, object), "flux": MATRIX.astype(">f8")}
    SAVERS[name](tmp_path / name, arrays | {"wavelength": np.arange(3.0), "version": np.array(2)})
    table = arm.ingest(tmp_path / name, tmp_path / "out.zarr")
    assert {key: column.values.tolist() for key, column in table.items()} == {
        key: array.tolist() for key, array in arrays.items()
    }
    assert not table.attrs.get("features")


@pytest.mark.parametrize("name", SAVERS)
def test_one_array_is_a_matrix(tmp_path, name):
    path = tmp_path / name
    SAVERS[name](path, {"train": MATRIX, "test": MATRIX[:4]})
    with pytest.raises(arm.ArmillaryError, match=r"differ in length.*has 4 rows.*`table`"):
        arm.open(path)
    with pytest.raises(arm.ArmillaryError, match=r"no .* named valid"):
        arm.open(path, table="valid")
    assert_array_equal(arm.open(path, table="train")["X"], MATRIX)
    turned = arm.open(path, table="train", transpose=True)
    assert_array_equal(turned["X"], MATRIX.T)
    assert turned["column"].values.tolist() == ["x0", "x1", "x2", "x3", "x4"]


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("name", ["a.npz", "a.mat", "v73.mat"])
def test_sparse_matrices_stay_sparse(tmp_path, name, transpose):
    if name == "a.npz":
        save_npz(tmp_path / name, csc_array(MATRIX))
    else:
        SAVERS[name](tmp_path / name, {"counts": csc_array(MATRIX)})
    matrix = arm.ingest(tmp_path / name, tmp_path / "out.zarr", transpose=transpose)["X"]
    assert_array_equal(matrix, MATRIX.T if transpose else MATRIX)
    assert matrix.attrs["sparse"]


def test_a_matlab_struct_gives_its_fields(tmp_path):
    struct = {"data": MATRIX, "labels": np.array(["a", "bcd", "e", "f", "g"]), "z": 1j * IDS}
    savemat(tmp_path / "a.mat", {"set": struct, "title": "Oil"})
    with pytest.warns(UserWarning, match="left out z"):
        table = arm.open(tmp_path / "a.mat")
    assert list(table) == ["data", "labels"]
    assert table["labels"].values.tolist() == struct["labels"].tolist()


@pytest.mark.parametrize("order", "CF")
def test_npy_matrix(tmp_path, order):
    np.save(tmp_path / "a.npy", MATRIX.astype(">f4", order))
    matrix = arm.ingest(tmp_path / "a.npy", tmp_path / "out.zarr")
    assert_array_equal(matrix["X"], MATRIX.astype("f4"), strict=True)
    assert_array_equal(arm.open(tmp_path / "a.npy", transpose=True)["X"], MATRIX.T)


@pytest.mark.parametrize("name", ["a.npy", "a.h5"])
def test_records(tmp_path, client, name):
    records = np.empty(5, [("id", ">i8"), ("name", "S9"), ("flux", "f8", 3)])
    records["id"], records["name"], records["flux"] = IDS, np.strings.encode(NAMES), MATRIX
    np.save(tmp_path / "a.npy", records)
    save_hdf5(tmp_path / "a.h5", {"deep/table": records})
    table = arm.ingest(tmp_path / name, tmp_path / "out.zarr")
    assert [column.values.tolist() for column in table.values()] == [[*IDS], NAMES, MATRIX.tolist()]


def test_hdf5_groups_units_and_descriptions(tmp_path):
    save_hdf5(tmp_path / "a.h5", {"stars/mag": IDS, "stars/id": IDS, "galaxies/mag": IDS[:2]})
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["stars/mag"].attrs.update(Unit=np.bytes_("mag"), description="PSF")
    with pytest.raises(arm.ArmillaryError, match="`table`: galaxies, stars"):
        arm.open(tmp_path / "a.h5")
    stars = arm.open(tmp_path / "a.h5", table="stars")
    assert stars["mag"].attrs == {"units": "mag", "description": "PSF"}


def test_an_astropy_table_keeps_its_masks_and_units(tmp_path):
    written = Table({"id": np.ma.array(IDS, mask=[0, 1, 0, 0, 0]), "mag": MATRIX[:, 0]})
    written["mag"].unit = "mag"
    written.write(tmp_path / "a.hdf5", path="sky", serialize_meta=True)
    table = arm.open(tmp_path / "a.hdf5")
    assert table[table["id"].attrs["mask"]].values.tolist() == [False, True, False, False, False]
    assert table["mag"].attrs["units"] == "mag"


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_loading_never_unpickles(tmp_path):
    objects = np.array([Touches(tmp_path / "ran")])
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", objects=objects)
    (tmp_path / "b.npy").write_bytes(pickle.dumps(objects))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["frame/block0_values"] = np.frombuffer(pickle.dumps(objects), "u1")
        file["frame"].attrs["pandas_type"] = "frame"
    for name in "a.npy", "a.npz", "b.npy", "a.h5":
        with pytest.raises(arm.ArmillaryError, match=name):
            arm.ingest(tmp_path / name, tmp_path / "out.zarr")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kept", [0.05, 0.5, 0.95])
@pytest.mark.parametrize("name", [*SAVERS, "a.npy"])
def test_a_truncated_file_is_named_and_writes_nothing(tmp_path, name, kept):
    path, values = tmp_path / name, np.ones((500, 2))
    SAVERS.get(name, lambda path, arrays: np.save(path, values))(path, {"values": values})
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(arm.ArmillaryError, match=f"{name}.*(cut short|truncated)"):
        arm.ingest(path, tmp_path / "out.zarr")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", ["h5", "h5ad", "npy", "npz", "mat", "mtx"])
def test_a_file_of_another_format_is_named(tmp_path, suffix):
    (tmp_path / f"a.{suffix}").write_text("<html>Not found</html>\n" * 20)
    with pytest.raises(arm.ArmillaryError, match=f"a.{suffix}"):
        arm.open(tmp_path / f"a.{suffix}")
