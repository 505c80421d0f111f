"""Elementary functions built from single IEEE operations, so every device rounds them alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from reduce_runtime._ir import Type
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
_LN_2, _LOG2_E = 0.6931471805599453, 1.4426950408889634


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
    # Chebyshev fits, highest power first: (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2, and
    # (2 atanh(s) / s - 2) / s^2 in powers of s^2 for |s| <= 3 - 2 sqrt(2).
    exp_terms: tuple[float, ...]
    log_terms: tuple[float, ...]


FORMATS = {
    Type.F32: _Format(
        fraction_bits=23,
        bias=127,
        ln2=(0.693115234375, 3.1946184945309415e-05),
        exp_range=(-105.0, 89.0),
        exp_normal=-80.0,
        exp_terms=(0.0013926184, 0.008363179, 0.041666556, 0.16666576, 0.5),
        log_terms=(0.29580054, 0.39988777, 0.66666687),
    ),
    Type.F64: _Format(
        fraction_bits=52,
        bias=1023,
        ln2=(0.6931471803691238, 1.9082149292705877e-10),
        exp_range=(-746.0, 710.0),
        exp_normal=-700.0,
        exp_terms=(
            2.0914686968086876e-09,
            2.5105217004720745e-08,
            2.75572736431103e-07,
            2.7557255400206422e-06,
            2.4801587325547743e-05,
            0.00019841269874820627,
            0.0013888888888883748,
            0.008333333333326136,
            0.04166666666666667,
            0.1666666666666667,
            0.5,
        ),
        log_terms=(
            0.14616585424888623,
            0.15331710618210773,
            0.18182889455674947,
            0.22222211130259878,
            0.2857142862600327,
            0.39999999999899444,
            0.666666666666667,
        ),
    ),
}


def horner(terms: Sequence[float], x: Scalar) -> Scalar:
    total = terms[0] * x + terms[1]
    for term in terms[2:]:
        total = total * x + term
    return total


def _nearest(x: Scalar) -> tuple[Scalar, Scalar]:
    """The integer nearest to a small x, as a float and in the low bits of an integer."""
    shifter = 1.5 * 2.0 ** FORMATS[x.type].fraction_bits
    shifted = x + shifter
    return shifted - shifter, raw_bitcast(shifted)


def _exp_near_zero(r: Scalar) -> Scalar:
    return 1 + (r + (r * r) * horner(FORMATS[r.type].exp_terms, r))


def _exp_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """e^x as m * 2^k, for a finite x: m, and an integer whose low bits are k."""
    high, low = FORMATS[x.type].ln2
    k, bits = _nearest(x * _LOG2_E)
    return _exp_near_zero((x - k * high) - k * low), bits


def _scaled(m: Scalar, bits: Scalar) -> Scalar:
    """m * 2^k, for the k in the low 16 bits."""
    form = FORMATS[m.type]
    spare = 8 * m.dtype.itemsize - 16
    k = (bits << spare) >> spare
    # 2^k itself may be out of range; its two halves never are.
    for half in (k >> 1, k - (k >> 1)):
        m = m * raw_bitcast((half + form.bias) << form.fraction_bits)
    return m


def exp(x: Scalar) -> Scalar:
    """e^x, within 2 ulp."""
    low, high = FORMATS[floating("exp", x).type].exp_range
    return where(x == x, _scaled(*_exp_parts(where(x > low, where(x < high, x, high), low))), x)


def exp_of_gap(x: Scalar) -> Scalar:
    """e^x for x <= 0, to be added to 1 or more: what would vanish there, and NaN, is just tiny."""
    form = FORMATS[x.type]
    m, bits = _exp_parts(where(x > form.exp_normal, x, form.exp_normal))
    return raw_bitcast(raw_bitcast(m) + (bits << form.fraction_bits))


def _log_parts(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """log x as k ln 2 + (f - tail), for a positive finite x. k and f are exact."""
    form = FORMATS[x.type]
    point = form.fraction_bits
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = raw_bitcast(where(subnormal, x * 2.0**point, x))
    # x = (1 + f) * 2^k, with 1 + f between sqrt(1/2) and sqrt(2).
    exponent = (bits - constant(math.sqrt(0.5), x.type).value) >> point
    f = raw_bitcast(bits - (exponent << point)) - 1
    k = convert(where(subnormal, exponent - point, exponent), x.type)
    s = f / (2 + f)
    # log(1 + f) = 2 atanh(s), and 2s = f - sf leaves the exact f as the leading term.
    return k, f, s * (f - (s * s) * horner(form.log_terms, s * s))


def _with_log_limits(x: Scalar, logarithm: Scalar) -> Scalar:
    special = where(x == 0, -math.inf, where(x > 0, x, math.nan))
    return where((x > 0) & (x < math.inf), logarithm, special)


def log(x: Scalar) -> Scalar:
    """The natural logarithm, within 2 ulp."""
    high, low = FORMATS[floating("log", x).type].ln2
    k, f, tail = _log_parts(x)
    return _with_log_limits(x, k * high + (f - (tail - k * low)))


def pow(x: Scalar, y: Operand) -> Scalar:
    """x^y for x >= 0, within 2 + abs(y) ulp."""
    y = convert(y, floating("pow", x).type)
    k, f, tail = _log_parts(x)
    power_of_two = y * _with_log_limits(x, k + (f - tail) * _LOG2_E)
    n, bits = _nearest(power_of_two)
    # Without its last 12 bits, y times any exponent is exact: so the error does not grow with k.
    short = raw_bitcast(raw_bitcast(y) & -(1 << 12))
    r = ((short * k - n) + (y - short) * k) * _LN_2 + y * (f - tail)
    in_range = abs(power_of_two) < 1.5 * FORMATS[x.type].bias
    beyond = where(power_of_two < 0, 0, power_of_two * math.inf)
    return where((x == 1) | (y == 0), 1, where(in_range, _scaled(_exp_near_zero(r), bits), beyond))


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
