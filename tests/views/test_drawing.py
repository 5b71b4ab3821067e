"""Aggregates, colours, outlines and geometry, against NumPy, Matplotlib and textbook formulas."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path
from scipy.spatial import KDTree

from armillary.models.geometry import Geometry
from armillary.views.data import index, spaces
from armillary.views.data.atlas import Atlas
from armillary.views.data.nodes import Mesh, redundancy_order
from armillary.views.data.selection import Polygon, Selection, Where
from armillary.views.data.spaces import AllSky, Globe, Plane, Window
from armillary.views.render import aggregate, color_mapping, dots, palettes
from armillary.views.render.aggregate import ColorColumn

seeds = st.integers(0, 2**32 - 1)


def unit_vectors(count, seed=0):
    vectors = np.random.default_rng(seed).normal(size=(count, 3))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def table_of(places, surface):
    places = places.astype(np.float32)
    places[::97] = np.nan
    columns = {
        "coordinates": (("row", "axis"), places),
        "kind": ("row", np.arange(len(places)) % 3),
    }
    dataset = xr.Dataset(columns, attrs={"results": ["coordinates"], "surface": surface})
    return Atlas(dataset.chunk(row=100_000)).table


@pytest.mark.parametrize("n_classes", [3, 7, 3000])
def test_pixels_hold_what_a_histogram_puts_there(n_classes):
    rng = np.random.default_rng(0)
    table = table_of(rng.normal(size=(600_000, 2)), "plane")
    window, (x, y) = Window((-1, 2), (-3, 0.5), 96, 56), table.dataset["coordinates"].values.T
    codes = rng.integers(n_classes, size=len(x), dtype=np.uint16)
    colors = rng.integers(256, size=(n_classes, 3), dtype=np.uint8)
    color = ColorColumn(table.aligned(codes), colors)
    mask = Selection().then("new", Where("kind > 0")).mask(table)

    found = aggregate.by_pixel(table, Plane(), window, color, mask)
    amounts = colors[codes] if n_classes > 8 else np.eye(n_classes)[codes]
    weights = np.column_stack([np.ones(len(x)), amounts]) * mask.compute()[:, None]
    bins = {"bins": (window.height, window.width), "range": (window.y, window.x)}
    places = y.astype(float), x.astype(float)
    expected = [np.histogram2d(*places, weights=one, **bins)[0] for one in weights.T]
    np.testing.assert_array_equal(found, np.dstack(expected))
    counts = aggregate.histogram(table, "map:x", (-1, 2), 30, None, "kind")
    np.testing.assert_array_equal(counts[1], np.histogram(x[1::3].astype(float), 30, (-1, 2))[0])


def test_a_pixel_has_the_mean_colour_of_its_classes_or_the_colour_of_its_mean():
    def colors(mapping):
        color = mapping.color_column
        found = aggregate.by_pixel(table, Plane(), Window((0, 30), (0, 30), 30, 1), color, None)
        return mapping.shade(found, 2.0)[0].astype(int)

    rows = pd.DataFrame({"x": np.arange(40) // 2 + 0.5, "y": 1.0, "many": np.arange(40)})
    rows = rows.assign(few=rows.many % 2, value=[0, 4, np.nan, 4, np.nan, np.nan, *[1] * 34])
    table = Atlas(rows, embedding=["x", "y"]).table
    for column in "few", "many":
        mapping = color_mapping.ByClass(table, column, {})
        mean = palettes.as_bytes(mapping.colors[:2]).mean(axis=0)
        np.testing.assert_allclose(colors(mapping)[0], [*mean, 255], atol=1)
        assert not colors(mapping)[20:].any()
    expected = palettes.as_bytes([palettes.VALUES[128], palettes.VALUES[255], palettes.MISSING])
    np.testing.assert_allclose(
        colors(color_mapping.ByValue(table, "value"))[:3, :3], expected, atol=1
    )


@pytest.mark.parametrize("space", [Plane(), AllSky(), Globe(spaces.facing(170, 70))])
def test_the_index_misses_no_row(space, monkeypatch):
    places, rng = unit_vectors(600_000), np.random.default_rng(1)
    table = table_of(*((places[:, :2], "plane") if space == Plane() else (places, "sphere")))
    color = ColorColumn(table.codes("kind"), np.eye(3, dtype=np.uint8))
    mask, looked_up = Selection().then("new", Where("kind > 0")).mask(table), 0
    for _ in range(40):
        corner = rng.uniform(-1, 1, 2) * ((2.8, 1.4) if space == AllSky() else 1.1)
        x, y = np.column_stack([corner, corner + rng.uniform(0.01, 0.3, 2)]).tolist()
        window = Window(tuple(x), tuple(y), 20, 20)
        monkeypatch.setattr(index, "MIN_ROWS", 10**9)
        scanned = aggregate.by_pixel(table, space, window, color, mask)
        monkeypatch.setattr(index, "MIN_ROWS", 0)
        looked_up += index.near(table, space, window) is not None
        np.testing.assert_array_equal(
            aggregate.by_pixel(table, space, window, color, mask), scanned
        )
    assert looked_up > 10


@given(seeds, st.integers(3, 40))
def test_outlines_agree_with_matplotlib(seed, n_corners):
    rng = np.random.default_rng(seed)
    corners, points = rng.normal(size=(n_corners, 2)), rng.normal(size=(500, 2))
    inside = Polygon(*corners.T).contains(*points.T.copy())
    np.testing.assert_array_equal(inside, Path(corners).contains_points(points))


def test_the_all_sky_view_keeps_areas_and_can_be_undone():
    places = np.vstack([unit_vectors(400_000), np.eye(3), -np.eye(3)])
    x, y = AllSky().project(*places.T)
    np.testing.assert_allclose(AllSky().unproject(0.999999 * x, 0.999999 * y), places, atol=3e-3)
    for centre in (0, 0), (2.3, 0.1), (-0.3, 1.1):
        share = np.mean(np.hypot(x - centre[0], y - centre[1]) < 0.25)
        assert share == pytest.approx(0.25**2 / 4, rel=0.05)


@pytest.mark.parametrize(
    "geometry",
    [
        Geometry("sphere", 200),
        Geometry.grid((6, 9), normalized=True),
        Geometry.grid((6, 9), hexagonal=True),
        Geometry.grid((6, 9), "torus", hexagonal=True),
    ],
)
def test_a_pixel_belongs_to_its_nearest_node(geometry):
    places = unit_vectors(20_000)
    if geometry.surface != "sphere":
        low, high = geometry.extent.T + np.array([[-1], [1]])
        places = np.random.default_rng(0).uniform(low, high, (20_000, 2))
    wrapped = places if geometry.period is None else places % geometry.period
    nearest = KDTree(geometry.points, boxsize=geometry.period).query(wrapped)[1]
    if geometry.surface == "plane":
        in_cell = Path(geometry.cell).contains_points(places - geometry.points[nearest])
        nearest = np.where(in_cell, nearest, -1)
    np.testing.assert_array_equal(Mesh(geometry).nearest(places), nearest)


def test_blending_follows_a_smooth_field():
    mesh, places = Mesh(Geometry("sphere", 1000)), unit_vectors(2000)
    np.testing.assert_allclose(mesh.blend(mesh.points[:, 0], places), places[:, 0], atol=0.03)


def test_redundant_features_lie_together():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 100))
    order = redundancy_order(np.column_stack([a, b, -a, b, a]) + rng.normal(0, 0.1, (100, 5)))
    assert np.count_nonzero(np.diff(order % 2)) == 1


def test_a_pile_keeps_its_weight_and_its_colour():
    totals = np.ones((100, 100, 4), np.uint32)
    totals[50, 50] = 1000 * np.array([1, 200, 100, 0])
    totals = dots.flatten_piles(totals)
    assert np.count_nonzero(totals[..., 0] > 1) > 20
    assert int(totals[..., 0].sum()) == pytest.approx(9999 + 1000, abs=50)
    assert totals[50, 50, 1] / totals[50, 50, 0] == pytest.approx(200)


def test_lines_break_at_gaps():
    heights = np.array([[0.55, 0.55, np.nan, 0.55, 0.55]])
    totals = aggregate.of_lines(np.arange(5), heights, Window((0, 4), (0, 1), 40, 10), None)
    assert totals[5, [5, 15, 25, 35], 0].tolist() == [1, 0, 0, 1]
    assert totals.sum() == totals[5].sum()
