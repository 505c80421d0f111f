"""Operators in which torch multiplies an infinity by the zero of a term that is absent.

Such a term is 0 here. Every other is computed by torch's steps in torch's order, which decide the
bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import scalar as s
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.losses import times
from reduce_runtime._override.audit.ledger import with_serving
from reduce_runtime._override.operators import Operator, device_of
from reduce_runtime._override.routes.elementwise import Serve, prepare, prepared_route
from reduce_runtime._override.routes.functions import FLOATING, Function
from reduce_runtime._override.routes.route import MEAN, NONE, from_parts
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.call import Saved
from reduce_runtime.scalar import Scalar, maximum, where
from reduce_runtime.scalar._normal import log_ndtr

_NLL_LOSS = Operator("aten::nll_loss_nd")
_WITH_LOGITS = Operator("aten::binary_cross_entropy_with_logits")


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _kl_div(x: Tensor, target: Tensor, reduction: int = MEAN, log_target: bool = False) -> Tensor:
    if log_target:
        gap = (target - x).masked_fill((target == -math.inf) & ~x.isnan(), 0)
        return _reduced(target.exp() * gap, reduction)
    cross = target * x.masked_fill((target == 0) & x.isinf(), 0)
    return _reduced(target.xlogy(target) - cross, reduction)


def _nll_loss(x: Tensor, target: Tensor, weight: Tensor | None = None, *rest: Any) -> Any:
    if weight is None:
        return NotImplemented
    absent = (weight == 0).view(-1, *[1] * (x.ndim - 2)) & x.isinf()
    return _NLL_LOSS.run_generic(x.masked_fill(absent, 0), target, weight, *rest)


def _at_infinity(loss: Scalar, x: Scalar, target: Scalar, weight: Any, positive: Any) -> Scalar:
    """An infinite logit is certain of one class, and only the other's term is left."""
    if_true = target if positive is None else times(target, positive)
    missed = where((x > 0) & (if_true == if_true), 1 - target, if_true)  # a NaN weight stays
    missed = missed if weight is None else times(missed, weight)
    return where(abs(x) == math.inf, times(missed, abs(x)), loss)


def _with_logits(
    x: Tensor, target: Tensor, weight: Any = None, positive: Any = None, reduction: int = MEAN
) -> Tensor:
    losses = _WITH_LOGITS.run_generic(x, target, weight, positive, NONE)
    args = losses, x, target, weight, positive
    mended = prepare(_WITH_LOGITS.name, _at_infinity, False, *args)(*args)
    return _reduced(mended.to(losses.dtype), reduction)


def _logaddexp(a: Scalar, b: Scalar, exp: Function = s.exp, scale: float = 1) -> Scalar:
    return maximum(a, b) + s.log1p(exp(where(a == b, 0, -abs(a - b)))) * scale


def _share(exp: Callable[[Tensor], Tensor], k: int, g: Tensor, *inputs: Tensor) -> Tensor:
    """Where the odds overflow they are a constant, so that the share's own derivative is 0."""
    gap = inputs[1 - k] - inputs[k]
    overflows = exp(gap.detach()).isinf()
    return g / (1 + exp(gap.masked_fill(overflows, 0)).masked_fill(overflows, math.inf))


def _xlogy_slope(plus_one: bool, k: int, g: Tensor, x: Tensor, y: Tensor) -> Tensor:
    pole = -1 if plus_one else 0
    if k == 0:
        xlogy = torch.special.xlog1py if plus_one else torch.xlogy
        return xlogy(g, y).masked_fill((x == 0) & (y <= pole), 0)
    scaled = g * x
    # A 0-dim y would raise the quotient's dtype if the mask gave it dims.
    absent = (x == 0) & (y == pole) if y.ndim else (x == 0).all() & (y == pole)
    return scaled / (y + 1 if plus_one else y).masked_fill(absent, 1)


def _log_ndtr_slope(k: int, g: Tensor, x: Tensor) -> Tensor:
    """No term is absent here, but torch's releases round this formula differently."""
    return g / math.sqrt(2 * math.pi) * (torch.special.log_ndtr(x) + x.pow(2) / 2).neg().exp()


#: Each function, and `slope(k, g, *inputs)`: g times the derivative by input k.
_SLOPES: dict[str, tuple[Function, Function]] = {
    "logaddexp": (_logaddexp, partial(_share, torch.exp)),
    "logaddexp2": (
        lambda a, b: _logaddexp(a, b, s.exp2, math.log2(math.e)),
        partial(_share, partial(torch.pow, 2)),
    ),
    "xlogy": (FLOATING["xlogy"], partial(_xlogy_slope, False)),
    "special_xlog1py": (FLOATING["special_xlog1py"], partial(_xlogy_slope, True)),
    "special_log_ndtr": (log_ndtr, _log_ndtr_slope),
}


class _WithSlopes(Formula):
    """Its derivatives are calls of torch's operators, which are served in their turn."""

    def saves(self, call: Any, inputs: Sequence[Tensor], results: Any) -> range:
        return range(len(inputs))

    def gradients(self, saved: Saved, grads: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        slope, inputs = _SLOPES[self.name][1], saved.tensors()[0]
        # torch's order, which is that of the sums in a second derivative.
        order = reversed(range(len(inputs)))
        return [slope(k, grads[0], *inputs) if needed[k] else None for k in order][::-1]

    def tangents(self, saved: Saved, tangents: Sequence[Any]) -> list[Tensor]:
        slope = partial(with_serving, False, _SLOPES[self.name][1])
        inputs, (result,) = saved.tensors()
        terms = [slope(k, t, *inputs) for k, t in enumerate(tangents) if t is not None]
        return [sum(terms[1:], terms[0]).to(result.dtype)]


@functools.cache
def _formula(name: str, dtype: torch.dtype) -> Formula:
    key = f"aten::{name} {dtype}"
    return _WithSlopes(name, _SLOPES[name][0], key, result_dtype=lambda *_: dtype, whole=True)


def _prepare_with_slopes(name: str, *args: Any) -> Serve:
    plain = prepare(name, _SLOPES[name][0], False, *args)
    dtype, device = torch.result_type(args[0], args[-1]), device_of(args, {})

    def serve(*args: Any, out: Any = None) -> Tensor:
        if out is not None:
            return plain(*args, out=out)
        wide = accumulator(dtype)
        inputs = [
            x.to(device) if isinstance(x, Tensor) else torch.full((), x, dtype=wide, device=device)
            for x in args
        ]
        return apply(_formula(name, dtype), tuple(inputs), (), True, wide)[0]

    has_floats = any(isinstance(x, Tensor) and x.is_floating_point() for x in args)
    return serve if has_floats and not dtype.is_complex else plain


ROUTES = {
    **{n: prepared_route(partial(_prepare_with_slopes, n), above_autograd=True) for n in _SLOPES},
    "kl_div": from_parts(_kl_div, above_autograd=True, above_vmap=True),
    "nll_loss_nd": from_parts(_nll_loss, above_autograd=True, above_vmap=True),
    _WITH_LOGITS.name: from_parts(_with_logits),
}
