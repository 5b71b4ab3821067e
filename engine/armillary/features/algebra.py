"""Evaluates arithmetic and conditions, and propagates errors and limits through them."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.features import dates
from armillary.features.expression import Call, Column, Node, is_condition, names_of


class Measured(NamedTuple):
    """The values of a column or an expression, with their errors and limits."""

    values: Any
    # The shift that each column's error causes, kept apart so that `g - g` has no error.
    noise: Mapping[str, Any] = {}
    limits: Any = None  # as in a Block
    unknown: Any = None  # True where `values` means nothing

    @property
    def errors(self) -> Any:
        return np.sqrt(sum(np.square(shift, dtype=np.float64) for shift in self.noise.values()))


Lookup = Callable[[str], Measured]


class Operation(NamedTuple):
    function: Callable[..., Any]
    slopes: tuple[Callable[..., Any], ...]  # the derivative in each operand
    # Given the side of a limit on each operand, then the operands: is the result still a limit?
    monotonic: Callable[..., Any] | None = None


def _never(*_: Any) -> bool:
    return False


def _denominator_keeps_sign(_: Any, side: Any, a: Any, b: Any) -> Any:
    # A positive upper limit is taken to bound a positive quantity, as a flux is.
    return (side <= 0) | (b > 0)


def _power_is_monotonic(side: Any, _: Any, a: Any, b: Any) -> Any:
    return (side == 0) | (side * a > 0) | ((a > 0) & (b % 2 != 0))


OPERATIONS = {
    "+": Operation(np.add, (lambda a, b: 1, lambda a, b: 1)),
    "-": Operation(np.subtract, (lambda a, b: 1, lambda a, b: -1)),
    "*": Operation(np.multiply, (lambda a, b: b, lambda a, b: a), lambda s, t, a, b: s * t == 0),
    "/": Operation(
        np.divide, (lambda a, b: 1 / b, lambda a, b: -a / b**2), _denominator_keeps_sign
    ),
    "**": Operation(
        np.power,
        (lambda a, b: b * a ** (b - 1), lambda a, b: a**b * np.log(a)),
        _power_is_monotonic,
    ),
    "%": Operation(np.mod, (lambda a, b: 1, lambda a, b: -(a // b)), _never),
    "bitand": Operation(np.bitwise_and, (lambda a, b: 0, lambda a, b: 0), _never),
    "negative": Operation(np.negative, (lambda a: -1,)),
    "abs": Operation(np.abs, (lambda a: np.copysign(1, a),), lambda side, a: side * a > 0),
    "sqrt": Operation(np.sqrt, (lambda a: 0.5 / np.sqrt(a),)),
    "exp": Operation(np.exp, (np.exp,)),
    "log": Operation(np.log, (lambda a: 1 / a,)),
    "log2": Operation(np.log2, (lambda a: 1 / (a * np.log(2)),)),
    "log10": Operation(np.log10, (lambda a: 1 / (a * np.log(10)),)),
    "log1p": Operation(np.log1p, (lambda a: 1 / (1 + a),)),
    "asinh": Operation(np.arcsinh, (lambda a: 1 / np.sqrt(1 + a * a),)),
    "sin": Operation(np.sin, (np.cos,), _never),
    "cos": Operation(np.cos, (lambda a: -np.sin(a),), _never),
    "tan": Operation(np.tan, (lambda a: 1 / np.cos(a) ** 2,), _never),
    "atan": Operation(np.arctan, (lambda a: 1 / (1 + a * a),)),
    "radians": Operation(np.radians, (lambda a: np.pi / 180,)),
}


def calculate(node: Node, lookup: Lookup) -> Measured:
    """Evaluate a tree, reading its columns with `lookup`. A bare column keeps its type."""
    if isinstance(node, Column):
        return lookup(node.name)
    if isinstance(node, Call) and node.operator in dates.ORDERS:
        text = calculate(node.operands[0], lookup)
        return text._replace(values=dates.readings([text.values], [node.operator])[0][0])
    if isinstance(node, Call):
        return operate(node.operator, *(calculate(part, lookup) for part in node.operands))
    return Measured(node)


def plain_values(node: Node, lookup: Lookup) -> Any:
    """Evaluate a tree, with NaN for missing values, limits and infinite results."""
    values, _, limits, unknown = calculate(node, lookup)
    if values.dtype.kind not in "fiub":
        return values
    infinite = np.isinf(values) if values.dtype.kind == "f" else None
    blank = either(unknown, infinite, None if limits is None else limits != 0)
    return values if blank is None else np.where(blank, np.nan, values)


@np.errstate(all="ignore")
def operate(operator: str, *operands: Measured) -> Measured:
    """Apply one operator, with first-order errors and the side of any resulting limit."""
    function, slopes, monotonic = OPERATIONS[operator]
    values = _numbers(operator, [operand.values for operand in operands])
    noise: dict[str, Any] = {}
    sides = []
    for operand, slope_at in zip(operands, slopes, strict=True):
        if operand.noise or operand.limits is not None:
            slope = slope_at(*values)
            for name, shift in operand.noise.items():
                noise[name] = noise[name] + slope * shift if name in noise else slope * shift
            if operand.limits is not None:
                sides.append(operand.limits * np.sign(slope).astype(np.int8))

    unknown = [operand.unknown for operand in operands]
    if operator == "bitand":  # integers have no NaN to mark a missing value
        unknown += [operand.values != operand.values for operand in operands]
    if len(sides) == 2:
        unknown.append(sides[0] * sides[1] < 0)
    if sides and monotonic:
        given = [0 if operand.limits is None else operand.limits for operand in operands]
        limited = either(*(side != 0 for side in given))
        unknown.append(limited & np.logical_not(monotonic(*given, *values)))
    limits = np.sign(reduce(np.add, sides)) if sides else None
    return Measured(function(*values), noise, limits, either(*unknown))


def either(*masks: Any) -> Any:
    """The union of some masks, in which None stands for a mask that is all false."""
    present = [mask for mask in masks if mask is not None]
    return reduce(np.logical_or, present) if present else None


def _numbers(operator: str, values: list[Any]) -> list[Any]:
    """Operands as float64, except that remainders and bits of integers stay exact."""
    arrays = [np.asarray(value) for value in values]
    whole = all(array.dtype.kind in "iub" for array in arrays)
    if operator == "bitand" or (operator == "%" and whole):
        unsigned = any(array.dtype == np.uint64 for array in arrays)
        return [array.astype(np.uint64 if unsigned else np.int64) for array in arrays]
    return [array.astype(np.float64, copy=False) for array in arrays]


# In this order, "and" is a minimum, "or" a maximum and "not" a negation.
FALSE, UNKNOWN, TRUE = np.int8(-1), np.int8(0), np.int8(1)

COMPARE = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def holds(condition: Node, lookup: Lookup) -> NDArray[np.bool_]:
    """Where a condition is true. A comparison with a missing value is neither true nor false."""
    return _truth(condition, lookup) == TRUE


def _truth(node: Node, lookup: Lookup) -> Any:
    if not (isinstance(node, Call) and is_condition(node)):
        return _truth(Call("!=", (node, 0)), lookup)
    if node.operator in ("and", "or"):
        join = np.minimum if node.operator == "and" else np.maximum
        return reduce(join, (_truth(part, lookup) for part in node.operands))
    if node.operator == "not":
        return -_truth(node.operands[0], lookup)
    operands = [calculate(part, lookup) for part in node.operands]
    if node.operator == "isnull":
        values = operands[0].values
        blank = values == "" if np.asarray(values).dtype.kind in "OUT" else None
        return np.where(either(_unknown(operands[0]), blank), TRUE, FALSE)
    if _are_dates(node.operator, *(operand.values for operand in operands)):
        return _compare_dates(node, *operands)
    return _compare(node.operator, *operands)


def _compare(sign: str, left: Measured, right: Measured) -> Any:
    a, b = left.values, right.values
    unknown = either(_unknown(left), _unknown(right))
    if left.limits is not None or right.limits is not None:
        # A limit settles a comparison only if the truth lies further out on the same side.
        _, _, side, undefined = difference = operate("-", left, right)
        unknown = either(unknown, undefined, side * difference.values < 0)
        a, b = np.where(side == 0, np.greater(a, b) * 1 - np.less(a, b), side), 0
    return np.where(unknown, UNKNOWN, np.where(COMPARE[sign](a, b), TRUE, FALSE))


def _are_dates(sign: str, *operands: Any) -> bool:
    """Whether the text in a comparison holds dates, which must not be sorted as text."""
    kinds = {np.asarray(operand).dtype.kind for operand in operands}
    if kinds.isdisjoint("OUT") or "M" in kinds:
        return not kinds.isdisjoint("OUT")
    quoted = [operand for operand in operands if isinstance(operand, str)]
    cells = (cell for operand in operands for cell in np.ravel(operand).tolist())
    if sign in ("==", "!="):
        return any(map(dates.is_valid, quoted or cells))
    return all(map(dates.has_digit, quoted)) and any(map(dates.is_date, chain(quoted, cells)))


def _compare_dates(node: Call, left: Measured, right: Measured) -> Any:
    """Compare dates. Stop if reading the day or the month first gives different answers."""
    sign, sides = node.operator, [left.values, right.values]
    # A column of labels may hold dates among other things, which are simply not equal to them.
    are_labels = sign in ("==", "!=") and all(np.asarray(side).dtype.kind != "M" for side in sides)
    answers = []
    for a, b in dates.readings(sides, strict=not are_labels):
        answer = _compare(sign, left._replace(values=a), right._replace(values=b))
        if are_labels:
            answer = np.where(answer == UNKNOWN, _compare(sign, left, right), answer)
        answers.append(answer)
    if len(differing := np.flatnonzero(answers[0] != answers[-1])):
        cells = (np.broadcast_to(side, answers[0].shape).flat[differing[0]] for side in sides)
        cell = next(str(cell) for cell in cells if dates.is_ambiguous(cell))
        name = repr(cell) if cell in node.operands else names_of(node)[0]
        raise ArmillaryError(
            f"{cell!r} could have the day or the month first. "
            f"Write dmy({name}) for the day first, or mdy({name}) for the month."
        )
    return answers[0]


def _unknown(measured: Measured) -> Any:
    return either(measured.unknown, measured.values != measured.values)
