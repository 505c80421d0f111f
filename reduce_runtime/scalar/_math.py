"""Elementary functions built from single IEEE operations, so every device rounds them alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from reduce_runtime.scalar import _coefficients as fits
from reduce_runtime.scalar._derivative import differentiable
from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._value import (
    Operand,
    Scalar,
    constant,
    convert,
    floating,
    maximum,
    minimum,
    raw_bitcast,
    sqrt,
    where,
)

# Written out, since the last bit of a C library's logarithm is its own choice.
LN_2, LOG2_E = 0.6931471805599453, 1.4426950408889634


@dataclass(frozen=True)
class _Format:
    fraction_bits: int
    bias: int
    # The high part of ln 2 is short enough that its product with any exponent is exact.
    ln2: tuple[float, float]
    # Beyond these exp is 0 or inf.
    exp_range: tuple[float, float]
    # Above this exp is a normal number.
    exp_normal: float


FORMATS = {
    Type.F32: _Format(
        fraction_bits=23,
        bias=127,
        ln2=(0.693115234375, 3.1946184945309415e-05),
        exp_range=(-105.0, 89.0),
        exp_normal=-80.0,
    ),
    Type.F64: _Format(
        fraction_bits=52,
        bias=1023,
        ln2=(0.6931471803691238, 1.9082149292705877e-10),
        exp_range=(-746.0, 710.0),
        exp_normal=-700.0,
    ),
}


def horner(terms: Sequence[float], x: Scalar) -> Scalar:
    total = terms[0] * x + terms[1]
    for term in terms[2:]:
        total = total * x + term
    return total


def at_most(x: Scalar, limit: float) -> Scalar:
    """The lesser of the two, or NaN. It is one instruction where `minimum` is three."""
    return where(x > limit, limit, x)


def with_sign_of(x: Scalar, size: Scalar) -> Scalar:
    """`size`, negated if the sign bit of x is set."""
    return raw_bitcast(raw_bitcast(size) ^ (raw_bitcast(x) & -(1 << 8 * x.dtype.itemsize - 1)))


def nearest(x: Scalar, offset: int = 0) -> tuple[Scalar, Scalar]:
    """The integer k nearest to a small x, and an integer whose low bits are k + offset."""
    shifter = 1.5 * 2.0 ** FORMATS[x.type].fraction_bits + offset
    shifted = x + shifter
    return shifted - shifter, raw_bitcast(shifted)


def nearest_power(x: Scalar, offset: int = 0) -> tuple[Scalar, Scalar]:
    """The integer k nearest to x, and 2^(k + offset), which must be a normal number."""
    fmt = FORMATS[x.type]
    k, bits = nearest(x, fmt.bias + offset)
    return k, raw_bitcast(bits << fmt.fraction_bits)


def _exp_near_zero(r: Scalar) -> Scalar:
    return 1 + (r + (r * r) * horner(fits.EXP[r.type], r))


def exp_parts(x: Scalar, offset: int = 0) -> tuple[Scalar, Scalar]:
    """e^x as m * 2^k, for a finite x: m, and an integer whose low bits are k + offset."""
    high, low = FORMATS[x.type].ln2
    k, bits = nearest(x * LOG2_E, offset)
    return _exp_near_zero((x - k * high) - k * low), bits


def times_power_of_two(m: Scalar, bits: Scalar) -> Scalar:
    """m * 2^k, for the k in the low 16 bits."""
    fmt = FORMATS[m.type]
    spare = 8 * m.dtype.itemsize - 16
    k = (bits << spare) >> spare
    # 2^k itself may be out of range; its two halves never are.
    for half in (k >> 1, k - (k >> 1)):
        m = m * raw_bitcast((half + fmt.bias) << fmt.fraction_bits)
    return m


def exponential(
    x: Scalar, low: float, high: float, parts: Callable[[Scalar, int], tuple[Scalar, Scalar]]
) -> Scalar:
    """m * 2^k from `parts`, as in `exp_parts`. It is 0 below `low` and inf from `high` on."""
    fmt = FORMATS[x.type]
    # Reaching 0 by underflow would be slow on many processors, and masked rows are full of -inf.
    vanishes = x < low
    m, bits = parts(where(vanishes, 0, at_most(x, high)), 2 * fmt.bias)
    half = (bits >> 1) << fmt.fraction_bits
    other_half = (bits << fmt.fraction_bits) - half
    return where(vanishes, 0, m * raw_bitcast(half) * raw_bitcast(other_half))


@differentiable(lambda g, y, x: g * y)
def exp(x: Scalar) -> Scalar:
    """e^x, within 2 ulp."""
    low, high = FORMATS[floating("exp", x).type].exp_range
    return exponential(x, low, high, exp_parts)


def exp_of_gap(x: Scalar) -> Scalar:
    """e^x for x <= 0, to be added to 1 or more: what would vanish there, and NaN, is just tiny."""
    fmt = FORMATS[x.type]
    m, bits = exp_parts(where(x > fmt.exp_normal, x, fmt.exp_normal))
    return raw_bitcast(raw_bitcast(m) + (bits << fmt.fraction_bits))


def _log_parts(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """log x as k ln 2 + (f - tail), for a positive finite x. k and f are exact."""
    fmt = FORMATS[x.type]
    point = fmt.fraction_bits
    subnormal = x < 2.0 ** (1 - fmt.bias)
    bits = raw_bitcast(where(subnormal, x * 2.0**point, x))
    # x = (1 + f) * 2^k, with 1 + f between sqrt(1/2) and sqrt(2).
    exponent = (bits - constant(math.sqrt(0.5), x.type).value) >> point
    f = raw_bitcast(bits - (exponent << point)) - 1
    k = convert(where(subnormal, exponent - point, exponent), x.type)
    s = f / (2 + f)
    # log(1 + f) = 2 atanh(s), and 2s = f - sf leaves the exact f as the leading term.
    return k, f, s * (f - (s * s) * horner(fits.LOG[x.type], s * s))


def _with_log_limits(x: Scalar, logarithm: Scalar) -> Scalar:
    special = where(x == 0, -math.inf, where(x > 0, x, math.nan))
    return where((x > 0) & (x < math.inf), logarithm, special)


@differentiable(lambda g, y, x: g / x)
def log(x: Scalar) -> Scalar:
    """The natural logarithm, within 2 ulp."""
    high, low = FORMATS[floating("log", x).type].ln2
    k, f, tail = _log_parts(x)
    return _with_log_limits(x, k * high + (f - (tail - k * low)))


@differentiable(lambda g, y, x: g / (1 + x))
def log1p(x: Scalar) -> Scalar:
    """log(1 + x), within 3 ulp."""
    high, low = FORMATS[floating("log1p", x).type].ln2
    rounded = 1 + x
    k, f, tail = _log_parts(rounded)
    lost = (x - (rounded - 1)) / rounded
    return where(x == 0, x, _with_log_limits(rounded, k * high + (f - (tail - (k * low + lost)))))


@differentiable(lambda g, y, x: g / (x * LN_2))
def log2(x: Scalar) -> Scalar:
    """The logarithm to base 2, within 3 ulp, and exact for a power of two."""
    k, f, tail = _log_parts(floating("log2", x))
    return _with_log_limits(x, k + (f + (f * 0.4426950408889634 - tail * LOG2_E)))


@differentiable(lambda g, y, x: (-0.5 * g) * (y * y * y))
def rsqrt(x: Scalar) -> Scalar:
    """1 / sqrt(x), within 2 ulp."""
    return 1 / sqrt(floating("rsqrt", x))


def _power_rules(power: Callable[[Scalar, Scalar], Scalar]) -> list[Callable[..., Scalar]]:
    return [
        lambda g, z, x, y: where(y == 0, 0, g * (y * power(x, y - 1))),
        lambda g, z, x, y: g * where((x == 0) & (y >= 0), 0, z * log(x)),
    ]


def pow(x: Scalar, y: Operand) -> Scalar:
    """x^y for x >= 0, within 2 + abs(y) ulp."""
    return _pow(x, convert(y, floating("pow", x).type))


def signed_pow(x: Scalar, y: Operand) -> Scalar:
    """x^y as in C, where a negative x may have a whole exponent."""
    return _signed_pow(x, convert(y, floating("pow", x).type))


@differentiable(*_power_rules(signed_pow))
def _signed_pow(x: Scalar, y: Scalar) -> Scalar:
    # From `edge` on all floats are whole, and from twice that on they are even.
    size, edge = abs(y), 2.0 ** FORMATS[x.type].fraction_bits
    shifted = where(size < edge, size + edge, size)
    whole = (size >= edge) | (shifted - edge == size)
    odd = whole & (size < 2 * edge) & ((raw_bitcast(shifted) & 1) != 0)
    power = where((x < 0) & (x > -math.inf) & ~whole, math.nan, _pow(abs(x), y))
    return where(odd, with_sign_of(x, power), power)


@differentiable(*_power_rules(pow))
def _pow(x: Scalar, y: Scalar) -> Scalar:
    k, f, tail = _log_parts(x)
    power_of_two = y * _with_log_limits(x, k + (f - tail) * LOG2_E)
    n, bits = nearest(power_of_two)
    # Without its last 12 bits, y times any exponent is exact: so the error does not grow with k.
    short = raw_bitcast(raw_bitcast(y) & -(1 << 12))
    r = ((short * k - n) + (y - short) * k) * LN_2 + y * (f - tail)
    in_range = abs(power_of_two) < 1.5 * FORMATS[x.type].bias
    beyond = where(power_of_two < 0, 0, power_of_two * math.inf)
    power = where(in_range, times_power_of_two(_exp_near_zero(r), bits), beyond)
    return where((x == 1) | (y == 0), 1, power)


def _hypot_rule(g: Scalar, length: Scalar, side: Scalar) -> Scalar:
    return convert(where(length == 0, 0, g * (side / length)), side.type)


@differentiable(lambda g, z, x, y: _hypot_rule(g, z, x), lambda g, z, x, y: _hypot_rule(g, z, y))
def hypot(x: Scalar, y: Scalar) -> Scalar:
    """sqrt(x^2 + y^2) within 2 ulp, without overflow or underflow on the way. inf beats NaN."""
    x, y = abs(floating("hypot", x)), abs(floating("hypot", y))
    big, small = maximum(x, y), minimum(x, y)
    # Scaling by a power of two is exact.
    edge = 2.0 ** (FORMATS[big.type].bias // 3)
    far, one = edge * edge, constant(1, big.type)
    scale = where(big > edge, 1 / far, where(big < 1 / edge, far, one))
    back = where(big > edge, far, where(big < 1 / edge, 1 / far, one))
    big, small = big * scale, small * scale
    length = sqrt(big * big + small * small) * back
    return where((x == math.inf) | (y == math.inf), math.inf, length)
