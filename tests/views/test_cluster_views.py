import numpy as np
import pandas as pd
from playwright.sync_api import expect
from sklearn.metrics import adjusted_rand_score

import armillary as arm
from armillary.views.render import palettes
from armillary.views.render.color_mapping import ByClass
from blobs import blobs
from visitor import MARKUP


def test_one_slider_cuts_every_card_and_a_click_selects_a_cluster(visit):
    rows, truth = blobs()
    frame = pd.DataFrame(rows, columns=[MARKUP, *"bcdef"])
    placed = arm.GTM(grid=(12, 12), max_iter=15).fit(frame).project(frame.assign(kind=truth))
    visitor = visit(placed, color="kind")
    for card, name in enumerate(["Clusters", "Dendrogram", "Cluster prototypes"]):
        visitor.show(card, name)
    assert visitor.picture(0).note.startswith("5 clusters")

    handles = visitor.page.locator("input[name=cut]")
    visitor.changing(lambda: handles.first.press("ArrowLeft"))
    visitor.until(lambda: all(visitor.picture(n).note.startswith("4 clusters") for n in (0, 1)))
    assert [int(one.input_value()) for one in handles.all()] == [4] * 3
    labels = arm.cluster(placed, n_clusters=4)["cluster"].values
    headings = [text.text for text in visitor.picture(2).texts if text.text.endswith("rows")]
    assert headings == [f"{at}: {size:,} rows" for at, size in enumerate(np.bincount(labels))]

    (number,) = (text for text in visitor.picture(0).texts if text.text == "1")
    visitor.changing(lambda: visitor.page.mouse.click(*visitor.to_screen(0, number[:2])))
    assert list(visitor.explorer.selected["row_number"].values) == list(np.flatnonzero(labels == 1))
    details = visitor.page.locator(".details")
    expect(details.get_by_text("Cluster 1 of 4", exact=True)).to_be_visible()
    expect(details.get_by_text(f"{(labels == 1).sum():,} rows on")).to_be_visible()
    expect(details.get_by_text(f"{frame['b'][labels == 1].mean():.4g}")).to_be_visible()
    commonest = str(np.bincount(truth[labels == 1]).argmax())
    enriched = details.locator("section", has_text="Enriched in").locator("td").first
    expect(enriched).to_have_text(commonest)
    assert set(visitor.exported()["cluster"]) == {1}
    visitor.show(1, "Plateaus")
    assert "5" in [text.text for text in visitor.picture(1).texts]

    visitor.show(1, "Clusters against classes")
    assert f"{adjusted_rand_score(truth, labels):.3f} against kind" in visitor.picture(1).note
    cells = {(-text.y, text.x): text.text for text in visitor.picture(1).texts}
    for place, count in pd.Series(zip(labels, truth, strict=True)).value_counts().items():
        assert cells[place] == f"{count:,}"


def test_rows_have_the_colours_of_their_clusters_in_the_tree():
    rows, _ = blobs()
    rows[0] = np.nan
    clustered = arm.NEC(arm.SOM(grid=(12, 12)), 8).fit(rows).project(rows)
    ink = ByClass(arm.views.Atlas(clustered).table, "cluster", {})
    assert (np.diff([entry.rows for entry in ink.legend.entries[1:]]) > 0).any()
    assert ink.colors == [palettes.MISSING, *palettes.for_classes(8)]
