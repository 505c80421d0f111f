"""Correctly rounded float32 divide and square root, from the chip's approximate ones.

Both take the chip's result on integer significands as an estimate, and correct it by its exact
remainder. The remainder is small, so 32-bit products that wrap still give it exactly, for any
estimate within 16 ulp.
"""

from __future__ import annotations

import math

from reduce_kernels.ascendc.machine import (
    SIGN,
    Mask,
    Word,
    compare,
    floats,
    greatest,
    least,
    select,
    to_float,
    to_integer,
    word,
)


def _unpack(x: Word) -> tuple[Word, Word, Word]:
    """x with a subnormal scaled up; and m and e, with |x| = m * 2^(e - 23) and m of 24 bits."""
    tiny = compare("LT", floats("Abs", x), 2.0**-126)
    scaled = select(tiny, floats("Mul", x, 2.0**24), x)
    exponent = (scaled << 1).unsigned_shift(24) + select(tiny, -127 - 24, -127)
    return scaled, scaled & 0x7FFFFF | 0x800000, exponent


def _ordinary(x: Word) -> Mask:
    return compare("LT", 0.0, x) & compare("LT", x, math.inf)


def _power_of_two(exponent: Word) -> Word:
    return (exponent + 127) << 23


def _nearest_quotient(a: Word, b: Word) -> Word:
    return to_integer(floats("Div", a, b), "RINT")


def divide(a: Word, b: Word) -> Word:
    (scaled_a, top, top_exponent), (scaled_b, bottom, bottom_exponent) = _unpack(a), _unpack(b)
    below = (top - bottom) >> 31
    top, exponent = top + (top & below), top_exponent - bottom_exponent + below

    # The floor of top * 2^24 / bottom: 24 bits and a guard bit.
    divisor = to_float(bottom)
    quotient = _nearest_quotient(floats("Mul", to_float(top), 2.0**24), divisor)
    remainder = (top << 24) - quotient * bottom
    error = _nearest_quotient(to_float(remainder), divisor)
    remainder = remainder - error * bottom
    digits = (quotient + error + (remainder >> 31)) << 1 | least(remainder & ~word(SIGN), 1)

    # Round at the last place of the result, which is higher for a subnormal one.
    dropped = least(greatest(-exponent - 126, 0), 25) + 2
    place = to_integer(_power_of_two(dropped), "RINT")
    rounded = (digits + (place >> 1) - 1 + least(digits & place, 1)) & -place
    # Scaling is now exact or overflows. The factor may be out of range; its halves are not.
    scale = least(greatest(exponent - 25, -252), 254)
    size = to_float(rounded)
    for half in (scale >> 1, scale - (scale >> 1)):
        size = floats("Mul", size, _power_of_two(half))

    ordinary = _ordinary(floats("Abs", a)) & _ordinary(floats("Abs", b))
    return select(ordinary, size | (a ^ b) & SIGN, floats("Div", scaled_a, scaled_b))


def square_root(x: Word) -> Word:
    scaled, significand, exponent = _unpack(x)
    # The root of square * 2^23 has 24 bits, and what is left of the exponent is even.
    square = significand + (significand & (exponent << 31) >> 31)
    estimate = floats("Sqrt", floats("Mul", to_float(square), 2.0**23))
    root = to_integer(estimate, "RINT")
    slope = floats("Add", estimate, estimate)
    root = root + _nearest_quotient(to_float((square << 23) - root * root), slope)
    # Now it is off by at most one, and nearest exactly if -root < remainder <= root.
    remainder = (square << 23) - root * root
    root = root - ((root - remainder) >> 31) + ((root + remainder - 1) >> 31)
    return select(_ordinary(x), (((exponent >> 1) + 126) << 23) + root, floats("Sqrt", scaled))
