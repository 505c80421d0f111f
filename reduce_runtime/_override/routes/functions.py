"""aten's elementwise operators as functions of traced scalars, with aten's arguments.

Every argument arrives in the compute type. These expressions decide the bits, so they are fixed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from reduce_runtime import scalar as s
from reduce_runtime.scalar import Scalar, maximum, minimum, where
from reduce_runtime.scalar._exponentials import erfc, gelu, gelu_tanh, silu, softplus
from reduce_runtime.scalar._math import horner, nearest, with_sign_of
from reduce_runtime.scalar._rounding import rint, trunc
from reduce_runtime.scalar._scaling import is_finite, ldexp, split

Function = Callable[..., Any]

#: Beyond this, adding 1 changes nothing, and soon a float32 square overflows.
_HUGE = 2.0**55


def _half_exp(size: Scalar) -> Scalar:
    """e^size / 2, which is finite for a little longer than e^size."""
    root = s.exp(size * 0.5)
    return (root * 0.5) * root


def _sinh(x: Scalar) -> Scalar:
    t = s.expm1(abs(x))
    return with_sign_of(x, where(abs(x) > 20, _half_exp(abs(x)), (t + t / (t + 1)) * 0.5))


def _cosh(x: Scalar) -> Scalar:
    t = s.exp(abs(x))
    return where(abs(x) > 20, _half_exp(abs(x)), (t + 1 / t) * 0.5)


def _asinh(x: Scalar) -> Scalar:
    size, huge = abs(x), abs(x) > _HUGE
    y = s.log1p(where(huge, size, size + x * x / (1 + s.sqrt(1 + x * x))))
    return with_sign_of(x, where(huge, y + math.log(2), y))


def _acosh(x: Scalar) -> Scalar:
    y = s.log1p(where(x > _HUGE, x, (x - 1) + s.sqrt((x - 1) * (x + 1))))
    return where(x < 1, math.nan, where(x > _HUGE, y + math.log(2), y))


def _atan2(y: Scalar, x: Scalar) -> Scalar:
    small, large = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    ratio = where(large == 0, 0, where(small == large, 1, small / large))
    far = ratio > math.tan(math.pi / 8)
    r = where(far, (ratio - 1) / (ratio + 1), ratio)
    terms = range(20 if x.dtype == torch.float64 else 9, 0, -1)
    angle = r + r * (r * r) * horner([(-1) ** n / (2 * n + 1) for n in terms], r * r)
    angle = where(far, math.pi / 4 + angle, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return with_sign_of(y, where(x.bitcast() < 0, math.pi - angle, angle))


def _erfinv(y: Scalar) -> Scalar:
    """Winitzki's estimate, and Halley's iteration."""
    size = abs(y)
    log = s.log1p(-size) + s.log1p(size)
    b = 2 / (math.pi * 0.147) + log / 2
    x = s.sqrt(abs(s.sqrt(b * b - log / 0.147) - b))
    x = where(size < 0.05, size * (math.sqrt(math.pi) / 2), x)
    for _ in range(3 if y.dtype == torch.float64 else 2):
        excess = where(size < 0.5, s.erf(x) - size, (1 - size) - erfc(x))
        x = x - excess / (2 / math.sqrt(math.pi) * s.exp(-(x * x)) + x * excess)
    return with_sign_of(y, where(size == 1, math.inf, x))


def _ldexp(x: Scalar, power: Scalar) -> Scalar:
    """2^power need not be in range."""
    whole = where(is_finite(power), rint(_clamp(power, -4096, 4096)), 0)
    rest = where(is_finite(power), power - rint(power), power)
    digits, exponent = split(x)
    return ldexp(digits * s.exp2(rest), exponent + (nearest(whole)[1] - nearest(x.like(0))[1]))


def round_to_multiple(x: Scalar, unit: Scalar) -> Scalar:
    return rint(x / unit) * unit


def round_to_fraction(x: Scalar, denominator: Scalar) -> Scalar:
    return rint(x * denominator) / denominator


def _clamp(x: Scalar, low: Any = None, high: Any = None) -> Scalar:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _logit(x: Scalar, eps: Any = None) -> Scalar:
    x = x if eps is None else where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return s.log(x / (1 - x))


def _logit_backward(g: Scalar, x: Scalar, eps: Any = None) -> Scalar:
    low, beyond = (0, math.nan) if eps is None else (eps, 0)
    return where((x < low) | (x > 1 - low), beyond, g / (x * (1 - x)))


def _lerp(a: Scalar, b: Scalar, weight: Scalar) -> Scalar:
    return where(abs(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight))


def _gelu(x: Scalar, approximate: str = "none") -> Scalar:
    return {"none": gelu, "tanh": gelu_tanh}[approximate](x)


def _gradient(y: Scalar, g: Scalar) -> Scalar:
    """By the function's own rule, so that it has the bits of `rr.map`'s gradient."""
    return y.rule.pullback(g, y)[0]


def _elu(x: Scalar, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Scalar:
    return where(x > 0, x, s.expm1(x * input_scale) * alpha) * scale


def _elu_backward(
    g: Scalar, alpha: Scalar, scale: Scalar, input_scale: Scalar, is_result: Scalar, x: Scalar
) -> Scalar:
    slope = where(is_result != 0, x + alpha * scale, alpha * scale * s.exp(x * input_scale))
    return g * where(x <= 0, slope * input_scale, scale)


def _mish_backward(g: Scalar, x: Scalar) -> Scalar:
    t = s.tanh(softplus(x))
    return g * (t + x * s.sigmoid(x) * (1 - t * t))


def _relu6(x: Scalar) -> Scalar:
    return _clamp(x + 3, 0, 6)


def _xlogy(x: Scalar, y: Scalar, log: Function = s.log) -> Scalar:
    return where((x == 0) & (y == y), 0, x * log(y))


def gated(value: Scalar, gate: Scalar) -> Scalar:
    return value * s.sigmoid(gate)


def gate_gradient(g: Scalar, value: Scalar, gate: Scalar) -> Scalar:
    return _gradient(s.sigmoid(gate), g * value)


def log_sigmoid(x: Scalar) -> Scalar:
    return -softplus(-x)


def log_sigmoid_backward(g: Scalar, x: Scalar) -> Scalar:
    return g * s.sigmoid(-x)


def stretched(fraction: Scalar, low: Scalar, high: Scalar) -> Scalar:
    return fraction * (high - low) + low


#: `rr.scalar` has these, and their gradients are those of `rr.map`.
ELEMENTARY: dict[str, Function] = {
    name: getattr(s, name)
    for name in (
        *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt"),
        *("sin", "cos", "tanh", "sigmoid", "erf"),
    )
}

#: These give floats, also for integers.
FLOATING: dict[str, Function] = {
    "tan": lambda x: s.sin(x) / s.cos(x),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: with_sign_of(x, s.log1p(2 * abs(x) / (1 - abs(x))) * 0.5),
    "atan2": _atan2,
    "atan": lambda x: _atan2(x, x.like(1)),
    "asin": lambda x: _atan2(x, s.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: _atan2(s.sqrt((1 - x) * (1 + x)), x),
    "erfc": erfc,
    "erfinv": _erfinv,
    "hypot": s.hypot,
    "ldexp": _ldexp,
    "frac": lambda x: x - trunc(x),
    "angle": lambda x: where(x < 0, math.pi, where(x == x, 0, x)),
    "logit": _logit,
    "xlogy": _xlogy,
    "special_xlog1py": lambda x, y: _xlogy(x, y, s.log1p),
    # Activations.
    "gelu": _gelu,
    "silu": silu,
    "mish": lambda x: x * s.tanh(softplus(x)),
    "elu": _elu,
    "softplus": lambda x, beta=1, limit=20: where(x * beta > limit, x, softplus(x * beta) / beta),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "hardsigmoid": lambda x: _relu6(x) / 6,
    "hardswish": lambda x: x * _relu6(x) / 6,
    "softshrink": lambda x, bound=0.5: x - _clamp(x, -bound, bound),
    "threshold": lambda x, bound, value: where(x <= bound, value, x),
    # Their gradients.
    "threshold_backward": lambda g, x, bound: where(x <= bound, 0, g),
    "hardtanh_backward": lambda g, x, low, high: where((x <= low) | (x >= high), 0, g),
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "logit_backward": _logit_backward,
    "gelu_backward": lambda g, x, approximate="none": _gradient(_gelu(x, approximate), g),
    "silu_backward": lambda g, x: _gradient(silu(x), g),
    "mish_backward": _mish_backward,
    "elu_backward": _elu_backward,
    "softplus_backward": lambda g, x, beta, top: where(x * beta > top, g, g * s.sigmoid(x * beta)),
    "leaky_relu_backward": lambda g, x, slope, is_result: where(x > 0, g, g * slope),
    "hardsigmoid_backward": lambda g, x: where(abs(x) < 3, g / 6, 0),
    "hardswish_backward": lambda g, x: where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g)),
    "native_dropout_backward": lambda g, mask, scale: g * mask * scale,
}

#: These keep integers whole, which torch does exactly.
CLOSED: dict[str, Function] = {
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "mul": lambda a, b: a * b,
    "lerp": _lerp,
    "addcmul": lambda a, b, c, value=1: a + value * b * c,
    "addcdiv": lambda a, b, c, value=1: a + value * b / c,
    "maximum": maximum,
    "minimum": minimum,
    "fmax": lambda a, b: maximum(where(a == a, a, b), where(b == b, b, a)),
    "fmin": lambda a, b: minimum(where(a == a, a, b), where(b == b, b, a)),
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "relu": lambda x: maximum(x, 0),
}


def _smooth_l1(x: Scalar, y: Scalar, beta: Any) -> Scalar:
    size = abs(x - y)
    return where(size < beta, 0.5 * size * size / beta, size - 0.5 * beta)


def _huber(x: Scalar, y: Scalar, delta: Any = 1) -> Scalar:
    size = abs(x - y)
    return where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta))


def _binary_cross_entropy(p: Scalar, y: Scalar, weight: Any = None) -> Scalar:
    loss = (y - 1) * maximum(s.log1p(-p), -100) - y * maximum(s.log(p), -100)
    return loss if weight is None else loss * weight


def _binary_cross_entropy_slope(p: Scalar, y: Scalar, weight: Any = None) -> Scalar:
    slope = (p - y) / maximum((1 - p) * p, 1e-12)
    return slope if weight is None else slope * weight


def _smooth_l1_slope(x: Scalar, y: Scalar, beta: Scalar) -> Scalar:
    return where(x - y <= -beta, -1, where(x - y >= beta, 1, (x - y) / beta))


#: Each element's loss and its slope. They take the loss's arguments but for `reduction`.
LOSSES: dict[str, tuple[Function, Function]] = {
    "mse_loss": (lambda x, y: (x - y) * (x - y), lambda x, y: 2 * (x - y)),
    "smooth_l1_loss": (lambda x, y, beta=1: _smooth_l1(x, y, beta), _smooth_l1_slope),
    "huber_loss": (_huber, lambda x, y, delta: _clamp(x - y, -delta, delta)),
    "binary_cross_entropy": (_binary_cross_entropy, _binary_cross_entropy_slope),
}
