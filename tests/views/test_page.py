"""A day's work in the explorer: what it shows is true, nothing is lost, and it explains itself."""

import asyncio
import gc
import json
import threading
from urllib.parse import urlsplit

import anndata
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import armillary as arm
from armillary import progress, views
from armillary.views.data.selection import Node, Selection, Where
from armillary.views.explorer import Explorer, session
from armillary.views.explorer.search import rows_like, sorted_rows
from armillary.views.explorer.state import State
from armillary.views.plots.scatters import Scatter3D
from armillary.views.render.scene import Scene
from tunnel import Tunnel


@pytest.fixture(scope="module")
def clustered(maps):
    return arm.cluster(maps["torus"], n_clusters=9)


def test_work_survives_a_reload_and_a_dropped_tunnel(visit, clustered, tmp_path):
    tunnel = Tunnel()
    visitor = visit(clustered, through=tunnel, color="cluster")
    page, labels = visitor.page, arm.cluster(clustered, n_clusters=16)["cluster"].values
    assert (
        "SOM of 80 nodes on a torus, fitted to 21 features" in page.locator(".about").inner_text()
    )

    visitor.show(0, "Clusters")
    for _ in range(7):
        page.locator("input[name=cut]").press("ArrowRight")
    visitor.until(lambda: page.locator(".classes button").count() == 16)
    visitor.changing(page.get_by_title("Select 15").click)
    assert list(visitor.exported()["cluster"]) == [15] * (labels == 15).sum()

    # Kept selections have counts, ask before they are replaced, and can be combined and renamed.
    stars = clustered["class"].values == "star"
    visitor.changing(lambda: visitor.type("name", "last"))
    visitor.changing(lambda: visitor.type("where", "class == 'star'"))
    visitor.type("name", "last")
    visitor.press("Cancel")
    visitor.changing(lambda: visitor.type("name", "stars"))
    counts = [f"{rows.sum():,}" for rows in (labels == 15, stars)]
    assert page.locator(".kept .note").all_inner_texts() == counts
    visitor.changing(page.get_by_label("Add last to the selection").click)
    page.get_by_label("Rename last").click()
    visitor.changing(lambda: visitor.type("rename", "small"))
    visitor.changing(page.get_by_label("Delete stars").click)
    visitor.changing(lambda: visitor.press("Undo"))
    visitor.changing(lambda: page.locator("input[name=cut]").press("ArrowLeft"))
    both = list(np.flatnonzero(stars | (labels == 15)))
    assert list(visitor.exported()["row_number"]) == both

    visitor.redrawing(1, lambda: visitor.type("x", "redshift", visitor.card(1)))
    page.mouse.move(*visitor.at(1, (0.4, 0.4)))
    visitor.redrawing(1, lambda: page.mouse.wheel(0, -250))
    visitor.show(2, "Grand tour")

    # A tour sends nothing more while the browser has not shown its last frame.
    canvas, before = visitor.cards[2].canvas, tunnel.received
    first = canvas._frame.number
    visitor.card(2).get_by_role("button", name="play").click()
    while canvas._frame.number < first + 3:
        page.wait_for_timeout(30)
    tunnel.flowing.clear()
    stalled_at = canvas._frame.number
    page.wait_for_timeout(800)
    assert canvas._frame.number <= stalled_at + 1
    tunnel.flowing.set()
    visitor.press("pause", visitor.card(2))
    assert (
        tunnel.received - before < (canvas._frame.number - first) * canvas.picture.image.nbytes / 3
    )

    state, window, sidebar = visitor.state, visitor.picture(1).window, page.locator(".status")
    shown = sidebar.inner_text()
    page.reload()
    visitor.arrive()
    assert (visitor.state, sidebar.inner_text()) == (state, shown)
    np.testing.assert_allclose(visitor.picture(1).window.x, window.x)

    tunnel.drop()
    page.get_by_text("The connection to Armillary is lost").wait_for()
    with page.expect_event("load"):
        tunnel.is_up = True
    visitor.faults[:] = [fault for fault in visitor.faults if "net::ERR" not in fault]
    visitor.arrive()
    assert visitor.state == state

    (saved := tmp_path / "page.json").write_bytes(visitor.download("Save"))
    assert State.from_json(saved.read_bytes(), "the file") == state
    assert views.selected(clustered, saved, "small").sizes["row"] == (labels == 15).sum()
    visitor.changing(lambda: visitor.press("Write projection"))
    written = arm.open(tmp_path / "explored.zarr")
    assert written["cluster"].values.max() == 14
    assert list(written["small"].values) == list(labels == 15)


def test_work_resumes_in_the_same_tab_after_the_server_restarts(visit, clustered):
    visitor = visit(clustered)
    visitor.changing(lambda: visitor.type("where", "class == 'star'"))
    visitor.changing(lambda: visitor.type("name", "stars"))
    state, port = visitor.state, urlsplit(visitor.site.url).port
    visitor.site.stop()
    with arm.explore(clustered, port=port, browser=False, block=False) as visitor.site:
        visitor.page.get_by_text("Armillary has been restarted").wait_for()
        visitor.page.goto(visitor.site.url)
        visitor.arrive()
        assert visitor.state == state
        expected = (visitor.site.url, "Failed to load resource")  # while the server was away
        visitor.faults[:] = [fault for fault in visitor.faults if not fault.startswith(expected)]
        visitor.page.close()


def test_stopping_the_server_lets_an_update_finish(visit, awkward, recwarn):
    visitor = visit(awkward, embedding=["x", "y"])
    site, page = visitor.site, visitor.explorer.session

    def stop_while_sending():
        page.change(tool="box", enlarged=1)
        page.say("The last words.")
        page.update_page(site._stopping.set)

    site._server.io_loop.add_callback(stop_while_sending)
    site.wait()
    gc.collect()
    assert not [str(one.message) for one in recwarn if "never awaited" in str(one.message)]
    visitor.page.get_by_text("The last words.").wait_for(state="attached")
    visitor.page.close()
    visitor.faults[:] = [fault for fault in visitor.faults if "net::ERR" not in fault]


def test_markers_of_one_cluster_offer_the_slider_that_cuts_it(visit):
    blob = np.random.default_rng(0).normal(size=(400, 3))
    visitor = visit(arm.SOM(grid=(4, 4), max_iter=3).fit(blob).project(blob))
    card = visitor.card(2)
    card.locator(".picker select").select_option("Markers")
    card.get_by_text("is one cluster").wait_for()
    assert card.locator("input[name=cut]").bounding_box()["width"] > 80
    visitor.redrawing(2, lambda: card.locator("input[name=cut]").press("ArrowRight"))
    assert visitor.state.n_clusters == 2


def test_an_anndata_file_is_searched_sorted_and_read_on_a_laptop(visit, monkeypatch):
    rng = np.random.default_rng(0)
    names = [f"cell-{number:03}" for number in range(300)]
    obs = pd.DataFrame({"type": rng.choice(["B", "T"], 300), "depth": rng.random(300)}, names)
    values = rng.normal(size=(300, 4)).astype(np.float32)
    layouts = {"X_umap": rng.normal(size=(300, 2)), "X_pca": rng.normal(size=(300, 5))}
    genes = pd.DataFrame(index=["CD47", "CD4", "entropy", "r"])
    visitor = visit(anndata.AnnData(values, obs, genes, obsm=layouts))
    page, details = visitor.page, visitor.page.locator(".details")
    assert (visitor.state.color, visitor.picture(1).axes) == ("type", ("X_pca[0]", "X_pca[1]"))
    assert visitor.picture(2).axes[0] == "depth"

    for name in "CD4", "r":
        visitor.redrawing(1, lambda: visitor.type("x", name, visitor.card(1)))  # noqa: B023
        assert visitor.picture(1).axes[0] == name
    suggested = visitor.card(1).locator("datalist option")
    assert [one.get_attribute("value") for one in suggested.all()][:2] == ["r", "entropy"]
    visitor.changing(lambda: visitor.type("color", "density"))
    assert visitor.state.color is None
    visitor.changing(lambda: visitor.type("x", "", visitor.card(2)))
    expect(visitor.card(2).locator(".problem")).to_contain_text("Type a column")

    lonely = int(np.hypot(*layouts["X_umap"].T).argmax())
    page.mouse.move(*visitor.to_screen(0, layouts["X_umap"][lonely]))
    expect(page.get_by_role("tooltip")).to_contain_text(names[lonely], timeout=60_000)
    visitor.outline("Box", visitor.to_screen(0, [(-1, -1), (1, 1)]))
    np.testing.assert_allclose(abs(visitor.picture(0).lines[-1].points), 1, atol=0.03)

    visitor.show(2, "Rows")
    visitor.changing(lambda: visitor.type("columns", "depth; CD*", visitor.card(2)))
    headings = visitor.card(2).locator("th")
    assert headings.all_inner_texts() == ["obs_names", "depth", "CD47", "CD4"]
    for _ in range(2):
        visitor.changing(headings.nth(1).click)
    deepest = obs["depth"].iloc[visitor.explorer.selected["row_number"].values].idxmax()
    assert visitor.card(2).locator("td").first.inner_text() == deepest

    visitor.changing(lambda: visitor.press("Columns"))
    visitor.changing(details.locator(".column", has_text="depth").click)
    assert page.locator("input[name=color]").input_value() == "depth"
    visitor.changing(lambda: visitor.type("search", "L-21"))
    assert details.locator("td:first-child").all_inner_texts() == names[210:220]
    visitor.changing(details.get_by_text("cell-217").click)
    expect(details.locator(".subject b")).to_have_text("obs_names cell-217")

    # With the details open, all controls and captions are whole, and a message covers no menu.
    visitor.show(2, "Parallel coordinates")
    visitor.changing(lambda: visitor.type("where", "depth >"))
    overflows = "parts => parts.filter((one) => one.scrollWidth > one.clientWidth + 1).length"
    assert page.locator(".line, .field, .caption").evaluate_all(overflows) == 0
    box = page.get_by_role("alert").bounding_box()
    assert box["y"] > 600
    assert box["x"] + box["width"] <= 1366
    visitor.changing(page.get_by_label("Dismiss").click)
    assert page.get_by_role("alert").count() == 0

    # A slow view shows its progress, and its card can be used for another meanwhile.
    def slow(*_):
        with progress.bar("Summarising", 10, done=4):
            done.wait(60)
        raise arm.ArmillaryError("Too late.")

    done = threading.Event()
    monkeypatch.setattr(Scatter3D, "draw", slow)
    menu = visitor.card(1).locator(".picker select")
    try:
        menu.select_option("3-D scatter")
        visitor.card(1).get_by_text("Summarising: 40%").wait_for()
        menu.select_option("Histogram")
        visitor.card(1).locator(".drawing").wait_for(state="detached")
    finally:
        done.set()
    visitor.rest()
    assert visitor.picture(1).axes == ("depth", "rows")


def explorer_of(placed):
    atlas = views.Atlas(placed)
    return Explorer(Scene(atlas, atlas.table))


def test_no_change_undoes_another(clustered, monkeypatch):
    page, started, done = explorer_of(clustered).session, threading.Event(), threading.Event()
    monkeypatch.setattr(session, "prepared", lambda s: (started.set(), done.wait(60), s)[-1])

    async def act():
        page.change(color="redshift")
        await asyncio.to_thread(started.wait)
        page.cut(5)
        page.change(tool="box", ringed=(3,))
        done.set()
        while page.busy:
            await asyncio.sleep(0.01)

    thread = threading.Thread(target=asyncio.run, args=(act(),))  # Playwright has this one's loop
    thread.start()
    thread.join()
    found = page.scene.color, page.scene.n_clusters, page.scene.ringed, page.state.tool
    assert found == ("redshift", 5, (3,), "box")


def test_a_file_of_an_earlier_version_adds_its_selections(clustered):
    page = explorer_of(clustered).session
    steps = {"steps": [["new", {"kind": "node", "node": 7}]]}
    old = {"made_on": page.atlas.identity, "missing": [], "selections": {"class": steps}}
    mine = page.state.additions.keep(Selection().then("new", Where("redshift > 1")))
    page.apply(selections={"far": mine}, color="far")
    page.apply(**page.state.opening(State.from_json(json.dumps(old), "old"), page.atlas))
    assert (list(page.state.selections), page.state.color) == (["class_2", "far"], "far")
    assert page.state.selection == Selection().then("new", Node(7))


def test_long_ids_are_found_and_sorted_exactly(clustered):
    scene, ids = explorer_of(clustered).session.scene, clustered["id"].values
    assert list(sorted_rows(scene, "id", True, 5)) == list(np.argsort(-ids)[:5])
    by_class = np.argsort(clustered["class"].values, kind="stable")
    assert list(sorted_rows(scene, "class", False, 5)) == list(by_class[:5])
    assert rows_like(scene.atlas, str(ids[4321])[-9:], 3) == [(4321, "id")]


def test_the_colour_follows_a_catalogues_own_clusters_to_their_new_name():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=list("abc"))
    placed = arm.SOM(grid=(4, 4), max_iter=3).fit(frame).project(frame.assign(cluster="mine"))
    page = explorer_of(placed).session
    page.apply(color="cluster")
    thread = threading.Thread(target=page.cut, args=(3,))  # it runs a loop of its own
    thread.start()
    thread.join()
    assert page.scene.color == "catalogue_cluster"
    assert page.scene.table.classes("cluster").labels == ("0", "1", "2")
