"""Which rows a condition selects. As in SQL, a test of an unknown value selects nothing."""

import operator
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armillary.catalogue.features.algebra import Lookup, Measured, calculate, either, operate
from armillary.catalogue.features.expression import Call, Node, is_condition
from armillary.errors import ArmillaryError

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
    return _compare(node.operator, *operands)


def _compare(sign: str, left: Measured, right: Measured) -> Any:
    a, b = _comparable(left.values, right.values), _comparable(right.values, left.values)
    unknown = either(_unknown(left), _unknown(right))
    if left.limits is not None or right.limits is not None:
        # A limit settles a comparison only if the truth lies further out on the same side.
        gap = operate("-", left, right)
        unknown = either(unknown, gap.unknown, gap.limits * gap.values < 0)
        a, b = np.where(gap.limits == 0, np.greater(a, b) * 1 - np.less(a, b), gap.limits), 0
    return np.where(unknown, UNKNOWN, np.where(COMPARE[sign](a, b), TRUE, FALSE))


def _comparable(values: Any, other: Any) -> Any:
    if not (isinstance(values, str) and np.asarray(other).dtype.kind == "M"):
        return values
    try:
        return np.datetime64(values)
    except ValueError:
        raise ArmillaryError(f"{values!r} is no date. Write it as '2024-01-31T12:00'.") from None


def _unknown(measured: Measured) -> Any:
    return either(measured.unknown, measured.values != measured.values)
