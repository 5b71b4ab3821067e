import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from armillary.errors import ArmillaryError
from surveying import catalogue, check_sentinels, evaluate, select


@pytest.fixture(params=["in memory", "lazy"])
def sky(request):
    table = catalogue(
        id=2**60 + np.arange(5),
        g=np.array([20.5, 99, 22, np.nan, 24.25], np.float32),
        g_err=[0.1, 26, 0.1, 0.1, 0.2],
        r=[20.0, 21.0, 21.5, 22.0, 25.0],
        kind=np.array(["star", "galaxy", "", "star", "quasar"], "T"),
        flags=[0, 4, 6, 1, 0],
        flags__null=[False, False, False, False, True],
        day=np.array(["2020-01-01", "2020-06-01", "NaT", "2021-01-01", "2022-01-01"], "M8[s]"),
        FLUX=np.arange(15.0).reshape(5, 3),
        **{"[Fe/H]": [-1.0, 0, 0.5, 0, 0]},
    )
    table["flags"].attrs["mask"] = "flags__null"
    table["g"].attrs["units"] = table["r"].attrs["units"] = "mag"
    return table.chunk(row=(2, 0, 3)) if request.param == "lazy" else table


def rows(sky, where, **options):
    return np.flatnonzero(select(sky, where, **options).values).tolist()


def test_an_expression_has_gaps_and_units_and_stays_lazy(sky):
    colour = evaluate(sky, "g - r", missing=99)
    assert_array_equal(colour, [0.5, np.nan, 0.5, np.nan, -0.75])
    assert colour.attrs["units"] == "mag"
    assert (colour.chunks is None) == (sky["g"].chunks is None)


def test_names_elements_and_nulls(sky):
    assert_array_equal(evaluate(sky, "[Fe/H]"), sky["[Fe/H]"])
    assert_array_equal(evaluate(sky, "`[Fe/H]` * FLUX[-1]"), [-2, 0, 4, 0, 0])
    assert_array_equal(evaluate(sky, "flags"), [0, 4, 6, 1, np.nan])
    assert_array_equal(evaluate(sky, "1 / FLUX[0]")[:2], [np.nan, 1 / 3])
    assert evaluate(sky, "id").values.tolist() == sky["id"].values.tolist()
    assert evaluate(sky, "kind").values[0] == "star"


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("20.5 < r <= 22", [1, 2, 3]),
        ("r < 22 & kind == 'star' | r > 24", [0, 4]),
        ("kind not in ('star', 'galaxy')", [2, 4]),
        (f"id == {2**60 + 1}", [1]),
        ("id % 2 == 1", [1, 3]),
        ("bitand(flags, 4) == 0", [0, 3]),
        ("not g > 21", [0]),
        ("g != 22", [0, 1, 4]),
        ("isnull(g) or isnull(flags) or isnull(kind)", [2, 3, 4]),
        ("day > '2020-03-01'", [1, 3, 4]),
        ("flags", [1, 2, 3]),
    ],
)
def test_conditions(sky, where, expected):
    assert rows(sky, where) == expected


@given(st.lists(st.tuples(*[st.sampled_from([0.0, 1.0, 2.0, np.nan])] * 2), min_size=1))
def test_unknown_values_follow_three_valued_logic(pairs):
    a, b = (pd.array(column, "Float64") for column in np.array(pairs).T)
    table = catalogue(a=a.to_numpy(float, na_value=np.nan), b=b.to_numpy(float, na_value=np.nan))
    expected = ~((a > 0) & (b < 2)) | (a == b)
    found = select(table, "not (a > 0 and b < 2) or a == b")
    assert_array_equal(found, expected.to_numpy(bool, na_value=False))


def test_a_recorded_limit_settles_only_comparisons_that_it_can(sky):
    sky.attrs["features"] = {"undetected": ["g=99"], "limit": ["g>g_err"]}
    assert rows(sky, "g > 24") == [1, 4]
    assert rows(sky, "g - r > 4") == [1]
    assert rows(sky, "g > 27") == []
    assert rows(sky, "not g > 27") == [0, 2, 4]
    assert np.isnan(evaluate(sky, "g")[1])
    check_sentinels(sky, "g > 24")


def test_a_sentinel_stops_only_what_it_would_change(sky):
    for expression in ("g", "g - r", "g > 24", "g > 30"):
        with pytest.raises(ArmillaryError, match=r"g in .* holds 99 in 1 row,.*missing=.g=99."):
            check_sentinels(sky, expression)
    for expression in ("g < 24", "g == 99", "r", "kind"):
        check_sentinels(sky, expression)
    check_sentinels(sky, "g > 24", missing="g=99")
    check_sentinels(sky, "g > 24", missing="g=none")


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("kinds > 1", "no column kinds. The closest: kind"),
        ("kind > 1", r"cannot take kind \(text\) and 1"),
        ("day > kind", "cannot take"),
        ("kind == r", "Put text in quotes"),
        ("r > 1, r < 2", "one expression at a time"),
        ("day > 'soon'", "not a date"),
        ("FLUX > 1", r"from FLUX\[0\] to FLUX\[2\]"),
        ("r[0] > 1", "not a vector"),
        ("r + 1", "not a condition"),
        ("r >", "expected a column"),
        ("mode(r) > 1", "not one of the functions"),
        ("1 < 2", "names no column"),
    ],
)
def test_mistakes_are_named(sky, where, message):
    with pytest.raises(ArmillaryError, match=message):
        select(sky, where)
