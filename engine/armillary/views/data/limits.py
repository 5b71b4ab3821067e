"""Evaluates a column or expression with its upper and lower limits, which most views leave out."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from armillary.features.algebra import Lookup, Measured, calculate, either
from armillary.features.expression import Node


def bounded_values(tree: Node, lookup: Lookup) -> NDArray[Any]:
    """The values, with each limit at its bound. Missing values are NaN."""
    found = calculate(tree, lookup)
    return np.where(_is_blank(found), np.nan, found.values)


def limit_sides(tree: Node, lookup: Lookup) -> NDArray[np.int8]:
    """For each row, 1 if the truth lies above its bound, −1 if below, and else 0."""
    found = calculate(tree, lookup)
    return np.where(_is_blank(found), 0, 0 if found.limits is None else found.limits).astype("i1")


def _is_blank(found: Measured) -> NDArray[np.bool_]:
    return either(found.unknown, ~np.isfinite(found.values))
