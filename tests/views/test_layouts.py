import h5py
import holoviews as hv
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat
from sklearn.datasets import make_swiss_roll

import armillary as arm
from armillary import views
from armillary.views.data import meshes
from armillary.views.render import palettes

ROLL, ALONG = make_swiss_roll(600, random_state=0)
ROWS = pd.DataFrame(ROLL, columns=list("xyz"))
FLAT = np.c_[ALONG**2 / 2, ROLL[:, 1] * 3]
INDEX, LEFT = np.arange(2, 600), [0.3, 0.01, 0.009]
COORDS = [np.c_[FLAT, ROLL[:, 0]][INDEX - 1, :size].T for size in (1, 2, 3)]


def curves(overlay):
    return [path for layer in overlay if isinstance(layer, hv.Path) for path in layer.data]


def save_plain(path, index=INDEX):
    cells = np.fromiter(COORDS, object)[:, None]
    savemat(path, {"Y": {"coords": cells, "index": index * 1.0}, "R": LEFT, "E": np.eye(4)})


def save_as_hdf5(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        cells = [file.create_dataset(f"#refs#/{len(c)}", data=c.T).ref for c in COORDS]
        file.update(
            {"Y/coords": np.array([cells], h5py.ref_dtype), "Y/index": INDEX[:, None] * 1.0}
        )
        file["R"], file["Y"].attrs["MATLAB_class"] = np.c_[LEFT], np.bytes_("struct")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


@pytest.fixture(scope="module")
def diagnosis():
    return arm.diagnose(ROWS, {"unrolled": FLAT, "squashed": ROLL[:, :2]}, sweep=[6, 9, 14])


@pytest.mark.parametrize("save", [save_plain, save_as_hdf5])
def test_a_result_from_matlab_stands_alone_or_beside_its_table(tmp_path, save):
    save(path := tmp_path / "result.mat")
    alone, beside = views.Atlas(path), views.Atlas(ROWS, embedding=[str(path)])
    assert_array_equal(alone.table.dataset["index"], INDEX)
    assert_allclose(alone.table.numbers("map:y"), FLAT[1:-1, 1], rtol=1e-6)
    assert_allclose(beside.table.numbers("map:y"), np.r_[np.nan, FLAT[1:-1, 1], np.nan], rtol=1e-6)
    for atlas in alone, beside:
        assert_array_equal(curves(views.residual_variance(atlas))[0], np.c_[1:4, LEFT])
    assert arm.diagnose(ROWS, path, sweep=[]).mesh.bins_.rows.sum() == 598


def test_a_result_that_does_not_match_is_refused(tmp_path):
    save_plain(path := tmp_path / "result.mat")
    with pytest.raises(arm.ArmillaryError, match=r"embeds row 599, .* has only 100"):
        views.Atlas(ROWS[:100], embedding=path)
    for index, message in (INDEX[1:], "d × 597"), (INDEX - 2, "from 1"):
        save_plain(path, index=index)
        with pytest.raises(arm.ArmillaryError, match=message):
            arm.open(path)


def test_charts_draw_their_tables(diagnosis):
    model = arm.Isomap(n_neighbors=7, compare=[40]).fit(ROWS)
    for source in model, model.project(ROWS):
        drawn = np.concatenate(curves(views.residual_variance(source)))
        assert_allclose(drawn, model.residual_variance_[["dimensions", "residual_variance"]])
    unrolled, squashed = curves(views.layout_errors(diagnosis, "own_bin_rmse"))
    assert_allclose(np.r_[unrolled[:, 1], squashed[:, 1]], diagnosis.errors.own_bin_rmse)
    assert (unrolled[:, 1] < squashed[:, 1]).all()
    with pytest.raises(arm.ArmillaryError, match="Only an Isomap"):
        views.residual_variance(diagnosis.placed)


def test_any_layout_is_lifted_as_a_diagnosis_lifts_it(diagnosis):
    atlas, stored = views.Atlas(diagnosis.placed), diagnosis.mesh.parameters_
    fresh = meshes.mesh_of(atlas, stored.grid.columns)
    assert_array_equal(fresh.edges, stored.edges)
    assert_allclose(fresh.vertices, stored.vertices, atol=2e-3)
    (outlines,) = curves(views.layout_mesh(atlas, hexagons=True))
    assert len(outlines) == 8 * len(stored.bins)
    first, second = views.lifted_tour(arm.Autoencoder(max_iter=1).fit(ROWS).project(ROWS), frames=2)
    assert 0 < np.nanmax(abs(curves(first)[0] - curves(second)[0])) < 0.3


def test_the_toured_mesh_follows_a_selection_on_the_layout(diagnosis, visit):
    def dark_edges(card):
        lines = visitor.picture(card).lines
        return next(len(line.points) // 3 for line in lines if line.color == palettes.INK)

    visitor = visit(diagnosis.placed)
    visitor.show(2, "Layout error")
    before = dark_edges(1)
    visitor.outline("Box", visitor.at(0, [(0.02, 0.02), (0.5, 0.98)]))
    assert 0.2 * before < dark_edges(1) == dark_edges(0) < 0.8 * before
    visitor.redrawing(1, lambda: visitor.press("step", visitor.card(1)))
    assert visitor.card(2).get_by_text("squashed").count()
