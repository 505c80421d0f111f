"""How a gamma or beta value x moves with its shape a, while its quantile stays.

In y = log x, or logit x, the density is log-concave. dy/da is the integral of log x less its mean,
times the density over that at y, from y away from the mode. The trapezoidal rule gives it, after a
double-exponential substitution. A gamma value is the limit of a beta value with a large b.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from reduce_runtime._compiler.formula import kept, total
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime.scalar import Scalar, exp, expm1, log, log1p, maximum, sqrt, where
from reduce_runtime.scalar import _coefficients as fits
from reduce_runtime.scalar._gamma import digamma_gap
from reduce_runtime.scalar._math import horner

#: The rule's first node, its step and its number of nodes, by whether it is for float64.
_RULES = {False: (-2.75, 3 / 16, 32), True: (-3.625, 5 / 64, 96)}


def _expm1_gap(t: Scalar) -> Scalar:
    """e^t - 1 - t, to a small relative error."""
    return where(abs(t) < 0.34, t * t * horner(fits.EXPM1[t.type], t), expm1(t) - t)


def _slope(node: Scalar, x: Scalar, shape: Scalar, both: Scalar | None = None) -> Scalar:
    """x dy/da. `both` is a + b, whose rounding may have lost b."""
    b = math.inf if both is None else maximum(both - shape, shape * 2.0**-60)
    p, q = (0, 1) if both is None else (x, 1 - x)
    pull = x if both is None else b * x
    # A small a or b makes its tail long. Below the mode, a recurrence raises a by 1.
    below = (shape + 1) * q > pull + p
    a = where(below, shape + 1, shape)
    tilt, gap = a * q - pull, digamma_gap(a, b)
    excess = kept(gap + where(tilt < a / 2, log1p(-tilt / a), log(pull + a * p) - log(a)))
    rate = abs(tilt) + where(below, 0, p) + 1.5 * sqrt((pull + a * p) * q)
    first, step, _ = _RULES[x.dtype is torch.float64]
    fading = exp(-(first + step * node))
    distance = exp(first + step * node - fading)
    t = kept(distance) * kept(where(below, -1, 1) / rate)
    if both is None:
        term, bend, rest = excess + t, x * _expm1_gap(t), x.like(0)
    else:
        # Above it, adding a multiple of the density's derivative cancels the long tail.
        rest, z = kept(where(below, 0, (gap + log1p(b / a)) / b)), q * expm1(-t)
        term = excess - log1p(z) + rest * (tilt + (pull + a * p) * z / (1 + z))
        bend = (a + b) * log1p(q * _expm1_gap(-p * t) + p * _expm1_gap(q * t))
    density = exp(tilt * t - bend)
    area = total(where(density == 0, 0, term * density) * kept(distance * (1 + fading) * step))
    lowered = (1 / (shape + b) - excess - (pull + shape * p) * (area / rate)) * (x / shape)
    return where(x == 0, 0, where(below, lowered, area * (x / rate) + rest * x))


_SLOPE = Formula("shape_gradient", _slope)


def of_sample(x: Tensor, *shapes: Tensor) -> Tensor:
    """dx/da for a gamma value and a. For a beta value, a and a + b, that over 1 - x."""
    x, *others = torch.broadcast_tensors(x, *shapes)
    nodes = torch.arange(_RULES[x.dtype is torch.float64][2], dtype=x.dtype, device=x.device)
    return apply(_SLOPE, (nodes.view(-1, *[1] * x.ndim), x, *others), (0,), False, None, (), None)[
        0
    ]
