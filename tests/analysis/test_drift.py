import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from armillary import ArmillaryError
from armillary.analysis.drift import drift
from armillary.io.projections import attach


def projection(nodes, distances=None, n_nodes=100):
    distances = np.arange(len(nodes)) % 2.0 if distances is None else distances
    results = xr.Dataset({"node": ("row", nodes), "distance": ("row", distances)})
    return attach(results, None, xr.Dataset({"nodes": ("node", np.arange(n_nodes))}))


def drawn(rng, size):
    """Rows from one uneven population on the first 50 nodes."""
    return rng.binomial(49, rng.beta(2, 3, size))


@pytest.mark.parametrize("size", [300, 3_000, 100_000])
def test_two_samples_of_one_population_have_not_drifted(size):
    rng = np.random.default_rng(size)
    report = drift(projection(drawn(rng, 100_000)), projection(drawn(rng, size)))
    assert report["occupancy_shift"] < 0.04
    assert report["total_variation"] == pytest.approx(report["total_variation_by_chance"], rel=0.3)


@pytest.mark.parametrize("share", [0.2, 0.6, 1])
def test_the_occupancy_shift_is_the_share_of_rows_that_moved(share):
    rng = np.random.default_rng(0)
    moved = np.where(rng.random(200_000) < share, 77, drawn(rng, 200_000))
    report = drift(projection(drawn(rng, 200_000)), projection(moved).chunk(row=30_000))
    assert report["occupancy_shift"] == pytest.approx(share, abs=0.01)
    assert report["most_changed"][0]["node"] == 77


@given(st.floats(-5, 5), st.integers(0, 150))
def test_the_score_shift_of_the_chosen_rows_is_in_standard_deviations(offset, first):
    rng = np.random.default_rng(0)
    before, after = rng.normal(10, 2, 200), rng.normal(10 + offset, 1, 200)
    nodes = drawn(rng, 200)
    report = drift(projection(nodes, before), projection(nodes, after), slice(first, None))
    expected = (after[first:].mean() - before.mean()) / before.std()
    assert report["score_shift"] == pytest.approx(expected, abs=1e-9)
    assert report["rows"] == 200 - first


def test_rows_that_can_no_longer_be_placed_are_drift():
    nodes = np.zeros(10_000, int)
    lost = np.arange(10_000) < 5_000
    report = drift(projection(nodes), projection(nodes - lost, np.where(lost, np.nan, 0.5)))
    assert report["unplaced_rows"] == 5_000
    assert report["occupancy_shift"] == pytest.approx(0.5, abs=0.01)
    assert report["score_shift"] == 0


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (projection(np.arange(9), n_nodes=10), "different maps"),
        (xr.Dataset({"node": ("row", np.arange(9))}), "not a projection"),
        (projection(np.full(9, -1), np.full(9, np.nan)), "No row"),
        (projection(np.arange(9), np.ones(9)), "the same score"),
    ],
)
def test_what_cannot_be_compared_is_refused(reference, message):
    with pytest.raises(ArmillaryError, match=message):
        drift(reference, projection(np.arange(9)))
