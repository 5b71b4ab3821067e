"""`regress`, as a command and as a step of a recipe, with its report and its exports."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import armillary as arm
from armillary import views
from armillary.views.plots import regression
from armillary.views.render.scene import Scene
from command_line import refusal, type_in

QUICK = {"folds": 2, "max_iter": 10, "n_nodes": 4, "n_members": 2}
REGRESS = "regress sky.zarr --target z_spec --folds 2 --max-iter 10 --nodes 4 --members 2"


@pytest.fixture(autouse=True)
def sky(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = arm.simulate(rows=900).compute()
    return arm.ingest(rows.assign(z_spec=rows.redshift.where(rows.id % 3 > 0, -99)), "sky.zarr")


def test_it_validates_predicts_and_predicts_again(sky):
    assert "--target" in refusal("regress sky.zarr -o out.zarr")
    assert "armillary export" in refusal(f"{REGRESS} -o out.parquet")
    assert "-99" in refusal(f"{REGRESS} -o out.zarr")
    printed = type_in(f"{REGRESS} --missing z_spec=-99 -o out.zarr").out
    found, model = arm.open("out.zarr").compute(), arm.load("out.zarr")
    assert "600 rows" in printed
    assert f"{model.validation_.scatter:.3g} (σ_NMAD of Δz / (1 + z))" in printed
    assert f"{int(found.no_support.sum())} have no support" in printed
    assert_array_equal(found.held_out, sky.z_spec >= 0)

    type_in("project out.zarr sky.zarr -o again.zarr")
    again = arm.open("again.zarr").compute()
    assert_array_equal(again.pdf_means[~found.held_out], found.pdf_means[~found.held_out])
    same = arm.MapRegressor(where="z_spec >= 0", **QUICK).fit(sky, "z_spec")
    assert same.validation_.n_rows == 600


def test_a_recipe_applies_it_to_another_table_whose_distributions_qp_reads():
    qp = pytest.importorskip("qp")
    arm.simulate("new.zarr", rows=100, seed=1)
    Path("job.toml").write_text("""
        [steps.predicted]
        command = "regress"
        catalogue = "sky.zarr"
        apply = "new.zarr"
        target = "redshift"
        folds = 2
        max_iter = 5
        output = "out.zarr"

        [steps.distributions]
        command = "export"
        source = "out.zarr"
        columns = "id"
        output = "out.qp.hdf5"
    """)
    type_in("run job.toml")
    found, ensemble = arm.open("out.zarr").compute(), qp.read("out.qp.hdf5")
    assert_array_equal(ensemble.ancil["id"], found.id)
    assert_allclose(ensemble.cdf(found.upper_68.values[:, None]), 0.84, atol=1e-3)


def test_workers_and_chunks_give_the_same_results(sky, client):
    expected = arm.MapRegressor(**QUICK).fit_project(sky.compute(), "redshift")
    found = arm.MapRegressor(**QUICK).fit_project(sky.chunk(row=250), "redshift")
    names = ["predicted", "pit", "upper_95", "held_out"]
    assert found.predicted.chunks
    xr.testing.assert_allclose(found[names].compute(), expected[names], atol=1e-4)


def test_the_views_show_the_training_rows_and_one_rows_distribution(sky):
    model = arm.MapRegressor(missing="z_spec=-99", **QUICK)
    atlas = views.Atlas(found := model.fit_project(sky.compute(), "z_spec"))
    scene = Scene(atlas, atlas.table, ringed=(5,))
    each = [entry.view() for entry in regression.menu(atlas)]
    scatter, pit, row = (view.draw(scene, view.home(scene, 300, 300)) for view in each)
    assert scatter.axes == ("true z_spec", "predicted z_spec")
    assert_allclose(scatter.lines[-1].points[3:5] @ (-1.15, 1), 0.15)  # the upper bound of outliers
    assert_allclose(pit.lines[-1].points[:, 1], 600 / 20)
    curve = row.lines[-1].points
    assert_allclose(curve[np.argmax(curve[:, 1]), 0], found.predicted_mode[5], atol=0.02)
    with pytest.raises(arm.ArmillaryError, match="no true values"):
        views.pit(model.project(sky))
