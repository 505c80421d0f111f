"""The logarithm of a sum of exponentials.

Each expression of a definition, as it is spelled here, is part of the numerical contract.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from reduce_runtime._compiler.formula import Value, is_integral, selected
from reduce_runtime._ops.core.reduction_interface import floating, function_of
from reduce_runtime._ops.core.reduction_op import Row, built_in
from reduce_runtime._ops.reductions.extremes import AMAX
from reduce_runtime._ops.reductions.sums import SUMS
from reduce_runtime._reduction import Reduction
from reduce_runtime.scalar import Complex, cos, exp, isnan, log, sin, where
from reduce_runtime.scalar._complex import quotient
from reduce_runtime.scalar._math import exp_of_gap
from reduce_runtime.scalar._trig import angle, cos_sin


def _lift_exponential(x: Any) -> Any:
    """A state (m, s) stands for s * e^m, with m the largest real part."""
    if isinstance(x, Complex):
        return x.real, where(x.real == -math.inf, 1, Complex(*cos_sin(x.imag)))
    return x, 1.0


def _combine_exponentials(a: Any, b: Any) -> Any:
    keep = (a[0] >= b[0]) | isnan(a[0])
    gap = -abs(a[0] - b[0])
    # A real s is at least 1. A complex one can cancel, and then the smallest term counts.
    scale = where(a[0] == b[0], 1, exp(gap)) if isinstance(a[1], Complex) else exp_of_gap(gap)
    return where(keep, a[0], b[0]), where(keep, a[1], b[1]) + where(keep, b[1], a[1]) * scale


def _logarithm(state: Any) -> Any:
    m, s = state
    if isinstance(s, Complex):
        return Complex(m + log(abs(s)), where(isnan(m), m, angle(s.real, s.imag) + 0))
    return m + log(s)


LOGSUMEXP = Reduction(
    name="logsumexp",
    identity=(-math.inf, 1),
    lift=_lift_exponential,
    combine=_combine_exponentials,
    finish=_logarithm,
)


#: The softmax does not depend on what is subtracted, so no derivative flows through this.
_PEAKS = built_in(AMAX, "peak", derivative=[[lambda row, g: row.x.like(0)]])


def _rule(row: Row, g: Value) -> Value:
    """The softmax. From the rounded result, a large logarithm would lose the sum."""
    x = row.x
    real = x.real if isinstance(x, Complex) else x
    top = row.reduce(_PEAKS, real)
    term: Value = exp(selected(row.mask, real - top))
    if isinstance(x, Complex):
        term = where(real == -math.inf, 0, Complex(cos(x.imag), -sin(x.imag))) * term
    mass = where(top == math.inf, 1, row.reduce(SUMS, term))  # finite elements then get 0
    return g * (quotient(term, mass) if isinstance(x, Complex) else term * (1 / mass))


def _promoting(name: str, input: torch.dtype, dtype: torch.dtype | None) -> torch.dtype | None:
    return torch.float32 if dtype is None and is_integral(input) else floating(name, input, dtype)


def _out_keeping_parts(input: torch.dtype, out: torch.dtype) -> torch.dtype | None:
    return out if out.is_complex or (out.is_floating_point and not input.is_complex) else None


LOGSUMEXPS = built_in(
    LOGSUMEXP,
    derivative=[[_rule]],
    takes_dtype=True,
    check_dtype=_promoting,
    out_dtype=_out_keeping_parts,
)


logsumexp = function_of(
    LOGSUMEXPS, "log(sum(exp(x))) of the elements that `where` selects, without overflow."
)
