import contextlib
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from armillary.errors import ArmillaryError
from armillary.features.algebra import OPERATIONS, Measured, calculate
from armillary.features.expression import FUNCTIONS, from_json, parse, to_json
from mutations import examples
from surveying import catalogue, check_sentinels, evaluate, select

POINT = {"a": 1.7, "b": 0.6}


def arithmetic(functions=("sqrt", "exp", "log", "asinh", "sin", "atan"), signs="+-*/"):
    def grow(part):
        return (
            st.tuples(part, st.sampled_from(list(signs)), part).map(" ".join)
            | part.map("({})".format)
            | part.map("-{}".format)
            | part.map("{} ** 2".format)
            | st.tuples(st.sampled_from(functions), part).map("{0[0]}({0[1]})".format)
        )

    return st.recursive(st.sampled_from(["a", "b", "2.0", "0.5", "3e0"]), grow, max_leaves=6)


def by_python(text, **point):
    try:
        value = eval(text, vars(math) | point)
    except (ArithmeticError, ValueError):
        return None
    return value if abs(value) < 1e6 else None


@examples(7)
@given(arithmetic())
def test_arithmetic_means_what_it_does_in_python(text):
    if (expected := by_python(text, **POINT)) is not None:
        found = calculate(parse(text), lambda name: Measured(POINT[name])).values
        assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


@examples(5)
@given(arithmetic(("asinh", "sin", "atan"), "+-*"))
def test_errors_follow_numerical_derivatives(text):
    errors, step = {"a": 0.1, "b": 0.3}, 1e-6
    if by_python(text, **POINT) is None:
        return
    shifts = [
        errors[name]
        * (by_python(text, **POINT | {name: x + step}) - by_python(text, **POINT))
        / step
        for name, x in POINT.items()
    ]
    found = calculate(parse(text), lambda name: Measured(POINT[name], {name: errors[name]}))
    assert_allclose(found.errors, math.hypot(*shifts), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", sorted(OPERATIONS.keys() - {"bitand"}))
def test_each_slope_is_the_derivative(name):
    function, slopes, _ = OPERATIONS[name]
    point = np.array([1.7, 0.6][: len(slopes)])
    for slope, step in zip(slopes, 1e-6 * np.eye(len(slopes)), strict=True):
        numerical = (function(*point + step) - function(*point - step)) / 2e-6
        assert_allclose(slope(*point), numerical, rtol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        "a - b",
        "a + b",
        "-a",
        "2 / a",
        "a / b",
        "a * b",
        "-2.5 * log10(a / b)",
        "a ** 2",
        "abs(a - 1)",
    ],
)
@pytest.mark.parametrize("sides", [(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (1, -1), (-1, -1)])
def test_a_limit_that_survives_is_true_of_every_positive_value_beyond_it(text, sides):
    marks = dict(zip(POINT, np.array(sides, np.int8), strict=True))
    found = calculate(parse(text), lambda name: Measured(POINT[name], {}, marks[name]))
    if found.unknown is not None and found.unknown:
        return
    for stretches in np.random.default_rng(0).uniform(1.01, 20, (30, 2)):
        truth = {
            n: POINT[n] * float(s) ** int(marks[n]) for n, s in zip(POINT, stretches, strict=True)
        }
        gap = eval(text, vars(math) | truth) - found.values
        assert np.sign(round(gap, 12)) == found.limits


@given(arithmetic())
def test_a_tree_survives_json(text):
    assert from_json(json.loads(json.dumps(to_json(parse(text))))) == parse(text)


WORDS = [
    *FUNCTIONS,
    *["x", "n", "id", "name", "day", "span", "vector", "and", "or", "not", "in", "true"],
    *["**", "<=", "==", "!=", *"[]()(),+-*/%<=&|~`'.?"],
    *["0", "1", "2", "-1", "1.5", "1e400", "99999999999999999999", "18446744073709551615"],
    *["'a'", "'2020-01-01'", "`x`", "vector[1]", "bitand(", "isnull(", "٣", "é", "\0"],
]
ODD_TABLE = catalogue(
    x=np.array([1.5, np.nan, np.inf], np.float32),
    n=np.array([1, -2, 3], np.int8),
    id=np.array([0, 2**63, 2**64 - 1], np.uint64),
    name=np.array(["a", "", "b"], object),
    day=np.array(["2020-01-01", "NaT", "2021-01-01"], "M8[s]"),
    span=np.array([1, 2, 3], "m8[s]"),
    vector=np.arange(6.0).reshape(3, 2),
)
ATOMS = st.sampled_from([word for word in WORDS if word[0].isalnum() or len(word) > 2])
SIGNS = st.sampled_from(["+", "-", "*", "/", "%", "**", "<", "==", "!=", "and", "or"])
WELL_FORMED = st.recursive(
    ATOMS.filter(lambda word: word not in FUNCTIONS),
    lambda part: (
        st.tuples(part, SIGNS, part).map("({0[0]} {0[1]} {0[2]})".format)
        | st.tuples(st.sampled_from([*FUNCTIONS, "not", "-"]), part).map("{0[0]}({0[1]})".format)
        | st.tuples(part, part).map("bitand({0[0]}, {0[1]})".format)
    ),
    max_leaves=4,
)


@pytest.mark.filterwarnings("error")
@settings(max_examples=max(1000, settings().max_examples * 5))
@given(
    st.text(max_size=12) | st.lists(st.sampled_from(WORDS), max_size=7).map(" ".join) | WELL_FORMED
)
def test_any_text_gives_a_value_for_each_row_or_a_message(text):
    with contextlib.suppress(ArmillaryError):
        assert evaluate(ODD_TABLE, text).shape == (3,)
        check_sentinels(ODD_TABLE, text)
        assert select(ODD_TABLE, text).dtype == bool


@pytest.mark.parametrize(
    "text",
    [
        "(" * 5000 + "x" + ")" * 5000,
        "-" * 5000 + "x",
        "x" + "+x" * 5000,
        "x" + "**x" * 5000,
        "x" * 10**6,
    ],
    ids=["brackets", "signs", "sum", "powers", "length"],
)
def test_vast_expressions_are_refused(text):
    with pytest.raises(ArmillaryError, match="at most"):
        parse(text)


def test_the_deepest_expression_allowed_still_evaluates():
    assert evaluate(ODD_TABLE, "n" + "+n" * 140)[0] == 141
    assert evaluate(ODD_TABLE, "abs(" * 140 + "n" + ")" * 140)[1] == 2


def test_a_long_list_is_no_nesting():
    assert select(ODD_TABLE, f"n in {list(range(2, 3000))}").values.tolist() == [False, False, True]


@pytest.mark.parametrize("text", ["__import__('os')", "x.__class__", "[x for x in n]", "lambda: 1"])
def test_python_is_not_the_language(text):
    with pytest.raises(ArmillaryError):
        evaluate(ODD_TABLE, text)
