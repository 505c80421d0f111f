"""Variances and standard deviations.

Each expression of a definition, as it is spelled here, is part of the numerical contract.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_compiling

from reduce_runtime._compiler.formula import Value
from reduce_runtime._compiler.specialize import parts_of
from reduce_runtime._ops.core import ranges
from reduce_runtime._ops.core.arguments import Dims, check_bool, check_number, resolve_aliases
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.ranges import SAFELY_LARGE, alarming, by_part, ranged, scaled
from reduce_runtime._ops.core.reduction_interface import Returned, floating, published
from reduce_runtime._ops.core.reduction_op import Row, Rule, built_in
from reduce_runtime._ops.reductions.sums import MEAN, MEANS, finish_mean, mean_rule
from reduce_runtime._reduction import Ranged, Reduction
from reduce_runtime._warn import warn
from reduce_runtime.scalar import Complex, Scalar, maximum, sqrt, where
from reduce_runtime.scalar._complex import magnitude_squared, ratio
from reduce_runtime.scalar._scaling import exponent_of, is_finite, power_of_two


def _lift_moments(x: Any) -> Any:
    """The mean as a high and a low part, and the sum of squared deviations from it."""
    return x, x.like(0), 0.0


def _combine_moments(a: Any, b: Any, na: Scalar, nb: Scalar) -> Any:
    na, nb = na.to(a[2].dtype), nb.to(a[2].dtype)
    d = (b[0] - a[0]) + (b[1] - a[1])
    w = nb / (na + nb)
    t = a[1] + d * w
    hi = a[0] + t
    return hi, t - (hi - a[0]), (a[2] + b[2]) + magnitude_squared(d) * (na * w)


def _variance(state: Any, count: Scalar, correction: Scalar) -> Scalar:
    squares = state[2]
    # A lone infinity or NaN has met no combine to spoil its squares.
    for part in parts_of([state[0]]):
        squares = where(abs(part) < math.inf, squares, math.nan)
    return squares / maximum(count - correction, 0)


_VAR = Reduction(
    name="var",
    identity=(math.nan, 0, 0),
    lift=_lift_moments,
    combine=_combine_moments,
    finish=_variance,
    params=("correction",),
)
_STD = replace(
    _VAR,
    name="std",
    finish=lambda state, count, correction: sqrt(_variance(state, count, correction)),
)


def _combine_in_range(a: Any, b: Any, na: Scalar, nb: Scalar) -> Any:
    """The fourth field is the third for elements scaled up, or once that has overflowed, down."""
    hi, lo, squares = _combine_moments(a, b, na, nb)
    na, nb = na.to(squares.dtype), nb.to(squares.dtype)
    w, finite = nb / (na + nb), squares < math.inf
    scale = where(finite, scaled(1.0, 1), scaled(1.0, -1))
    d = (b[0] * scale - a[0] * scale) + (b[1] - a[1]) * scale
    left, right = (where(~finite & (x[2] < math.inf), scaled(x[2], -2), x[3]) for x in (a, b))
    # If the means are too far apart to subtract, the spread dwarfs the low part.
    far = scaled(a[0] * scale + d * w, 1)
    lo = by_part(lambda hi, lo: where(is_finite(hi), lo, 0), hi, lo)
    hi = by_part(lambda hi, far: where(is_finite(hi), hi, far), hi, far)
    return hi, lo, squares, (left + right) + magnitude_squared(d) * (na * w)


def _in_range(plain: Reduction, degree: int) -> Ranged:
    def finish(state: Any, count: Scalar, correction: Scalar) -> Scalar:
        hi, lo, squares, other = state
        unscaled, down, up = (
            plain.finish((hi, lo, x), count, correction)
            for x in (squares, ranges.scaled_down(squares, 2, other), other)
        )
        bounded = ranges.unless_overflowed(unscaled, down, degree)
        return ranges.unless_underflowed(bounded, up, degree, count)

    return ranged(
        plain,
        least_trusted=SAFELY_LARGE,
        identity=(*plain.identity, 0),
        lift=lambda x: (*_lift_moments(x), 0.0),
        combine=_combine_in_range,
        finish=finish,
        widen=lambda state, correction: (*state, scaled(state[2], 2)),
    )


def _with_mean(spread: Ranged) -> Ranged:
    """The mean comes from sums of its own, so that it has the bits of a call to mean."""
    plain = replace(
        spread.plain,
        name=f"{spread.name}_mean",
        identity=(math.nan, 0, 0, 0),
        lift=lambda x: (*_lift_moments(x), x),
        combine=lambda a, b, na, nb: (*_combine_moments(a, b, na, nb), a[3] + b[3]),
        finish=lambda state, count, correction: (
            spread.plain.finish(state, count, correction),
            finish_mean(state[3], count),
        ),
    )

    def joined(moments: Any, sums: Any) -> Any:
        return *moments[:3], sums[0], moments[3], sums[1]

    def moments(state: Any) -> Any:
        return *state[:3], state[4]

    return ranged(
        plain,
        least_trusted=SAFELY_LARGE,
        identity=joined(spread.identity, MEAN.identity),
        lift=lambda x: joined(spread.lift(x), MEAN.lift(x)),
        combine=lambda a, b, na, nb: joined(
            spread.combine(moments(a), moments(b), na, nb), MEAN.combine(a[3::2], b[3::2])
        ),
        finish=lambda state, count, correction: (
            spread.finish(moments(state), count, correction),
            MEAN.finish(state[3::2], count),
        ),
        widen=lambda state, correction: joined(
            spread.widen(state[:3], correction), MEAN.widen(state[3:])
        ),
    )


VAR, STD = _in_range(_VAR, 2), _in_range(_STD, 1)
VAR_MEAN, STD_MEAN = _with_mean(VAR), _with_mean(STD)


def _per_freedom(row: Row, g: Scalar) -> Scalar:
    return g / maximum(row.count() - row.params[0], 0)


def _var_rule(row: Row, g: Scalar) -> Value:
    factor, mean = _per_freedom(row, 2 * g), row.reduce(MEANS, row.x)
    if isinstance(mean, Complex):
        return factor * (row.x - mean)
    if row.is_plain():
        return factor * (row.x - alarming(mean, ranges.is_huge(mean)))
    deviation, share = ranges.deviation_in_range(row.x, mean)
    return (factor / share) * deviation


def _std_rule(row: Row, g: Scalar) -> Value:
    """It does not change with the elements' scale, so an extreme row is brought near 1."""
    spread, mean = row.results[0], row.reduce(MEANS, row.x)
    extreme = (spread > 2.0**40) | ((spread < 2.0**-40) & (spread > 0))
    if row.is_plain():
        return _per_freedom(row, ratio(g, alarming(spread, extreme))) * (row.x - mean)
    scale = where(extreme, power_of_two(-exponent_of(spread), spread.type), 1)
    return _per_freedom(row, ratio(g, spread * scale)) * (row.x * scale - mean * scale)


def _precision_of_out(input: torch.dtype, out: torch.dtype) -> torch.dtype | None:
    if not input.is_complex:
        return out if out.is_floating_point and input.is_floating_point else None
    return {torch.float32: torch.complex64, torch.float64: torch.complex128}.get(out)


class _Function(Protocol[Returned]):
    def __call__(
        self,
        input: Tensor,
        dims: Dims = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
        dtype: torch.dtype | None = None,
        where: Tensor | None = None,
        out: Tensor | Sequence[Tensor] | None = None,
        backend: str | None = None,
        **aliases: Any,
    ) -> Returned: ...


def _function_of(definition: Reduction, rules: Sequence[Rule], doc: str) -> Any:
    """List its record, given a rule for each result, and return its public function."""
    name = definition.name
    record = built_in(
        definition,
        derivative=[[rule] for rule in rules],
        takes_dtype=True,
        defaults={"correction": 1},
        check_dtype=floating,
        out_dtype=_precision_of_out,
    )

    def function(
        input: Tensor,
        dims: Dims = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
        dtype: torch.dtype | None = None,
        where: Tensor | None = None,
        out: Tensor | Sequence[Tensor] | None = None,
        backend: str | None = None,
        **aliases: Any,
    ) -> Any:
        if unbiased is None and isinstance(dims, bool) and not aliases:  # var(input, unbiased)
            dims, unbiased = None, dims
        if "ddof" in aliases:  # NumPy's name
            if correction is not None:
                raise TypeError(f"{name}(): give only one of correction and ddof")
            correction = aliases.pop("ddof")
        if aliases:
            dims, keepdim = resolve_aliases(name, dims, keepdim, aliases)
        if unbiased is not None:
            check_bool(name, "unbiased", unbiased)
            if correction is not None:
                raise TypeError(f"{name}(): give only one of unbiased and correction")
            correction = int(unbiased)
        elif correction is None:
            correction = 1
        elif type(correction) is not int:
            correction = check_number(name, "correction", correction)
        results = apply(record, (input,), dims, keepdim, dtype, (correction,), out, backend, where)
        if not is_compiling():
            count, outputs = math.prod(input.shape), math.prod(results[0].shape)
            # A symbolic size is not compared, which would tie a trace to it.
            if type(count) is int and correction >= 0 and count <= correction * outputs:
                warn(
                    f"{name}(): degrees of freedom is <= 0; correction, here {correction}, should "
                    "be less than the number of elements reduced"
                )
        return results if results[1:] else results[0]

    return published(function, name, doc)


var: _Function[Tensor] = _function_of(
    VAR,
    [_var_rule],
    "The squared deviations from the mean, over the count less `correction` (by default 1).",
)
std: _Function[Tensor] = _function_of(
    STD, [_std_rule], "The square root of `var`, taken before any narrowing."
)
var_mean: _Function[tuple[Tensor, Tensor]] = _function_of(
    VAR_MEAN, [_var_rule, mean_rule], "The bits of `var` and of `mean`, in one pass."
)
std_mean: _Function[tuple[Tensor, Tensor]] = _function_of(
    STD_MEAN, [_std_rule, mean_rule], "The bits of `std` and of `mean`, in one pass."
)
