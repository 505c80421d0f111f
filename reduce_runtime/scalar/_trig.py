"""Trigonometry: `sin` and `cos`, and `cos_sin` and `angle`, which define complex logsumexp."""

from __future__ import annotations

import math
from typing import Any

from reduce_runtime.scalar import _coefficients as fits
from reduce_runtime.scalar._derivative import differentiable
from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._math import FORMATS, horner, with_sign_of
from reduce_runtime.scalar._value import (
    Scalar,
    convert,
    floating,
    maximum,
    minimum,
    raw_bitcast,
    where,
)

#: 1 / (2 pi) in fixed point, with 19 words of 64 bits: enough for the largest float64.
_TURNS_PER_RADIAN = int(
    "28be60db9391054a7f09d5f47d4d377036d8a5664f10e4107f9458eaf7aef1586dc91b8e909374b801924bba82746487"
    "3f877ac72c4a69cfba208d7d4baed1213a671c09ad17df904e64758e60d4ce7d272117e2ef7e4a0ec7fe25fff7816603"
    "fbcbc462d6829b47db4d9fb3c9f2c26dd3d18fd9a797fa8b5d49eeb1faf97c5ecf41ce7de294a4ba9afed7ec47e35742"
    "1580cc11bf1edaea",
    16,
)
_WORDS = 19

#: How many Taylor terms follow the leading one: of sin and cos up to pi/4, of atan up to tan(pi/8).
_TERMS = {Type.F32: (5, 8), Type.F64: (8, 19)}


def _high_bits(word: Scalar, count: int) -> Scalar:
    return (word >> (8 * word.dtype.itemsize - count)) & (2**count - 1)


def _window(table: int, shift: Scalar, stages: range, count: int) -> list[Scalar]:
    """The first words of a table, shifted left by the bits of `shift` that `stages` names."""
    width = 8 * shift.dtype.itemsize
    unsigned = [table >> width * at for at in reversed(range(_WORDS * 64 // width))]
    sign = 2 ** (width - 1)
    words = [shift.like((word + sign) % (2 * sign) - sign) for word in unsigned]
    for step in (2**stage for stage in reversed(stages)):
        words += [shift.like(0)] * (step // width + 1)
        if step >= width:
            moved = words[step // width :]
        else:
            moved = [
                (words[at] << step) | _high_bits(words[at + 1], step) for at in range(count + 1)
            ]
        taken = (shift & step) != 0
        words = [where(taken, new, old) for new, old in zip(moved, words, strict=False)]
    return words[:count]


def _turns(size: Scalar) -> Scalar:
    """The fraction of size / (2 pi) in units of 2^-64, for any finite size from 1/2 up."""
    fmt = FORMATS[size.type]
    point = fmt.fraction_bits
    bits = convert(raw_bitcast(size), Type.I64)
    # size = digits * 2^(shift - point - 1), and whole turns wrap out of the integer product.
    digits, shift = (bits & (2**point - 1)) | 2**point, (bits >> point) - (fmt.bias - 1)
    table = _TURNS_PER_RADIAN >> (point + 1) & -(2**64)  # no shift reaches the last word
    high, low = _window(table, shift, range(fmt.bias.bit_length() + 1), 2)
    if size.type is Type.F32:
        return digits * high
    carry = convert(digits, Type.F64) * convert(_high_bits(low, 53), Type.F64) * 2.0**-53
    return digits * high + convert(carry, Type.I64)


def cos_sin(x: Scalar) -> tuple[Scalar, Scalar]:
    """The cosine and sine of any x, to an absolute error of a few u; NaN unless it is finite.

    `cos` and `sin` round otherwise, so using them here would change the bits of complex logsumexp.
    """
    size = abs(x)
    turns = where(size < math.pi / 4, 0, _turns(size))
    quadrant = (turns + 2**61) >> 62
    rest = convert(turns - (quadrant << 62), x.type) * (math.tau * 2.0**-64)
    r = where(size < math.pi / 4, size, where(size < math.inf, rest, math.nan))

    def series(odd: int) -> Scalar:
        orders = range(_TERMS[x.type][0], 0, -1)
        return (r * r) * horner([(-1) ** n / math.factorial(2 * n + odd) for n in orders], r * r)

    cos, sin = 1 + series(0), r + r * series(1)
    swapped, opposite = (quadrant & 1) != 0, (quadrant & 2) != 0
    cos, sin = where(swapped, -sin, cos), where(swapped, cos, sin)
    return where(opposite, -cos, cos), where(opposite ^ (x < 0), -sin, sin)


def angle(x: Scalar, y: Scalar) -> Scalar:
    """The argument of a finite x + iy, in [-pi, pi]. Every zero counts as +0.0."""
    big = maximum(abs(x), abs(y))
    slope = where(big == 0, 0, minimum(abs(x), abs(y)) / big)
    steep = slope > math.sqrt(2) - 1
    t = where(steep, (slope - 1) / (slope + 1), slope)
    orders = range(_TERMS[x.type][1], 0, -1)
    result = t + t * ((t * t) * horner([(-1) ** n / (2 * n + 1) for n in orders], t * t))
    result = where(steep, result + math.pi / 4, result)
    result = where(abs(x) < abs(y), math.pi / 2 - result, result)
    result = where(x < 0, math.pi - result, result)
    return where(y < 0, -result, result)


def high_product(a: Scalar, b: Scalar) -> Scalar:
    """The upper word of the product of two unsigned words."""
    half = 4 * a.dtype.itemsize
    mask = 2**half - 1
    a_high, a_low, b_high, b_low = _high_bits(a, half), a & mask, _high_bits(b, half), b & mask
    one = a_low * b_high + _high_bits(a_low * b_low, half)
    other = a_high * b_low + (one & mask)
    return a_high * b_high + _high_bits(one, half) + _high_bits(other, half)


def _quarter_turns(size: Scalar) -> tuple[Scalar, Scalar]:
    """A finite size from 1/2 up as q pi/2 + r: the low two bits of q, and r to a relative 2 u.

    This is Payne and Hanek's reduction. It keeps two words of the fraction of size / (2 pi),
    because a float can lie so near a multiple of pi/2 that most of the first word cancels.
    """
    fmt, width = FORMATS[size.type], 8 * size.dtype.itemsize
    point, bits, sign = fmt.fraction_bits, raw_bitcast(size), -(2 ** (width - 1))
    digits, shift = (bits & (2**point - 1)) | 2**point, (bits >> point) - (fmt.bias - 1)
    for step in (1, 2, 4):  # the digits have room for these shifts, which cost more in the table
        digits = where((shift & step) != 0, digits << step, digits)
    stages = range(3, fmt.bias.bit_length() + 1)
    first, second, third = _window(_TURNS_PER_RADIAN >> (point + 1), shift, stages, 3)
    # The low word is held with a sign, so half its range is added before the carry is taken.
    inflow = high_product(digits, third) ^ sign
    low = digits * second + inflow
    carry = convert((low ^ sign) < (inflow ^ sign), low.type)
    high = digits * first + high_product(digits, second) + carry

    quadrant = (high + 2 ** (width - 3)) >> (width - 2)
    rest = high - (quadrant << (width - 2))
    spare = width - 3 - (point + 1)  # the bits of `rest` that a float has no room for
    last = (rest << (width - spare)) >> (width - spare)
    head = convert(rest - last, size.type)
    tail = convert(last, size.type) + convert(low ^ sign, size.type) * 2.0**-width
    total, unit = head + tail, 2.0**-width
    # 2 pi is taken as 8 - 1.71..., so that the larger product is exact.
    lesser = (tail - (total - head)) * (math.tau * unit) - total * (1.7168146928204135 * unit)
    return quadrant, total * (8 * unit) + lesser


def near_zero(r: Any, type: Type) -> tuple[Any, Any]:
    """The cosine and sine for abs(r) <= pi / 4, of a traced value or an array."""
    square = r * r
    cosine = 1 + square * horner(fits.COSINE[type], square)
    return cosine, r + r * (square * horner(fits.SINE[type], square))


def cos_sin_pi(t: Scalar) -> tuple[Scalar, Scalar]:
    """The cosine and sine of pi t, for 0 <= t <= 1/2."""
    steep = t > 0.25
    cosine, sine = near_zero(where(steep, 0.5 - t, t) * math.pi, t.type)
    return where(steep, sine, cosine), where(steep, cosine, sine)


def _sine(size: Scalar, quarter_turns: int) -> Scalar:
    """sin(size + quarter_turns * pi/2), for a size that is not negative."""
    quadrant, r = _quarter_turns(size)
    small = size < math.pi / 4
    quadrant = where(small, 0, quadrant) + quarter_turns
    r = where(small, size, where(size < math.inf, r, math.nan))
    value = where((quadrant & 1) != 0, *near_zero(r, r.type))
    return where((quadrant & 2) != 0, -value, value)


def _sine_rule(g: Scalar, y: Scalar, x: Scalar) -> Scalar:
    return g * cos(x)


@differentiable(_sine_rule)
def sin(x: Scalar) -> Scalar:
    """The sine, within 3 ulp for an argument of any size."""
    return with_sign_of(x, _sine(abs(floating("sin", x)), 0))


@differentiable(lambda g, y, x: g * -sin(x))
def cos(x: Scalar) -> Scalar:
    """The cosine, within 3 ulp for an argument of any size."""
    return _sine(abs(floating("cos", x)), 1)
