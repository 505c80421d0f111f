"""Rounding floats of any size to whole numbers. A zero keeps the argument's sign."""

from __future__ import annotations

from reduce_runtime.scalar._math import FORMATS, with_sign_of
from reduce_runtime.scalar._value import Scalar, where


def rint(x: Scalar) -> Scalar:
    """To the nearest, and a tie to the even one."""
    edge = 2.0 ** FORMATS[x.type].fraction_bits
    return where(abs(x) < edge, with_sign_of(x, (abs(x) + edge) - edge), x)


def floor(x: Scalar) -> Scalar:
    return where(rint(x) > x, rint(x) - 1, rint(x))


def trunc(x: Scalar) -> Scalar:
    return with_sign_of(x, floor(abs(x)))
