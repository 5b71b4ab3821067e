"""Arithmetic on measurements: errors follow the derivatives, and limits follow their sign."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from armillary.catalogue.features import dates
from armillary.catalogue.features.expression import Call, Column, Node


class Measured(NamedTuple):
    values: Any
    # The shift that each source's error causes. Kept apart, so that a source used twice is right.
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
    """The value of a tree, given each column by name. A lone column keeps its type."""
    if isinstance(node, Column):
        return lookup(node.name)
    if isinstance(node, Call) and node.operator in dates.ORDERS:
        text = calculate(node.operands[0], lookup)
        return text._replace(values=dates.readings([text.values], [node.operator])[0][0])
    if isinstance(node, Call):
        return operate(node.operator, *(calculate(part, lookup) for part in node.operands))
    return Measured(node)


def plain_values(node: Node, lookup: Lookup) -> Any:
    """The value of a tree, with NaN for whatever is not a finite measurement."""
    values, _, limits, unknown = calculate(node, lookup)
    if values.dtype.kind not in "fiub":
        return values
    infinite = np.isinf(values) if values.dtype.kind == "f" else None
    blank = either(unknown, infinite, None if limits is None else limits != 0)
    return values if blank is None else np.where(blank, np.nan, values)


@np.errstate(all="ignore")
def operate(operator: str, *operands: Measured) -> Measured:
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
    if operator == "bitand":  # whole numbers have no NaN to carry a gap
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
    """Where any mask is true. None stands for a mask that never is."""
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
