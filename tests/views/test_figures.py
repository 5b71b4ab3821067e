"""What the pictures say about their rows: brushes, captions, keys, and figures for papers."""

import io
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import armillary as arm
from armillary import views
from armillary.models.nec.tree import ClusterTree
from armillary.views.data.records import inspect
from armillary.views.data.selection import Range, Selection
from armillary.views.data.spaces import Window
from armillary.views.plots import clusters
from armillary.views.plots.base import scene_of
from armillary.views.plots.curves import Parallel
from armillary.views.plots.maps import MapView
from armillary.views.plots.node_statistics import NodeStatistic
from armillary.views.plots.prototypes import ComponentPlanes
from armillary.views.plots.rows import Profile, Strangest
from armillary.views.plots.scatters import Histogram, Matrix, Scatter
from armillary.views.render import palettes
from armillary.views.render.files import paper_figure
from armillary.views.render.picture import Legend, Scale, number
from armillary.views.render.view import Row

RNG = np.random.default_rng(0)
KINDS = [f"kind {number}" for number in range(22)]
GALAXIES = pd.DataFrame(
    {
        "u": np.where(np.arange(900) % 9, RNG.normal(25, 1, 900).round(2), 99).astype("f4"),
        "g": np.where(np.arange(900) % 100 == 1, np.nan, RNG.normal(24, 1, 900)),
        "z": RNG.lognormal(0, 0.6, 900),
        "u_limit": RNG.normal(25.5, 0.2, 900).astype("f4"),
        "kind": np.resize(KINDS, 900),
    }
)
U = GALAXIES.u.where(GALAXIES.u < 99)
FIT = {
    "features": ["u", "g", "z"],
    "transforms": "z=log",
    "undetected": "u=99",
    "limit": "u>u_limit",
}


@pytest.fixture(scope="module")
def model():
    return arm.SOM(grid=(6, 8), max_iter=3, **FIT).fit(GALAXIES)


@pytest.fixture(scope="module")
def galaxies(model):
    return views.Atlas(model.project(GALAXIES))


@pytest.fixture(scope="module")
def counts():
    """Wide, with many zeros. The last genes vary most."""
    rng = np.random.default_rng(1)
    values = rng.poisson(np.r_[[0.3] * 70, np.linspace(2, 9, 80)], (300, 150))
    return pd.DataFrame(values.astype(float)).add_prefix("gene")


def picture(view, atlas, **options):
    scene = scene_of(atlas, options)
    return view.draw(scene, view.home(scene, 500, 300))


def explained(drawn):
    keys = (key for key in drawn.keys if isinstance(key, Legend) and not key.title)
    return {entry.label for key in keys for entry in key.entries}


def box(x, y):
    return np.array([(x[0], y[0]), (x[1], y[0]), (x[1], y[1]), (x[0], y[1])])


def rows_of(atlas, predicate):
    return np.flatnonzero(Selection().then("new", predicate).mask(atlas.table).compute()).tolist()


def brush(atlas, axis, heights):
    scene, view = scene_of(atlas, {}), Parallel()
    return view.select(scene, view.home(scene, 500, 300), box((axis - 0.1, axis + 0.1), heights))


def svg_texts(content):
    texts = ElementTree.fromstring(content).iter("{http://www.w3.org/2000/svg}text")
    return [text.text.strip() for text in texts if text.text]


@pytest.mark.parametrize(("axis", "values"), [(0, U), (2, GALAXIES.z)])
def test_a_brush_is_the_condition_that_it_shows(galaxies, axis, values):
    chosen = brush(galaxies, axis, (0.45, 0.8))
    low, name, high = str(chosen).split(" ≤ ")
    assert name == values.name
    assert rows_of(galaxies, chosen) == list(values.index[values.between(float(low), float(high))])
    typed = scene_of(galaxies, {"where": str(chosen).replace("≤", "<=")})
    assert np.flatnonzero(typed.mask.compute()).tolist() == rows_of(galaxies, chosen)
    warp, back = (np.log, np.exp) if name == "z" else (np.asarray, np.asarray)
    ends = back(np.interp([0.45, 0.8], [0, 1], warp([values.min(), values.max()])))
    assert_allclose([chosen.low, chosen.high], ends, rtol=0.005)
    scene, view = scene_of(galaxies, {}), Parallel()
    (outline,) = view.brush(scene, view.home(scene, 500, 300), chosen)
    assert_allclose(np.unique(outline.points[:, 1]), [0.45, 0.8], atol=0.003)


def test_a_range_of_float32_includes_its_ends_as_a_condition_does():
    rows = pd.DataFrame({"x": np.float32([1.3, 1.5, 1.7]), "y": [0.0, 1, 2]})
    assert rows_of(views.Atlas(rows, embedding=["x", "y"]), Range("x", 1.3, 1.7)) == [0, 1, 2]


def test_a_brush_on_a_renamed_column_takes_the_rows_that_it_covers(model, galaxies):
    swapped = GALAXIES.assign(other=GALAXIES.z, z=1.0)
    renamed = views.Atlas(model.project(swapped, columns={"z": "other"}))
    found, expected = (set(rows_of(one, brush(one, 2, (0.4, 0.6)))) for one in (renamed, galaxies))
    assert len(found ^ expected) < 5 < len(found)


def test_a_brush_on_dc2_leaves_out_the_non_detections(data):
    rows = pd.read_parquet(data / "formats/parquet/dc2_training_9816.pq")
    limits = {"undetected": "mag_u_lsst=99", "limit": "mag_u_lsst>mag_err_u_lsst"}
    som = arm.SOM(grid=(4, 4), max_iter=1, features=["mag_u_lsst", "mag_r_lsst"], **limits)
    atlas = views.Atlas(som.fit(rows).project(rows))
    chosen = brush(atlas, 0, (0.5, 0.7))
    assert rows.mag_err_u_lsst[rows.mag_u_lsst == 99].between(chosen.low, chosen.high).any()
    assert len(rows_of(atlas, chosen)) == rows.mag_u_lsst.between(chosen.low, chosen.high).sum()


def test_the_threshold_in_a_caption_gives_its_clusters():
    heights = [1e-9, 0.002741, 0.002742, 0.0027421, 0.5, 0.5, 1234567.8]
    tree = ClusterTree.of([(0, at + 1, h) for at, h in enumerate(heights)], np.ones(8), "", False)
    for count in 1, 2, 4, 5, 6, 7, 8:
        threshold = float(clusters._note(tree, count).split()[-1])
        assert 1 + sum(height > threshold for height in heights) == count
    assert "no threshold" in clusters._note(tree, 3)


def test_wide_data_opens_on_what_varies_most_and_its_zeros_are_zero(counts):
    atlas = views.Atlas(arm.PCA().fit(counts).project(counts))
    ranked = counts.std().sort_values(ascending=False).index
    assert {f"gene{at}" for at in Parallel().shown(scene_of(atlas, {}))} == set(ranked[:80])
    assert atlas.measurements[:4] == list(ranked[:4])
    for view in Parallel(), Profile(3):
        assert "the 80 of 150 features that vary most" in picture(view, atlas).note
    values, _ = inspect(atlas, 3).in_units(atlas)
    assert_allclose(values, counts.iloc[3], rtol=1e-12, atol=0)
    drawn = picture(Profile(3), atlas).marks[0].points[:, 1]
    assert_allclose(drawn, counts.iloc[3][counts.columns.isin(ranked[:80])], rtol=1e-12)
    assert [number(-5.6e-17, span) for span in (1e-6, 3, 1e9)] == ["0", "0.0", "0"]


def test_a_profile_of_unlike_features_prints_their_values(galaxies):
    assert number(GALAXIES.z[2]) in [text.text for text in picture(Profile(2), galaxies).texts]


def test_rows_that_are_not_drawn_are_counted_with_the_reason(galaxies):
    no_g, limited = GALAXIES.g.isna(), U.isna()
    note = f"{no_g.sum()} without g, {(limited & ~no_g).sum()} with only a limit on u"
    assert picture(Scatter("u", "g"), galaxies).note == f"900 rows: {note}"
    far = GALAXIES.z > 1
    note = f"{far.sum()} selected rows: {(far & limited).sum()} with only a limit on u"
    assert picture(Histogram("u"), galaxies, where="z > 1").note == note
    atlas = views.Atlas(GALAXIES, embedding=["g", "z"])
    drawn = MapView().draw(scene_of(atlas, {}), Window((0, 99), (0, 1), 200, 200))
    outside = (far & ~no_g).sum()
    assert drawn.note == f"900 rows: 9 without a place on the map, {outside} out of view"


@pytest.mark.parametrize(("x", "direction"), [("u - g", 1), ("g - u", -1)])
def test_a_limit_is_an_arrow_that_can_be_clicked_and_lassoed(galaxies, x, direction):
    bound = direction * (U.fillna(GALAXIES.u_limit) - GALAXIES.g)
    scene, view = scene_of(galaxies, {}), Scatter(x, "z")
    window = Window(*((at - 0.01, at + 0.01) for at in (bound[9], GALAXIES.z[9])), 50, 50)
    drawn = view.draw(scene, window)
    across = direction * (np.flatnonzero(drawn.image[..., 3].any(axis=0)) / 2 - 25)
    assert_allclose([across.min(), across.max()], [0, 9], atol=1)
    assert "a limit" in explained(drawn)
    assert view.click(scene, window, bound[9], GALAXIES.z[9]) == Row(9)
    chosen = view.select(scene, window, box((0.505, 9), (0, 99)))
    assert rows_of(galaxies, chosen) == list(bound.index[bound > 0.505])


def test_every_grey_has_a_key(galaxies):
    for view in MapView(), Scatter("g", "z"), Parallel(), Matrix(("g", "z")):
        assert "not selected" in explained(picture(view, galaxies, where="z > 2"))
        assert "not selected" not in explained(picture(view, galaxies))
    for view in MapView(layer="hits", rows=False), ComponentPlanes(), clusters.ClusterMap():
        assert "faded: no selected row" in explained(picture(view, galaxies, where="z > 3"))
    assert "no value" in explained(picture(Scatter("z", "u_limit"), galaxies, color="g"))
    assert "no value" in explained(picture(NodeStatistic(column="z"), galaxies, where="z > 3"))
    (label,) = explained(picture(Histogram("z"), galaxies, where="z > 2"))
    assert label.startswith("all rows, scaled by")


def test_a_colour_bar_has_ticks_and_marks_the_end_that_it_clips(galaxies):
    (scale,) = picture(Scatter("g", "z"), galaxies, color="z").keys
    assert scale.clipped == (False, True)
    assert scale.high < GALAXIES.z.max()
    assert len(scale.ticks) > 1
    for share, label in scale.ticks:
        assert scale.low + share * (scale.high - scale.low) == pytest.approx(float(label))
    shares, labels = zip(*Scale("", 1, 1000, palettes.COUNTS, log=True).ticks, strict=True)
    assert labels == ("1", "10", "100", "1,000")
    assert_allclose(shares, np.arange(4) / 3)


def test_classes_are_named_where_they_gather():
    rng = np.random.default_rng(0)
    centres = {"left": (-8, 0), "right": (8, 3)}
    rows = pd.DataFrame(np.repeat([*centres.values()], 500, 0) + rng.normal(size=(1000, 2)))
    rows = rows.set_axis(["x", "y"], axis=1).assign(side=np.repeat([*centres], 500))
    atlas = views.Atlas(rows.assign(odd=rows.index % 2), embedding=["x", "y"])
    names = {text.text: text[:2] for text in picture(MapView(), atlas, color="side").texts}
    assert_allclose([names[side] for side in centres], [*centres.values()], atol=0.6)
    assert not picture(MapView(), atlas, color="odd").texts


def test_stored_outlier_scores_are_shown_without_scoring_again(galaxies, monkeypatch):
    scored = arm.outliers(galaxies.table.dataset).scored
    expected = picture(Strangest(count=7), galaxies)
    monkeypatch.delattr("armillary.views.plots.rows.outliers")
    found = picture(Strangest(count=7), views.Atlas(scored))
    assert found.texts == expected.texts
    assert_allclose(found.marks[-1].points, expected.marks[-1].points)
    assert len(picture(Strangest(count=100), galaxies).marks[-1].points) == 100


def test_a_saved_map_of_22_classes_has_its_legend(galaxies, tmp_path):
    views.save(views.map(galaxies, color="kind", names=False), tmp_path / "map.svg")
    assert {*KINDS, "900 rows"} <= set(svg_texts((tmp_path / "map.svg").read_bytes()))


def test_a_figure_for_a_paper_has_its_size_title_and_axes(galaxies):
    scene = scene_of(galaxies, {"color": "kind"})
    content = paper_figure(MapView(), scene, None, "svg", 500, 300, "$5 {a}")
    assert {*KINDS, "$5 {a}", "axis 1", "axis 2"} <= set(texts := svg_texts(content))
    assert "900 rows" not in texts
    assert re.search(r'width="360pt" height="216pt"', content.decode())
    close_up = Window((23, 25), (0, 2), 900, 200)
    image = paper_figure(Scatter("g", "z"), scene_of(galaxies, {}), close_up, "png", 350, 260)
    assert Image.open(io.BytesIO(image)).size == (1050, 780)
    with pytest.raises(arm.ArmillaryError, match="no room beside its legend"):
        paper_figure(MapView(), scene, None, "pdf", 150, 110)


def test_a_visitor_gets_the_rows_and_clusters_that_the_page_names(visit, model):
    placed = model.project(GALAXIES)
    visitor = visit(placed)
    visitor.changing(lambda: visitor.type("color", "kind"))
    assert set(KINDS) <= set(svg_texts(visitor.figure(0, "svg", title="Kinds")))

    visitor.show(0, "Parallel coordinates")
    for axis, values in (0, U), (2, GALAXIES.z):
        visitor.outline("Box", visitor.to_screen(0, [(axis - 0.04, 0.45), (axis + 0.04, 0.8)]))
        shown = visitor.page.locator(".status").inner_text()
        low, high = map(float, re.search(rf"(\S+) ≤ {values.name} ≤ (\S+)", shown).groups())
        assert list(visitor.exported().row_number) == list(values.index[values.between(low, high)])
        assert 50 < values.between(low, high).sum() < 850
    visitor.card(0).get_by_text("not selected").wait_for()

    visitor.show(0, "Clusters")
    handle = visitor.card(0).locator("input[type=range]")
    visitor.redrawing(0, lambda: handle.press("ArrowRight"))
    caption = visitor.card(0).locator(".caption > .note").inner_text()
    count, threshold = re.fullmatch(r"(\d+) clusters, at a threshold of (\S+)", caption).groups()
    assert arm.cluster(placed, threshold=float(threshold))["cluster"].max() + 1 == int(count)


def test_a_visitor_sees_the_features_of_wide_data_that_vary_most(visit, counts):
    visitor = visit(arm.PCA().fit(counts).project(counts))
    assert visitor.picture(1).axes == tuple(counts.std().nlargest(2).index)
    visitor.page.mouse.click(
        *visitor.to_screen(0, visitor.explorer.session.scene.table.dataset["coordinates"].values[3])
    )
    details = visitor.page.locator(".details")
    details.get_by_text("the 80 of 150 features that vary most").wait_for()
    details.get_by_text("the 100 of 150 features that vary most").wait_for()
    cells = details.locator("td").all_inner_texts()
    assert "0" in cells
    assert not [cell for cell in cells if re.search(r"\de-1\d", cell)]


def test_colours_may_be_given_for_labels_that_are_not_text(maps):
    scene = scene_of(maps["plane"], {"color": "redshift > 1", "colors": {True: "red"}})
    assert {one.label: one.color for one in scene.coloring.legend.entries}["True"] == "#ff0000"


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda atlas: views.tour(atlas, display="parallel", dimensions=0), "one dimension"),
        (lambda atlas: views.table(atlas, where="x > 0", rows=-1), "Cannot list -1 rows"),
        (lambda atlas: views.scatter_matrix(atlas, "mag"), "2 to 8 columns, not 1"),
        (views.strangest, "not a projection"),
    ],
)
def test_a_view_that_cannot_be_drawn_says_why(draw, message, awkward):
    with pytest.raises(arm.ArmillaryError, match=message):
        draw(views.Atlas(awkward, embedding=["x", "y"], features=["x", "y"]))
