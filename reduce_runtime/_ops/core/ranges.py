"""Definitions that stay in range: the plain state, and beside it the same at other scales.

Each expression here is part of the numerical contract.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from reduce_runtime._compiler.formula import Value, current
from reduce_runtime._reduction import Ranged, Reduction
from reduce_runtime.scalar import Complex, Scalar, isnan, sqrt, where
from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._scaling import is_finite, smallest_normal, underflowing
from reduce_runtime.scalar._value import default_float

#: Scaled down by this, 2^50 squares of any size add up in range. Scaled up, none underflows.
_SHIFT = {Type.F32: 90, Type.F64: 600}
#: A result of squares that is at least this large lost nothing by underflow, whatever their count.
SAFELY_LARGE = 2.0**-30


def by_part(function: Callable[..., Scalar], *values: Value) -> Value:
    if isinstance(values[0], Complex):
        return Complex(function(*(x.real for x in values)), function(*(x.imag for x in values)))
    return function(*values)


def scaled(x: Value, degree: int) -> Value:
    """What a value of this degree in the elements becomes when they are scaled up, or down."""
    for _ in range(abs(degree)):
        x = x * 2.0 ** (_SHIFT[default_float.get()] * (1 if degree > 0 else -1))
    return x


def scaled_down(plain: Value, degree: int, computed: Value) -> Value:
    """A field of the elements scaled down. It is made from the plain one while that is finite.

    So a plain state that never left the range is all that is needed to go on with the whole one.
    """
    return by_part(lambda x, y: where(is_finite(x), scaled(x, -degree), y), plain, computed)


def unless_overflowed(plain: Value, down: Value, degree: int = 1) -> Value:
    """A result, from the plain one and that of the elements scaled down."""
    return by_part(lambda y, z: where(is_finite(y) | isnan(z), y, scaled(z, degree)), plain, down)


def unless_underflowed(plain: Scalar, up: Scalar, degree: int, count: Scalar) -> Scalar:
    """A result of `count` squares, from the plain one and that of the elements scaled up.

    Each square loses at most half the smallest subnormal, which shows only in a tiny result.
    """
    least = count.to(plain.dtype) * smallest_normal(plain)
    lost = (plain < (least if degree == 2 else sqrt(least))) & is_finite(up)
    return where(lost, scaled(up, -degree), plain)


def is_huge(mean: Scalar) -> Scalar:
    """Whether a deviation from this mean may overflow."""
    return abs(mean) > 2.0**64


def deviation_in_range(x: Scalar, mean: Scalar) -> tuple[Scalar, Scalar]:
    """`(x - mean) * share` and that share: 1, or a half if the mean is huge."""
    share = where(is_huge(mean), 0.5, mean.like(1))
    return x * share - mean * share, share


def ranged(plain: Reduction, least_trusted: float, **functions: Any) -> Ranged:
    """A definition whose state is that of `plain`, and then scaled copies of its sums."""
    return Ranged(
        name=plain.name,
        params=plain.params,
        plain=plain,
        needed=lambda dtype: dtype != torch.float16,
        least_trusted=lambda *params: least_trusted,
        **functions,
    )


def is_plain() -> bool:
    """Within a formula: whether to leave out what only keeps it in range.

    What is left must give the same bits unless some operation overflows or underflows.
    """
    trace = current.get()
    trace.ranged = True
    return trace.plain


def alarming(x: Scalar, doubt: Scalar) -> Scalar:
    """x, computed so that it underflows where `doubt` holds, which makes the whole formula run."""
    return x - underflowing(abs(x) + 1, doubt)
