from functools import reduce
from operator import add

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from armillary.estimators.scaling import Scaling
from armillary.parallel.block import Block
from armillary.stats.moments import Moments
from armillary.stats.quantiles import quantiles
from surveying import joined, surveyed

TABLES = arrays(
    np.float64,
    st.tuples(st.integers(0, 600), st.sampled_from([1, 3, 21, 300])),
    elements=st.integers(-50, 50).map(float) | st.just(np.nan),
)


@given(
    TABLES,
    st.lists(st.integers(0, 600), max_size=4).map(sorted),
    st.sampled_from("CF"),
    st.booleans(),
)
def test_moments_of_any_split_and_layout_match_the_formulas(values, cuts, order, weighted):
    weights = 1.0 + np.arange(len(values)) % 3 * weighted
    parts = zip(np.split(values, cuts), np.split(weights, cuts), strict=True)
    found = reduce(
        add, (Moments.of(np.array(v, order=order), w if weighted else None) for v, w in parts)
    )
    for index, column in list(enumerate(values.T))[-4:]:
        held = np.repeat(column, weights.astype(int))
        held = held[held == held]
        assert found.count[index] == np.count_nonzero(column == column)
        if len(held):
            assert (found.low[index], found.high[index]) == (held.min(), held.max())
            assert_allclose(found.mean[index], held.mean(), atol=1e-10)
            assert_allclose(found.deviation[index], held.std(), atol=1e-10)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(TABLES.filter(len))
def test_quantiles_match_numpy(values):
    assert_allclose(quantiles(values, 0.25, 0.5), np.nanquantile(values, (0.25, 0.5), axis=0))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_offsets_and_tiny_units_lose_no_precision(order, dtype):
    noise = np.random.default_rng(0).standard_normal((5003, 3))
    X = np.array(noise * [0.05, 0.1, 1e-29] + [25, 58000, 3e-29], dtype, order=order)
    scaled, exact = joined(surveyed(X).blocks).values, X.astype(float)
    assert scaled.dtype == np.float32
    assert scaled.flags.c_contiguous
    assert_allclose(scaled, (exact - exact.mean(0)) / exact.std(0), atol=3e-7)


def test_errors_stretch_but_do_not_shift_and_restore_undoes_apply():
    scaling = Scaling(np.array([10.0, -1]), np.array([2.0, 0.5]))
    block = Block(np.array([[12, np.nan]]), np.array([[1.0, 1]]), np.array([[1, 0]], np.int8))
    scaled = scaling.apply(block, np.float64)
    assert_array_equal(scaled.values, [[1, np.nan]])
    assert_array_equal(scaled.errors, [[0.5, 2]])
    assert_array_equal(scaled.limits, block.limits)
    assert_array_equal(scaling.restore(scaled.values), block.values)


def test_no_scaled_value_overflows():
    scaled = Scaling(np.zeros(2), np.full(2, 1e-29)).apply(Block(np.array([[1e20, -1e20]])))
    assert np.isfinite(scaled.values).all()


def test_robust_is_median_and_quartiles_and_none_keeps_proportions():
    X = np.random.default_rng(0).standard_t(4, (2000, 3)) * [1, 10, 100]
    robust, common = surveyed(X, scale="robust").scaling, surveyed(X, scale="none").scaling
    assert_allclose(robust.center, np.median(X, axis=0))
    assert_allclose(robust.scale, stats.iqr(X, axis=0, scale="normal"), rtol=1e-7)
    assert_allclose(common.center, X.mean(0))
    assert_allclose(common.scale, np.sqrt(X.var(0).mean()))


def test_robust_heeds_weights_and_falls_back_where_the_quartiles_meet():
    X = np.column_stack([np.arange(100.5, 200), np.arange(100) > 89])
    scaling = surveyed(
        X, {"sample_weight": np.where(X[:, 0] < 120, 1000, 1)}, scale="robust"
    ).scaling
    assert scaling.center[0] == 110.5
    assert 0 < scaling.scale[1] < 0.5
