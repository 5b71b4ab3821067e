"""The manual's example of a new model, from its run as a script to the explorer."""

import subprocess
import sys
from importlib import import_module

from numpy.testing import assert_array_equal

import armillary as arm
from command_line import refusal, type_in
from processes import ROOT

EXAMPLES = ROOT / "docs/examples"


def test_a_projection_needs_no_class_and_a_model_only_its_import(visit, monkeypatch):
    monkeypatch.delitem(sys.modules, "new_model", raising=False)  # other tests import it
    subprocess.run([sys.executable, EXAMPLES / "new_model.py"], check=True, timeout=600)
    placed = arm.open("placed.zarr")

    type_in("export placed.zarr -o placed.parquet")
    assert_array_equal(arm.open("placed.parquet")["centre"], placed["centre"])
    visitor = visit("placed.zarr", color="centre")
    assert "embedding by KMeans" in visitor.page.get_by_text("embedding by").inner_text()
    assert visitor.picture(0).keys[0].title == "centre"
    message = refusal("project kmeans.zarr placed.parquet -o again.zarr")
    assert "'KMeans' from the module '__main__'" in message

    monkeypatch.syspath_prepend(EXAMPLES)
    example = import_module("new_model")
    try:
        model = arm.load("kmeans.zarr")
    finally:
        del sys.modules["new_model"]
    assert type(model) is example.KMeans and model.n_clusters == 6
    assert_array_equal(model.project(arm.simulate(rows=20_000))["centre"], placed["centre"])
