"""Statistics, calibrations and outliers, drawn and explored."""

import holoviews as hv
import numpy as np
import pytest
from numpy.testing import assert_allclose

import armillary as arm
from armillary import views
from armillary.views.render.view import Row


@pytest.fixture(scope="module")
def comparison(maps):
    plane = maps["plane"]
    return arm.compare(plane, plane, "redshift", edges=[0, 0.7, 3], reference_where="mag_I < 24.5")


@pytest.mark.parametrize("surface", ["sphere", "torus"])
def test_each_is_a_plot(surface, maps, comparison):
    atlas = views.Atlas(maps[surface])
    plots = [views.node_statistic(atlas, name) for name in ("class", "redshift > 1", "redshift")]
    plots += [view(comparison) for view in (views.coverage, views.distribution, views.coarseness)]
    assert all(hv.render(plot).renderers for plot in plots)
    with pytest.raises(arm.ArmillaryError, match="Run `armillary compare --value`"):
        views.coverage(atlas)


def test_a_visitor_sees_each_answer(visit, comparison):
    visitor = visit(comparison.gold)
    visitor.show(0, "Node statistics")
    visitor.redrawing(0, lambda: visitor.type("column", "redshift", visitor.card(0)))
    visitor.redrawing(0, lambda: visitor.type("where", "redshift > 2"))
    scale = visitor.picture(0).keys[0]
    assert (scale.title, scale.low > 2) == ("mean of redshift", True)

    visitor.show(0, "Coverage")
    assert visitor.picture(0).note.startswith(f"{(comparison.cells.coverage == 0).sum()} nodes")
    cell = comparison.cells.query("reference_rows == 0 and coverage == 0").iloc[0]
    place = arm.load(comparison.gold).latent_[int(cell["cell"])]
    visitor.changing(lambda: visitor.page.mouse.click(*visitor.to_screen(0, place)))
    why = visitor.page.locator(".details section", has_text="Calibration").inner_text()
    assert "100% is not, because its tomographic bin has fewer than" in why
    visitor.show(1, "Distributions")
    first = comparison.distribution.query("bin == 0").density
    assert_allclose(visitor.picture(1).marks[0].points[:, 1].max(), first.max(), rtol=1e-6)

    visitor.show(0, "Outliers")
    row = int(arm.outliers(comparison.gold).strangest(1).row_number[0])
    place = np.asarray(comparison.gold["coordinates"][row])
    visitor.page.mouse.click(*visitor.to_screen(0, place))
    visitor.until(lambda: visitor.state.focus)
    assert visitor.state.focus == Row(row)


def test_a_visitor_selects_in_the_cross_table_of_two_maps(visit, maps, tmp_path):
    both = maps["plane"], maps["sphere"]
    assert hv.render(views.cross_table(arm.crossed(*both), "share of second")).renderers
    arm.write_projection(arm.crossed(*both, n_clusters=6), tmp_path / "crossed.zarr")
    pairs = arm.crosstab(*both, n_clusters=6).set_index(["first", "second"]).weight
    visitor = visit(tmp_path / "crossed.zarr")
    visitor.show(1, "Cross-table")
    shown = {
        (text.x, text.y): float(text.text.replace(",", "")) for text in visitor.picture(1).texts
    }
    assert shown == pairs.to_dict()
    visitor.outline("Box", visitor.to_screen(1, np.add(pairs.idxmax(), [[-0.3], [0.3]])))
    assert visitor.explorer.session.scene.n_selected == pairs.max()
    visitor.until(lambda: visitor.picture(1).note.startswith("1 pair"))
