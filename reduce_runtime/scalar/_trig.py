"""The trigonometry that complex logsumexp needs, to an absolute error of a few u."""

from __future__ import annotations

import math

from reduce_runtime._ir import Type
from reduce_runtime.scalar._math import FORMATS, horner
from reduce_runtime.scalar._value import (
    Scalar,
    constant,
    convert,
    maximum,
    minimum,
    raw_bitcast,
    where,
)

#: 1 / (2 pi) in fixed point, with 18 words of 64 bits: enough for the largest float64.
_TURNS_PER_RADIAN = int(
    "28be60db9391054a7f09d5f47d4d377036d8a5664f10e4107f9458eaf7aef1586dc91b8e909374b801924bba82746487"
    "3f877ac72c4a69cfba208d7d4baed1213a671c09ad17df904e64758e60d4ce7d272117e2ef7e4a0ec7fe25fff7816603"
    "fbcbc462d6829b47db4d9fb3c9f2c26dd3d18fd9a797fa8b5d49eeb1faf97c5ecf41ce7de294a4ba9afed7ec47e35742",
    16,
)
_WORDS = 18

#: How many Taylor terms follow the leading one: of sin and cos up to pi/4, of atan up to tan(pi/8).
_TERMS = {Type.F32: (5, 8), Type.F64: (8, 19)}


def _high_bits(word: Scalar, count: int) -> Scalar:
    return (word >> (64 - count)) & (2**count - 1)


def _window(table: int, shift: Scalar, stages: int) -> list[Scalar]:
    """The first words of a table after a left shift, made of shifts by constants."""
    unsigned = [table >> 64 * at for at in reversed(range(_WORDS))]
    words = [constant((word + 2**63) % 2**64 - 2**63, Type.I64) for word in unsigned]
    for step in (2**stage for stage in reversed(range(stages))):
        words += [constant(0, Type.I64)] * (step // 64 + 1)
        if step >= 64:
            moved = words[step // 64 :]
        else:
            moved = [(words[at] << step) | _high_bits(words[at + 1], step) for at in range(3)]
        taken = (shift & step) != 0
        words = [where(taken, new, old) for new, old in zip(moved, words, strict=False)]
    return words


def _turns(size: Scalar) -> Scalar:
    """The fraction of size / (2 pi) in units of 2^-64, for any finite size from 1/2 up."""
    form = FORMATS[size.type]
    point = form.fraction_bits
    bits = convert(raw_bitcast(size), Type.I64)
    # size = digits * 2^(shift - point - 1), and whole turns wrap out of the integer product.
    digits, shift = (bits & (2**point - 1)) | 2**point, (bits >> point) - (form.bias - 1)
    high, low, *_ = _window(_TURNS_PER_RADIAN >> (point + 1), shift, form.bias.bit_length() + 1)
    if size.type is Type.F32:
        return digits * high
    carry = convert(digits, Type.F64) * convert(_high_bits(low, 53), Type.F64) * 2.0**-53
    return digits * high + convert(carry, Type.I64)


def cos_sin(x: Scalar) -> tuple[Scalar, Scalar]:
    """The cosine and sine of any x; NaN unless it is finite."""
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
