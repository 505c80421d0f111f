"""aten's reductions and losses, in terms of ours.

Each function takes the arguments of every overload of its operator, and `out` and `backend`. To
raise is to decline: torch's kernel then serves the call, or raises an error of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import _functions as rr
from reduce_runtime import _out
from reduce_runtime._gate import is_plain
from reduce_runtime._reduction import accumulator

aten = torch.ops.aten

#: The values of a loss's `reduction` argument.
NONE, MEAN, SUM = range(3)
_INFINITIES = (math.inf, -math.inf)


def _norm(x: Tensor, p: float | None = 2, *args: Any, **kwargs: Any) -> Tensor:
    if p in _INFINITIES and x.is_complex():
        # It looks for the elements whose abs equals the result, and ours may differ in a bit.
        raise NotImplementedError("torch's gradient of a complex infinity norm needs its own abs")
    return rr.vector_norm(x, 2 if p is None else p, *args, **kwargs)


def _vdot(x: Tensor, y: Tensor, **kwargs: Any) -> Tensor:
    if x.ndim != 1 or x.shape != y.shape or x.dtype != y.dtype or x.dtype == torch.bool:
        raise RuntimeError("it needs two vectors of one length and numeric dtype")
    if x.is_floating_point() or x.is_complex():
        return rr.vecdot(x, y, **kwargs)
    return rr.sum(x * y, dtype=x.dtype, **kwargs)


def _dot(x: Tensor, y: Tensor, **kwargs: Any) -> Tensor:
    return _vdot(x.conj(), y, **kwargs)


def _trace(x: Tensor, **kwargs: Any) -> Tensor:
    if x.ndim != 2:
        raise RuntimeError("it needs a matrix")
    return rr.sum(x.diagonal(), **kwargs)


def _foreach_norm(
    tensors: list[Tensor], ord: float = 2, dtype: Any = None, *, out: None, backend: str
) -> list[Tensor]:
    return [_norm(x, ord, dtype=dtype, backend=backend) for x in tensors]


def _foreach_max(tensors: list[Tensor], *, out: None, backend: str) -> list[Tensor]:
    return [rr.max(x, backend=backend) for x in tensors]


def _written(results: tuple[Tensor, ...], out: Any) -> tuple[Tensor, ...]:
    if out is None:
        return results
    _out.check("loss", out, [result.dtype for result in results], results[0].device)
    return _out.fill("loss", out, results)


def _loss(name: str) -> Callable[..., Any]:
    """torch's loss of each element, then our sum or mean."""
    unreduced = getattr(aten, name).default
    arguments = unreduced._schema.arguments
    at = [argument.name for argument in arguments].index("reduction")
    defaults = [argument.default_value for argument in arguments]

    def loss(*given: Any, out: Any, backend: str) -> Any:
        args = [*given, *defaults[len(given) :]]
        if args[at] == NONE:
            return NotImplemented
        final, args[at] = rr.mean if args[at] == MEAN else rr.sum, NONE
        losses = unreduced(*args)
        if isinstance(losses, Tensor):
            return final(losses, out=out, backend=backend)
        return _written((final(losses[0], backend=backend), *losses[1:]), out)

    return loss


def _nll_loss(
    unreduced: Callable[..., Any],
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    *,
    out: Any,
    backend: str,
) -> Any:
    """Ignored targets are left out, not added as zeros, so padding cannot move the bits."""
    if reduction == NONE:
        return NotImplemented
    losses, _ = unreduced(input, target, weight, NONE, ignore_index)
    target = target.long() if target.ndim == losses.ndim else target.long().squeeze()
    kept = target != ignore_index
    final = rr.sum if reduction == SUM else rr.mean
    if weight is None:
        weights = rr.count_nonzero(kept, backend=backend)
        # Asking is free on the CPU, and saves packing the losses.
        whole = kept.is_cpu and is_plain(kept) and weights.item() == kept.numel()
        loss = final(losses, where=None if whole else kept, backend=backend)
    else:
        total = partial(rr.sum, where=kept, dtype=accumulator(input.dtype), backend=backend)
        loss, weights = total(losses), total(weight[target * kept])
        loss = (loss if reduction == SUM else loss / weights).to(input.dtype)
    return _written((loss, weights.to(input.dtype)), out)


_SAME_NAME = (
    *("sum", "mean", "prod", "nansum", "nanmean", "logsumexp", "any", "all", "count_nonzero"),
    *("amax", "amin", "aminmax", "max", "min", "argmax", "argmin"),
    *("var", "std", "var_mean", "std_mean"),
)
#: The other losses call aten's sum or mean themselves.
_LOSSES = (
    *("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"),
    *("multi_margin_loss", "multilabel_margin_loss_forward"),
)

#: By operator, or by one overload of it. NotImplemented means that the call reduces nothing.
SPELLINGS: dict[str, Callable[..., Any]] = {
    **{name: getattr(rr, name) for name in _SAME_NAME},
    **{name: _loss(name) for name in _LOSSES},
    "nll_loss_forward": partial(_nll_loss, aten.nll_loss_forward.default),
    "nll_loss2d_forward": partial(_nll_loss, aten.nll_loss2d_forward.default),
    "linalg_vector_norm": _norm,
    "linalg_vecdot": rr.vecdot,
    "norm": _norm,
    "dot": _dot,
    "vdot": _vdot,
    "trace": _trace,
    "_foreach_norm.Scalar": _foreach_norm,
    "_foreach_max.default": _foreach_max,
}

#: torch builds these from other operators, above autograd, and rounds in between.
COMPOSITES = ("linalg_vecdot", "nanmean")
#: vmap would rewrite these into others.
UNBATCHED = (*COMPOSITES, "dot", "vdot", "nll_loss_forward", "nll_loss2d_forward")
