"""Local places against their formula, and maps that neither fold nor show their lattice."""

import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation
from scipy.special import softmax
from scipy.stats import norm

import armillary as arm
from armillary.kernels.charts import local_places
from armillary.kernels.dispatch import nearest
from armillary.kernels.mixture import Mixture
from armillary.models import kohonen
from armillary.models.geometry import Geometry, shortest
from armillary.models.unfolding import best_turn
from armillary.parallel.block import Block
from sheets import sheet

SURFACES = {
    "plane": Geometry.grid((7, 9), normalized=True),
    "torus": Geometry.grid((8, 7), "torus", hexagonal=True),
    "sphere": Geometry("sphere", 80),
    "line": Geometry.grid((1, 6)),
}
CLOUD = np.random.default_rng(0).normal(size=(3000, 4)) * [1, 0.9, 0.7, 0.5]


def awkward_rows(geometry):
    rng = np.random.default_rng(0)
    nodes = np.sin(geometry.points @ rng.normal(0, 0.6, (geometry.points.shape[1], 6)))
    values = nodes[rng.integers(len(nodes), size=150)] + rng.normal(0, 0.1, (150, 6))
    values[rng.random(values.shape) < 0.15] = values[0] = np.nan
    limits = rng.choice([-1, 0, 1], values.shape, p=[0.1, 0.8, 0.1]).astype(np.int8)
    block = Block(values, rng.uniform(0, 0.2, values.shape), limits)
    mixture = Mixture(nodes, np.full(6, 0.02), error_gain=0.7)
    return block, mixture, nearest(block, mixture).node, geometry.charts(nodes)


def literal_place(row, mixture, home, charts):
    known = ~np.isnan(row.values)
    t, side = row.values[known], row.limits[known]
    p = 1 / (mixture.variance + mixture.error_gain * row.errors**2)[known]
    gain, shifts, energies = len(known) / p.sum(), [], []
    for node, offset in zip(charts.candidates[home], charts.offsets[home], strict=True):
        if node >= 0:
            y, j = mixture.nodes[node, known], charts.tangents[node][:, known]
            z = side * (y - t) * p**0.5
            hazard = np.exp(norm.logpdf(z) - norm.logcdf(z))
            slope = gain * np.where(side, side * hazard * p**0.5, p * (t - y))
            curvature = gain * p * np.where(side, hazard * (hazard + z), 1)
            step = np.linalg.solve(j * curvature @ j.T + charts.ridge[node] * np.eye(2), j @ slope)
            step /= np.sqrt(1 + step @ step / charts.reach[node] ** 2)
            shifts.append(offset + step @ charts.frames[node])
            energies.append(gain * np.where(side, -2 * norm.logcdf(z), p * (t - y) ** 2).sum())
    return charts.places[home] + softmax(-np.array(energies) / charts.width[home]) @ shifts


@pytest.mark.parametrize("surface", SURFACES)
def test_both_forms_follow_the_formula(surface):
    block, mixture, node, charts = awkward_rows(SURFACES[surface])
    expected = [literal_place(block[n], mixture, node[n], charts) for n in range(1, len(block))]
    for rows, atol in (block, 2e-3), (block.converted(array_api_strict.asarray), 1e-7):
        places = local_places(rows, mixture, node, charts)
        assert np.isnan(places[0]).all()
        assert_allclose(places[1:], expected, atol=atol)


def test_a_place_does_not_depend_on_the_other_rows():
    block, mixture, node, charts = awkward_rows(SURFACES["line"])
    alone = [local_places(block[[n]], mixture, node[[n]], charts) for n in range(len(block))]
    assert_array_equal(np.vstack(alone), local_places(block, mixture, node, charts))


def test_rows_on_a_known_torus_get_their_own_angles_even_across_the_joins():
    def at(places):
        return np.c_[np.cos(places * np.pi / 10), np.sin(places * np.pi / 10)]

    nodes = at(Geometry.grid((20, 20)).points).reshape(20, 20, 4)
    places = np.random.default_rng(0).uniform(-0.5, 19.5, (500, 2))
    found = arm.SOM.from_codebook(nodes, toroidal=True).transform(at(places))
    assert np.abs(shortest(found - places, 20)).max() < 0.03


@pytest.mark.parametrize("kind", [arm.SOM, arm.GTM, arm.PPS])
def test_a_default_map_neither_folds_nor_shows_its_nodes(kind):
    model = kind(scale="none").fit(CLOUD)
    geometry, places = model.geometry_, model.transform(np.r_[CLOUD, 1e6 * CLOUD[:50]])
    to_node = KDTree(model.latent_ / geometry.spacing).query(places / geometry.spacing)[0]
    assert np.mean(to_node < 0.1) < 0.06
    assert model.quality_.folded < 0.1
    if geometry.extent is not None:
        assert ((geometry.extent[:, 0] <= places) & (places <= geometry.extent[:, 1])).all()


def test_rows_with_many_features_do_not_gather_on_the_nodes():
    rng = np.random.default_rng(0)
    rows = CLOUD[:600, :2] @ rng.normal(0, 0.2, (2, 1000)) + rng.normal(size=(600, 1000))
    gtm = arm.GTM(scale="none").fit(rows)
    spacing = gtm.geometry_.spacing
    assert (
        np.mean(KDTree(gtm.latent_ / spacing).query(gtm.transform(rows) / spacing)[0] < 0.1) < 0.06
    )


def test_em_folds_to_reach_a_higher_likelihood():
    em, unfolded = (arm.PPS(n_nodes=400, training=t).fit(CLOUD) for t in ("em", "unfolded"))
    assert em.log_likelihood_ > unfolded.log_likelihood_
    assert em.quality_.folded > 2 * unfolded.quality_.folded


def test_the_variance_of_an_unfolded_map_is_the_likeliest():
    gtm = arm.GTM(grid=(12, 12), scale="none").fit(CLOUD)
    squares = cdist(CLOUD, gtm.nodes_, "sqeuclidean")
    shares = softmax(-squares / (2 * gtm.variance_), axis=1)
    assert_allclose(gtm.variance_, (shares * squares).sum() / CLOUD.size, rtol=0.01)


def test_a_sphere_is_turned_so_that_its_seam_crosses_no_rows():
    points = Geometry("sphere", 500).points
    hits = (points @ [-0.8, 0, 0.6] > -0.2).astype(float)  # over the seam and a pole
    hits[np.abs(points[:, 1] - 0.6) < 0.3] = 0
    hits[points[:, 1] > 0] = 0
    x, y, _ = (points @ best_turn(points, hits))[hits > 0].T
    assert np.hypot(np.maximum(x, 0), y).min() > 0.15


def test_turning_and_saving_keep_the_surface(tmp_path):
    rows = sheet(500)[0]
    pps = arm.PPS(n_nodes=100, training="em", max_iter=10).fit(rows)
    rotation, places = Rotation.from_rotvec([1, 2, 0.5]).as_matrix(), pps.transform(rows)
    nodes, pps.parameters_ = pps.nodes_, pps.parameters_.turned(rotation)
    pps.save(tmp_path / "map.zarr")
    loaded = arm.load(tmp_path / "map.zarr")
    assert_allclose(loaded.nodes_, nodes, atol=1e-9)
    assert_allclose(loaded.transform(rows), places @ rotation, atol=1e-4)


def test_a_large_sphere_is_blurred_like_a_small_one(monkeypatch):
    sphere = Geometry("sphere", 900)
    sums = 2 + sphere.points
    exact = np.exp(-cdist(*[sphere.points] * 2, "sqeuclidean") / (2 * 16 * sphere.cell_area)) @ sums
    assert_allclose(kohonen.smooth(sphere, 4, sums, sums[:, :1])[0], exact)
    monkeypatch.setattr(kohonen, "MAX_SPHERE_SOURCES", 400)
    assert_allclose(kohonen.smooth(sphere, 4, sums, sums[:, :1])[0], exact, rtol=0.05)
