"""Powers and logarithms in the `elementwise` group. These expressions decide the bits."""

from __future__ import annotations

import functools
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import scalar as s
from reduce_runtime._override.routes.elementwise import Serve, not_ours, prepare, prepared_route
from reduce_runtime._override.routes.functions import Function
from reduce_runtime.scalar import Scalar, where
from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._math import FORMATS, nearest, signed_pow
from reduce_runtime.scalar._value import raw_bitcast

#: 3^15 and 3^33 are the highest powers of an odd number above 1 that float32 and float64 hold.
_EXPONENT_BITS = {Type.F32: 4, Type.F64: 6}
_WHOLE_EXPONENTS = frozenset(range(34))


def _has_no_fraction(x: Scalar) -> Scalar:
    """Whether it is a normal power of two, zero or infinite."""
    return (raw_bitcast(x) & ((1 << FORMATS[x.type].fraction_bits) - 1)) == 0


def _multiplied(x: Scalar, exponent: Scalar) -> Scalar:
    """x to the power of an integer's low bits. No step is further from 1 than the result."""
    places = reversed(range(_EXPONENT_BITS[x.type]))
    factors = [where((exponent & (1 << place)) != 0, x, 1) for place in places]
    return functools.reduce(lambda power, factor: power * power * factor, factors)


def _corrected_pow(x: Scalar, y: Scalar) -> Scalar:
    """`signed_pow`, but exact where y is whole and the type holds the result.

    x is an odd number times `unit`, a power of two. The result is held if the odd number's power
    fits the significand and the unit's is in range. Powers of two are exact in `signed_pow`.
    """
    whole, exponent = nearest(y)
    bits = raw_bitcast(abs(x))
    unit = abs(x) - raw_bitcast(bits & (bits - 1))
    digits = _multiplied(x / unit, exponent)
    fits = (y == whole) & (y > 0) & (y < 2 ** _EXPONENT_BITS[x.type]) & ~_has_no_fraction(x)
    fits &= abs(digits) < 2.0 ** (FORMATS[x.type].fraction_bits + 1)
    # Most units' powers would pass through the subnormals, which are slow on many processors.
    power = digits * _multiplied(where(fits, unit, 1), exponent)
    return where(fits & (power != 0) & (abs(power) < math.inf), power, signed_pow(x, y))


def _inverse_square(x: Scalar) -> Scalar:
    """A power of two is inverted first, since its square may overflow where the result is held."""
    inverse = 1 / where(_has_no_fraction(x), x, x * x)
    return where(_has_no_fraction(x), inverse, 1) * inverse


#: `pow` by its exponent, if that is a number.
_POWERS: dict[float, Function] = {
    0: lambda x: x.like(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    -1: lambda x: 1 / x,
    -2: _inverse_square,
    0.5: s.sqrt,
    -0.5: s.rsqrt,
}


def _prepare_power(base: Any, exponent: Any) -> Serve:
    general = prepare("pow", signed_pow, True, base, exponent)
    if general is not_ours:
        return general
    corrected = prepare("corrected pow", _corrected_pow, True, base, exponent)
    is_number = type(exponent) in (int, float)
    special = {n: prepare(f"pow {n}", f, False, base) for n, f in _POWERS.items() if is_number}

    def serve(base: Any, exponent: Any, out: Any = None) -> Tensor:
        if is_number and exponent in special:
            return special[exponent](base, out=out)
        may_be_whole = not is_number or exponent in _WHOLE_EXPONENTS
        # Rounding to 16 bits finds an exact result by itself.
        corrects = may_be_whole and torch.result_type(base, exponent).itemsize > 2
        return (corrected if corrects else general)(base, exponent, out=out)

    return serve


def _log10(x: Scalar) -> Scalar:
    """10^k is 5^k 2^k, so the type holds it while 5^k fits the significand."""
    y = s.log(x) * math.log10(math.e)
    whole, exponent = nearest(y)
    highest = int((FORMATS[x.type].fraction_bits + 1) / math.log2(5))
    return where((whole <= highest) & (x == _multiplied(x.like(10), exponent)), whole, y)


ROUTES = {
    "pow": prepared_route(_prepare_power),
    "log10": prepared_route(partial(prepare, "log10", _log10, False)),
}
