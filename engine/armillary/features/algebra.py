"""Evaluates arithmetic and conditions, and propagates errors and limits through them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError, preview
from armillary.features import angles, dates
from armillary.features.expression import (
    REDUCTIONS,
    SKY_FUNCTIONS,
    Call,
    Column,
    Node,
    Vector,
    free_vectors,
    is_condition,
    leaves_of,
    names_of,
)
from armillary.features.measured import Measured, Origin, either, limits_through, reduced

# Reads a column by its name, or a vector by its columns' names. A vector's values may be sparse.
Lookup = Callable[[Any], Measured]


@dataclass(frozen=True)
class DateExample:
    """Asks a lookup for a date from any block that shows a column's order of day and month."""

    column: str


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
    "minimum": Operation(np.minimum, (lambda a, b: 1.0 * (a <= b), lambda a, b: 1.0 * (a > b))),
    "maximum": Operation(np.maximum, (lambda a, b: 1.0 * (a >= b), lambda a, b: 1.0 * (a < b))),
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
    "degrees": Operation(np.degrees, (lambda a: 180 / np.pi,)),
}


def calculate(node: Node, lookup: Lookup) -> Measured:
    """Evaluate a tree, reading its columns with `lookup`. A bare column keeps its type."""
    if isinstance(node, Column):
        return lookup(node.name)
    if isinstance(node, Vector):
        vector = lookup(node.names)
        return Measured(vector.values.toarray()) if hasattr(vector.values, "toarray") else vector
    if not isinstance(node, Call):
        return Measured(node)
    name, (first, *others) = node.operator, node.operands
    if is_condition(node):
        truth = _truth(node, lookup)
        return Measured(truth == TRUE, unknown=truth == UNKNOWN)
    if name in dates.ORDERS:
        text = calculate(first, lookup)
        return text._replace(values=dates.readings([text.values], [name])[0][0])
    if name in ("hms", "dms"):
        cells = calculate(first, lookup).values
        return Measured(angles.from_sexagesimal(cells, name, preview(names_of(node)) or name))
    if name in SKY_FUNCTIONS:
        return _on_sky(node, lookup)
    if name == "where":
        return _chosen(_truth(first, lookup), *(calculate(part, lookup) for part in others))
    if name in ("sum", "mean") and (matrix := sparse_values(first, lookup)) is not None:
        return Measured(matrix.sum(axis=0) / (matrix.shape[0] if name == "mean" else 1))
    if name in REDUCTIONS:
        return reduced(name, calculate(first, lookup))
    return operate(name, *(calculate(part, lookup) for part in node.operands))


def plain_values(node: Node, lookup: Lookup) -> Any:
    """Evaluate a tree, with NaN for missing values, limits and infinite results."""
    return _plain(calculate(node, lookup))


def exact_values(node: Node, lookup: Lookup) -> Any:
    """As `plain_values`, but with Python's integers where floats would round ids or pixels."""
    values = _plain(measured := calculate(node, lookup))
    has_become_float = values.dtype.kind == "f" and measured.values.dtype.kind in "iu"
    if has_become_float and (np.abs(values) >= 2**53).any():
        return np.where(np.isnan(values), np.nan, measured.values.astype(object))
    return values


def _plain(measured: Measured) -> Any:
    values, _, limits, unknown = measured
    if isinstance(values, int | float) or values.dtype.kind not in "fiub":
        return values
    infinite = np.isinf(values) if values.dtype.kind == "f" else None
    blank = either(unknown, infinite, None if limits is None else limits != 0)
    return values if blank is None else np.where(blank, np.nan, values)


@np.errstate(all="ignore")
def operate(operator: str, *operands: Measured) -> Measured:
    """Apply one operator, with first-order errors and the side of any resulting limit."""
    function, slopes, monotonic = OPERATIONS[operator]
    values = _numbers(operator, [operand.values for operand in operands])
    noise: dict[Origin, Any] = {}
    sides = []
    for operand, slope_at in zip(operands, slopes, strict=True):
        if operand.noise or operand.limits is not None:
            slope = slope_at(*values)
            for name, shift in operand.noise.items():
                noise[name] = noise[name] + slope * shift if name in noise else slope * shift
            if operand.limits is not None:
                sides.append(operand.limits * np.sign(slope).astype(np.int8))

    unknown = [operand.unknown for operand in operands]
    if sides and operator in ("minimum", "maximum"):  # a limit may matter where its slope is 0
        limits, is_open = limits_through(function, result := function(*values), operands)
        return Measured(result, noise, limits, either(is_open, *unknown))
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


def _on_sky(node: Call, lookup: Lookup) -> Measured:
    """A separation or a pixel, which is missing unless its positions are measured."""
    given = [np.asarray(plain_values(part, lookup), np.float64) for part in node.operands]
    for start in range(0, len(given) - 1, 2):
        names = names_of(Call("list", node.operands[start : start + 2]))
        ra, dec = given[start : start + 2]
        angles.check_position(ra, dec, ", ".join(names) or f"in {node.operator}")
    if node.operator == "separation":
        return Measured(angles.separation(*given))
    pixels = angles.healpix(given[0], given[1], int(given[2]))
    return Measured(pixels, unknown=pixels < 0)


def _chosen(truth: Any, first: Measured, second: Measured) -> Measured:
    """The first value where a condition is true, and the second where it is false."""

    def pick(one: Any, other: Any) -> Any:
        return np.where(truth == TRUE, 0 if one is None else one, 0 if other is None else other)

    origins = {**first.noise, **second.noise}
    has_limits = first.limits is not None or second.limits is not None
    return Measured(
        pick(*_numbers("where", [first.values, second.values])),
        {origin: pick(first.noise.get(origin), second.noise.get(origin)) for origin in origins},
        pick(first.limits, second.limits) if has_limits else None,
        (truth == UNKNOWN) | (pick(first.unknown, second.unknown) != 0),
    )


def sparse_values(node: Node, lookup: Lookup) -> Any:
    """A vector's values as a sparse (element, row) matrix, or None if they are not sparse.

    They are if the tree has one vector, which is sparse, and gives 0 wherever that is 0.
    """
    vectors = {vector.names for vector in free_vectors(node)}
    if len(vectors) != 1 or not hasattr(matrix := lookup(*vectors).values, "toarray"):
        return None
    per_row: dict[str, Any] = {}

    def flattened(part: Node) -> Node:
        if isinstance(part, Call) and free_vectors(part):
            return Call(part.operator, tuple(map(flattened, part.operands)))
        if isinstance(part, Vector):
            return Column("")
        if not any(leaves_of(part)):
            return part
        per_row[name := str(len(per_row))] = plain_values(part, lookup)
        return Column(name)

    def at(values: Any, repeats: Any) -> Any:
        columns = {name: column.repeat(repeats) for name, column in per_row.items()} | {"": values}
        return plain_values(tree, lambda name: Measured(columns[name])).astype(np.float64)

    tree = flattened(node)
    if at(np.zeros(matrix.shape[1]), 1).any():
        return None
    stored = at(matrix.data, np.diff(matrix.indptr))
    if np.isnan(stored).any():
        return None
    return type(matrix)((stored, matrix.indices, matrix.indptr), matrix.shape)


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
        columns = (part.name for part in node.operands if isinstance(part, Column))
        examples = [cell for name in columns if (cell := lookup(DateExample(name)).values)]
        return _compare_dates(node, examples, *operands)
    if node.operator not in ("==", "!=") and any(map(dates.is_clock, node.operands)):
        # As text, 9:30 would come after 10:15, and -20:00 after -10:00.
        operands = [one._replace(values=dates.as_hours(one.values)) for one in operands]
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


def _compare_dates(node: Call, examples: list[str], left: Measured, right: Measured) -> Any:
    """Compare dates. Stop if reading the day or the month first gives different answers."""
    sign, sides = node.operator, [left.values, right.values]
    # A column of labels may hold dates among other things, which are simply not equal to them.
    are_labels = sign in ("==", "!=") and all(np.asarray(side).dtype.kind != "M" for side in sides)
    answers = []
    for a, b, *_ in dates.readings([*sides, *examples], strict=not are_labels):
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
