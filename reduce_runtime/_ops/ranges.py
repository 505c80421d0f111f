"""Definitions that stay in range: the plain state, and beside it the same at other scales.

Each expression here is part of the numerical contract.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from reduce_runtime._compiler.formula import Value, current
from reduce_runtime._compiler.specialize import as_list, traced
from reduce_runtime._reduction import Ranged, Reduction
from reduce_runtime.scalar import Complex, Scalar, isnan, sqrt, where
from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._scaling import is_finite, smallest_normal, underflowing
from reduce_runtime.scalar._value import default_float

#: Scaled down by this, 2^50 squares of any size add up in range. Scaled up, none underflows.
_SHIFT = {Type.F32: 90, Type.F64: 600}


def _by_part(function: Callable[..., Scalar], *values: Value) -> Value:
    if isinstance(values[0], Complex):
        return Complex(function(*(x.real for x in values)), function(*(x.imag for x in values)))
    return function(*values)


def _scaled(x: Value, degree: int) -> Value:
    """What a value of this degree in the elements becomes when they are scaled up, or down."""
    for _ in range(abs(degree)):
        x = x * 2.0 ** (_SHIFT[default_float.get()] * (1 if degree > 0 else -1))
    return x


def at_three_scales(
    plain: Reduction, fields: Sequence[int], results: Sequence[int], squares: bool = False
) -> Ranged:
    """A reduction whose state's fields and whose results have these degrees in the elements.

    The second copy of the state is that of the elements scaled down. If the first result comes
    from a sum of `squares`, which can underflow, a third is that of the elements scaled up.
    """
    n = len(fields)

    def run(stage: Callable[..., Any], *states: Sequence[Value], **numbers: Any) -> list[Value]:
        named = {k: x for k, x in numbers.items() if k in inspect.signature(stage).parameters}
        returned = stage(*(tuple(s) if s[1:] else s[0] for s in states), **named)
        return [traced(plain.name, x) for x in as_list(returned)]

    def widen(state: Sequence[Value], **params: Scalar) -> list[Value]:
        signs = (0, -1, 1)[: 2 + squares]
        return [_scaled(x, sign * d) for sign in signs for x, d in zip(state, fields, strict=True)]

    def settled(state: Sequence[Value], down: Sequence[Value], *up: Sequence[Value]) -> Any:
        """While a field is finite its second copy is made from it, so that `widen` is exact."""

        def choose(x: Scalar, made: Scalar, computed: Scalar) -> Scalar:
            return where(is_finite(x), made, computed) if x.type.is_float else x

        triples = zip(state, widen(state)[n:], down, strict=False)
        return (*state, *(_by_part(choose, *triple) for triple in triples), *(up[0] if up else ()))

    def copies(state: Sequence[Value]) -> list[Sequence[Value]]:
        return [state[at : at + n] for at in range(0, len(state), n)]

    def lift(x: Value) -> Any:
        return settled(*(run(plain.lift, [_scaled(x, sign)]) for sign in (0, -1, 1)[: 2 + squares]))

    def combine(a: Any, b: Any, na: Scalar, nb: Scalar) -> Any:
        pairs = zip(copies(a), copies(b), strict=True)
        return settled(*(run(plain.combine, *pair, na=na, nb=nb) for pair in pairs))

    def finish(state: Any, count: Scalar, correction: Any = None) -> Any:
        own, down, *up = (
            run(plain.finish, copy, count=count, correction=correction) for copy in copies(state)
        )
        chosen = [
            _by_part(lambda y, z: where(is_finite(y) | isnan(z), y, z), y, _scaled(z, degree))
            for y, z, degree in zip(own, down, results, strict=True)
        ]
        if squares:
            # Each square loses at most half the smallest subnormal, which only now can show.
            least = count.to(own[0].dtype) * smallest_normal(own[0])
            lost = (own[0] < (least if results[0] == 2 else sqrt(least))) & is_finite(up[0][0])
            chosen[0] = where(lost, _scaled(up[0][0], -results[0]), chosen[0])
        return tuple(chosen)

    return Ranged(
        name=plain.name,
        params=plain.params,
        identity=tuple(as_list(plain.identity)) * (2 + squares),
        lift=lift,
        combine=combine,
        finish=finish,
        plain=plain,
        widen=widen,
        needed=lambda dtype: dtype != torch.float16,
        least_trusted=lambda *params: 2.0**-30 * squares,
    )


def is_plain() -> bool:
    """Within a formula: whether to leave out what only keeps it in range.

    What is left must give the same bits unless some operation overflows or underflows.
    """
    trace = current.get()
    trace.ranged = True
    return trace.plain


def alarming(x: Scalar, doubt: Scalar) -> Scalar:
    """x, by way of an underflow where `doubt` holds. So a plain formula gives up on a row."""
    return x - underflowing(abs(x) + 1, doubt)
