"""Sums, means and products.

Each expression of a definition, as it is spelled here, is part of the numerical contract.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._compiler.formula import SUM, Value, is_integral, plus_zero
from reduce_runtime._ops.core.ranges import ranged, scaled, scaled_down, unless_overflowed
from reduce_runtime._ops.core.reduction_interface import floating, floating_input, function_of
from reduce_runtime._ops.core.reduction_op import Reduce, Row, Rule, built_in, conjugate
from reduce_runtime._ops.core.scheduled_op import with_dims
from reduce_runtime._reduction import Ranged, Reduction, same
from reduce_runtime._runtime.call import Saved
from reduce_runtime.scalar import Complex, Scalar, isnan, maximum, where
from reduce_runtime.scalar._complex import quotient
from reduce_runtime.scalar._scaling import exponent_of, ldexp, split


def finish_mean(total: Any, count: Scalar) -> Any:
    return plus_zero(total) / count


def _lift_factor(x: Scalar) -> tuple[Scalar, Scalar]:
    """A state (m, e) stands for m * 2^e, so a product has the plain digits at any size."""
    fraction, exponent = split(x)
    return fraction, exponent.to(torch.int64)


def _multiply(a: Any, b: Any) -> tuple[Scalar, Scalar]:
    product = a[0] * b[0]
    carries = abs(product) >= 2
    return where(carries, product * 0.5, product), a[1] + b[1] + carries


def _add_twice(a: Any, b: Any) -> Any:
    """A state is a sum, and that of the elements scaled down."""
    total = a[0] + b[0]
    return total, scaled_down(total, 1, a[1] + b[1])


def _finish_twice(state: Any, count: Scalar) -> Any:
    return unless_overflowed(finish_mean(state[0], count), finish_mean(state[1], count))


def _twice(total: Value) -> Any:
    return total, scaled(total, -1)


MEAN = ranged(
    Reduction(name="mean", identity=0, combine=SUM.combine, finish=finish_mean),
    least_trusted=0,
    identity=(0, 0),
    lift=_twice,
    combine=_add_twice,
    finish=_finish_twice,
    widen=lambda state: _twice(*state),
)
PROD = Ranged(
    name="prod",
    identity=(1, 0),
    lift=_lift_factor,
    combine=_multiply,
    finish=lambda state: ldexp(*state),
    plain=Reduction(name="prod", identity=1, combine=lambda a, b: a * b, order_free=is_integral),
    widen=lambda state: _lift_factor(*state),
    needed=lambda dtype: dtype.is_floating_point,
)
NANSUM = replace(SUM, name="nansum", lift=lambda x: where(isnan(x), 0, x))
_NANMEAN = Reduction(
    name="nanmean",
    identity=(0, 0),
    lift=lambda x: (where(isnan(x), 0, x), (~isnan(x)).to(torch.int64)),
    combine=lambda a, b: (a[0] + b[0], a[1] + b[1]),
    finish=lambda state: finish_mean(*state),
)


def _with_count(sums: Any, count: Scalar) -> Any:
    return sums[0], count, sums[1]


NANMEAN: Ranged = ranged(
    _NANMEAN,
    least_trusted=0,
    identity=(0, 0, 0),
    lift=lambda x: NANMEAN.widen(_NANMEAN.lift(x)),
    combine=lambda a, b: _with_count(_add_twice(a[::2], b[::2]), a[1] + b[1]),
    finish=lambda state: _finish_twice(state[::2], state[1]),
    widen=lambda state: _with_count(_twice(state[0]), state[1]),
)


def mean_rule(row: Row, g: Value) -> Value:
    return g / maximum(row.count(), 1)


def _nansum_rule(row: Row, g: Value) -> Value:
    return g * ~isnan(row.x)


def _prod_rule(row: Row, g: Value) -> Value:
    """The product of the other elements is that of the nonzero ones, times that of the zeros.

    The product of one zero or two is written in sums, which keep its derivatives.
    """
    zero = row.x == 0
    nonzero, zeros = where(zero, 1, row.x), where(zero, row.x, 0)
    others, lone = row.count(zero) - zero, row.reduce(SUMS, zeros) - zeros
    pair = (lone * lone - (row.reduce(SUMS, zeros * zeros) - zeros * zeros)) * 0.5
    of_zeros = where(others == 0, 1, where(others == 1, lone, where(others == 2, pair, 0)))
    if isinstance(row.x, Complex) or row.is_plain():
        return g * conjugate(quotient(row.reduce(PRODS, nonzero), nonzero) * of_zeros)
    exponent = exponent_of(nonzero)
    fraction = ldexp(nonzero, -exponent)
    rest = row.reduce(_FRACTIONS, nonzero) / fraction * of_zeros
    return g * ldexp(rest, row.reduce(_EXPONENTS, nonzero) - exponent)


def _fraction_rule(row: Row, g: Value) -> Value:
    return g * (row.results[0] / row.x)


def _part_of_product(name: str, part: int, **rules: Any) -> Reduce:
    shared: dict[str, Any] = {"identity": PROD.identity, "lift": PROD.lift, "combine": PROD.combine}
    return built_in(Reduction(name=name, finish=lambda state: state[part], **shared), name, **rules)


_FRACTIONS = _part_of_product("prod_fraction", 0, derivative=[[_fraction_rule]])
_EXPONENTS = _part_of_product("prod_exponent", 1)


class _Sum(Reduce):
    def gradients(
        self, saved: Saved, grads: Sequence[Tensor | None], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """A view where that will do. To differentiate one, torch would use a sum of its own."""
        call, (g,), (shape, dtype, _) = saved.call, grads, saved.outlines[0]
        # A subclass may lack the view: a DTensor cannot expand a dim that is sharded.
        if type(g) is not Tensor or call.masked or g.dtype != dtype or torch.is_grad_enabled():
            return super().gradients(saved, grads, needed)
        return (with_dims(call, g).expand(shape),)


def _total(reduction: Reduction, rule: Rule, kind: type[Reduce] = Reduce) -> Reduce:
    return built_in(
        reduction,
        kind=kind,
        derivative=[[rule]],
        takes_dtype=True,
        variants={"dtype": replace(reduction, result_dtype=same)},
        out_dtype=lambda input, out: out,
    )


def _average(reduction: Reduction, rule: Rule, check_dtype: Any) -> Reduce:
    return built_in(
        reduction,
        derivative=[[rule]],
        takes_dtype=True,
        check_dtype=check_dtype,
        out_dtype=lambda input, out: None if is_integral(input) or is_integral(out) else out,
    )


SUMS = _total(SUM, lambda row, g: g, _Sum)
PRODS = _total(PROD, _prod_rule)
MEANS = _average(MEAN, mean_rule, floating)
_NANSUMS = _total(NANSUM, _nansum_rule)
_NANMEANS = _average(
    NANMEAN, lambda row, g: _nansum_rule(row, g / row.count(~isnan(row.x))), floating_input
)


sum = function_of(SUMS, "The sum over `dims`, of the elements that `where` selects.")
mean = function_of(
    MEANS, "The sum over `dims` of the elements that `where` selects, divided once by their count."
)
prod = function_of(PRODS, "The product over `dims`.")
nansum = function_of(_NANSUMS, "The sum with each NaN taken as zero.")
nanmean = function_of(_NANMEANS, "The mean of the elements that are not NaN.")
