"""A table that holds nothing gives the answers of one that holds its columns, in few passes."""

from collections import Counter
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import armillary as arm
from armillary.store.arrays import StoredArray
from armillary.store.stores import write_store
from armillary.views import report
from armillary.views.data.atlas import Atlas
from armillary.views.data.records import records
from armillary.views.plots.curves import Parallel
from armillary.views.plots.maps import MapView
from armillary.views.plots.scatters import Matrix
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

    return atlas.table.each(partial(draw, view) for view in views)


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


def test_a_report_makes_two_passes(stored, monkeypatch, tmp_path):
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
    assert table.summary("map:y").least == pytest.approx(-19_999.5)
    assert sum(made) <= 2 * len(a)


def test_records_come_in_the_order_asked_for(stored):
    rows = [N_ROWS - 1, 3, CHUNK, 2, CHUNK - 1, 3]
    found = records(Atlas(stored, **OPTIONS), rows, ["row_number", "kind", "a"])
    assert found.cells == [[str(at), FRAME.kind[at], f"{FRAME.a[at]:.9g}"] for at in rows]
