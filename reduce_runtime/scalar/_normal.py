"""The tails of the normal distribution, far beyond where its density underflows."""

from __future__ import annotations

import math

from reduce_runtime.scalar import _coefficients as fits
from reduce_runtime.scalar._exponentials import erf, expm1_near_zero
from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._math import FORMATS, at_most, exp, horner, log, log1p
from reduce_runtime.scalar._value import Scalar, raw_bitcast, sqrt, where

_ROOT_HALF = math.sqrt(0.5)


def _exp_of_square(size: Scalar, scale: float) -> Scalar:
    """e^(scale size^2), for a scale of 1 or -1/2. With half the digits, the square is exact."""
    size = at_most(size, 40)
    short = raw_bitcast(raw_bitcast(size) & -(2 << FORMATS[size.type].fraction_bits // 2))
    rest = expm1_near_zero((size - short) * (size + short) * scale)
    return (1 + rest) * exp(short * short * scale)


def _scaled_tail(size: Scalar) -> Scalar:
    """`erfcx` from 0 up: the fit that `erfc` uses, and then the asymptotic series."""
    end, count = 8, 7 if size.type is Type.F32 else 18
    above, below = (horner(terms, at_most(size, end)) for terms in fits.ERFC[size.type])
    terms = [math.prod(range(1, 2 * k, 2)) / (-2) ** k / math.sqrt(math.pi) for k in range(count)]
    far = horner(terms[::-1], 1 / (size * size))
    return where(size < end, above, far) / where(size < end, below, size)


def erfcx(x: Scalar) -> Scalar:
    """erfc(x) e^(x^2)."""
    tail = _scaled_tail(abs(x))
    return where(x < 0, 2 * _exp_of_square(where(x < 0, -x, 0), 1) - tail, tail)


def log_ndtr(x: Scalar) -> Scalar:
    """The logarithm of the mass below x."""
    tail = _scaled_tail(abs(x) * _ROOT_HALF) * 0.5
    return where(x < 0, log(tail) - x * 0.5 * x, log1p(-tail * _exp_of_square(abs(x), -0.5)))


def _upper_quantile(mass: Scalar) -> Scalar:
    """The point that has a mass of at most 1/4 above it, by Halley's iteration on the logarithm."""
    wanted = log(mass)
    z = sqrt(-2 * wanted - log(wanted * (-2 * math.tau) - 7))
    for _ in range(2):
        tail = _scaled_tail(z * _ROOT_HALF)
        slope = math.sqrt(2 / math.pi) / tail
        step = ((log(tail * 0.5) - wanted) - z * 0.5 * z) / slope
        z = z + step / (1 + step * 0.5 * (slope - z))
    return where(mass == 0, math.inf, z)


def ndtri(p: Scalar) -> Scalar:
    """The point that has a mass of p below it. In the middle, Halley's iteration inverts erf."""
    y = at_most(abs(2 * p - 1), 0.5)
    x = y * (math.sqrt(math.pi) / 2) * (1 + y * y * (math.pi / 12))
    for _ in range(2):
        excess = erf(x) - y
        x = x - excess / (2 / math.sqrt(math.pi) * exp(-(x * x)) + x * excess)
    mass = where(p < 0.5, p, 1 - p)
    size = where(mass < 0.25, _upper_quantile(mass), x * math.sqrt(2))
    return where(p < 0.5, -size, size)
