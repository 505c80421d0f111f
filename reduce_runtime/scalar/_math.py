"""Elementary functions built from single IEEE operations, so every device rounds them alike."""

from __future__ import annotations

import math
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


_FORMATS = {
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


def _horner(terms: tuple[float, ...], x: Scalar) -> Scalar:
    total = terms[0] * x + terms[1]
    for term in terms[2:]:
        total = total * x + term
    return total


def _exp_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """e^x as m * 2^k, for a finite x: m, and an integer whose low bits are k."""
    form = _FORMATS[x.type]
    # Adding this leaves the nearest integer in the low bits of the fraction.
    shifter = 1.5 * 2.0**form.fraction_bits
    shifted = x * math.log2(math.e) + shifter
    k = shifted - shifter
    r = (x - k * form.ln2[0]) - k * form.ln2[1]
    return 1 + (r + (r * r) * _horner(form.exp_terms, r)), raw_bitcast(shifted)


def exp(x: Scalar) -> Scalar:
    """e^x, within 2 ulp."""
    form = _FORMATS[floating("exp", x).type]
    low, high = form.exp_range
    m, bits = _exp_parts(where(x > low, where(x < high, x, high), low))
    spare = 8 * x.dtype.itemsize - 16
    k = (bits << spare) >> spare
    # 2^k itself may be out of range; its two halves never are.
    for half in (k >> 1, k - (k >> 1)):
        m = m * raw_bitcast((half + form.bias) << form.fraction_bits)
    return where(x == x, m, x)


def exp_of_gap(x: Scalar) -> Scalar:
    """e^x for x <= 0, to be added to 1 or more: what would vanish there, and NaN, is just tiny."""
    form = _FORMATS[x.type]
    m, bits = _exp_parts(where(x > form.exp_normal, x, form.exp_normal))
    return raw_bitcast(raw_bitcast(m) + (bits << form.fraction_bits))


def log(x: Scalar) -> Scalar:
    """The natural logarithm, within 2 ulp."""
    form = _FORMATS[floating("log", x).type]
    point = form.fraction_bits
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = raw_bitcast(where(subnormal, x * 2.0**point, x))
    # x = (1 + f) * 2^k, with 1 + f between sqrt(1/2) and sqrt(2).
    exponent = (bits - constant(math.sqrt(0.5), x.type).value) >> point
    f = raw_bitcast(bits - (exponent << point)) - 1
    k = convert(where(subnormal, exponent - point, exponent), x.type)
    s = f / (2 + f)
    # log(1 + f) = 2 atanh(s), and 2s = f - sf leaves the exact f as the leading term.
    tail = s * (f - (s * s) * _horner(form.log_terms, s * s))
    result = k * form.ln2[0] + (f - (tail - k * form.ln2[1]))
    special = where(x == 0, -math.inf, where(x > 0, x, math.nan))
    return where((x > 0) & (x < math.inf), result, special)


def pow(x: Scalar, y: Operand) -> Scalar:
    """x^y for x >= 0, as exp(y log x); it loses abs(y log x) ulp to the product."""
    y = convert(y, floating("pow", x).type)
    return where((x == 1) | (y == 0), 1, exp(y * log(x)))


def hypot(x: Scalar, y: Scalar) -> Scalar:
    """sqrt(x^2 + y^2) without overflow or underflow on the way. An infinity beats NaN."""
    x, y = abs(floating("hypot", x)), abs(floating("hypot", y))
    big, small = maximum(x, y), minimum(x, y)
    # Scaling by a power of two is exact.
    edge = 2.0 ** (_FORMATS[big.type].bias // 3)
    far, one = edge * edge, constant(1, big.type)
    scale = where(big > edge, 1 / far, where(big < 1 / edge, far, one))
    back = where(big > edge, far, where(big < 1 / edge, 1 / far, one))
    big, small = big * scale, small * scale
    length = sqrt(big * big + small * small) * back
    return where((x == math.inf) | (y == math.inf), math.inf, length)
