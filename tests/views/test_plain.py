import holoviews as hv
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import armillary as arm
from armillary import views
from armillary.views.report import report
from visitor import MARKUP

EVERY_VIEW = {
    "map": lambda atlas, **look: views.map(atlas, nodes=True, mesh=True, **look),
    "layer": lambda atlas, **look: views.map(atlas, layer="density", facing=(9, 80), **look),
    "planes": views.component_planes,
    "spectra": views.glyphs,
    "bars": lambda atlas, **look: views.glyphs(atlas, "bars", "mag_*", **look),
    "pies": lambda atlas, **look: views.glyphs(atlas, "pie", **look),
    "scatter": lambda atlas, **look: views.scatter(atlas, "mag_B - mag_R", "mag_I", **look),
    "3-D": lambda atlas, **look: views.scatter_3d(atlas, "ra", "dec", "redshift", **look),
    "histogram": lambda atlas, **look: views.histogram(atlas, "n_observed", log=True, **look),
    "sky": views.sky,
    "matrix": views.scatter_matrix,
    "parallel": views.parallel_coordinates,
    "andrews": views.andrews_curves,
    "tour": lambda atlas, **look: views.tour(atlas, frames=2, **look).last,
    "4-D tour": lambda atlas, **look: views.tour(atlas, "grand", "parallel", frames=2, **look).last,
    "orders": lambda atlas, **look: views.tour(atlas, "all", "andrews", frames=2, **look).last,
}
SMALL = {"width": 420, "height": 300}


@pytest.fixture(scope="module")
def atlases(maps):
    return {surface: views.Atlas(path) for surface, path in maps.items()}


def pixels(view):
    return view.get(0).data


@pytest.mark.parametrize("name", EVERY_VIEW)
def test_a_selection_shows_in_every_view(atlases, name):
    for atlas, color in zip(atlases.values(), (None, "class", "redshift"), strict=True):
        whole, some, none = (
            EVERY_VIEW[name](atlas, color=color, where=where, **SMALL)
            for where in (None, "mag_I < 22", "redshift < -1")
        )
        assert pixels(whole).any()
        assert not np.array_equal(pixels(whole), pixels(some))
        assert not np.array_equal(pixels(some), pixels(none))
    assert hv.render(some, backend="bokeh").renderers


def test_views_save_for_a_paper(atlases, tmp_path):
    atlas = atlases["sphere"]
    views.save(views.map(atlas, color="class", colors={"star": "#ff0000"}), tmp_path / "map.png")
    image = np.asarray(Image.open(tmp_path / "map.png").convert("RGB"))
    assert image.shape[1] > 1600
    assert (image == (255, 0, 0)).all(axis=-1).any()

    views.save(views.history(atlas), tmp_path / "history.svg")
    assert "objective" in (tmp_path / "history.svg").read_text()
    views.save(views.profile(atlas, 3), tmp_path / "row.pdf")
    with pytest.raises(arm.ArmillaryError, match="exists"):
        views.save(views.history(atlas), tmp_path / "map.png")
    with pytest.raises(arm.ArmillaryError, match="no image format"):
        views.save(views.history(atlas), tmp_path / "map.txt")


def test_north_is_up_and_east_is_right():
    table = {"x": [0.0, 1.0, 1.0], "y": [0.0, 0.0, 1.0], "kind": ["a", "a", "b"]}
    atlas = views.Atlas(pd.DataFrame(table), embedding=["x", "y"])
    view = views.map(atlas, color="kind", colors={"b": "#ff0000"})
    x, y, red, _, blue, _ = map(view.get(0).dimension_values, range(6))
    is_red = (red == 255) & (blue == 0)
    assert (x[is_red].mean(), y[is_red].mean()) == pytest.approx((1, 1), abs=0.005)


def test_a_sample_is_called_one(atlases):
    def note(view):
        return view.opts.get("plot", backend="bokeh").kwargs["title"]

    atlas = atlases["plane"]
    assert note(views.andrews_curves(atlas, **SMALL)).startswith("a sample of 5,000 of 6,000 rows;")
    assert note(views.map(atlas, **SMALL)) == "6,000 rows"
    panels = views.parallel_coordinates(atlas, per_class=True, color="class")
    assert {"galaxy", "quasar", "star"} <= set(panels.Labels.I["text"])


def test_the_table_keeps_ids_exact(atlases, survey):
    table = views.table(atlases["plane"], where="redshift > 4", rows=5)
    assert list(table["id"]) == [str(n) for n in survey["id"].values[survey["redshift"] > 4][:5]]


def test_awkward_columns(awkward, tmp_path):
    atlas = views.Atlas(awkward, embedding=["x", "y", MARKUP], features=["x", "y"])
    many = views.map(atlas, color="many")
    assert [layer.label for layer in many][-1] == " and 477 more"
    for view in views.scatter(atlas, "x", "nothing"), views.histogram(atlas, "nothing"):
        assert "nothing has no values" in view.Labels.I["text"]
    views.save(views.scatter(atlas, MARKUP, "$\\oops{$", color="label"), tmp_path / "odd.svg")
    assert "_plain" in (tmp_path / "odd.svg").read_text()
    views.save(views.scatter(atlas, "x", "y", color="$\\oops{$"), tmp_path / "odd.png")
    assert "<" not in "".join(column.title for column in hv.render(views.table(atlas)).columns)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda atlas: views.map(atlas, color="mag"), "holds 99 in 300 rows.*missing="),
        (lambda atlas: views.map(atlas, where="mag > 23"), "holds 99"),
        (lambda atlas: views.map(atlas, color="magg"), "no column magg"),
        (lambda atlas: views.map(atlas, color="label", colors={"x": "red"}), "no class x"),
        (lambda atlas: views.map(atlas, color="label", colors={"=1+1": "rde"}), "not a colour"),
        (lambda atlas: views.map(atlas, layer="hits"), "needs a SOM, GTM, PPS or"),
        (lambda atlas: views.map(atlas, width=10**6), "100 to 4,000"),
        (lambda atlas: views.scatter(atlas, "x", "label"), "holds no numbers"),
        (lambda atlas: views.andrews_curves(atlas, per_class=True), "needs classes"),
        (lambda atlas: views.profile(atlas, 3000), "no row 3000"),
    ],
)
def test_faults_are_named(awkward, draw, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        draw(views.Atlas(awkward, embedding=["x", "y"], features=["x", "y"]))


def test_the_report_works_offline(browser, maps, awkward, tmp_path):
    report(maps["sphere"], tmp_path / "sky.html", color="group")
    report(awkward, tmp_path / "odd.html", embedding=["x", "y"], color=MARKUP)
    page, asked = browser.new_context(offline=True).new_page(), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto((tmp_path / "sky.html").as_uri())
    widths = page.eval_on_selector_all("img", "images => images.map(i => i.naturalWidth)")
    assert len(widths) == 9
    assert min(widths) > 600
    assert "PPS of 150 nodes on a sphere" in page.inner_text("dl")

    page.goto((tmp_path / "odd.html").as_uri())
    assert MARKUP in page.inner_text("body")
    assert page.locator("script").count() == 0
    assert [url for url in asked if not url.startswith(("file:", "data:"))] == []
    page.close()
    with pytest.raises(arm.ArmillaryError, match="exists"):
        report(maps["sphere"], tmp_path / "sky.html")
