"""The digamma function, by its recurrence and its asymptotic series."""

from __future__ import annotations

from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._math import log1p
from reduce_runtime.scalar._value import Operand, Scalar

#: log x - digamma(x) in falling powers of 1 / x, and from where on that is exact enough.
_SERIES = (
    1 / 12,
    0,
    -691 / 32760,
    0,
    1 / 132,
    0,
    -1 / 240,
    0,
    1 / 252,
    0,
    -1 / 120,
    0,
    1 / 12,
    0.5,
)
_SHIFT = {Type.F32: 4, Type.F64: 12}


def digamma_gap(x: Scalar, step: Operand) -> Scalar:
    """log x - digamma(x) for x > 0, less the same at x + step, which is 0 for an infinite step.

    Each term is such a difference already, so a small step loses no digits.
    """

    def fall(k: int) -> Scalar:  # 1 / (x + k) - 1 / (x + k + step)
        return 1 / ((x + k) * (1 + (x + k) / step))

    shift = _SHIFT[x.type]
    near, far = 1 / (x + shift), 1 / (x + shift + step)
    value = slope = x.like(0)
    for term in _SERIES:  # Horner's rule for a divided difference
        value = value * far + term
        slope = slope * near + value
    gap = sum(map(fall, range(shift)), slope * fall(shift))
    return gap - log1p(fall(shift) * (x + shift) * shift / x)
