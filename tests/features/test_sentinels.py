from functools import reduce
from operator import add

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import armillary as arm
from armillary.stats.sentinels import Extremes

RANDOM = np.random.default_rng(0)
MAGNITUDES = RANDOM.normal(24, 1.5, 500)


def find_sentinels(values):
    columns = np.c_[values].astype(np.result_type(values, np.float32))
    return {suspect.value: suspect.rows for suspect in Extremes.of(columns).suspects()}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "code", [99, -99, 99.99, -99.9, 999, -999, -9999, 9999.99, 1e30, -9, -1, 0]
)
def test_customary_codes_are_found_and_counted(code, dtype):
    values = np.append(MAGNITUDES, [code] * 3 + [np.nan]).astype(dtype)
    assert find_sentinels(values) == {code: 3}


def test_several_codes_hide_behind_each_other():
    values = np.append(MAGNITUDES, [99, 999, -99, -99, -9999])
    assert find_sentinels(values) == {99: 1, 999: 1, -99: 2, -9999: 1}


def test_a_lone_zero_is_no_magnitude():
    assert find_sentinels(np.append(MAGNITUDES, 0)) == {0: 1}
    assert find_sentinels(MAGNITUDES - MAGNITUDES.min()) == {}


def test_a_repeated_code_is_found_beside_a_wild_measurement():
    assert find_sentinels(np.append(MAGNITUDES, [85.3] + [99] * 40)) == {99: 40}


@pytest.mark.parametrize(
    "values",
    [
        np.arange(100).repeat(5),
        np.arange(-99, 50).repeat(5),
        np.append(RANDOM.uniform(0, 99, 500).round(1), [99.9] * 20),
        np.append(RANDOM.exponential(1, 500), [0] * 500),
        np.append(RANDOM.uniform(-1, 1, 500), [-1] * 5),
        np.array([-1, 1] * 50),
        np.append(RANDOM.normal(500, 300, 500), [99] * 3),
        np.array([]),
        np.array([np.nan]),
    ],
)
def test_real_values_pass(values):
    assert find_sentinels(values) == {}


@pytest.mark.parametrize("size", [1e45, 1e-60])
def test_values_beyond_float32_are_not_codes(size):
    assert not Extremes.of(MAGNITUDES[:, None] * size).codes


def test_one_gene_may_peak_at_99_but_no_gene_at_minus_99():
    counts = RANDOM.poisson(RANDOM.exponential(15, 300), (200, 300)).astype(float)
    counts[:, 0] = np.append(99, np.ones(199))
    assert find_sentinels(counts) == {}
    counts[5, 7] = -99
    assert find_sentinels(counts) == {-99: 1}


def intensities(seed, decimals=0):
    """Like 38 samples on an Affymetrix array: skewed, rounded, and often below zero."""
    rng = np.random.default_rng(seed)
    levels, spreads = rng.lognormal(5, 1.5, 7129) - 150, rng.lognormal(4, 0.8, 7129)
    return (levels + spreads * rng.standard_t(4, (38, 7129))).round(decimals)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("decimals", [0, 1])
def test_among_thousands_of_genes_some_end_on_a_code_by_chance(decimals, dtype):
    for seed in range(5):
        values = intensities(seed, decimals)
        values[:, 0] = np.append(-99, np.arange(37))
        assert find_sentinels(values.astype(dtype)) == {}


def test_a_code_that_is_commoner_than_chance_is_found_among_thousands_of_genes():
    values = intensities(0)
    values[np.random.default_rng(1).random(values.shape) < 0.002] = -99
    assert set(find_sentinels(values)) == {-99}
    values = intensities(0)
    values[:, 0] = np.append([-99] * 3, np.arange(35))
    assert find_sentinels(values) == {-99: 3}


def test_unrounded_values_never_end_on_a_code_by_chance():
    values = intensities(0, decimals=8)
    values[:, 0] = np.append(-99, np.arange(37) / 3)
    assert find_sentinels(values) == {-99: 1}


def test_minus_nine_is_found_in_wide_tables_and_where_nothing_else_is_negative():
    ratios = np.random.default_rng(2).normal(size=(50, 200))
    ratios[:4, 9] = -9.99
    assert find_sentinels(ratios) == {-9.99: 4}
    assert find_sentinels(np.append(np.arange(6.0).repeat(9), [-9, -9])) == {-9: 2}
    assert find_sentinels(np.append(np.linspace(0.01, 3.5, 99), -9)) == {-9: 1}
    assert find_sentinels(np.arange(-9.0, 10).repeat(3)) == {}


@given(
    st.lists(st.sampled_from([20.5, 25.1, 70.2, 0, -1, 99, -99, 999, np.nan, np.inf]), max_size=30),
    st.lists(st.integers(0, 30), max_size=5).map(sorted),
)
def test_suspects_do_not_depend_on_how_rows_are_split(values, cuts):
    column = np.array(values, float)[:, None]
    merged = reduce(add, map(Extremes.of, np.split(column, cuts)))
    assert merged.suspects() == Extremes.of(column).suspects()


@pytest.mark.parametrize("code", [-99, 99])
def test_a_code_among_limits_is_blamed_on_the_column_that_holds_it(code):
    mags, errors = np.linspace(20, 26, 100), np.full(100, 0.1)
    mags[:10], errors[:10], errors[:4] = 99, 27, code
    sky = arm.open({"m": mags, "e": errors})
    options = {"features": "m", "errors": "m=e", "undetected": "m=99", "limit": "m>e"}
    with pytest.raises(arm.ArmillaryError, match=f"^e in .* holds {code} in 4 rows"):
        arm.GTM(**options).describe(sky)
    assert arm.GTM(**options, missing=f"e={code}").describe(sky)


def test_a_code_among_weights_stops_a_fit_unless_it_is_real_or_not_selected():
    weights = np.append([9999] * 5, np.linspace(0.5, 2, 495))
    sky = arm.open({"m": MAGNITUDES, "w": weights, "n": np.arange(500)})
    with pytest.raises(arm.ArmillaryError, match=r"^w in .* holds 9999 in 5 rows"):
        arm.GTM(features="m", weights="w").describe(sky)
    for remedy in {"missing": "w=none"}, {"where": "w < 9999"}, {"where": "n >= 5"}:
        assert arm.GTM(features="m", weights="w", **remedy).describe(sky)


ERRORS = RANDOM.lognormal(-3, 0.6, 500).round(3)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("values", "code"),
    [
        *((MAGNITUDES, code) for code in (-100, 50, 9.999, -666, 8888, -1e29, 1.5e33)),
        *((ERRORS, code) for code in (9.999, -9.999, 99.99, 5, -2, -1e30)),
        (np.minimum(MAGNITUDES, 25.5).round(1), 500),  # beside a value that is commoner
    ],
)
def test_any_value_that_repeats_far_outside_the_rest_is_a_code(values, code, dtype):
    column = RANDOM.permutation(np.append(values, [code] * 3 + [np.nan])).astype(dtype)[:, None]
    for n_blocks in 1, 7:
        (found,) = reduce(add, map(Extremes.of, np.array_split(column, n_blocks))).suspects()
        assert (found.value, found.rows) == (code, 3)


def test_unusual_codes_at_both_ends_and_before_a_customary_one():
    assert find_sentinels(np.append(MAGNITUDES, [-100, 100] * 3)) == {-100: 3, 100: 3}
    assert find_sentinels(np.append(MAGNITUDES, [-100, -99] * 3)) == {-100: 3}


@pytest.mark.parametrize(
    "values",
    [
        np.append(MAGNITUDES, [50, 50]),
        np.append(RANDOM.poisson(2, 500), [4096] * 9),  # flags
        np.repeat([0.1, 0.3, 1, 3, 10], 20),  # doses
        np.repeat(
            np.append(RANDOM.uniform(0.8, 2, 30).round(2), 4.5), 40
        ),  # each exposure's seeing
        np.append(RANDOM.uniform(0.1, 0.3, 500), [1] * 100),  # weights
        np.minimum(RANDOM.lognormal(0, 1, 500), 10),
        np.repeat([15, 30, 53.9, 900], [50, 50, 100, 300]),  # exposure times
        np.repeat([0, 0.01, 0.1, 1, 10, 1000], 20),  # doses
        np.repeat([4, 36.5, 37, 37.5], [10, 20, 50, 20]),  # temperatures
        np.repeat([-7, 0, 1, 3], [90, 20, 20, 20]),  # days after a treatment
        np.log2(np.append(RANDOM.lognormal(2, 1, 500), [0] * 200) + 0.001).round(3),
    ],
)
def test_real_values_that_repeat_at_an_end_pass(values):
    assert find_sentinels(values) == {}


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        (MAGNITUDES, [-100, -200]),
        (MAGNITUDES, [77, 88, 500, -5]),
        (MAGNITUDES, [65535, -88888]),
        (RANDOM.uniform(0, 3, 500), [-7, -8]),
        (RANDOM.normal(60, 10, 500).round(), [-100, 777, 888]),
        (np.arange(1, 5, 0.5).repeat(50), [-100]),
    ],
)
def test_unusual_codes_do_not_hide_each_other(values, codes):
    column = np.append(values, codes * 3)[:, None]
    for rows in column, RANDOM.permutation(column):
        for n_blocks in 1, 7:
            found = reduce(add, map(Extremes.of, np.array_split(rows, n_blocks))).suspects()
            assert {s.value: s.rows for s in found} == dict.fromkeys(codes, 3)


def test_logarithms_in_a_matrix_may_rest_on_a_pseudocount():
    shares = RANDOM.uniform(1e-4, 0.1, (50, 200)) * (RANDOM.random((50, 200)) < 0.3)
    logs = np.log10(shares + 1e-10)
    assert find_sentinels(logs) == {}
    logs[:3, 0], logs[:3, 1] = -500, -600
    assert find_sentinels(logs) == {-500: 3, -600: 3}


def test_an_unusual_code_in_a_matrix_must_lie_outside_all_its_columns():
    scaled = np.minimum(RANDOM.standard_t(3, (300, 200)), 10)
    scaled[:, 0] = np.append([10] * 5, RANDOM.normal(0, 0.3, 295))  # a rare gene, clipped
    assert find_sentinels(scaled) == {}
    scaled[0, 1:4] = -500
    assert [(s.column, s.value) for s in Extremes.of(scaled).suspects()] == [
        (column, -500) for column in (1, 2, 3)
    ]


def test_an_unusual_code_stops_fits_and_conditions_but_a_common_limit_does_not(tmp_path):
    sky = arm.open({"m": np.append(MAGNITUDES, [-100] * 9)})
    with pytest.raises(arm.ArmillaryError, match=r"^m in .* holds -100 in 9 rows"):
        arm.GTM(features="m").describe(sky)
    with pytest.raises(arm.ArmillaryError, match=r"^m in .* holds -100 in 9 rows"):
        arm.export(sky, tmp_path / "bright.csv", where="m < 22")
    for remedy in {"missing": -100}, {"where": "m > 0"}, {"undetected": -100, "limit": "m>40"}:
        assert arm.GTM(features="m", **remedy).describe(sky)
