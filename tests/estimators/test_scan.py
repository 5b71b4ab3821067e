import json
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from armillary.datasets import simulate
from armillary.errors import ArmillaryError
from armillary.estimators.training_data import describe_data
from armillary.features import Features
from surveying import catalogue, joined, surveyed

RANDOM = np.random.default_rng(0)


def numbered(n_rows):
    return np.column_stack([np.arange(n_rows), np.arange(n_rows) % 7]).astype(float)


def row_numbers(found, block):
    return found.scaling.restore(block.values)[:, 0].round().astype(int)


@pytest.mark.parametrize(("where", "start"), [(None, 0), ("x0 >= 90000", 90_000)])
def test_samples_are_full_uniform_shuffled_and_seeded(where, start):
    found = surveyed(numbered(100_000), where=where, sample_rows=2000)
    first, second = (row_numbers(found, block) for block in (found.sample, found.draw(2000, 1)))
    for rows in first, second:
        assert len(set(rows)) == 2000
        assert stats.kstest(rows, stats.uniform(start, 100_000 - start).cdf).pvalue > 0.001
        assert abs(stats.spearmanr(rows, np.arange(2000)).statistic) < 0.08
    overlap = 2000**2 / (100_000 - start)
    assert abs(len(set(first) & set(second)) - overlap) < 4 * overlap**0.5
    assert_array_equal(row_numbers(found, found.draw(2000, 1)), second)
    assert len(found.draw(10**6, 0)) == found.n_usable == 100_000 - start


@given(
    cuts=st.lists(st.integers(0, 600), max_size=12).map(sorted),
    gap=st.tuples(st.integers(2, 600), st.integers(0, 600)),
    size=st.integers(2, 700),
    seed=st.integers(0, 2**64),
)
def test_nothing_depends_on_the_blocks(cuts, gap, size, seed):
    X = numbered(600)
    X[slice(*gap)] = np.nan
    chunks = tuple(np.diff([0, *cuts, 600]).tolist())
    whole, split = (
        surveyed(x, sample_rows=size, seed=seed) for x in (X, da.from_array(X, (chunks, 2)))
    )
    assert split.n_usable == np.count_nonzero(X[:, 0] == X[:, 0]) == len(joined(split.blocks))
    assert len(split.sample) == min(size, split.n_usable)
    assert_array_equal(row_numbers(split, split.sample), row_numbers(whole, whole.sample))
    assert_allclose(split.scaling.scale, np.nanstd(X, axis=0))


def test_worker_processes_give_what_threads_do(request):
    sky = simulate(rows=3000).chunk(row=700)
    threads = surveyed(sky, where="mag_I < 25", sample_rows=500)
    expected = joined(threads.blocks)
    request.getfixturevalue("client")
    workers = surveyed(sky, where="mag_I < 25", sample_rows=500)
    assert workers.features == threads.features
    assert_array_equal(workers.sample.values, threads.sample.values)
    assert_array_equal(joined(workers.blocks).limits, expected.limits)


def test_a_lazy_table_is_read_once():
    reads = []

    def counted(block):
        reads.append(len(block))
        return block

    columns = {name: da.from_array(RANDOM.normal(9, 1, 400_000), 50_000) for name in ("f", "e")}
    sky = catalogue().assign(
        f=("row", columns["f"].map_blocks(counted, meta=np.empty(0))), e=("row", columns["e"] / 90)
    )
    options = {"errors": "f=e", "transforms": "asinh", "scale": "robust", "where": "e > 0.1"}
    found = surveyed(sky, features="f", sample_rows=1000, **options)
    assert sum(reads) == 400_000
    assert len(found.sample) == 1000


def test_an_array_is_not_copied():
    X = RANDOM.standard_normal((500_000, 21), np.float32)
    surveyed(X[:10])
    tracemalloc.start()
    surveyed(X, sample_rows=2000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 8


def test_a_weight_of_two_is_a_repeated_row():
    X, weights = RANDOM.normal(size=(300, 3)), RANDOM.integers(0, 4, 300)
    X[weights == 0] = -9999
    found, repeated = surveyed(X, {"sample_weight": weights}), X.repeat(weights, axis=0)
    assert_allclose(found.scaling.center, repeated.mean(0))
    assert_allclose(found.scaling.scale, repeated.std(0))
    assert found.total_weight == found.sample.weights.sum() == len(repeated)
    assert_array_equal(joined(found.blocks).weights, weights[weights > 0])


def test_the_simulation_needs_no_options_and_its_definition_survives_json():
    sky = simulate(rows=2000).compute()
    found = surveyed(sky)
    block = joined(found.blocks)
    assert len(found.features) == 21
    assert found.n_bytes == block.values.nbytes + block.errors.nbytes + block.limits.nbytes
    assert block.limits[:, 0].sum() == (sky.mag_U == 99).sum() > 0
    assert np.isfinite(block.errors).all()
    typical = np.median(block.errors[:, found.features.names.index("mag_I")])
    assert_allclose(typical, sky.magerr_I.median() / sky.mag_I.std(), rtol=1e-4)
    stored = json.dumps(found.features.to_dict(), allow_nan=False)
    assert Features.from_dict(json.loads(stored)) == found.features


def test_the_report_counts_each_kind_of_value():
    sky = catalogue(m=[20, 99, 99, 21.5, np.nan], e=[0.1, 25, 26, 0.1, 0.1], f=[1, 2, -1, 0, 3.0])
    lines = describe_data(
        surveyed(sky, features=["m", "log(f)"], undetected="m=99", limit="m>e")
    ).splitlines()
    assert "5 usable rows of 5" in lines[0]
    assert lines[2].split()[:5] == ["m", "2", "2", "1", "0"]
    assert lines[2].endswith("99 means > e")
    assert lines[3].split()[:5] == ["log(f)", "3", "0", "2", "2"]


@pytest.mark.parametrize("order", "CF")
def test_counts_hold_for_long_blocks_with_empty_rows(order):
    X = np.array(RANDOM.normal(size=(5000, 6)), order=order)
    X[RANDOM.random(X.shape) < 0.7] = np.nan
    limits = np.array(RANDOM.integers(-1, 2, X.shape), order=order)
    found = surveyed(X, {"limits": limits})
    assert found.n_usable == (X == X).any(axis=1).sum() < 4500
    assert_array_equal(found.counts[:2], [(X == X).sum(0), (abs(limits) * (X == X)).sum(0)])


def test_constant_columns_are_idle_and_empty_ones_refused(caplog):
    frame = pd.DataFrame({"a": [1, 2, 4.0], "b": 0.1})
    assert_array_equal(surveyed(frame).sample.values[:, 1], 0)
    assert "Constant features cannot shape the map: b" in caplog.text
    with pytest.raises(ArmillaryError, match=r"no value of c\. .*`exclude`"):
        surveyed(frame.assign(c=np.nan))
    with pytest.raises(ArmillaryError, match="nothing to map"):
        surveyed(frame[["b"]])
    with pytest.raises(ArmillaryError, match='All 3 rows of the frame fail where="a > 9"'):
        surveyed(frame, where="a > 9")


def test_a_matrix_sheds_its_idle_columns(caplog):
    X = RANDOM.normal(size=(50, 4))
    X[:, 0], X[:, 2] = 0, np.nan
    found = surveyed(catalogue(X=X).assign_attrs(features={"features": ["X"]}))
    assert found.features.names == ["X[1]", "X[3]"]
    assert "Left out 2 constant or empty features" in caplog.text
    assert_allclose(found.scaling.restore(joined(found.blocks).values), X[:, [1, 3]], atol=1e-6)
    assert_array_equal(found.draw(50, 0).values, found.sample.values)


@pytest.mark.parametrize("sample_rows", [100, 1000])
def test_rows_with_values_only_in_idle_columns_are_not_usable(sample_rows):
    X = np.column_stack([np.ones(500), numbered(500)])
    X[::5, 1:] = np.nan
    found = surveyed(catalogue(X=X), features="X", sample_rows=sample_rows, draws_pool=True)
    assert found.n_usable == found.total_weight == len(joined(found.blocks)) == 400
    assert len(found.sample) == min(sample_rows, 400)
    assert not np.isnan(found.sample.values).any()
    if sample_rows < 400:
        assert found.pool.weight == found.pool.blocks.n_rows == 400
        assert_array_equal(joined(found.pool.blocks).values, joined(found.blocks).values)


def test_infinities_stop_a_fit_until_they_are_declared():
    X = np.append(RANDOM.normal(size=(20, 2)), [[np.inf, 0], [-np.inf, 1]], axis=0)
    with pytest.raises(ArmillaryError, match=r"x0 in X holds -inf in 1 row.*missing=.x0=-inf"):
        surveyed(X, missing="none")
    assert np.isnan(joined(surveyed(X, missing=[np.inf, -np.inf]).blocks).values[-2:, 0]).all()
    with pytest.raises(ArmillaryError, match="too large or too small to square"):
        surveyed(X[:20] * 1e200)


@pytest.fixture
def fluxes():
    rng = np.random.default_rng(1)
    flux = rng.lognormal(0, 2.5, (5000, 1)) * rng.lognormal(0, 0.3, (5000, 3))
    return pd.DataFrame(flux, columns=["f_g", "f_r", "f_i"])


def test_a_few_bright_rows_stop_a_fit_of_raw_fluxes(fluxes):
    shares = np.sort((stats.zscore(fluxes.to_numpy()) ** 2).sum(1))
    share = shares[-50:].sum() / shares.sum()
    with pytest.raises(ArmillaryError, match=f"hold {share:.0%} .*=.asinh.*transforms=.none"):
        surveyed(fluxes)
    with pytest.raises(ArmillaryError, match=r'transforms="f_\*=asinh"'):
        surveyed(fluxes.assign(size=RANDOM.normal(size=5000)))
    for transform in "asinh", "log", "none":
        assert not surveyed(fluxes, transforms=transform).notes
    assert "standardised variance" in surveyed(fluxes.to_numpy()).notes[0]


def test_one_raw_flux_among_tame_features_is_reported(fluxes):
    frame = pd.DataFrame(RANDOM.normal(size=(5000, 4))).add_prefix("c").assign(f=fluxes.f_g)
    (note,) = surveyed(frame).notes
    assert "nearly all the variance of f. Pass --transform 'f=asinh'" in note


def test_the_bright_rows_need_not_be_in_the_sample():
    frame = pd.DataFrame(RANDOM.normal(size=(50_000, 2)), columns=["a", "b"])
    frame.iloc[7] = 5000.5
    with pytest.raises(ArmillaryError, match="standardised variance"):
        surveyed(frame, sample_rows=200)
