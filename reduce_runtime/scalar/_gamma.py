"""The gamma function's logarithm and its derivatives, by recurrences and asymptotic series."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from reduce_runtime.scalar import _coefficients as fits
from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._math import horner, log, log1p, pow, with_sign_of
from reduce_runtime.scalar._rounding import rint
from reduce_runtime.scalar._trig import cos_sin_pi
from reduce_runtime.scalar._value import Operand, Scalar, where

#: log x - digamma(x) in falling powers of 1 / x, and from where on that is exact enough.
_SERIES = (
    1 / 12,
    0,
    -691 / 32760,
    0,
    1 / 132,
    0,
    -1 / 240,
    0,
    1 / 252,
    0,
    -1 / 120,
    0,
    1 / 12,
    0.5,
)
_SHIFT = {Type.F32: 4, Type.F64: 12}
#: Bernoulli's numbers B(2), B(4) and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)
#: How many of those a series takes, and how many steps of a recurrence come before it.
_TERMS = {Type.F32: 5, Type.F64: 9}
LOG_PI, _LOG_ROOT_TAU_OVER_E = 1.1447298858494002, 0.4189385332046728


def digamma_gap(x: Scalar, step: Operand) -> Scalar:
    """log x - digamma(x) for x > 0, less the same at x + step, which is 0 for an infinite step.

    Each term is such a difference already, so a small step loses no digits.
    """

    def fall(k: int) -> Scalar:  # 1 / (x + k) - 1 / (x + k + step)
        return 1 / ((x + k) * (1 + (x + k) / step))

    shift = _SHIFT[x.type]
    near, far = 1 / (x + shift), 1 / (x + shift + step)
    value = slope = x.like(0)
    for term in _SERIES:  # Horner's rule for a divided difference
        value = value * far + term
        slope = slope * near + value
    gap = sum(map(fall, range(shift)), slope * fall(shift))
    return gap - log1p(fall(shift) * (x + shift) * shift / x)


def lgamma(x: Scalar) -> Scalar:
    """log abs(gamma(x)). Small arguments step to 2 + t, and negative ones are reflected."""
    reflected, count = x < -0.5, _TERMS[x.type]
    z = where(reflected, -x, x)
    whole = where(abs(z - 1.5) < 0.25, 2, rint(z))  # from 1, the step would cancel there
    t, is_far = z - whole, z > count - 0.5
    steps = where(whole == 0, abs(z + z * z), where(whole == 1, z, 1))
    for k in range(2, count - 1):
        steps = steps * where(whole > k, t + k, 1)
    logarithm = log(where(is_far, z, steps))
    near = (t * (1 + t)) * horner(fits.LGAMMA[x.type], t) + where(whole < 2, -logarithm, logarithm)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI[:count], 1)]
    inverse = 1 / z
    series = inverse * horner(terms[::-1], inverse * inverse)
    y = where(is_far, (z - 0.5) * (logarithm - 1) + (_LOG_ROOT_TAU_OVER_E + series), near)
    mirrored = -log(z * cos_sin_pi(abs(z - rint(z)))[1] * (1 / math.pi)) - y
    return where(reflected, where(abs(t) > 0, mirrored, math.inf), y)


def digamma(x: Scalar) -> Scalar:
    """It is NaN at the negative poles, as torch's is."""
    z, t, shift = where(x < 0, 1 - x, x), x - rint(x), _SHIFT[x.type]
    inverse = 1 / (z + shift)
    steps = sum((1 / (z + k) for k in range(shift - 1, 0, -1)), inverse * horner(_SERIES, inverse))
    cos, sin = cos_sin_pi(abs(t))
    mirror = where(t == 0, math.nan, with_sign_of(t, math.pi * cos / sin))
    return (log(z + shift) - steps) - 1 / z - where(x < 0, mirror, 0)


def _sum_of_powers(s: Any, x: Scalar, sign: Operand, power: Callable[[Scalar], Scalar]) -> Scalar:
    """The sum of (x + k)^-s over k >= 0, given `power(q)` = q^(1 - s), and `sign` = (-1)^s."""
    count = _TERMS[x.type]

    def above(q: Scalar) -> Scalar:  # Euler and Maclaurin's formula, for q > 0
        inverse, series = 1 / (q + count + 1), x.like(0)
        for k in range(count, 0, -1):
            rise = (s + (2 * k - 1)) * inverse * ((s + 2 * k) * inverse)
            series = series * rise + _BERNOULLI[k - 1] / math.factorial(2 * k)
        last = power(q + count + 1)
        tail = last / (s - 1) + last * inverse * (0.5 + s * inverse * series)
        terms = [power(q + k) / (q + k) for k in range(count, -1, -1)]
        return sum(terms, where(last == 0, 0, tail))

    t, beyond = x - rint(x), above(where(x > 0, x, 1 - x))
    near, far = above(abs(t)), above(1 - abs(t))
    both_ways = where(t < 0, far + sign * near, near + sign * far)
    return where(x > 0, beyond, where(x == rint(x), math.inf, both_ways - sign * beyond))


def polygamma(n: int, x: Scalar) -> Scalar:
    """The nth derivative of `digamma`."""
    if n == 0:
        return digamma(x)
    # Most of n! goes into the powers, which would leave the range without it.
    shift, sign = (math.factorial(n).bit_length() + n // 2) // n, (-1) ** (n + 1)

    def power(q: Scalar) -> Scalar:
        base = product = q * 2.0**-shift
        for bit in f"{n:b}"[1:]:
            product = product * product * base if bit == "1" else product * product
        return math.factorial(n) / 2 ** (shift * n) / product

    y = sign * _sum_of_powers(n + 1, x, sign, power)
    return where(x == (-math.inf if n == 1 else math.inf), math.nan, y)  # as in torch


def zeta(s: Scalar, x: Scalar) -> Scalar:
    """Hurwitz's, for s > 1. A negative x needs a whole s."""
    sign = where(s * 0.5 == rint(s * 0.5), s.like(1), where(s == rint(s), -1, s.like(math.nan)))
    y = _sum_of_powers(s, x, sign, lambda q: pow(q, 1 - s))
    return where(s == 1, math.inf, where((s < 1) | (x == math.inf) | (s == math.inf), math.nan, y))
