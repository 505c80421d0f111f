"""The reductions of torch.linalg.

Each expression of a definition, as it is spelled here, is part of the numerical contract.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._compiler.formula import SUM, Value
from reduce_runtime._ops.core import ranges
from reduce_runtime._ops.core.arguments import Dims, check_number, check_tensor, resolve_aliases
from reduce_runtime._ops.core.arrays import takes_arrays
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.ranges import SAFELY_LARGE, alarming, ranged, scaled, scaled_down
from reduce_runtime._ops.core.reduction_interface import floating, floating_input, wider
from reduce_runtime._ops.core.reduction_op import Reduce, Row, Rule, built_in, conjugate
from reduce_runtime._ops.reductions.extremes import shared
from reduce_runtime._reduction import Ranged, Reduction, same
from reduce_runtime.scalar import Complex, Scalar, isnan, maximum, minimum, pow, sqrt, where
from reduce_runtime.scalar._complex import magnitude_squared, ratio, unit
from reduce_runtime.scalar._scaling import smallest_normal, underflowing

VECDOT = replace(
    SUM,
    name="vecdot",
    lift=lambda x, y: (x.conj() if isinstance(x, Complex) else x) * y,
    result_dtype=same,
)


NORM_1 = Reduction(name="vector_norm", identity=0, lift=lambda x: abs(x), combine=SUM.combine)


def _lift_squares(x: Value) -> Any:
    """A state is a sum of squares: of the elements, of them scaled down, and of them scaled up."""
    plain, down, up = (magnitude_squared(scaled(x, sign)) for sign in (0, -1, 1))
    return plain, scaled_down(plain, 2, down), up


def _add_squares(a: Any, b: Any) -> Any:
    total = a[0] + b[0]
    return total, scaled_down(total, 2, a[1] + b[1]), a[2] + b[2]


def _finish_squares(state: Any, count: Scalar) -> Scalar:
    plain, down, up = map(sqrt, state)
    return ranges.unless_underflowed(ranges.unless_overflowed(plain, down), up, 1, count)


NORM_2 = ranged(
    replace(NORM_1, lift=magnitude_squared, finish=sqrt),
    least_trusted=SAFELY_LARGE,
    identity=(0, 0, 0),
    lift=_lift_squares,
    combine=_add_squares,
    finish=_finish_squares,
    widen=lambda state: [scaled(state[0], degree) for degree in (0, -2, 2)],
)
NORM_0 = replace(
    NORM_1,
    lift=lambda x: (x != 0).to(torch.int64),
    result_dtype=lambda dtype: dtype.to_real(),
    order_free=True,
)
NORM_MAX = replace(NORM_1, combine=maximum, order_free=True)
NORM_MIN = replace(NORM_MAX, identity=math.inf, combine=minimum)


def _term(x: Value, ord: Scalar) -> Scalar:
    """`pow` selects 0 for a tiny result and raises no underflow, so raise one here."""
    term = pow(abs(x), ord)
    return term + underflowing(abs(x), term == 0)


def _is_lost(total: Scalar, count: Scalar) -> Scalar:
    return (total == math.inf) | (total < count.to(total.dtype) * smallest_normal(total))


def _root(total: Scalar, count: Scalar, ord: Scalar) -> Scalar:
    return pow(total + underflowing(total, _is_lost(total, count)), 1 / ord)


def _join_powers(a: Any, b: Any, ord: Scalar) -> Any:
    """A state is the plain sum, the element with the largest term, and the sum over that term."""
    keep = where(ord > 0, a[1] >= b[1], a[1] <= b[1]) | isnan(a[1])
    lead, other = where(keep, a[1], b[1]), where(keep, b[1], a[1])
    share = where(lead == other, 1, pow(other / lead, ord))
    return a[0] + b[0], lead, where(keep, a[2], b[2]) + where(keep, b[2], a[2]) * share


def _finish_powers(state: Any, count: Scalar, ord: Scalar) -> Scalar:
    total, lead, shares = state
    lost = _is_lost(total, count) & (lead > 0) & (lead < math.inf)
    return pow(where(lost, shares, total), 1 / ord) * where(lost, lead, 1)


NORM_P = Ranged(
    name=NORM_1.name,
    identity=(0, 0, 0),
    lift=lambda x, ord: (pow(abs(x), ord), abs(x), 1.0),
    combine=_join_powers,
    finish=_finish_powers,
    params=("ord",),
    plain=replace(NORM_1, lift=_term, finish=_root, params=("ord",)),
    widen=lambda state, ord: (state[0], pow(state[0], 1 / ord), state[0].like(1)),
    widens_exactly=False,
    needed=lambda dtype: True,
    least_trusted=lambda ord: 2.0 ** (-60 / max(ord, 1)) if 0 < ord < 1000 else math.inf,
)


def _extreme_rule(row: Row, g: Scalar) -> Value:
    size = abs(row.x)
    return shared(row, g, (size == row.results[0]) | isnan(size)) * unit(row.x)


def share_power(size: Scalar, norm: Scalar, ord: Scalar, plain: bool = False) -> Scalar:
    """(size / norm)^(ord - 1), or 0 for a zero. Where the ratio underflows, its root does not."""
    share, exponent = ratio(size, norm), ord - 1
    tiny = (share < smallest_normal(share)) & (size > 0) & (norm > 0)
    if plain:
        share = alarming(share, tiny)
    else:
        root = sqrt(where(tiny, size, 1)) / sqrt(where(tiny, norm, 1))
        share, exponent = where(tiny, root, share), where(tiny, 2 * exponent, exponent)
    return where(share == 0, 0, pow(where(share == 0, 1, share), exponent))


def _power_rule(row: Row, g: Scalar) -> Value:
    size, norm = abs(row.x), row.results[0]
    power = share_power(size, norm, row.params[0], row.is_plain())
    return where((size == 0) | (norm == 0), 0, g * unit(row.x) * power)


def _only_widens(name: str, input: torch.dtype, dtype: torch.dtype | None) -> torch.dtype | None:
    floating_input(name, input, dtype)
    if dtype is not None and dtype != input and not wider(dtype, input):
        raise RuntimeError(
            f"{name}(): dtype {dtype} must be the input's {input}, or a wider "
            f"{'complex' if input.is_complex else 'floating'} one"
        )
    return dtype


def _norm(reduction: Reduction, key: str, rule: Rule, **rules: Any) -> Reduce:
    return built_in(
        reduction,
        key and f"vector_norm_{key}",
        derivative=[[rule]],
        takes_dtype=True,
        check_dtype=_only_widens,
        empty_errors=(RuntimeError, RuntimeError),
        **rules,
    )


_ZERO = _norm(NORM_0, "0", lambda row, g: row.x.like(0))
_ONE = _norm(NORM_1, "1", lambda row, g: g * unit(row.x))
EUCLIDEAN = _norm(NORM_2, "2", lambda row, g: g * ratio(row.x, row.results[0]))
_LARGEST = _norm(NORM_MAX, "inf", _extreme_rule, needs_elements=lambda ord: True)
_SMALLEST = _norm(NORM_MIN, "-inf", _extreme_rule, needs_elements=lambda ord: True)


def _norm_of_order(dims: Any, params: Sequence[float]) -> Reduce | None:
    """The orders that have a definition of their own. Dynamo cannot guard on a dict key of inf."""
    (ord,) = params
    if abs(ord) == math.inf:
        return _LARGEST if ord > 0 else _SMALLEST
    return EUCLIDEAN if ord == 2 else _ONE if ord == 1 else _ZERO if ord == 0 else None


_NORMS = _norm(
    NORM_P,
    "",
    _power_rule,
    aten=(),
    defaults={"ord": 2},
    choose=_norm_of_order,
    needs_elements=lambda ord: ord < 0,
)
_VECDOTS = built_in(
    VECDOT,
    derivative=[[lambda row, g: conjugate(g) * row.inputs[1], lambda row, g: g * row.inputs[0]]],
    aten=("linalg_vecdot",),
    inputs=2,
    takes_dtype=True,
    check_dtype=floating,
)


def vector_norm(
    input: Tensor | None = None,
    ord: float = 2,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    where: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The `ord`-norm over `dims`. The input may also be named `x`, as torch's is."""
    if aliases:
        if input is None:
            input = aliases.pop("x", None)
        dims, keepdim = resolve_aliases("vector_norm", dims, keepdim, aliases)
    if type(ord) is not int:
        ord = check_number("vector_norm", "ord", ord)
    return apply(_NORMS, (input,), dims, keepdim, dtype, (ord,), out, backend, where)[0]


@takes_arrays
def vecdot(
    x: Tensor,
    y: Tensor,
    *,
    dim: int | Sequence[int] = -1,
    dtype: torch.dtype | None = None,
    where: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The sum of conj(x) * y over `dim` of their broadcast shape, with no temporary."""
    dims: Dims = dim
    for key, value in aliases.items():
        if key not in ("dims", "axis"):
            raise TypeError(f"vecdot() got an unexpected keyword argument {key!r}")
        if dim != -1 or len(aliases) > 1:
            raise TypeError("vecdot(): give only one of dims, dim and axis")
        dims = value
    if dims is None:
        raise TypeError("vecdot(): dim must be an int or a tuple of ints, got None")
    check_tensor("vecdot", "x", x)
    check_tensor("vecdot", "y", y)
    if x.dtype != y.dtype and dtype is None:
        raise RuntimeError(f"vecdot(): x is {x.dtype} and y is {y.dtype}; they must have one dtype")
    return apply(_VECDOTS, (x, y), dims, False, dtype, (), out, backend, where)[0]
