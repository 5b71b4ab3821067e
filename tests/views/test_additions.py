"""What is made in the explorer is a column like any other, and can be saved."""

import json

import anndata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import armillary as arm
from armillary import views
from armillary.views.data.additions import Additions, Split, as_projection
from armillary.views.data.records import inspect
from armillary.views.data.saved import Saved
from armillary.views.data.selection import Node, Selection, Where
from armillary.views.data.subsets import subset

RNG = np.random.default_rng(0)
CLUMP = RNG.integers(3, size=600)
FRAME = pd.DataFrame(RNG.normal(size=(600, 4)) + 4 * np.eye(4)[CLUMP], columns=list("abcd"))


def where(condition):
    return Selection().then("new", Where(condition))


def som(seed=0):
    return arm.SOM(grid=(6, 6), max_iter=4).fit(FRAME.sample(400, random_state=seed)).project(FRAME)


def written(atlas, path):
    arm.write_projection(as_projection(atlas), path)
    return arm.open(path)


def test_a_cut_is_a_column_and_a_kept_selection_keeps_its_rows(tmp_path):
    arm.write_projection(arm.cluster(som(), n_clusters=3), tmp_path / "stored.zarr")
    atlas = views.Atlas(tmp_path / "stored.zarr")
    cuts = {
        n: arm.cluster(atlas.projection.dataset, n_clusters=n)["cluster"].values for n in (3, 8)
    }
    first, held = where("cluster == 0"), atlas.table.numbers("a")
    assert first.count(atlas.table) == (cuts[3] == 0).sum()

    finer = Additions(8).applied_to(atlas)
    assert first.count(finer.table) == (cuts[8] == 0).sum() < (cuts[3] == 0).sum()
    assert list(finer.table.classes("cluster").counts) == list(np.bincount(cuts[8]))
    assert set(subset(finer.table, where("cluster == 7"))["cluster"].values) == {7}
    assert finer.table.numbers("a") is held

    kept = (("last", Additions(8).keep(where("cluster == 7"))),)
    part = Additions(2, kept=kept).keep(where("last and a > 0"))
    later = Additions(2, kept=(("part", part),)).applied_to(atlas)
    store = written(later, tmp_path / "made.zarr")
    assert_array_equal(store["part"], (cuts[8] == 7) & (FRAME.a > 0))
    assert_array_equal(store["cluster"], arm.cluster(store)["cluster"])
    assert store["cluster"].values.max() == 1


@pytest.mark.parametrize("kind", ["ppca", "gtm"])
def test_a_split_is_in_the_projection_and_in_its_model(kind, tmp_path):
    model = arm.Hierarchy(kind=kind, n_children=2, n_nodes=25, basis=9, max_iter=8).fit(FRAME)
    centres = pd.DataFrame(model.transform(FRAME)).groupby(CLUMP).mean().to_numpy()
    split = Split("root", tuple(map(tuple, centres.tolist())))
    atlas = Additions(splits=(split,)).applied_to(views.Atlas(model.project(FRAME)))
    store = written(atlas, tmp_path / "split.zarr")
    assert (store["leaf"].values.astype(int) == CLUMP + 1).mean() > 0.9
    again = arm.load(store).project(FRAME)
    assert_allclose(again["leaf_responsibility"], store["leaf_responsibility"], atol=1e-5)


def test_saved_selections_are_refused_on_a_refitted_map_of_the_same_grid():
    atlas, refitted = views.Atlas(som(0)), views.Atlas(som(1))
    chosen = Selection().then("new", Node(7))
    text = Saved(atlas.identity, fingerprint=atlas.fingerprint, selection=chosen).to_json()
    rows = Saved.from_json(text, "file").rows(views.Atlas(som(0)), None, "file")
    assert_array_equal(rows["row_number"], np.flatnonzero(som(0)["node"] == 7))
    refitted.identity = atlas.identity  # as when rows lie on their nodes
    with pytest.raises(arm.ArmillaryError, match="another map"):
        Saved.from_json(text, "file").rows(refitted, None, "file")

    steps = [["new", {"kind": "node", "node": 7}]]
    old = {"made_on": atlas.identity, "missing": [], "selections": {"a": {"steps": steps}}}
    assert Saved.from_json(json.dumps(old), "file").rows(atlas, "a", "file").sizes == rows.sizes


def test_declared_codes_reach_the_features(tmp_path):
    coded = FRAME.assign(c=FRAME.c.where(FRAME.index % 10 > 0, 99))
    atlas = views.Atlas(coded, embedding=["a", "b"])
    with pytest.raises(arm.ArmillaryError, match="99"):
        views.parallel_coordinates(atlas)
    declared = atlas.declaring(["c=99"])
    assert np.isnan(declared.vectors.sample(None, None, 600).values).sum() == 60
    made = Additions(kept=(("low", Additions().keep(where("c < 0"))),)).applied_to(declared)
    assert_array_equal(written(made, tmp_path / "low.zarr")["low"], coded.c < 0)
    assert views.Atlas(tmp_path / "low.zarr").axis_names == ("axis 1", "axis 2")

    fitted = views.Atlas(som()).declaring([f"b={float(FRAME.b[5])!r}"])
    assert list(np.isnan(inspect(fitted, 5).scaled.values[0])) == [0, 1, 0, 0]


def test_an_anndata_file_opens_on_its_own_embedding():
    places = FRAME.to_numpy()
    cells = anndata.AnnData(places, obsm={"X_pca": places, "X_umap": places[:, 2:]})
    assert_allclose(views.Atlas(cells).table.numbers("map:x"), FRAME.c, rtol=1e-6)
