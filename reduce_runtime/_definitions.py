"""The built-in reductions. Each expression, as spelled here, is part of the numerical contract."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from reduce_runtime._ir import LOAD_TYPES
from reduce_runtime._reduction import Reduction
from reduce_runtime.scalar import (
    Complex,
    Scalar,
    exp,
    isnan,
    log,
    maximum,
    minimum,
    pow,
    sqrt,
    where,
)
from reduce_runtime.scalar._math import exp_of_gap
from reduce_runtime.scalar._trig import angle, cos_sin


def same(dtype: torch.dtype) -> torch.dtype:
    return dtype


def _exact(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _as_loaded(dtype: torch.dtype) -> torch.dtype:
    """The narrowest compute type that holds every value, for reductions that only compare."""
    return LOAD_TYPES[dtype].dtype


def _add(a: Any, b: Any) -> Any:
    return a + b


def _plus_zero(total: Any) -> Any:
    """-0.0 becomes +0.0."""
    if isinstance(total, Complex):
        return Complex(total.real + 0, total.imag + 0)
    return total + 0 if total.type.is_float else total


def _mean(total: Any, count: Scalar) -> Any:
    return _plus_zero(total) / count


SUM = Reduction(name="sum", identity=0, combine=_add, finish=_plus_zero, order_free=_exact)
MEAN = Reduction(name="mean", identity=0, combine=_add, finish=_mean)
PROD = Reduction(name="prod", identity=1, combine=lambda a, b: a * b, order_free=_exact)
NANSUM = replace(SUM, name="nansum", lift=lambda x: where(isnan(x), 0, x))
NANMEAN = Reduction(
    name="nanmean",
    identity=(0, 0),
    lift=lambda x: (where(isnan(x), 0, x), (~isnan(x)).to(torch.int64)),
    combine=lambda a, b: (a[0] + b[0], a[1] + b[1]),
    finish=lambda state: _mean(*state),
)
VECDOT = replace(
    SUM,
    name="vecdot",
    lift=lambda x, y: (x.conj() if isinstance(x, Complex) else x) * y,
    result_dtype=same,
)

AMAX = Reduction(
    name="amax",
    identity=-math.inf,
    combine=maximum,
    dtype=_as_loaded,
    result_dtype=same,
    order_free=True,
)
AMIN = replace(AMAX, name="amin", identity=math.inf, combine=minimum)
#: max(t) and min(t): amax and amin, but for how torch differentiates them at a NaN.
MAX_ALL, MIN_ALL = replace(AMAX, name="max"), replace(AMIN, name="min")
AMINMAX = replace(
    AMAX,
    name="aminmax",
    identity=(math.inf, -math.inf),
    lift=lambda x: (x, x),
    combine=lambda a, b: (minimum(a[0], b[0]), maximum(a[1], b[1])),
)


def _search(name: str, identity: float, holds: Callable[[Scalar, Scalar], Scalar]) -> Reduction:
    def combine(a: Any, b: Any) -> Any:
        keep = holds(a[0], b[0])
        if a[0].type.is_float:
            keep = keep | isnan(a[0])
        return where(keep, a[0], b[0]), where(keep, a[1], b[1])

    return Reduction(
        name=name,
        identity=(identity, 0),
        lift=lambda x, index: (x, index),
        combine=combine,
        dtype=_as_loaded,
        result_dtype=(same, torch.int64),
    )


MAX = _search("max", -math.inf, lambda a, b: a >= b)
MIN = _search("min", math.inf, lambda a, b: a <= b)
ARGMAX = replace(MAX, name="argmax", finish=lambda state: state[1], result_dtype=torch.int64)
ARGMIN = replace(MIN, name="argmin", finish=lambda state: state[1], result_dtype=torch.int64)


def unsigned(extreme: Reduction) -> Reduction:
    """For uint64, which loads as int64: with the top bit flipped, signed order is its order."""
    top = -(2**63)

    def finish(state: Any) -> Any:
        if isinstance(state, Scalar):
            return state ^ top
        second = state[1] ^ top if extreme is AMINMAX else state[1]
        return extreme.finish((state[0] ^ top, second))

    if extreme.lift in (MAX.lift, MIN.lift):
        return replace(extreme, lift=lambda x, index: (x ^ top, index), finish=finish)
    return replace(extreme, lift=lambda x: extreme.lift(x ^ top), finish=finish)


ANY = Reduction(
    name="any",
    identity=False,
    combine=lambda a, b: a | b,
    dtype=torch.bool,
    result_dtype=lambda dtype: dtype if dtype == torch.uint8 else torch.bool,
    order_free=True,
)
ALL = replace(ANY, name="all", identity=True, combine=lambda a, b: a & b)
COUNT_NONZERO = Reduction(
    name="count_nonzero",
    identity=0,
    lift=lambda x: x.to(torch.int64),
    combine=_add,
    dtype=torch.bool,
    order_free=True,
)


def _parts(x: Any) -> list[Scalar]:
    return [x.real, x.imag] if isinstance(x, Complex) else [x]


def _times_conjugate(x: Any) -> Scalar:
    return x.real * x.real + x.imag * x.imag if isinstance(x, Complex) else x * x


def _lift_moments(x: Any) -> Any:
    """The mean as a high and a low part, and the sum of squared deviations from it."""
    return x, x.like(0), 0.0


def _combine_moments(a: Any, b: Any, na: Scalar, nb: Scalar) -> Any:
    na, nb = na.to(a[2].dtype), nb.to(a[2].dtype)
    d = (b[0] - a[0]) + (b[1] - a[1])
    w = nb / (na + nb)
    t = a[1] + d * w
    hi = a[0] + t
    return hi, t - (hi - a[0]), (a[2] + b[2]) + _times_conjugate(d) * (na * w)


def _variance(state: Any, count: Scalar, correction: Scalar) -> Scalar:
    squares = state[2]
    for part in _parts(state[0]):  # a lone infinity or NaN has met no combine to spoil its squares
        squares = where(abs(part) < math.inf, squares, math.nan)
    return squares / maximum(count - correction, 0)


VAR = Reduction(
    name="var",
    identity=(math.nan, 0, 0),
    lift=_lift_moments,
    combine=_combine_moments,
    finish=_variance,
    params=("correction",),
)
STD = replace(
    VAR,
    name="std",
    finish=lambda state, count, correction: sqrt(_variance(state, count, correction)),
)


def _with_mean(spread: Reduction) -> Reduction:
    """The mean comes from a sum of its own, so that it has the bits of a call to mean."""
    return replace(
        spread,
        name=f"{spread.name}_mean",
        identity=(math.nan, 0, 0, 0),
        lift=lambda x: (*_lift_moments(x), x),
        combine=lambda a, b, na, nb: (*_combine_moments(a, b, na, nb), a[3] + b[3]),
        finish=lambda state, count, correction: (
            spread.finish(state, count, correction),
            _mean(state[3], count),
        ),
    )


VAR_MEAN, STD_MEAN = _with_mean(VAR), _with_mean(STD)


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

NORM_1 = Reduction(name="vector_norm", identity=0, lift=lambda x: abs(x), combine=_add)
NORM_2 = replace(NORM_1, lift=_times_conjugate, finish=sqrt)
NORM_0 = replace(
    NORM_1,
    lift=lambda x: (x != 0).to(torch.int64),
    result_dtype=lambda dtype: dtype.to_real(),
    order_free=True,
)
NORM_MAX = replace(NORM_1, combine=maximum, order_free=True)
NORM_MIN = replace(NORM_MAX, identity=math.inf, combine=minimum)
NORM_P = replace(
    NORM_1,
    lift=lambda x, ord: pow(abs(x), ord),
    finish=lambda total, ord: pow(total, 1 / ord),
    params=("ord",),
)
#: The orders that have a definition of their own.
NORMS = {0: NORM_0, 1: NORM_1, 2: NORM_2, math.inf: NORM_MAX, -math.inf: NORM_MIN}
