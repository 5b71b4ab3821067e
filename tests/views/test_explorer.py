"""The explorer in Chromium. Expected rows come from the catalogue and the pixels of the mouse."""

import io
import json
import pathlib
import socket
import threading
import webbrowser
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pytest
from matplotlib.path import Path
from PIL import Image

import armillary as arm
from armillary import views
from armillary.views.data.table import Table
from armillary.views.render.scene import Scene
from visitor import MARKUP

STAR = [(0.3, 0.3), (0.52, 0.42), (0.72, 0.28), (0.66, 0.72), (0.5, 0.55), (0.33, 0.7)]


def assert_enclosed(chosen_ids, ids, pixels, outline):
    """Rows within a pixel of the outline may fall on either side."""
    path, chosen = Path(outline), np.isin(ids, chosen_ids)
    votes = [path.contains_points(pixels + shift) for shift in ((1, 1), (1, -1), (-1, 1), (-1, -1))]
    inside, near = np.all(votes, axis=0), np.any(votes, axis=0)
    assert 20 < inside.sum() < len(ids)
    assert len(chosen_ids) == chosen.sum()
    assert chosen[inside].all()
    assert not chosen[~near].any()


def corners(start, end):
    return [start, (end[0], start[1]), end, (start[0], end[1])]


def test_turn_lasso_zoom_and_export_on_a_sphere(visit, maps, survey):
    visitor, ids = visit(maps["sphere"], color="group"), survey["id"].values
    places = arm.open(maps["sphere"])["coordinates"].values.astype(float)
    globe = visitor.explorer.cards[0].canvas
    # In a taller window, the rim of the whole sphere stays clear of the plot's edges.
    visitor.redrawing(1, lambda: visitor.page.set_viewport_size({"width": 1366, "height": 900}))

    # Roll the seam to the front, and then a pole: a drag of one radius turns one radian.
    radius = np.diff(visitor.to_screen(0, [(0, 0), (1, 0)])[:, 0])[0]
    for pull, times in ((np.pi / 3, 0), 3), ((0, 0.6), 3):
        for _ in range(times):
            start = visitor.at(0, (0.3, 0.6))
            visitor.redrawing(0, lambda: visitor.drag([start, start + radius * np.array(pull)]))  # noqa: B023
        right, up, towards = np.array(globe.view.rotation)
        assert towards[0] < -0.9 if pull[0] else abs(towards[2]) > 0.9
        outline = visitor.at(0, [(0.2, 0.25), (0.8, 0.25), (0.8, 0.75), (0.5, 0.65), (0.2, 0.75)])
        visitor.outline("Lasso", outline)
        seen = np.where((places @ towards > 0)[:, None], places @ np.array([right, up]).T, np.nan)
        chosen = visitor.exported()["id"].values
        assert_enclosed(chosen, ids, visitor.to_screen(0, seen), outline)
        assert {-1, 1} <= set(np.sign(places[np.isin(ids, chosen), 1]))
        visitor.press("Move")
    assert all(f"{len(chosen):,} selected" in visitor.picture(card).note for card in range(4))

    whole = np.ptp(visitor.picture(1).window.x)
    visitor.page.mouse.move(*visitor.at(1, (0.6, 0.4)))
    visitor.redrawing(1, lambda: visitor.page.mouse.wheel(0, -250))
    np.testing.assert_allclose(visitor.picture(1).window.x, visitor.frame(1)[2:, 0])
    assert np.ptp(visitor.picture(1).window.x) < 0.8 * whole
    longitude, latitude = np.arctan2(places[:, 1], places[:, 0]), np.arcsin(places[:, 2])
    hammer = np.column_stack([2 * np.cos(latitude) * np.sin(longitude / 2), np.sin(latitude)])
    hammer *= np.sqrt(2 / (1 + np.cos(latitude) * np.cos(longitude / 2)))[:, None]
    outline = visitor.at(1, STAR)
    visitor.outline("Lasso", outline)
    assert_enclosed(visitor.exported()["id"].values, ids, visitor.to_screen(1, hammer), outline)
    visitor.press("reset zoom", visitor.card(1))
    assert np.ptp(visitor.frame(1)[2:, 0]) == pytest.approx(whole)
    # The close-up touched the plot's edges, and may leave no trace there.
    (left, low), (right, high) = visitor.frame(1)[:2]
    edges = {"x": left - 2, "y": high - 2, "width": right - left, "height": low - high}
    pixels = np.array(Image.open(io.BytesIO(visitor.page.screenshot(clip=edges))))
    assert pixels[1:5].min() == pixels[:, :5].min() == 255


def test_selections_combine_undo_and_are_kept(visit, maps, survey, tmp_path):
    visitor, rows = visit(maps["plane"], color="class"), survey.to_dataframe()

    def selected():
        return set(visitor.explorer.selected["id"].values)

    visitor.redrawing(1, lambda: visitor.type("x", "ra", visitor.card(1)))
    visitor.redrawing(1, lambda: visitor.type("y", "flux_I / fluxerr_I", visitor.card(1)))
    box = visitor.at(1, [(0.2, 0.02), (0.7, 0.5)])
    visitor.outline("Box", box)
    pixels = visitor.to_screen(1, np.column_stack([rows.ra, rows.flux_I / rows.fluxerr_I]))
    assert_enclosed(list(boxed := selected()), rows.id.values, pixels, corners(*box))

    visitor.press("Add")
    visitor.changing(visitor.page.get_by_title("Select star").click)
    both = boxed | set(rows.id[rows["class"] == "star"])
    assert selected() == both
    for label, ids in rows.groupby("class").id:
        caught = f"{ids.isin(both).sum():,} of {len(ids):,}"
        assert visitor.page.get_by_title(f"Select {label}").locator(".note").inner_text() == caught
    visitor.press("Subtract")
    visitor.changing(lambda: visitor.type("where", "redshift > 1"))
    assert selected() == (fewer := both - set(rows.id[rows.redshift > 1]))
    visitor.changing(lambda: visitor.type("name", "near"))
    visitor.changing(lambda: visitor.press("Undo"))
    assert selected() == both

    visitor.press("New")
    visitor.show(2, "Histogram")
    visitor.redrawing(2, lambda: visitor.type("x", "redshift", visitor.card(2)))
    span = visitor.at(2, [(0.2, 0.3), (0.4, 0.6)])
    visitor.changing(lambda: visitor.drag(span))
    pixels = visitor.to_screen(2, np.column_stack([rows.redshift, rows.redshift])) * (1, 0)
    band = corners((span[0, 0], -9), (span[1, 0], 9))
    assert_enclosed(list(selected()), rows.id.values, pixels, band)

    visitor.changing(lambda: visitor.press("near"))
    visitor.type("file", "near.parquet")
    visitor.changing(lambda: visitor.press("Write to disk"))
    assert set(pd.read_parquet(tmp_path / "near.parquet")["id"]) == fewer
    for name, problem in ("near.parquet", "exists"), ("../near.csv", "without a folder"):
        visitor.type("file", name)
        visitor.changing(lambda: visitor.press("Write to disk"))
        assert problem in visitor.page.get_by_role("alert").inner_text()

    (saved := tmp_path / "saved.json").write_bytes(visitor.download("Save"))
    assert set(views.selected(maps["plane"], saved, "near")["id"].values) == fewer
    second = visit()
    assert not second.explorer.selection
    assert second.page.get_by_role("button", name="near").count() == 0
    visitor.changing(lambda: visitor.press("Clear"))
    second.changing(lambda: second.page.locator(".upload input").set_input_files(saved))
    assert set(second.exported()["id"]) == fewer
    assert len(selected()) == len(rows)
    assert list(json.loads(saved.read_text())["selections"]) == ["near"]


def test_a_click_shows_a_row_its_node_and_its_like(visit, maps, survey):
    visitor, placed = visit(maps["plane"]), arm.open(maps["plane"])
    pixels = visitor.to_screen(0, placed["coordinates"].values)
    dropouts = np.flatnonzero(survey["mag_U"].values == 99)
    loneliness = np.sort(np.linalg.norm(pixels[dropouts, None] - pixels, axis=2), axis=1)[:, 1]
    row = dropouts[loneliness.argmax()]
    visitor.changing(lambda: visitor.page.mouse.click(*pixels[row]))

    one, details = placed.isel(row=row).compute(), visitor.page.locator(".details")
    members = placed["id"].values[placed["node"].values == one["node"].item()]
    prototype = arm.load(placed).nodes_[one["node"].item()]
    assert details.locator(".subject b").inner_text() == f"id {one['id'].item()}"
    details.get_by_text("Measurements").wait_for()
    details.get_by_text("Most like it").wait_for()
    details.get_by_text("All its columns").wait_for()
    lines = details.locator("tr").all_inner_texts()
    assert f"mag_U [mag]\t> {one['magerr_U'].item():.5g}\t{prototype[0]:.5g}" in lines
    assert f"class\t{one['class'].item()}" in lines
    flux = f"flux_I [uJy]\t{one['flux_I'].item():.5g} ± {one['fluxerr_I'].item():.2g}\t"
    assert any(line.startswith(flux) for line in lines)

    visitor.changing(details.locator("[data-act=alike]").click)
    assert visitor.explorer.selected.sizes["row"] == 9
    visitor.changing(details.locator("[data-act=node]").click)
    assert list(visitor.exported()["id"]) == list(members)
    visitor.show(1, "Rows")
    assert visitor.card(1).locator("td").first.inner_text() == str(members[0])
    visitor.card(1).locator("td").first.click()
    details.locator(".subject b", has_text=f"id {members[0]}").wait_for()
    neighbour = details.locator("tr[data-act=row] td").first
    heading = details.locator(".subject b", has_text=f"id {neighbour.inner_text()}")
    neighbour.click()
    heading.wait_for()


def test_nodes_and_outlines_on_a_torus(visit, maps):
    visitor, placed = visit(maps["torus"], color="group"), arm.open(maps["torus"])
    model, nodes, ids = arm.load(placed), placed["node"].values, placed["id"].values
    visitor.changing(lambda: visitor.page.mouse.click(*visitor.to_screen(0, model.latent_[33])))
    assert list(visitor.exported()["id"]) == list(ids[nodes == 33])
    visitor.press("Close")

    # Pan until the seam is in the middle, and draw across it.
    width = model.geometry_.period[0]
    visitor.redrawing(0, lambda: visitor.drag(visitor.to_screen(0, [(8, 3), (8 - width / 2, 3)])))
    visitor.outline("Box", visitor.to_screen(0, [(width - 1.75, 0.4), (width + 1.25, 4)]))
    x, y = model.latent_[nodes].T
    expected = ids[((x > width - 1.75) | (x < 1.25)) & (y > 0.4) & (y < 4)]
    assert list(visitor.exported()["id"]) == list(expected)


def test_every_view_draws_and_follows_the_selection(visit, maps, survey):
    visitor = visit(maps["sphere"], color="group")
    card, on_page = visitor.explorer.cards[1], visitor.card(1)
    visitor.press("enlarge", on_page)
    visitor.changing(lambda: visitor.type("where", "redshift > 1"))
    for name in [name for name in card.menu if name not in (card.state.view, "Rows")]:
        visitor.show(1, name)
        assert on_page.locator(".problem").count() == 0
        colors = Image.open(io.BytesIO(on_page.screenshot())).getcolors(10**6)
        assert sum(count for count, color in colors if np.ptp(color[:3]) > 40) > 40, name

    visitor.show(1, "Scatter matrix")
    visitor.redrawing(1, lambda: visitor.page.mouse.click(*visitor.at(1, (0.4, 0.15))))
    assert visitor.picture(1).axes == ("mag_B [mag]", "mag_R [mag]")
    assert Image.open(io.BytesIO(visitor.figure(1, width="1000"))).width > 2000

    visitor.show(1, "Parallel coordinates")
    visitor.outline("Box", visitor.to_screen(1, [(3.8, 0.3), (4.2, 0.6)]))
    ((_, chosen),) = visitor.explorer.selection.steps
    magnitudes = np.where(survey["mag_I"] == 99, np.nan, survey["mag_I"])
    expected = survey["id"].values[(magnitudes >= chosen.low) & (magnitudes <= chosen.high)]
    assert list(visitor.exported()["id"]) == list(expected)
    ends = np.nanquantile(magnitudes, [0.001, 0.999])
    assert chosen.low == pytest.approx(ends[0] + 0.3 * np.ptp(ends), abs=0.2)
    visitor.redrawing(1, lambda: visitor.press("step", on_page))
    assert card.canvas.view.order[:4] == (0, 1, 20, 2)

    visitor.show(1, "Grand tour")
    frames = set()
    on_page.get_by_role("button", name="play").click()
    while len(frames) < 4:
        frames.add(card.canvas.view.frame)
        visitor.page.wait_for_timeout(50)
    visitor.press("pause", on_page)
    paused = card.canvas.view
    visitor.rest()
    assert card.canvas.view is paused


def test_awkward_columns_get_a_sensible_display(visit, awkward):
    visitor = visit(awkward, embedding=["x", "y"], color="label")
    page = visitor.page
    assert page.get_by_title(f"Select {MARKUP}").count() == 1
    swatch = page.get_by_label("Colour of =1+1")
    visitor.changing(lambda: swatch.fill("#ff0000"))
    visitor.changing(page.get_by_title("Select =1+1").click)
    assert (visitor.picture(0).image == (255, 0, 0, 255))[..., :3].all(axis=-1).any()
    assert visitor.picture(1).axes == (MARKUP, "$\\oops{$")
    drawing = visitor.figure(1, "svg", width="1000", title="A title").decode()
    assert "A title" in drawing
    assert "selected rows" not in drawing
    visitor.show(2, "Rows")
    assert MARKUP in visitor.card(2).locator("th").all_inner_texts()
    assert "=1+1" in visitor.card(2).locator("td").all_inner_texts()

    visitor.changing(lambda: visitor.type("where", "x > 99"))
    assert "No row is selected" in visitor.card(2).locator(".sheet").inner_text()
    assert visitor.picture(0).note == "0 selected rows"
    assert visitor.picture(0).image.any()
    assert visitor.exported().empty
    visitor.changing(lambda: visitor.type("where", "x >"))
    assert page.get_by_role("alert").is_visible()
    visitor.changing(lambda: visitor.press("Clear"))

    visitor.changing(lambda: visitor.type("color", "many"))
    assert page.locator(".classes button").count() == 500
    visitor.changing(lambda: visitor.type("color", "nothing"))
    assert "(missing)" in visitor.card(0).locator(".caption").inner_text()
    visitor.changing(lambda: visitor.type("color", "mag"))
    assert "holds 99 in 300 rows" in page.get_by_role("alert").inner_text()
    visitor.changing(lambda: visitor.type("missing", "mag=99"))
    assert visitor.picture(0).keys[0].high < 26
    visitor.show(1, "Parallel coordinates")
    assert visitor.card(1).locator(".problem").count() == 0

    # A restored selection keeps its missing codes through a change of colour.
    visitor.changing(lambda: visitor.type("where", "mag > 22"))
    saved = {"name": "faint.json", "mimeType": "text/json", "buffer": visitor.download("Save")}
    second = visit()
    second.changing(lambda: second.page.locator(".upload input").set_input_files(saved))
    second.changing(lambda: second.type("color", "x"))
    assert second.explorer.session.scene.color == "x"
    assert len(second.exported()) == awkward["mag"].between(22, 98).sum()


def test_a_card_says_that_its_picture_is_out_of_date(visit, awkward, monkeypatch):
    visitor, done = visit(awkward, embedding=["x", "y"]), threading.Event()
    signs, rows = visitor.page.get_by_text("Drawing…"), Scene.rows
    assert signs.count() == 0
    monkeypatch.setattr(Scene, "rows", lambda *given: done.wait(60) and rows(*given))
    visitor.type("where", "x > 0")
    visitor.card(0).get_by_text("Drawing…").wait_for()
    done.set()
    visitor.until(lambda: signs.count() == 0)
    assert "selected" in visitor.picture(0).note


def test_slow_work_shows_a_sign_and_holds_up_no_other_visitor(visit, awkward, monkeypatch):
    first, second, done = visit(awkward, embedding=["x", "y"]), visit(), threading.Event()

    def stall(table, expression):
        done.wait(60)
        raise arm.ArmillaryError("The disk has gone.")

    monkeypatch.setattr(Table, "condition", stall)
    first.type("where", "x > 0")
    first.page.get_by_label("Working").wait_for()
    second.changing(lambda: second.type("color", "label"))
    assert first.explorer.session.busy
    done.set()
    assert "The disk has gone" in first.page.get_by_role("alert").inner_text()
    first.page.get_by_label("Ready").wait_for()


def test_it_listens_on_loopback_and_names_a_port_in_use(awkward):
    options = {"embedding": ["x", "y"], "browser": False, "block": False}
    with arm.explore(awkward, **options) as site:
        (listening,) = site._server._http._sockets.values()
        address, port = listening.getsockname()
        assert (address, listening.family) == ("127.0.0.1", socket.AF_INET)
        with pytest.raises(arm.ArmillaryError, match=f"port {port}.*another `port`"):
            arm.explore(awkward, port=port, **options)


def status_of(url, path, **headers):
    with closing(HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status


def test_nothing_is_served_without_the_secret(visit, awkward):
    visitor = visit(awkward, embedding=["x", "y"])
    url, secret = visit.site.url, urlsplit(visit.site.url).path
    script = "static/js/bokeh.min.js"
    assert status_of(url, secret + script) == 200
    wrong = f"/{'0' * (len(secret) - 2)}/"
    for start in ("/", wrong, secret[:-2] + "/"):
        for path in ("", script, "favicon.ico", "metadata", "autoload.js"):
            assert status_of(url, start + path) == 403
        assert status_of(url, start + "ws", Upgrade="websocket", Connection="Upgrade") == 403
    assert visit.site.explorers == [visitor.explorer]
    assert not visitor.page.context.cookies()


def test_the_browser_gets_the_secret_from_a_private_file(browser, awkward, monkeypatch):
    opened = []
    monkeypatch.setattr(webbrowser, "open", opened.append)
    with (
        arm.explore(awkward, embedding=["x", "y"], block=False) as site,
        browser.new_page() as page,
    ):
        (argument,) = opened
        assert urlsplit(site.url).path.strip("/") not in argument
        folder = pathlib.Path(urlsplit(argument).path).parent
        assert not folder.stat().st_mode & 0o077
        page.goto(argument, wait_until="commit")
        page.wait_for_url(site.url)
        assert page.title() == "Armillary"
    assert not folder.exists()
