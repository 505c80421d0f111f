"""Elementwise operators on complex tensors. These expressions decide the bits."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import scalar as s
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._override.operators import device_of
from reduce_runtime._override.routes.functions import FLOATING, Function
from reduce_runtime._override.routes.route import Serve
from reduce_runtime._runtime.out import fill
from reduce_runtime.scalar import Complex, Scalar, maximum, where
from reduce_runtime.scalar._derivative import with_derivative
from reduce_runtime.scalar._math import FORMATS, LN_2, with_sign_of


def _product(x: Any, y: Any) -> Tensor:
    """Rotary embeddings are often written so. Each of these steps is exact."""
    dtype = torch.result_type(x, y)
    x, y = (z.to(dtype) if isinstance(z, Tensor) else complex(z) for z in (x, y))
    return torch.complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def _sum(sign: int, x: Any, y: Any, alpha: Any = 1) -> Tensor:
    dtype = torch.result_type(x, y)
    x, y = (z.to(dtype) if isinstance(z, Tensor) else complex(z) for z in (x, y))
    y = y if alpha == 1 else _product(y, alpha) if isinstance(y, Tensor) else y * alpha
    return torch.complex(x.real + sign * y.real, x.imag + sign * y.imag)


def _scale(*values: Complex) -> Scalar:
    """2^-60, 1 or 2^60: a factor that takes the largest part away from the ends of the range."""
    top = reduce(maximum, [abs(part) for z in values for part in (z.real, z.imag)])
    edge = 2.0 ** (FORMATS[top.type].bias - 30)
    return where(top > edge, 2.0**-60, where(top < 1 / edge, 2.0**60, top.like(1)))


def _quotient(x: Complex, y: Complex) -> Complex:
    """Smith's method, which squares nothing. A real divisor divides each part."""
    scale = maximum(_scale(x, y), 0.25)
    x, y = x * scale, y * scale
    steep = abs(y.real) < abs(y.imag)
    x, y = (where(steep, Complex(z.imag, -z.real), z) for z in (x, y))
    slope = y.imag / y.real
    turned = where(y.imag == 0, x, Complex(x.real + x.imag * slope, x.imag - x.real * slope))
    return turned / where(y.imag == 0, y.real + 0, y.real + y.imag * slope)


def _with_slope(function: Function, slope: Function, z: Complex) -> Complex:
    """A holomorphic function, whose derivative is `slope(z, result)` and not that of its steps."""

    def part(value: Scalar, unit: complex) -> Scalar:
        def pullback(g: Scalar, _: Scalar) -> tuple[Scalar, Scalar]:
            turned = slope(z, result).conj() * g * unit
            return turned.real, turned.imag

        return with_derivative(value, (z.real, z.imag), pullback)

    y = function(z)
    result = Complex(part(y.real, 1), part(y.imag, 1j))
    return result


_inverse = partial(_with_slope, lambda z: _quotient(z.like(1), z), lambda z, y: -(y * y))


def _sgn(z: Complex) -> Complex:
    z = z * _scale(z)
    return where(z == 0, 0, z / abs(z))


def _angle(z: Complex) -> Scalar:
    return FLOATING["atan2"](z.imag, z.real)


def _exp(z: Complex) -> Complex:
    """A large power is applied in halves, since it may overflow where a part does not."""
    large = z.real > 80
    size = s.exp(where(large, z.real * 0.5, z.real))
    y = Complex(s.cos(z.imag), s.sin(z.imag)) * size * where(large, size, 1)
    return where(z.real == -math.inf, 0, Complex(y.real, where(z.imag == 0, z.imag, y.imag)))


def _log(z: Complex) -> Complex:
    scale = _scale(z)
    a, b = s.maximum(abs(z.real), abs(z.imag)), s.minimum(abs(z.real), abs(z.imag))
    near_one = s.log1p((a - 1) * (a + 1) + b * b) * 0.5
    size = s.log(abs(z * scale)) - s.log2(scale) * LN_2
    return Complex(where((a > 0.5) & (a < 2), near_one, size), _angle(z))


def _sqrt(z: Complex) -> Complex:
    scale = _scale(z)
    large = s.sqrt((abs(z.real * scale) + abs(z * scale)) * 0.5) / s.sqrt(scale)
    large = where(abs(z.imag) == math.inf, math.inf, large)
    small = where(z == 0, 0, abs(z.imag) / (2 * large))
    left = z.real < 0
    return Complex(where(left, small, large), with_sign_of(z.imag, where(left, large, small)))


def _pow(z: Complex, exponent: Complex) -> Complex:
    vanishes = (z == 0) & (exponent.real > 0)
    return where(exponent == 0, 1, where(vanishes, 0, _exp(exponent * _log(z))))


def _mapped(name: str, function: Function) -> Serve:
    formula = Formula(name, function, f"aten::{name} of complex numbers", whole=True)

    def serve(*args: Any, rounding_mode: None = None, out: Any = None) -> Tensor:
        dtype, device = torch.result_type(args[0], args[-1]), device_of(args, {})
        if dtype is torch.complex32:
            raise NotImplementedError("it has complex numbers of 16-bit parts")
        inputs = [
            x
            if isinstance(x, Tensor) and x.device == device
            else torch.full((), complex(x), dtype=dtype, device=device)
            for x in args
        ]
        results = apply(formula, tuple(inputs), (), True, dtype)
        return (results if out is None else fill(name, [out], results))[0]

    return serve


_FUNCTIONS: dict[str, Function] = {
    "abs": abs,
    "sgn": _sgn,
    "angle": _angle,
    "div": _quotient,
    "reciprocal": _inverse,
    "exp": partial(_with_slope, _exp, lambda z, y: y),
    "log": partial(_with_slope, _log, lambda z, y: _inverse(z)),
    "sqrt": partial(_with_slope, _sqrt, lambda z, y: _inverse(y) * 0.5),
    **dict.fromkeys(["pow", "corrected pow"], _pow),
    "pow 0": lambda z: z.like(1),
    "pow 1": lambda z: z,
    "pow 2": lambda z: z * z,
    "pow 3": lambda z: z * z * z,
    "pow 4": lambda z: (z * z) * (z * z),
    "pow -1": _inverse,
    "pow -2": lambda z: _inverse(z) * _inverse(z),
    "pow 0.5": _sqrt,
    "pow -0.5": lambda z: _inverse(_sqrt(z)),
}

#: By the name that the real function has in `elementwise.prepare`.
SERVED: dict[str, Serve] = {
    "mul": _product,
    "add": partial(_sum, 1),
    "sub": partial(_sum, -1),
    "rsub": lambda x, y, alpha=1: _sum(-1, y, x, alpha),
    **{name: _mapped(name, function) for name, function in _FUNCTIONS.items()},
}
