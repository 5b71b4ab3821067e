"""Scree and loading plots, alone, in a report and in the explorer."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_wine

import armillary as arm
from armillary import views
from armillary.views.plots import components
from armillary.views.plots.base import scene_of
from command_line import refusal, type_in

RECIPE = """
[steps.model]
command = "fit {kind}"
catalogue = "wine.csv"
features = ["*"]
components = 4
max-iter = 5
output = "model.zarr"

[steps.placed]
command = "project"
model = "model.zarr"
catalogue = "wine.csv"
output = "placed.zarr"
"""
WINE = load_wine(as_frame=True).data


def picture(view, placed):
    scene = scene_of(placed, {})
    return view.draw(scene, view.home(scene, 600, 300))


@pytest.mark.parametrize("kind", ["pca", "ppca", "mppca"])
def test_a_recipe_fits_and_the_plots_show_the_model(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    WINE.to_csv("wine.csv", index=False)
    (tmp_path / "recipe.toml").write_text(RECIPE.format(kind=kind))
    type_in("run recipe.toml")
    model, atlas = arm.load("model.zarr"), views.Atlas("placed.zarr")

    kept = picture(components.Scree(), atlas).marks[0].points
    assert_allclose(kept, np.c_[1:5, 100 * np.atleast_2d(model.scree())[0, :4]])
    tips = picture(components.Loadings(2), atlas).marks[0].points
    assert_allclose(tips[:, 1], model.components_.reshape(-1, 13)[1])
    assert "coordinates[3]" in atlas.columns
    with pytest.raises(arm.ArmillaryError, match="from 1 to 4"):
        views.loadings(atlas, 5)
    assert "is for maps" in refusal("project model.zarr wine.csv -o other.zarr --projection mode")


def test_of_many_features_the_heaviest_are_named():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(200, 100))).add_prefix("gene")
    rows["gene77"] *= 30
    drawn = picture(components.Loadings(), arm.PCA().fit(rows).project(rows))
    assert next(text.text for text in drawn.texts if "gene" in text.text) == "gene77"
    assert "30 largest of 100" in drawn.note


def test_a_map_has_no_scree():
    with pytest.raises(arm.ArmillaryError, match="has no components"):
        views.scree(arm.SOM(n_nodes=4, max_iter=1).fit(WINE).project(WINE))


def test_the_explorer_offers_both(visit):
    visitor = visit(arm.PPCA(n_components=3).fit(WINE).project(WINE))
    visitor.show(1, "Scree")
    assert visitor.picture(1).axes == ("component", "% of the variance")
    visitor.show(1, "Loadings")
    visitor.redrawing(
        1, lambda: visitor.card(1).locator(".controls select").last.select_option("3")
    )
    assert visitor.picture(1).note == "component 3"
