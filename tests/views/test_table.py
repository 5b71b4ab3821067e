"""The views read the same values as pandas and `summarize`, whether or not they hold columns."""

from collections import Counter

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.sparse import csr_array

import armillary as arm
from armillary.store.arrays import StoredArray
from armillary.store.stores import write_store
from armillary.views import report
from armillary.views.data.atlas import Atlas
from armillary.views.data.records import records
from armillary.views.plots.curves import Parallel
from armillary.views.plots.maps import MapView
from armillary.views.plots.scatters import Matrix
from armillary.views.render.color_mapping import ByValue
from armillary.views.render.scene import Scene

N_ROWS, CHUNK = 30_000, 4096
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({name: RNG.normal(size=N_ROWS) for name in "xyabc"}).assign(
    kind=np.sort(RNG.choice(["p", "q", "r"], N_ROWS)),
    mag=np.where(np.arange(N_ROWS) < N_ROWS - 50, RNG.normal(22, 1, N_ROWS), 99),
)
OPTIONS = {"embedding": ["x", "y"], "features": list("abc")}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("stream") / "rows.zarr"
    columns = {name: ("row", values.to_numpy()) for name, values in FRAME.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("armillary.store.columns.BLOCK_ROWS", CHUNK)
        write_store(xr.Dataset(columns), path, kind="catalogue")
    return path


def pictures(atlas, views):
    def draw(view):
        scene = Scene(atlas, atlas.table, "kind")
        return view.draw(scene, view.home(scene, 300, 300))

    return [draw(view) for view in views]


@pytest.mark.parametrize("where", ["threads", "workers", "persisted"])
def test_pictures_equal_those_of_held_columns(where, stored, request):
    views, rows = [MapView(), Matrix(("a", "b", "a - c"))], arm.open(stored)
    expected = pictures(Atlas(rows, **OPTIONS), views)
    if where != "threads":
        request.getfixturevalue("client")
    atlas = Atlas(rows.persist() if where == "persisted" else rows, hold=False, **OPTIONS)
    for found, held in zip(pictures(atlas, views), expected, strict=True):
        np.testing.assert_array_equal(found.image, held.image)
        assert found.note == held.note


def test_a_report_reads_each_column_twice(stored, monkeypatch, tmp_path):
    atlas = Atlas(stored, hold=False, missing="mag=99", **OPTIONS)
    reads, read = Counter(), StoredArray._chunk
    _ = atlas.vectors  # an embedding has no model, so a pass of its own finds the scaling

    def counting(array, number):
        reads[array.key, number] += 1
        return read(array, number)

    monkeypatch.setattr(StoredArray, "_chunk", counting)
    report.report(atlas, tmp_path / "report.html", color="kind")
    assert reads["kind", 1] == reads["x", 1] == 2
    assert max(reads.values()) <= 3  # and the features once more, for their sample
    assert "Not drawn" not in (tmp_path / "report.html").read_text()


def test_the_sample_is_small_and_uniform(stored):
    atlas = Atlas(stored, hold=False, **OPTIONS)
    assert pictures(atlas, [Parallel()])[0].note == "a sample of 5,000 of 30,000 rows"
    sample = atlas.vectors.sample(None, atlas.table.codes("kind"), 10**6)
    np.testing.assert_allclose(np.bincount(sample.codes), 10_000 / 3, rtol=0.05)
    np.testing.assert_allclose(sample.values, FRAME.loc[sample.rows, list("abc")], atol=0.1)


def test_a_sentinel_in_the_last_block_is_refused(stored, tmp_path):
    with pytest.raises(arm.ArmillaryError, match="holds 99 in 50 rows"):
        report.report(stored, tmp_path / "report.html", color="mag", **OPTIONS)
    assert not list(tmp_path.iterdir())


def test_a_column_that_needs_all_blocks_is_not_made_afresh_for_each():
    made = []
    a = da.arange(40_000.0, chunks=1000).map_blocks(lambda x: made.append(len(x)) or x)
    rows = xr.Dataset({"x": ("row", a), "y": ("row", a - a.mean())})
    table = Atlas(rows, embedding=["x", "y"], hold=False).table
    made.clear()
    assert table.summary("map:y").low == pytest.approx(-19_999.5)
    assert sum(made) <= 2 * len(a)


def test_records_come_in_the_order_asked_for(stored):
    rows = [N_ROWS - 1, 3, CHUNK, 2, CHUNK - 1, 3]
    found = records(Atlas(stored, **OPTIONS), rows, ["row_number", "kind", "a"])
    assert found.cells == [[str(at), FRAME.kind[at], f"{FRAME.a[at]:.9g}"] for at in rows]


def test_rows_and_colours_show_expression_features_as_pandas_computes_them():
    frame = FRAME.head(500).assign(b=lambda rows: rows.b.where(rows.index != 7, -99))
    model = arm.SOM(grid=(3, 4), features=["a - b", "c"], missing="b=-99", max_iter=2)
    atlas = Atlas(model.fit(frame).project(frame))
    expected = frame.a - frame.b.replace(-99, np.nan)
    page = records(atlas, [391, 7, 0])
    shown = pd.DataFrame(page.cells, columns=page.names)
    np.testing.assert_allclose(pd.to_numeric(shown["a - b"]), expected[[391, 7, 0]], rtol=1e-5)
    assert shown.row_number.tolist() == ["391", "7", "0"]
    assert shown.b[1] == ""
    table = arm.views.table(atlas, rows=500)
    values = pd.to_numeric(table.dimension_values(page.names.index("a - b")))
    np.testing.assert_allclose(values, expected, rtol=1e-5)
    np.testing.assert_allclose(atlas.table.numbers("a - b"), expected, rtol=1e-5)


def test_rows_keep_long_ids_exact_beside_nulls():
    ids = pd.array([2**60 + 1, None, 3, 4], "Int64")
    frame = FRAME.head(4).assign(number=ids, flag=pd.array([True, None, False, True], "boolean"))
    atlas = Atlas(frame, **OPTIONS)
    assert records(atlas, [0, 1], ["number", "flag"]).cells == [[str(2**60 + 1), "True"], ["", ""]]
    assert records(atlas, []).cells == []


@pytest.mark.parametrize("layout", [np.asarray, csr_array])
def test_a_gene_is_normalised_in_the_views_as_in_the_fit_and_in_summarize(layout):
    counts = np.random.default_rng(0).poisson(np.arange(1, 31), (300, 30)).astype(np.int32)
    cells = anndata.AnnData(layout(counts), var=pd.DataFrame(index=[f"g{n}" for n in range(30)]))
    pca = arm.PCA(n_components=3, library_size=1000, normalize=True, transforms="log1p")
    placed = arm.Reduced(pca, arm.SOM(grid=(3, 4), max_iter=2)).fit(cells).project(cells)
    expected = np.log1p(1000 * counts[:, 2] / counts.sum(axis=1))
    atlas = Atlas(placed)
    scene = Scene(atlas, atlas.table, "g2")
    assert isinstance(scene.coloring, ByValue)
    np.testing.assert_allclose(atlas.table.numbers("g2"), expected, rtol=1e-5)
    assert float(records(atlas, [5], ["g2"]).cells[0][0]) == pytest.approx(expected[5], rel=1e-5)
    means = pd.Series(np.asarray(atlas.table.numbers("g2"))).groupby(placed["node"].values).mean()
    summary = arm.summarize(placed, "g2")
    np.testing.assert_allclose(summary["g2_mean"].values.ravel()[means.index], means, rtol=1e-5)
