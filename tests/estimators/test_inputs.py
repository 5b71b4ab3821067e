import tracemalloc
from decimal import Decimal

import anndata
import array_api_strict
import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from astropy.table import MaskedColumn, Table
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from armillary.errors import ArmillaryError
from armillary.estimators.inputs import accept
from armillary.estimators.training_data import prepare_data
from armillary.features import FeatureOptions
from armillary.parallel.gpu import to_host
from armillary.store.stores import write_store
from surveying import catalogue, extracted, joined, reread, surveyed

NAMES = ["a", "b", "c"]
X = np.random.default_rng(0).normal(size=(200, 3)).round(2)
X[5, 1] = np.nan
FRAME = pd.DataFrame(X, columns=NAMES)


def stored(folder):
    write_store(catalogue(**FRAME), folder / "sky.zarr", kind="catalogue")
    return folder / "sky.zarr"


def written(folder):
    FRAME.to_csv(folder / "sky.csv", index=False)
    return str(folder / "sky.csv")


def of_unknown_length(_):
    padded = da.from_array(np.vstack([np.full((60, 3), 77), X]), (50, 2))
    return padded[padded[:, 0] != 77]


ARRAYS = {
    "list": lambda _: X.tolist(),
    "fortran": lambda _: np.asfortranarray(X),
    "strided": lambda _: np.repeat(X, 2, axis=1)[:, ::2],
    "big-endian": lambda _: X.astype(">f8"),
    "objects": lambda _: X.astype(object),
    "masked": lambda _: np.ma.array(np.nan_to_num(X, nan=1e20), mask=np.isnan(X)),
    "csr": lambda _: sparse.csr_array(X),
    "coo": lambda _: sparse.coo_matrix(X),
    "dask": lambda _: da.from_array(X, ((0, 70, 0, 130), 2)),
    "dask of unknown length": of_unknown_length,
    "dask of sparse": lambda _: da.from_array(X, (70, 3)).map_blocks(sparse.csr_array),
    "unnamed frame": lambda _: pd.DataFrame(X),
    "unnamed dask frame": lambda _: dd.from_pandas(pd.DataFrame(X), 3),
    "data array": lambda _: xr.DataArray(X),
}
FRAMES = {
    "frame": lambda _: FRAME,
    "nullable": lambda _: FRAME.convert_dtypes(),
    "arrow-backed": lambda _: FRAME.convert_dtypes(dtype_backend="pyarrow"),
    "frame of objects": lambda _: FRAME.astype(object).where(FRAME.notna(), None),
    "decimals": lambda _: FRAME.map(lambda value: Decimal(str(value)), na_action="ignore"),
    "dask frame": lambda _: dd.from_pandas(FRAME, 3).query("a < 100"),
    "labelled": lambda _: xr.DataArray(X.T, {"band": NAMES}, ("band", "row")).chunk(row=70),
    "anndata": lambda _: anndata.AnnData(FRAME.rename(index=str)),
    "sparse anndata": lambda _: anndata.AnnData(
        sparse.csr_matrix(X), var=pd.DataFrame(index=NAMES)
    ),
}
CATALOGUES = {
    "dataset": lambda _: catalogue(**FRAME),
    "indexed dataset": lambda _: FRAME.to_xarray(),
    "astropy": lambda _: Table(
        {n: MaskedColumn(c.fillna(-99), mask=c.isna()) for n, c in FRAME.items()}
    ),
    "records": lambda _: FRAME.to_records(index=False),
    "store": stored,
    "file": written,
}
CONTAINERS = ARRAYS | FRAMES | CATALOGUES


@pytest.mark.parametrize("kind", CONTAINERS)
def test_every_container_gives_the_same_features_and_sample(kind, tmp_path):
    given = CONTAINERS[kind](tmp_path)
    found = surveyed(given, features=NAMES if kind in CATALOGUES else None, sample_rows=50)
    assert found.features.feature_names_in == (None if kind in ARRAYS else NAMES)
    assert found.features.n_features_in == 3
    assert_allclose(
        joined(found.blocks).values, (X - np.nanmean(X, 0)) / np.nanstd(X, 0), atol=1e-6
    )
    assert_allclose(found.sample.values, surveyed(X, sample_rows=50).sample.values, atol=1e-6)
    assert_array_equal(found.draw(50, seed=0).values, found.sample.values)
    assert_array_equal(reread(given, found).values, X)
    assert accept(given).dataset.sizes["row"] == len(X)
    assert accept(given).lazy == ("dask" in kind or kind in ("labelled", "store", "file"))


@pytest.mark.parametrize(
    "where", ["kind == 'star'", "mixed == '1'", "when > '2020-01-01T04:00'", "ok"]
)
def test_a_frames_other_columns_can_select_rows(where):
    frame = FRAME.assign(
        kind=pd.Categorical(["star", None] * 100),
        mixed=[1, "two"] * 100,
        when=pd.to_datetime(["2020-01-01 00:00-05:00", None] * 100),
        ok=[True, None] * 100,
    )
    assert_allclose(surveyed(frame, features="a", where=where).scaling.center, X[::2, 0].mean())


def test_the_input_is_never_changed():
    given = np.nan_to_num(X, nan=-99)
    given.flags.writeable = False
    assert_array_equal(extracted(given, missing=-99).values, X)


@pytest.mark.parametrize("options", [{}, {"features": ["x0 - x1", "x2"], "where": "x0 > 0"}])
def test_only_a_gpus_plain_blocks_stay_on_their_device(options):
    table, expected = accept(array_api_strict.asarray(X)), joined(surveyed(X, **options).blocks)
    for for_gpu in (False, True):
        blocks = prepare_data(table, FeatureOptions(**options), for_gpu=for_gpu).blocks
        stayed = blocks.reduce(lambda block: [not isinstance(block.values, np.ndarray)])
        assert set(stayed) == {for_gpu and not options}
        found = joined(blocks.map(lambda block: block.converted(to_host)))
        assert_allclose(found.values, expected.values, atol=1e-6)


def test_a_sparse_matrix_is_dense_only_a_block_at_a_time():
    matrix = sparse.random_array((20_000, 5_000), density=1e-3, format="csr", dtype="f4", rng=0)
    surveyed(matrix[:10])
    tracemalloc.start()
    with dask.config.set(num_workers=1):
        found = surveyed(matrix, sample_rows=100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.15 * 4 * 20_000 * 5_000
    assert_allclose(found.scaling.center, matrix.mean(0), rtol=1e-3)


def test_arrays_beside_the_table_line_up_with_its_rows():
    errors, limits = np.abs(X[::-1]) + 0.5, np.zeros(X.shape, int)
    errors[-6, 1], limits[:3, 2] = 1, [1, -1, 0]
    beside = {"errors": da.from_array(errors, 33), "limits": limits, "sample_weight": FRAME.c**2}
    block = extracted(da.from_array(X, 70), beside)
    assert_array_equal(block.errors[X == X], errors[X == X])
    assert_array_equal(block.limits, limits)
    assert_array_equal(block.weights, FRAME.c**2)
    assert_array_equal(extracted(FRAME, {"errors": [1, 2, 3]}).errors[7], [1, 2, 3])


@pytest.mark.parametrize(
    ("given", "beside", "message"),
    [
        (X[:, 0], {}, "Reshape your data"),
        (X[None], {}, "dim 3"),
        (X[:0], {}, r"0 sample\(s\)"),
        (X[:, :0], {}, r"0 feature\(s\)"),
        (X[:1], {}, "n_samples=1"),
        (X * 1j, {}, "Complex data not supported"),
        (X.astype(str), {}, "strings"),
        (da.ones(5), {}, "Expected a 2D array"),
        (da.ones((0, 2)), {}, "no rows"),
        (FRAME.assign(kind="star"), {}, "text in kind.*`exclude`"),
        (FRAME.assign(kind=pd.Categorical([1, 2] * 100)), {}, "text in kind"),
        (FRAME.assign(day=pd.Timestamp(0)), {}, "dates in day"),
        (FRAME[["a", "a"]], {}, "are named a"),
        (catalogue(**FRAME), {}, "Choose the features.*a, b, c"),
        (xr.Dataset({"a": ("x", [1]), "b": ("y", [1])}), {}, "no catalogue"),
        (X, {"sample_weight": np.ones(3)}, r"sample_weight.shape == \(3,\), expected \(200,\)"),
        (X, {"sample_weight": np.ones((200, 2))}, "sample_weight.shape"),
        (X, {"sample_weight": -np.ones(200)}, "Negative values"),
        (X, {"sample_weight": np.zeros(200)}, "weight of zero"),
        (X, {"errors": X[:, :2]}, "errors has 2 columns, but the features use 3"),
    ],
)
def test_bad_input_is_named(given, beside, message):
    with pytest.raises(ValueError, match=message):
        surveyed(given, beside)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ArmillaryError, match=r"nowhere\.csv"):
        accept(tmp_path / "nowhere.csv")
