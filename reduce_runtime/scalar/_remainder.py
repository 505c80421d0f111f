"""The exact remainder of two floats, by long division of their digits as integers."""

from __future__ import annotations

import math

from reduce_runtime.scalar._math import FORMATS, nearest, with_sign_of
from reduce_runtime.scalar._rounding import floor
from reduce_runtime.scalar._scaling import is_finite, ldexp, split
from reduce_runtime.scalar._value import Scalar, constant, convert, raw_bitcast, where


def fmod(x: Scalar, y: Scalar, brief: bool = False) -> Scalar:
    """C's, which has the sign of x. If `brief`, it is right only while it could show beside x."""
    fmt = FORMATS[x.type]
    point, most = fmt.fraction_bits, fmt.fraction_bits - 3
    (top, high), (bottom, low) = split(abs(x)), split(abs(y))
    rest, divisor = ((raw_bitcast(m) & (2**point - 1)) + 2**point for m in (top, bottom))
    inverse, zero = 2.0**-point / bottom, constant(1.5 * 2.0**point, x.type).value

    def shifted(rest: Scalar, bits: int) -> Scalar:
        """The quotient is off by less than 1, so products that wrap give a true remainder."""
        quotient = nearest(convert(rest, x.type) * (inverse * 2.0**bits))[1] - zero
        return (rest << bits if bits else rest) - quotient * divisor

    rest, left = shifted(rest, 0), high - low
    halves = [1 << k for k in reversed(range(most.bit_length()))]
    for bits in [most] * (0 if brief else (2 * fmt.bias + point) // most) + halves:
        due = left >= bits
        rest, left = where(due, shifted(rest, bits), rest), where(due, left - bits, left)
    size = ldexp(convert(where(rest < 0, rest + divisor, rest), x.type), low - point)
    defined = is_finite(x) & (abs(y) > 0)
    return where(defined, where(abs(x) < abs(y), x, with_sign_of(x, size)), math.nan)


def remainder(x: Scalar, y: Scalar) -> Scalar:
    """torch's, which has the sign of y unless it is 0."""
    rest = fmod(x, y)
    return where((rest != 0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


def floor_divide(x: Scalar, y: Scalar) -> Scalar:
    """Python's, which goes with `remainder`: 1 // 0.1 is 9, though the quotient rounds to 10."""
    rest = fmod(x, y, brief=True)
    near = (x - rest) / y
    near = where((rest != 0) & ((rest < 0) ^ (y < 0)), near - 1, near)
    whole = where(near - floor(near) > 0.5, floor(near) + 1, floor(near))
    return where(y == 0, x / y, where(near == 0, with_sign_of(x / y, x.like(0)), whole))
