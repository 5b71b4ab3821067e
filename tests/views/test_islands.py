"""Views of a neighbour embedding, whose nodes lie on no lattice."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import armillary as arm
from armillary import views
from armillary.views.report import report


@pytest.fixture(scope="module")
def placed(survey):
    return arm.NeighborEmbedding(n_nodes=150).fit(survey).project(survey)


def test_layers_cover_the_rows_and_leave_the_gaps_empty(placed):
    atlas = views.Atlas(placed)
    assert (atlas.mesh.nearest(placed["coordinates"].values) >= 0).mean() > 0.99
    anywhere = np.random.default_rng(0).uniform(*np.transpose(atlas.extent), (1000, 2))
    found, nearest = atlas.mesh.nearest(anywhere), cdist(anywhere, atlas.mesh.points).argmin(1)
    assert 0.2 < (found < 0).mean() < 0.9
    assert (found == nearest)[found >= 0].all()
    for name in atlas.layers:
        assert np.isfinite(atlas.mesh.blend(atlas.layer(name), anywhere[found >= 0])).all()


def test_the_report_describes_the_embedding(placed, tmp_path):
    report(placed, tmp_path / "islands.html", color="group")
    page = (tmp_path / "islands.html").read_text()
    assert "NeighborEmbedding of" in page
    assert "U-matrix" in page
    assert "Neighbours kept" in page


def test_the_explorer_draws_the_views_of_the_nodes(visit, placed):
    visitor = visit(placed, color="group")
    visitor.press("enlarge", visitor.card(1))
    for name in "Component planes", "Glyphs", "Clusters":
        visitor.show(1, name)
        assert visitor.card(1).locator(".problem").count() == 0
    visitor.changing(lambda: visitor.type("where", "unlike_any"))
    assert list(visitor.exported()["id"]) == list(placed["id"].values[placed["unlike_any"]])
