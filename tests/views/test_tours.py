from itertools import combinations, islice, pairwise

import numpy as np
import pytest
from scipy.linalg import subspace_angles

from armillary.views.plots import curves
from armillary.views.plots.tours import STEP, all_orders, grand_tour, wegman_orders


def test_wegman_makes_all_pairs_neighbours():
    assert wegman_orders(6) == [(0, 1, 5, 2, 4, 3), (1, 2, 0, 3, 5, 4), (2, 3, 1, 4, 0, 5)]
    for count in range(2, 41):
        orders = wegman_orders(count)
        pairs = {tuple(sorted(pair)) for order in orders for pair in pairwise(order)}
        assert pairs == set(combinations(range(count), 2))
        assert len(orders) == -(-count // 2)


def test_all_orders_are_never_listed():
    assert len(set(all_orders(4))) == 24
    assert next(all_orders(500)) == tuple(range(500))


@pytest.mark.parametrize(("n_features", "n_axes"), [(3, 2), (8, 2), (8, 5), (4, 4)])
def test_the_grand_tour_turns_evenly_and_goes_everywhere(n_features, n_axes):
    frames = np.array(list(islice(grand_tour(np.eye(n_features, n_axes)), 600)))
    np.testing.assert_allclose(frames.mT @ frames - np.eye(n_axes), 0, atol=1e-10)
    if n_axes < n_features:
        steps = [np.linalg.norm(subspace_angles(a, b)) for a, b in pairwise(frames)]
    else:
        steps = np.linalg.norm(np.diff(frames, axis=0), axis=(1, 2)) / np.sqrt(2)
    assert np.median(steps) == pytest.approx(STEP, rel=0.03)
    assert max(steps) < 1.5 * STEP
    assert (np.linalg.norm(frames, axis=2).max(axis=0) > 0.5).all()


def test_andrews_curves_keep_distances():
    a, b = values = np.random.default_rng(0).normal(size=(2, 9))
    angles = curves.andrews_angles(9)
    gap = np.subtract(*curves.andrews(values, angles))
    assert np.trapezoid(gap**2, angles) == pytest.approx(np.pi * np.sum((a - b) ** 2))
    expected = 1 / np.sqrt(2) + 2 * np.sin(angles) + 3 * np.cos(angles) + 4 * np.sin(2 * angles)
    np.testing.assert_allclose(curves.andrews(np.array([[1, 2, 3, 4]]), angles)[0], expected)
