"""Opening, selecting and sampling, against pandas."""

import anndata
import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import armillary as arm
from armillary.analysis.similarity import most_like
from armillary.views.data import subsets
from armillary.views.data.atlas import Atlas
from armillary.views.data.records import inspect
from armillary.views.data.saved import Saved
from armillary.views.data.selection import Classes, InClass, Outline, Range, Rows, Selection, Where
from armillary.views.data.spaces import Plane, Window
from armillary.views.render import aggregate


def frame_of(n_rows):
    rng = np.random.default_rng(0)
    return pd.DataFrame({name: rng.normal(size=n_rows) for name in "xyabc"}).assign(
        id=2**60 + np.arange(n_rows), kind=np.sort(rng.choice(["p", "q", "r"], n_rows))
    )


def atlas_of(frame, chunks):
    dataset = xr.Dataset({name: ("row", values.to_numpy()) for name, values in frame.items()})
    return Atlas(dataset.chunk(row=chunks), embedding=["x", "y"], features=list("abc"))


FRAME = frame_of(400)
STEPS = {
    Where("a > b"): FRAME.a > FRAME.b,
    Range("c - a", -1, 0.5): (FRAME.c - FRAME.a).between(-1, 0.5),
    Classes("kind", ("p", "r")): FRAME.kind != "q",
    InClass(Classes("kind", ("q",)), Range("a", 0, 9)): (FRAME.kind == "q") & (FRAME.a >= 0),
    Rows((3, 399)): FRAME.index.isin([3, 399]),
    Outline(Plane(), ((0, 0), (9, 0), (9, 9))): (FRAME.y > 0) & (FRAME.x > FRAME.y),
}
modes = st.sampled_from(["new", "add", "subtract", "intersect"])


@pytest.fixture(scope="module")
def atlas():
    return atlas_of(FRAME, (150, 0, 1, 249))


@given(st.lists(st.tuples(modes, st.sampled_from(list(STEPS))), max_size=4))
def test_selections_combine_as_sets_do_and_survive_a_file(atlas, steps):
    selection, expected = Selection(), pd.Series(True, FRAME.index)
    for mode, predicate in steps:
        rows = STEPS[predicate]
        either = expected | rows if selection else rows
        outcomes = {"new": rows, "add": either, "subtract": expected & ~rows}
        expected = outcomes.get(mode, expected & rows)
        selection = selection.then(mode, predicate)
    text = Saved(atlas.identity, selection=selection).to_json()
    assert Saved.from_json(text, "file").selection == selection
    chosen = subsets.subset(atlas.table, selection)
    assert chosen["id"].chunks
    assert chosen["id"].values.tolist() == FRAME.id[expected].tolist()
    assert chosen["row_number"].values.tolist() == FRAME.index[expected].tolist()
    assert selection.count(atlas.table) == expected.sum()


@pytest.mark.parametrize("most_listed", [0, 1000])
def test_selected_rows_of_a_store_are_read_across_its_blocks(most_listed, tmp_path, monkeypatch):
    monkeypatch.setattr(subsets, "MAX_LISTED_ROWS", most_listed)
    frame = frame_of(600_000)
    table = Atlas(arm.ingest(frame, tmp_path / "rows.zarr"), embedding=["x", "y"]).table
    rows = (0, 5, table.stored[0] - 1, 599_998, 599_999)
    chosen = subsets.subset(table, Selection().then("new", Rows(rows)))
    arm.export(chosen, tmp_path / "chosen.parquet")
    for found in chosen.to_dataframe(), pd.read_parquet(tmp_path / "chosen.parquet"):
        assert found[list(frame)].equals(
            frame.iloc[list(rows)].reset_index(drop=True).astype(found.dtypes[list(frame)])
        )
        assert tuple(found.row_number) == rows


def test_what_is_in_memory_has_a_title():
    assert atlas_of(FRAME, 400).title == "Untitled map"
    cells = anndata.AnnData(np.eye(4), obsm={"X_umap": np.eye(4)[:, :2]})
    assert Atlas(cells, embedding="X_umap").title == "the AnnData"


def test_files_of_selections_are_checked(atlas):
    other = atlas_of(FRAME.assign(x=FRAME.a), 400)
    text = Saved(other.identity).to_json()
    for content, problem in (text, "another map"), (b"[" * 10**5, "not a file of selections"):
        with pytest.raises(arm.ArmillaryError, match=problem):
            Saved.from_json(content, "file").check(atlas, "file")


def test_the_most_alike_are_the_nearest(atlas):
    scaled = FRAME[list("abc")].pipe(lambda values: values / values.std(ddof=0))
    gaps = np.sqrt(((scaled - scaled.iloc[200]) ** 2).mean(axis=1)).sort_values()[1:6]
    rows, found = zip(*most_like(atlas, 200, 5), strict=True)
    assert list(rows) == list(gaps.index)
    np.testing.assert_allclose(found, gaps, atol=2e-3)


@pytest.mark.parametrize("where", ["little memory", "workers"])
def test_answers_do_not_depend_on_where_columns_are_held(where, request):
    frame = frame_of(600_000)
    if where == "workers":
        request.getfixturevalue("client")
    with dask.config.set({"armillary.explorer_memory": "3 MB"} if where != "workers" else {}):
        atlas = atlas_of(frame, 70_001)
    table, selection = atlas.table, Selection().then("new", Where("a > 1"))
    counts = aggregate.by_pixel(
        table, Plane(), Window((0, 9), (-9, 9), 4, 4), None, selection.mask(table)
    )
    assert counts.sum() == ((frame.a > 1) & (frame.x >= 0)).sum()
    assert subsets.subset(table, selection)["id"].values.tolist() == frame.id[frame.a > 1].tolist()

    # The catalogue is sorted by class, and a sample must not show it.
    sample = atlas.vectors.sample(selection.mask(table), table.codes("kind"), 900)
    drawn = frame.iloc[sample.rows]
    assert (atlas.vectors.stride > 1) == (where == "little memory")
    assert len(drawn) == pytest.approx(900, abs=4)
    assert (drawn.a > 1).all()
    assert np.array(["p", "q", "r"])[sample.codes].tolist() == drawn.kind.tolist()
    np.testing.assert_allclose(np.bincount(sample.codes), 300, rtol=0.2)
    np.testing.assert_allclose(sample.values, drawn[list("abc")], atol=0.02)

    few = atlas.vectors.sample(Where("a > 3.5").mask(table), table.codes("kind"), 900)
    drawn = frame.iloc[few.rows]
    assert sorted(few.rows) == frame.index[frame.a > 3.5].tolist()
    assert np.array(["p", "q", "r"])[few.codes].tolist() == drawn.kind.tolist()
    np.testing.assert_allclose(few.values, drawn[list("abc")], atol=0.03)


def test_an_embedding_comes_in_many_forms(tmp_path):
    FRAME[["x", "y", "id"]].to_csv(tmp_path / "umap.csv", index=False)
    catalogue, places = FRAME.drop(columns=["x", "y"]), FRAME[["x", "y"]]
    for embedding in places, places.to_numpy(), [str(tmp_path / "umap.csv")]:
        table = Atlas(catalogue, embedding=embedding).table
        np.testing.assert_allclose(table.numbers("map:y"), FRAME.y, atol=1e-6)
    faults = {
        "not a projection": None,
        "has 399 rows": places[1:],
        "2 or 3 axes": list("a"),
        "differ in 'id'": FRAME[["x", "y", "id"]][::-1].reset_index(drop=True),
    }
    for problem, embedding in faults.items():
        with pytest.raises(arm.ArmillaryError, match=problem):
            Atlas(catalogue, embedding=embedding)


def test_columns_are_read_as_the_fit_read_them():
    frame = FRAME.assign(a=FRAME.a.where(FRAME.index % 9 > 0, -99))
    model = arm.SOM(grid=(3, 4), features=["a", "b - c"], missing="a=-99", max_iter=2).fit(frame)
    assert Atlas(model.project(frame)).table.summary("a").low > -9

    renamed = frame.rename(columns={"b": "other"})
    atlas = Atlas(model.project(renamed, columns={"b": "other"}))
    values, _ = inspect(atlas, 9).in_units(atlas)
    np.testing.assert_allclose(values, [np.nan, frame.b[9] - frame.c[9]])
    np.testing.assert_allclose(atlas.table.numbers("feature:b - c"), frame.b - frame.c)


def test_a_map_of_a_bare_array_opens():
    values = FRAME[list("abc")].to_numpy()
    atlas = Atlas(arm.SOM(grid=(3, 4), max_iter=2).fit(values).project(values))
    np.testing.assert_allclose(inspect(atlas, 7).in_units(atlas)[0], values[7])
    np.testing.assert_allclose(atlas.table.numbers(atlas.measurements[1]), values[:, 1])


def test_a_column_that_repeats_is_no_identifier():
    frame = FRAME.assign(fiberid=FRAME.index % 50)[["fiberid", *FRAME]]
    assert atlas_of(frame, 100).id_column == "id"
    assert atlas_of(frame.drop(columns="id"), 100).id_column is None
