"""Powers of two. Multiplying by one changes no digit, and so keeps a computation in range."""

from __future__ import annotations

import math

from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._math import FORMATS
from reduce_runtime.scalar._value import Scalar, convert, maximum, minimum, raw_bitcast, where

_INTEGERS = {Type.F32: Type.I32, Type.F64: Type.I64}


def is_finite(x: Scalar) -> Scalar:
    return abs(x) < math.inf


def smallest_normal(x: Scalar) -> float:
    return 2.0 ** (1 - FORMATS[x.type].bias)


def power_of_two(exponent: Scalar, type: Type) -> Scalar:
    """2^exponent, or the nearest power of two that is a normal number and has a normal inverse."""
    fmt = FORMATS[type]
    clamped = convert(maximum(minimum(exponent, fmt.bias - 1), 1 - fmt.bias), _INTEGERS[type])
    return raw_bitcast((clamped + fmt.bias) << fmt.fraction_bits)


def split(x: Scalar) -> tuple[Scalar, Scalar]:
    """x as m * 2^e, with 1 <= abs(m) < 2. Zero, infinity and NaN are their own m, and e is 0."""
    fmt = FORMATS[x.type]
    point, subnormal = fmt.fraction_bits, abs(x) < smallest_normal(x)
    bits = raw_bitcast(x * where(subnormal, 2.0**point, x.like(1)))
    exponent = ((bits >> point) & (2 * fmt.bias + 1)) - fmt.bias
    ordinary = is_finite(x) & (x != 0)
    return (
        where(ordinary, raw_bitcast(bits - (exponent << point)), x),
        where(ordinary, where(subnormal, exponent - point, exponent), 0),
    )


def exponent_of(x: Scalar) -> Scalar:
    return split(x)[1]


def ldexp(x: Scalar, exponent: Scalar) -> Scalar:
    """x * 2^exponent, for any integer. If abs(x) is near 1, it is rounded at most once."""
    limit = 3 * FORMATS[x.type].bias
    rest = convert(maximum(minimum(exponent, limit), -limit), _INTEGERS[x.type])
    for k in range(4):  # four steps of one sign, which add up to it
        x = x * power_of_two((rest + k) >> 2, x.type)
    return x


def underflowing(x: Scalar, condition: Scalar) -> Scalar:
    """Zero, computed so that it sets the underflow flag where the condition holds and x > 0."""
    tiny = smallest_normal(x)
    chosen = where(condition, x, 0)
    return where(chosen < tiny, chosen, tiny) * tiny
