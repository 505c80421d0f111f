"""The functions that are built around one exponential, which include the activations.

Each operation here is time in every activation, so limits are met by clamping the argument, and no
step underflows unless the result does or the argument is tiny.
"""

from __future__ import annotations

from reduce_runtime.scalar import _coefficients as fits
from reduce_runtime.scalar._derivative import differentiable
from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._math import (
    FORMATS,
    LN_2,
    LOG2_E,
    at_most,
    exp,
    exponential,
    horner,
    log1p,
    nearest,
    nearest_power,
    with_sign_of,
)
from reduce_runtime.scalar._value import Scalar, floating, raw_bitcast, where

_TWO_OVER_ROOT_PI, _ONE_OVER_ROOT_TAU = 1.1283791670955126, 0.3989422804014327
#: The coefficients of 2t in `gelu_tanh`.
_LINEAR, _CUBIC = 1.5957691216057308, 0.07135481627260025

#: From here on, e^-x vanishes beside 1.
_SATURATED = {Type.F32: 20.0, Type.F64: 40.0}
#: From here on, erf(x) rounds to 1.
_ERF_END = {Type.F32: 4.0, Type.F64: 6.0}
#: From here on, erfc(x) rounds to 0.
_ERFC_END = {Type.F32: 10.1, Type.F64: 27.3}
#: Soon after this, the standard normal's mass beyond x is subnormal. It is taken as 0.
_NORMAL_END = {Type.F32: 12.75, Type.F64: 37.25}


def expm1_near_zero(r: Scalar, scale: int = 1) -> Scalar:
    """(e^(scale * r) - 1) / scale, for abs(scale * r) <= ln(2) / 2 and a power of two `scale`."""
    terms = fits.EXPM1[r.type]
    return r + (r * r) * horner([c * scale ** (len(terms) - n) for n, c in enumerate(terms)], r)


@differentiable(lambda g, y, x: g * y * LN_2)
def exp2(x: Scalar) -> Scalar:
    """2^x, within 2 ulp, and exact for a whole x."""
    fmt = FORMATS[floating("exp2", x).type]

    def parts(x: Scalar, offset: int) -> tuple[Scalar, Scalar]:
        k, bits = nearest(x, offset)
        return horner((*fits.EXP2[x.type], 1), x - k), bits

    return exponential(x, -fmt.bias - fmt.fraction_bits, fmt.bias + 1, parts)


@differentiable(lambda g, y, x: g * exp(x))
def expm1(x: Scalar) -> Scalar:
    """e^x - 1, within 3 ulp."""
    fmt, least = FORMATS[floating("expm1", x).type], -_SATURATED[x.type]
    clamped = where(x < least, least, at_most(x, fmt.exp_range[1]))
    # Half the result is computed, because 2^k may overflow where the result does not.
    k, half = nearest_power(clamped * LOG2_E, -1)
    r = (clamped - k * fmt.ln2[0]) - k * fmt.ln2[1]
    return where(abs(x) < 2.0**-60, x, 2 * ((half - 0.5) + half * expm1_near_zero(r)))


@differentiable(lambda g, y, x: g * (1 - y * y))
def tanh(x: Scalar) -> Scalar:
    """The hyperbolic tangent, within 3 ulp."""
    size = at_most(abs(floating("tanh", x)), _SATURATED[x.type] / 2)
    # With e^(2 size) = (1 + 2q) / 2^k, it is (1 + 2q - 2^k) / (1 + 2q + 2^k). One word of ln 2 is
    # enough: by the time that k ln 2 is rounded, the result hardly depends on it.
    k, half = nearest_power(size * (-2 * LOG2_E), -1)
    q = expm1_near_zero(size + k * (LN_2 / 2), 2)
    return with_sign_of(x, (q + (0.5 - half)) / (q + (0.5 + half)))


@differentiable(lambda g, y, x: g * (1 - y) * y)
def sigmoid(x: Scalar) -> Scalar:
    """1 / (1 + e^-x), within 3 ulp."""
    fmt = FORMATS[floating("sigmoid", x).type]
    vanishes = x < fmt.exp_range[0]
    clamped = where(vanishes, 0, at_most(x, _SATURATED[x.type]))
    # It is 2^k / (2^k + e^r). Both sides are scaled by 2^64, so that 2^k is never subnormal.
    k, power = nearest_power(clamped * LOG2_E, 64)
    r = (k * fmt.ln2[0] - clamped) + k * fmt.ln2[1]
    excess = r * horner([c * 2.0**64 for c in (*fits.EXPM1[x.type], 1)], r)
    return where(vanishes, 0, power / ((power + 2.0**64) + excess))


@differentiable(lambda g, y, x: g * (_TWO_OVER_ROOT_PI * exp(-(x * x))))
def erf(x: Scalar) -> Scalar:
    """The error function, within 3 ulp."""
    size = at_most(abs(floating("erf", x)), _ERF_END[x.type])
    # It is 1 - e^-t, with t fitted. One word of ln 2 is enough, as in tanh.
    excess = size * horner(fits.ERF[x.type], size)
    k, power = nearest_power((size + excess) * -LOG2_E)
    r = (k * -LN_2 - size) - excess
    return with_sign_of(x, (1 - power) - power * expm1_near_zero(r))


@differentiable(lambda g, y, x: g * (-_TWO_OVER_ROOT_PI * exp(-(x * x))))
def erfc(x: Scalar) -> Scalar:
    """1 - erf(x), within 12 ulp."""
    size = at_most(abs(floating("erfc", x)), _ERFC_END[x.type])
    # With half the digits, the square is exact.
    short = raw_bitcast(raw_bitcast(size) & -(2 << FORMATS[x.type].fraction_bits // 2))
    above, below = (horner(terms, size) for terms in fits.ERFC[x.type])
    ratio = above / below
    tail = (ratio + ratio * expm1_near_zero((short - size) * (short + size))) * exp(-short * short)
    return where(x < 0, 2 - tail, tail)


@differentiable(lambda g, y, x: g * -(x * y))
def _bell(x: Scalar) -> Scalar:
    """e^(-x^2 / 2), and 0 beyond `_NORMAL_END`."""
    vanishes = abs(x) > _NORMAL_END[x.type]
    size = where(vanishes, 0, abs(x))
    exponent = (size * size) * (-LOG2_E / 2)
    k, power = nearest_power(exponent)
    return where(vanishes, 0, power * horner((*fits.ROUGH_EXP2[x.type], 1), exponent - k))


@differentiable(lambda g, y, x: g * (_ONE_OVER_ROOT_TAU * _bell(x)))
def _normal_cdf(x: Scalar) -> Scalar:
    size = where(abs(x) > _NORMAL_END[x.type], 0, abs(x))
    above, below = (horner(terms, size) for terms in fits.NORMAL_TAIL[x.type])
    tail = above / below * _bell(x)
    return where(x < 0, tail, 1 - tail)


@differentiable(lambda g, y, x: g * (_normal_cdf(x) + x * (_ONE_OVER_ROOT_TAU * _bell(x))))
def gelu(x: Scalar) -> Scalar:
    """x (1 + erf(x / sqrt 2)) / 2, within 7 + 2 x^2 ulp until it nears the subnormals."""
    return x * _normal_cdf(floating("gelu", x))


def _gate(x: Scalar) -> Scalar:
    return sigmoid(x * (_LINEAR + _CUBIC * (x * x)))


def _gelu_tanh_rule(g: Scalar, y: Scalar, x: Scalar) -> Scalar:
    gate, square = _gate(x), at_most(x * x, 1e30)  # the gate is 0 or 1 long before
    return g * (gate + (x * gate) * (1 - gate) * (_LINEAR + 3 * _CUBIC * square))


@differentiable(_gelu_tanh_rule)
def gelu_tanh(x: Scalar) -> Scalar:
    """x (1 + tanh t) / 2 with t = sqrt(2 / pi) (x + 0.044715 x^3), which is x sigmoid(2t)."""
    return x * _gate(floating("gelu", x))


@differentiable(lambda g, y, x: g * (sigmoid(x) * (1 + x * (1 - sigmoid(x)))))
def silu(x: Scalar) -> Scalar:
    return x * sigmoid(x)


@differentiable(lambda g, y, x: g * sigmoid(x))
def softplus(x: Scalar) -> Scalar:
    """log(1 + e^x), within 4 ulp."""
    return where(x > 0, x, 0) + log1p(exp(-abs(at_most(x, _SATURATED[x.type]))))
