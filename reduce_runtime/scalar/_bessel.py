"""The modified Bessel functions of orders 0 and 1, by their power and asymptotic series."""

from __future__ import annotations

import math
from itertools import accumulate
from operator import mul

from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._math import at_most, exp, horner, with_sign_of
from reduce_runtime.scalar._value import Scalar, sqrt, where

#: Where the asymptotic series takes over, its terms, and those of the power series.
_PLANS = {Type.F32: (9, 13, 17), Type.F64: (19, 30, 35)}


def bessel_i(order: int, scaled: bool, x: Scalar) -> Scalar:
    """If `scaled`, it is times e^-abs(x)."""
    edge, far_terms, near_terms = _PLANS[x.type]
    size = abs(x)
    # In powers of (x / 8)^2, so that no coefficient underflows. One rounded square would put the
    # same error into every factor.
    eighth, near = at_most(size, edge) * 0.125, x.like(0)
    for k in reversed(range(near_terms)):
        near = near * eighth * eighth + 16**k / (math.factorial(k) * math.factorial(k + order))
    near = near * (size * 0.5) if order else near

    ratios = [((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, far_terms)]
    terms = [*accumulate(ratios, mul, initial=1 / math.sqrt(math.tau))]
    far = horner(terms[::-1], 1 / where(size < edge, edge, size)) / sqrt(size)
    if scaled:
        y = where(size < edge, near * exp(-at_most(size, edge)), far)
    else:
        root = exp(size * 0.5)  # e^x overflows before the result does
        y = where(size < edge, near, far * root * root)
    return with_sign_of(x, y) if order else y
