import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from armillary.kernels.mixture import Mixture
from armillary.kernels.portable import closest_in_fans
from armillary.models.geometry import Geometry
from armillary.models.kohonen import smooth
from armillary.models.maps import shape_for
from armillary.parallel.block import Block


def lattice_distances(rows, columns, hexagonal, toroidal):
    height = np.sqrt(3) / 2 if hexagonal else 1
    points = [
        (i + hexagonal * (j % 2) / 2, j * height) for j in range(rows) for i in range(columns)
    ]
    gaps = np.abs(np.array(points)[:, None] - points)
    if toroidal:
        gaps = np.minimum(gaps, [columns, rows * height] - gaps)
    return np.hypot(*gaps.T)


grids = st.tuples(st.sampled_from([4, 6, 8]), st.integers(3, 7), st.booleans(), st.booleans())


def make(rows, columns, hexagonal, toroidal):
    return Geometry.grid((rows, columns), "torus" if toroidal else "plane", hexagonal=hexagonal)


@given(grids)
def test_edges_join_exactly_the_nodes_one_step_apart(grid):
    distances, geometry = lattice_distances(*grid), make(*grid)
    assert_array_equal(geometry.edges, np.argwhere(np.triu(np.isclose(distances, 1))))
    first, second = np.indices(distances.shape).reshape(2, -1)
    assert_array_equal(geometry.adjacent(first, second), distances.ravel() < 1.42)


@given(st.tuples(st.integers(1, 7), st.integers(2, 7), st.booleans(), st.just(False)) | grids)
def test_smoothing_is_the_dense_gaussian_neighbourhood(grid):
    table = np.random.default_rng(0).normal(size=(grid[0] * grid[1], 3))
    dense = np.exp(-(lattice_distances(*grid) ** 2) / (2 * 1.3**2))
    assert_allclose(smooth(make(*grid), 1.3, table)[0], dense @ table, atol=1e-12)


@given(grids)
def test_triangles_tile_the_grid(grid):
    geometry = make(*grid)
    corners = geometry.triangles
    sides = np.stack([geometry.offsets(corners[:, 0], corners[:, i]) for i in (1, 2)], 1)
    assert_allclose(np.abs(np.linalg.det(sides)), geometry.cell_area)
    rim = 0 if grid[3] else 1
    assert len(corners) == 2 * (grid[0] - rim) * (grid[1] - rim)


def test_a_sphere_is_even_and_closed():
    sphere = Geometry("sphere", 500)
    assert_allclose(np.linalg.norm(sphere.points, axis=1), 1)
    assert (len(sphere.triangles), len(sphere.edges)) == (2 * 500 - 4, 3 * 500 - 6)
    chords = np.sort(cdist(sphere.points, sphere.points), axis=1)[:, 1]
    assert chords.min() > 0.8 * chords.max()
    assert_allclose(sphere.spacing, np.sqrt(np.mean(chords**2)))


@pytest.mark.parametrize(
    ("n_nodes", "ratio", "multiple", "shape"),
    [(1024, 1, 1, (32, 32)), (100, 1.2, 1, (10, 10)), (200, 2, 1, (10, 20)), (97, 1, 2, (10, 10))],
)
def test_a_count_of_nodes_is_kept_where_it_can_be(n_nodes, ratio, multiple, shape):
    assert shape_for(n_nodes, ratio, multiple) == shape


def test_the_closest_point_of_a_fan_beats_a_fine_search():
    rng, sphere = np.random.default_rng(0), Geometry("sphere", 30)
    nodes, rows = np.sin(sphere.points @ rng.normal(size=(3, 5))), rng.normal(0, 0.5, (60, 5))
    rows[::3, 1] = np.nan
    errors = rng.uniform(0, 1, rows.shape)

    def cost(row, points):
        return np.nansum((rows[row] - points) ** 2 / (0.1 + errors[row] ** 2), axis=-1)

    node = np.array([cost(row, nodes).argmin() for row in range(60)])
    mixture = Mixture(nodes, np.full(5, 0.1))
    corners, shares = closest_in_fans(Block(rows, errors), mixture, node, sphere.fans)
    assert (shares >= 0).all() and (shares.sum(1) <= 1 + 1e-12).all()
    fine = np.array([(i, j, 40 - i - j) for i in range(41) for j in range(41 - i)]) / 40
    for row, home in enumerate(node):
        found = cost(row, nodes[home] + shares[row] @ (nodes[corners[row]] - nodes[home]))
        faces = sphere.triangles[(sphere.triangles == home).any(1)]
        searched = cost(row, fine @ nodes[faces]).min()
        assert searched - 0.01 < found <= searched + 1e-12
