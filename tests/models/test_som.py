from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import armillary as arm
from armillary.models.geometry import Geometry
from armillary.models.kohonen import KohonenRule
from armillary.parallel.block import Block
from sheets import sheet, with_gaps

X = sheet(1500)[0]


def epoch(geometry, nodes, block, sigma):
    rule = KohonenRule(geometry, sigma, sigma, nodes)
    codebook = rule.start(block, None)
    return rule.update(codebook, rule.statistics(codebook)(block), 1.0).nodes


def test_an_epoch_is_kohonens_rule_with_gaps_errors_and_weights():
    rng, geometry = np.random.default_rng(0), Geometry.grid((5, 7), hexagonal=True)
    values, errors = with_gaps(X), rng.uniform(0, 0.4, X.shape)
    weights, nodes = rng.uniform(0, 2, len(X)), X[:35]

    precision, filled = ~np.isnan(values) / (errors**2 + 1), np.nan_to_num(values)
    best = (precision[:, None] * (filled[:, None] - nodes) ** 2).sum(2).argmin(1)
    pull = np.exp(-cdist(geometry.points, geometry.points[best], "sqeuclidean") / 2) * weights
    expected = pull @ (precision * filled) / (pull @ precision)
    block = Block(values, errors, weights=weights)
    assert_allclose(epoch(geometry, nodes, block, 1.0), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["usual", "odd and hexagonal", "narrow", "gaps", "wide"])
def test_the_short_default_schedule_fits_as_well_as_forty_plain_epochs(kind):
    rows, rng = sheet(3000)[0], np.random.default_rng(0)
    if kind == "wide":
        rows = rows @ rng.normal(size=(6, 320)) + rng.normal(0, 0.3, (3000, 320))
    rows, held_out = np.split(with_gaps(rows, 0.1) if kind == "gaps" else rows, 2)
    settings = {} if kind == "usual" else {"grid": (8, 64) if kind == "narrow" else (17, 23)}
    settings["lattice"] = "hexagonal" if "hexagonal" in kind else "rectangular"
    quick, plain = (arm.SOM(algorithm=name, **settings).fit(rows) for name in ("auto", "batch"))
    assert quick.n_iter_ < plain.n_iter_ / 2
    assert quick.quantization_error(held_out) < 1.01 * plain.quantization_error(held_out)
    assert quick.topographic_error(held_out) < plain.topographic_error(held_out) + 0.02


def test_a_vanishing_radius_gives_a_k_means_step():
    nodes = np.vstack([X[:11], np.full(6, 50.0)])
    best = cdist(X, nodes).argmin(1)
    expected = [*(X[best == node].mean(0) for node in range(11)), nodes[11]]
    assert_allclose(epoch(Geometry.grid((3, 4)), nodes, Block(X), 1e-3), expected, atol=1e-5)


@pytest.mark.parametrize("hexagonal", [False, True])
def test_a_torus_has_no_special_place(hexagonal):
    torus = Geometry.grid((6, 5), "torus", hexagonal=hexagonal)

    def shift(nodes):
        return np.roll(nodes.reshape(6, 5, -1), (2, 3), (0, 1)).reshape(30, -1)

    moved = epoch(torus, shift(X[:30]), Block(X), 1.5)
    assert_allclose(moved, shift(epoch(torus, X[:30], Block(X), 1.5)), atol=1e-5)


@pytest.mark.parametrize(("offset", "spread"), [(25, 0.05), (58000, 0.01), (0, 1e-29), (0, 1e20)])
def test_the_node_is_the_true_nearest_in_any_units(offset, spread):
    rows = offset + spread * sheet(20_000, noise=0.3)[0]
    som = arm.SOM(grid=(20, 24), scale="none", max_iter=5).fit(rows)
    distances = cdist((rows - offset) / spread, (som.nodes_ - offset) / spread)
    assert_array_equal(som.predict(rows), distances.argmin(1))
    assert_allclose(som.score_samples(rows), -spread * distances.min(1), rtol=1e-4)


@pytest.mark.parametrize("lattice", ["rectangular", "hexagonal"])
@pytest.mark.parametrize("toroidal", [False, True])
def test_scores_follow_their_definitions(lattice, toroidal):
    weights = np.random.default_rng(0).uniform(0, 2, len(X))
    som = arm.SOM(grid=(8, 11), lattice=lattice, toroidal=toroidal, scale="none")
    som.fit(X, sample_weight=weights)
    distances = cdist(X, som.nodes_)
    best, second = distances.argsort(1)[:, :2].T
    gaps = np.abs(som.latent_[best] - som.latent_[second])
    if toroidal:
        gaps = np.minimum(gaps, [11, 8 * som.latent_[11, 1]] - gaps)
    quantization = np.average(distances.min(1), weights=weights)
    topographic = np.average(np.hypot(*gaps.T) > 1.42, weights=weights)

    assert_allclose(
        [som.quantization_error_, som.quantization_error(X, weights)], quantization, 1e-5
    )
    assert_allclose([som.topographic_error_, som.topographic_error(X, weights)], topographic, 1e-5)
    assert topographic < (0.25 if toroidal else 0.05)
    assert_allclose(som.hits_, np.bincount(best, weights, 88))
    assert_array_equal(som.set_params(projection="node").transform(X), som.latent_[best])
    assert_allclose(som.inverse_transform(som.latent_), som.nodes_)
    ends = som.geometry_.edges.T
    middles = som.latent_[ends[0]] + som.geometry_.offsets(*ends) / 2
    assert_allclose(som.inverse_transform(middles), som.nodes_[ends].mean(0), atol=1e-9)


def test_u_matrix_and_magnification_of_a_flat_sheet():
    codebook = np.indices((4, 5)).transpose(1, 2, 0) * [3.0, 2.0]
    som = arm.SOM.from_codebook(codebook)
    assert_allclose(som.u_matrix().reshape(4, 5)[1:-1, 1:-1], 2.5)
    assert_allclose(som.magnification(), 6)
    som.set_params(projection="triangle")
    assert_allclose(som.transform([[4.0, 3.0], [-5.0, 1.0]]), [[1.5, 4 / 3], [0.5, 0]], atol=1e-9)


def test_an_unknown_projection_is_refused_after_the_fit_too():
    som = arm.SOM.from_codebook(X[:20], grid=(4, 5)).set_params(projection="mean")
    with pytest.raises(arm.ArmillaryError, match="projection is 'mean'"):
        som.transform(X)


def test_equal_errors_give_the_euclidean_map():
    som = arm.SOM(grid=(6, 6), scale="none", max_iter=4)
    plain = replace(som).fit(X)
    assert_allclose(som.fit(X, errors=np.full(X.shape, 0.2)).nodes_, plain.nodes_, atol=1e-3)


def test_errors_far_below_the_spread_change_nothing_however_they_differ():
    som = arm.SOM(grid=(8, 8))
    plain = replace(som).fit(X)
    errors = X.std(0) * np.geomspace(1e-6, 1e-3, 6) * np.ones(X.shape)
    assert_allclose(som.fit(X, errors=errors).nodes_, plain.nodes_, atol=1e-3)
    assert_array_equal(som.predict(X, errors=errors), plain.predict(X))


@pytest.mark.parametrize("level", [0.1, 0.5])
def test_true_errors_bring_rows_closer_to_the_truth(level):
    rng, clean = np.random.default_rng(0), sheet(2000)[1]
    errors = level * np.geomspace(0.02, 2, 6) * rng.lognormal(0, 0.7, clean.shape)
    rows = rng.normal(clean, errors)

    def miss(**arrays):
        som = arm.SOM(grid=(12, 12)).fit(rows, **arrays)
        return np.mean((som.nodes_[som.predict(rows, **arrays)] - clean) ** 2)

    assert miss(errors=errors) < miss()


def test_a_stored_map_keeps_the_unequal_error_floors_of_earlier_releases(tmp_path):
    rng, som = np.random.default_rng(0), arm.SOM(grid=(6, 6), max_iter=3).fit(X)
    errors, floors = rng.uniform(0, 0.2, X.shape), np.geomspace(0.01, 0.3, 6)
    som.parameters_ = replace(som.parameters_, floors=floors)
    som.save(tmp_path / "map.zarr")
    variances = errors**2 + (floors * som.scaling_.scale) ** 2
    best = ((X[:, None] - som.nodes_) ** 2 / variances[:, None]).sum(2).argmin(1)
    assert_array_equal(arm.load(tmp_path / "map.zarr").predict(X, errors=errors), best)


def test_the_default_grid_is_shaped_like_the_data():
    rows = np.random.default_rng(0).normal(size=(5000, 3)) * [1, 2, 0.1]
    som = arm.SOM(n_nodes=200, scale="none").fit(rows)
    assert som.geometry_.shape == (10, 20)
    assert abs(np.corrcoef(som.transform(rows)[:, 0], rows[:, 1])[0, 1]) > 0.9


def test_a_som_pak_codebook_is_adopted_as_it_is(data, tmp_path):
    folder = data / "formats/som_pak"
    codebook = np.loadtxt(folder / "animal.cod", skiprows=1, usecols=range(13))
    animals = np.loadtxt(folder / "animal.dat", skiprows=1, usecols=range(13))
    arm.SOM.from_codebook(folder / "animal.cod").save(tmp_path / "map.zarr")
    som = arm.load(tmp_path / "map.zarr")
    assert som.geometry_.shape == (3, 4)
    assert_allclose(som.nodes_, codebook, atol=1e-12)
    assert_array_equal(som.predict(animals), cdist(animals, codebook).argmin(1))
    assert arm.SOM.from_codebook(folder / "animal.cod", animals).hits_.sum() == 16
