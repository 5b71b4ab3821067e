"""Hierarchies and labelled catalogues, drawn and explored."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import armillary as arm
from armillary import views
from armillary.views.data.branches import MIN_RESPONSIBILITY, Branches
from armillary.views.data.spaces import Window
from armillary.views.plots.hierarchy import Branch, TreeView
from armillary.views.render.scene import Scene

SMALL = {"n_nodes": 64, "basis": 9, "max_iter": 10}


@pytest.fixture(scope="module")
def clumps():
    """Three that overlap a little."""
    rng = np.random.default_rng(0)
    clump = rng.integers(3, size=900)
    rows = rng.normal(size=(900, 4)) + 4 * np.eye(4)[clump]
    rows[0] = np.nan
    return pd.DataFrame(rows, columns=list("abcd")).assign(clump=clump)


@pytest.mark.parametrize("kind", ["gtm", "pps", "ppca"])
def test_a_row_counts_by_its_responsibility(kind, clumps, tmp_path):
    model = arm.Hierarchy(features=list("abcd"), kind=kind, depth=3, n_children=2, **SMALL)
    atlas = views.Atlas(model.fit(clumps).project(clumps))
    branches, window = Branches.of(atlas), Window((-9, 9), (-9, 9), 30, 30)
    scene = Scene(atlas, atlas.table)
    for name, own in zip(model.leaves_, model.responsibilities(clumps).T, strict=True):
        shown = own >= MIN_RESPONSIBILITY
        x, y = branches.drawn(model.maps_[name].transform(clumps)[shown]).T
        expected, _, _ = np.histogram2d(y, x, 30, [(-9, 9)] * 2, weights=own[shown])
        found = Branch(branches, name).aggregated(scene, window, None, scene.selection)[..., 0]
        assert found.sum() == pytest.approx(expected.sum(), rel=1e-3)
        assert np.abs(found - expected).sum() < 0.05 * expected.sum()
    with pytest.raises(arm.ArmillaryError, match="no map '3'"):
        views.hierarchy(atlas, "3")


def test_a_visitor_drills_down_selects_and_splits(visit, clumps):
    settings = {"features": list("abcd"), "kind": "ppca"}
    model = arm.Hierarchy(n_children=2, **settings).fit(clumps)
    visitor = visit(model.project(clumps), color="clump")
    canvas = visitor.explorer.cards[0].canvas

    def click(x, y):
        """So slowly that Bokeh takes it for a press."""
        pixel = visitor.to_screen(0, (x, y))
        visitor.redrawing(0, lambda: visitor.page.mouse.click(*pixel, delay=400))

    assert {text.text[:4] for text in canvas.picture.texts} >= {"root", "1 · ", "2 · "}
    visitor.press("Box")
    cell = canvas.view.cells(visitor.explorer.session.scene, canvas.picture.window)[2]
    click(cell.left + cell.width / 2, cell.bottom + cell.height / 2)
    assert (type(canvas.view), canvas.view.name) == (Branch, "2")

    visitor.outline("Box", visitor.to_screen(0, [(0, -3), (3, 3)]))
    x, y = model.maps_["2"].transform(clumps).T
    inside = (
        (model.responsibilities(clumps)[:, 1] >= MIN_RESPONSIBILITY)
        & (abs(x - 1.5) < 1.5)
        & (abs(y) < 3)
    )
    assert visitor.explorer.session.scene.n_selected == pytest.approx(inside.sum(), abs=6)

    visitor.redrawing(0, lambda: visitor.press("up"))
    visitor.redrawing(0, lambda: visitor.press("pick centres"))
    means = pd.DataFrame(model.transform(clumps)).groupby(clumps["clump"]).mean()
    for pixel in visitor.to_screen(0, means.to_numpy()):  # none waits for the last to be drawn
        visitor.page.mouse.click(*pixel)
    visitor.until(lambda: len(canvas.view.centres) == 3)
    visitor.redrawing(0, lambda: visitor.press("split"))
    assert isinstance(canvas.view, TreeView)
    shares = canvas.view.branches.tree.families["root"].shares
    assert_allclose(shares, np.bincount(clumps["clump"]) / 900, atol=0.02)

    visitor.changing(lambda: visitor.press("Clear"))
    assert (visitor.exported()["leaf"] == clumps["clump"] + 1).mean() > 0.95
    centres = arm.load(visitor.explorer.projection).centres
    kept = arm.Hierarchy(centres=centres, **settings).fit(clumps)
    assert_allclose(list(kept.shares_.values())[1:], shares, atol=1e-3)


def test_a_labelled_catalogue_is_drawn_on_its_map(clumps):
    model = arm.PPSClassifier(**SMALL).fit(clumps, "clump")
    atlas = views.Atlas(model.project(clumps))
    assert (atlas.surface, len(atlas.mesh)) == ("sphere", 64)
    assert atlas.table.classes("predicted").labels == ("0", "1", "2")
    assert len(views.map(atlas, color="predicted", where="probability > 0.9")) > 0
