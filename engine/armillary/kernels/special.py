"""An exponential, a logarithm and a normal tail for SIMD vectors, as float32 polynomials."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx

from armillary.kernels.compiler import inline
from armillary.kernels.simd import (
    Lanes,
    absolute,
    maximum,
    nearest_exponent,
    power_of_two,
    rint,
    where,
)


def _fit(function: Callable[[Any], Any], degree: int, domain: list[float]) -> tuple[Any, ...]:
    """Coefficients of a near-minimax polynomial, highest power first."""
    series = Chebyshev.interpolate(function, degree, domain).convert(kind=Polynomial)
    return tuple(series.coef[::-1].astype(np.float32))


LOWEST_EXPONENT = -50.0  # products of such numbers with data stay clear of slow subnormals
_TAIL_STRETCH = 0.3

_EXP2 = _fit(np.exp2, 5, [-0.5, 0.5])
_ATANH = _fit(lambda square: 2 * np.arctanh(square**0.5) / square**0.5, 3, [0, 0.03])
# Φ(−a) exp(a²/2) falls like 1/a, so it is smooth when divided by t = 1/(1 + stretch·a).
_TAIL = _fit(lambda t: erfcx((1 / t - 1) / _TAIL_STRETCH / math.sqrt(2)) / (2 * t), 9, [0, 1])


@inline
def _polynomial(coefficients: tuple[Any, ...], x: Lanes) -> Lanes:
    value = coefficients[0] * x + coefficients[1]
    for index in range(2, len(coefficients)):
        value = value * x + coefficients[index]
    return value


@inline
def exp(x: Lanes) -> Lanes:
    """eˣ for x up to 88, never below the value at `LOWEST_EXPONENT`."""
    power = maximum(x, LOWEST_EXPONENT) * math.log2(math.e)
    whole = rint(power)
    return _polynomial(_EXP2, power - whole) * power_of_two(whole)


@inline
def log(x: Lanes) -> Lanes:
    exponent = nearest_exponent(x)
    mantissa = x * power_of_two(0 - exponent)
    ratio = (mantissa - 1) / (mantissa + 1)
    return exponent * math.log(2) + ratio * _polynomial(_ATANH, ratio * ratio)


@inline
def normal_cdf(z: Lanes) -> tuple[Lanes, Lanes]:
    """Φ(z) and Φ'(z), both divided by exp(−z²/2) below zero, so that they cannot underflow."""
    t = 1 / (1 + _TAIL_STRETCH * absolute(z))
    tail = t * _polynomial(_TAIL, t)
    below = z <= 0
    bell = where(below, 1, exp(-0.5 * z * z))
    mass = where(below, tail, 1 - bell * tail)
    return mass, bell * (1 / math.sqrt(2 * math.pi))
