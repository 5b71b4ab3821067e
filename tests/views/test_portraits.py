import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import armillary as arm
from armillary import views
from armillary.views.data.spaces import Window
from armillary.views.plots.base import feature_labels, scene_of
from armillary.views.plots.markers import DotPlot
from armillary.views.plots.portraits import Portraits, menu
from armillary.views.plots.prototypes import ComponentPlanes

TISSUES = ["liver", "lung", "liver", "lung", "lung"]


@pytest.fixture(scope="module")
def genes():
    """Genes of every brightness, of which the first 100 are four times as high in the liver."""
    rng = np.random.default_rng(0)
    logs = rng.uniform(4, 12, (300, 1)) + rng.normal(0, 0.1, (300, 5))
    logs[:100, [0, 2]] += 2
    return arm.open(2**logs).assign_coords(tissue=("column", TISSUES))


@pytest.fixture(scope="module")
def atlas(genes):
    som = arm.SOM(grid=(5, 5), features="log2(X) - mean(log2(X))", scale="none").fit(genes)
    return views.Atlas(som.project(genes))


def test_a_group_s_line_has_its_mean_its_difference_and_its_samples(atlas):
    lung, liver = Portraits(("tissue",), "lung").lines(atlas)
    assert [one and one.title for one in lung] == ["lung", None, "x1", "x3", "x4"]
    assert [one.title for one in liver] == ["liver", "difference", "x0", "x2"]
    assert_allclose(liver[0].values, atlas.fitted.nodes_[:, [0, 2]].mean(axis=1), atol=1e-5)
    differences = pd.Series(liver[1].values[atlas.projection.dataset["node"].values])
    assert_allclose([differences[:100].median(), differences[100:].median()], [2, 0], atol=0.1)


@pytest.mark.parametrize(
    "view", [Portraits(), Portraits(("tissue",)), Portraits(("tissue",), means=True)]
)
@pytest.mark.parametrize("size", [(900, 600), (100, 400)])
def test_portraits_share_one_symmetric_scale_and_do_not_overlap(atlas, view, size):
    scene = scene_of(atlas, {})
    window = view.home(scene, *size)
    covered = np.zeros(size, int)
    for cell in (cells := view.cells(scene, window)):
        covered[cell.left : cell.left + cell.width, cell.bottom : cell.bottom + cell.height] += 1
    assert covered.max() == 1
    assert covered.sum() == sum(cell.width * cell.height for cell in cells)
    (scale,) = {cell.view.scale for cell in cells}
    assert scale.low == -scale.high
    assert view.draw(scene, window).keys == (scale,)


def test_a_vector_s_elements_go_by_their_columns_in_other_views(atlas):
    assert atlas.vectors.features.labels == ["x0", "x1", "x2", "x3", "x4"]
    assert atlas.feature_numbers("x3", 9).tolist() == [3]
    assert {"x0", "x4"} <= {*views.parallel_coordinates(atlas).Labels.I["text"]}


def test_hovering_reads_the_value_behind_a_colour(atlas):
    scene, nodes = scene_of(atlas, {}), atlas.fitted.nodes_
    for view in (Portraits(), ComponentPlanes(("x0",))):
        window = view.home(scene, 600, 400)
        cell = view.cells(scene, window)[0]
        place = scene, window, cell.left + cell.width / 2, cell.bottom + cell.height / 2
        expected = nodes[view.click(*place).node, 0]
        assert view.readings(*place) == {"x0": pytest.approx(expected, abs=1e-5)}
    view, markers = DotPlot(("x2",)), arm.markers(arm.cluster(atlas.projection.dataset))
    expected = markers.set_index(["cluster", "feature"]).loc[(1, "x2"), ["mean", "share"]]
    assert_allclose([*view.readings(scene, view.home(scene, 600, 400), 0, -1).values()], expected)


def test_slanted_labels_end_within_the_plot_and_keep_what_tells_them_apart():
    window = Window((-1, 9), (-70, 130), 400, 200)
    labels = feature_labels([f"a_long_name_of_a_sample_{at}" for at in range(8)], 0, window)
    assert [label.text[-1] for label in labels] == [*"01234567"]
    assert all(6.6 * len(label.text) * np.sin(np.radians(45)) < 70 for label in labels)


def test_the_page_offers_a_choice_of_the_reference(atlas):
    (entry,) = menu(atlas)
    assert entry.view(by=("tissue",), reference=("lung",), means=False).reference == "lung"
    assert entry.view(by=("tissue",), reference=(), means=False).reference is None


def test_the_menu_offers_the_annotations_and_mistakes_are_explained(atlas):
    (entry,) = menu(atlas)
    assert list(entry.controls["by"].options) == ["by tissue", "ungrouped"]
    with pytest.raises(arm.ArmillaryError, match=r"no annotation 'organ'.*tissue"):
        views.portraits(atlas, "organ")
    with pytest.raises(arm.ArmillaryError, match="no group 'skin' among 'liver', 'lung'"):
        views.portraits(atlas, "tissue", reference="skin")
    sky = arm.simulate(rows=300)
    other = views.Atlas(arm.SOM(grid=(3, 3), max_iter=2).fit(sky).project(sky))
    assert not list(menu(other))
    with pytest.raises(arm.ArmillaryError, match="component planes"):
        views.portraits(other)
