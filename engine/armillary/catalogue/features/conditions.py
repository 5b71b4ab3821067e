"""Which rows a condition selects. As in SQL, a test of an unknown value selects nothing."""

import operator
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armillary.catalogue.features import dates
from armillary.catalogue.features.algebra import Lookup, Measured, calculate, either, operate
from armillary.catalogue.features.expression import Call, Node, is_condition, names_of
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
    if _are_dates(node.operator, *(operand.values for operand in operands)):
        return _compare_dates(node, *operands)
    return _compare(node.operator, *operands)


def _compare(sign: str, left: Measured, right: Measured) -> Any:
    a, b = left.values, right.values
    unknown = either(_unknown(left), _unknown(right))
    if left.limits is not None or right.limits is not None:
        # A limit settles a comparison only if the truth lies further out on the same side.
        gap = operate("-", left, right)
        unknown = either(unknown, gap.unknown, gap.limits * gap.values < 0)
        a, b = np.where(gap.limits == 0, np.greater(a, b) * 1 - np.less(a, b), gap.limits), 0
    return np.where(unknown, UNKNOWN, np.where(COMPARE[sign](a, b), TRUE, FALSE))


def _are_dates(sign: str, *operands: Any) -> bool:
    """Whether text in a comparison stands for dates, and so must not be put in letter order."""
    kinds = {np.asarray(operand).dtype.kind for operand in operands}
    if kinds.isdisjoint("OUT") or "M" in kinds:
        return not kinds.isdisjoint("OUT")
    quoted = [operand for operand in operands if isinstance(operand, str)]
    cells = (cell for operand in operands for cell in np.ravel(operand).tolist())
    if sign in ("==", "!="):
        return any(map(dates.is_valid, quoted or cells))
    return all(map(dates.has_digit, quoted)) and any(map(dates.is_date, chain(quoted, cells)))


def _compare_dates(node: Call, left: Measured, right: Measured) -> Any:
    """The answer under each order of day and month that fits the cells, if it is the same."""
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
