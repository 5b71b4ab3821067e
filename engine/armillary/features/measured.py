"""Values with their errors and limits, and the reductions of a vector of them along each row.

A column's values have the shape (row,) and a vector's (element, row), so that the two broadcast.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True, eq=False)
class Pooled:
    """The noise of a reduction, as the shift that the error of each of its columns causes."""

    names: tuple[str, ...]
    shifts: Any  # (name, row)

    def shifts_from(self, names: tuple[str, ...]) -> Any:
        if names == self.names:
            return self.shifts
        places = {name: place for place, name in enumerate(self.names)}
        found = np.array([places.get(name, -1) for name in names])
        return np.where(found[:, None] >= 0, self.shifts[found], 0)


# Where an error comes from: a column, each element of a vector, or a reduction.
Origin = str | tuple[str, ...] | Pooled


class Measured(NamedTuple):
    """The values of a column or an expression, with their errors and limits."""

    values: Any
    # The shift that each origin causes, kept apart so that `g - g` has no error.
    noise: Mapping[Origin, Any] = {}
    limits: Any = None  # as in a Block
    unknown: Any = None  # True where `values` means nothing

    @property
    def errors(self) -> Any:
        terms = self.noise.items()
        if all(isinstance(origin, str) for origin in self.noise):
            return np.sqrt(sum(np.square(shift, dtype=np.float64) for _, shift in terms))
        products = (
            _covariance(one, other) * np.multiply(shift, second, dtype=np.float64)
            for one, shift in terms
            for other, second in terms
        )
        return np.sqrt(np.maximum(sum(products), 0))


def _covariance(*origins: Origin) -> Any:
    """The covariance of two origins, which comes from the columns that they share."""
    one, other = (Pooled((o,), np.ones((1, 1))) if isinstance(o, str) else o for o in origins)
    if isinstance(one, Pooled):
        if isinstance(other, Pooled):
            return (one.shifts * other.shifts_from(one.names)).sum(axis=0)
        return one.shifts_from(other)
    if isinstance(other, Pooled):
        return other.shifts_from(one)
    return 1 if one == other else (np.array(one) == np.array(other))[:, None]


def either(*masks: Any) -> Any:
    """The union of some masks, in which None stands for a mask that is all false."""
    present = [mask for mask in masks if mask is not None]
    return reduce(np.logical_or, present) if present else None


def limits_through(
    function: Callable[..., Any], result: Any, operands: Sequence[Measured]
) -> tuple[Any, Any]:
    """The sides of the limits on the result of a function that never decreases, such as `max`.

    A limit counts only if moving it to infinity would change the result. Also returns where the
    result is limited on both sides.
    """

    def at_infinity(side: int) -> Any:
        return function(
            *(
                values
                if limits is None
                else np.where(limits == side, values + side * np.inf, values)
                for values, _, limits, _ in operands
            )
        )

    rises, falls = ~(at_infinity(1) <= result), ~(at_infinity(-1) >= result)
    return rises.astype(np.int8) - falls, rises & falls


def _count(values: Any) -> Any:
    return np.count_nonzero(values == values, axis=0)


def _mean(values: Any) -> Any:
    return np.nansum(values, axis=0) / _count(values)


def _median(values: Any) -> Any:
    from armillary.stats.quantiles import quantiles  # it loads numba, which `ingest` does not need

    return quantiles(values, 0.5)[0]


def _slopes_of_median(vector: Measured, median: Any) -> Any:
    """Each element's share of the median: its probability density there, given its error.

    The plain derivative would give the median of a flat spectrum the whole error of one pixel.
    """
    errors = np.maximum(vector.errors, 1e-100)
    energies = np.square((vector.values - median) / errors) / 2 + np.log(errors)
    return _shares(np.exp(np.fmin.reduce(energies) - energies))


def _slopes_of_std(vector: Measured, std: Any) -> Any:
    return np.nan_to_num((vector.values - _mean(vector.values)) / (_count(vector.values) * std))


def _slopes_of_extreme(vector: Measured, extreme: Any) -> Any:
    return _shares(vector.values == extreme)


def _shares(weights: Any) -> Any:
    return weights / np.nansum(weights, axis=0)


# Each function, which skips NaN, and its derivative in each element.
REDUCTIONS: dict[str, tuple[Callable[[Any], Any], Callable[[Measured, Any], Any]]] = {
    "sum": (lambda values: np.nansum(values, axis=0), lambda vector, _: 1),
    "mean": (_mean, lambda vector, _: 1 / _count(vector.values)),
    "median": (_median, _slopes_of_median),
    "std": (lambda values: np.sqrt(_mean(np.square(values - _mean(values)))), _slopes_of_std),
    "min": (np.fmin.reduce, _slopes_of_extreme),
    "max": (np.fmax.reduce, _slopes_of_extreme),
}


@np.errstate(all="ignore")
def reduced(operator: str, vector: Measured) -> Measured:
    """One value for each row of a vector. Elements that are missing or undefined are skipped."""
    function, slopes_at = REDUCTIONS[operator]
    values = vector.values.astype(np.float64, copy=False)
    skipped = either(~np.isfinite(values), vector.unknown)
    vector = vector._replace(values=np.where(skipped, np.nan, values) if skipped.any() else values)
    result, unknown = function(vector.values), skipped.all(axis=0)

    noise: dict[Origin, Any] = {}
    slopes = slopes_at(vector, result) if vector.noise else None
    for origin, shift in vector.noise.items():
        shifts = np.where(skipped, 0, slopes * shift)
        if isinstance(origin, tuple):
            noise[Pooled(origin, shifts)] = 1.0
        else:
            noise[origin] = shifts.sum(axis=0)

    if vector.limits is None:
        return Measured(result, noise, None, unknown)
    if operator == "std":  # which a limit may raise or lower
        return Measured(
            result, noise, None, unknown | ((vector.limits != 0) & ~skipped).any(axis=0)
        )
    limits, is_open = limits_through(function, result, [vector])
    return Measured(result, noise, limits, unknown | is_open)
