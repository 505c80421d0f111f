"""The `reductions` group: aten's reductions and losses, in terms of ours."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import _ops as rr
from reduce_runtime import _private
from reduce_runtime._compiler.specialize import as_list
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.reduction_op import REDUCTIONS, Reduce
from reduce_runtime._override.audit import exact
from reduce_runtime._override.audit.ledger import thread, with_serving
from reduce_runtime._override.operators import Operator
from reduce_runtime._override.routes.route import MEAN, NONE, SUM, Check, Route, Serve, on_top
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.modes import is_unwatched

aten = torch.ops.aten

_INFINITIES = (math.inf, -math.inf)


def _norm(x: Tensor, p: float | None = 2, *args: Any, out: Any = None, **kwargs: Any) -> Tensor:
    if p in _INFINITIES and x.is_complex():
        # It looks for the elements whose abs equals the result, and ours may differ in a bit.
        raise NotImplementedError("torch's gradient of a complex infinity norm needs its own abs")
    return rr.vector_norm(x, 2 if p is None else p, *args, out=out, **kwargs)


def _vdot(x: Tensor, y: Tensor, out: Any = None) -> Tensor:
    if x.ndim != 1 or x.shape != y.shape or x.dtype != y.dtype or x.dtype == torch.bool:
        raise RuntimeError("it needs two vectors of one length and numeric dtype")
    if x.is_floating_point() or x.is_complex():
        return rr.vecdot(x, y, out=out)
    return rr.sum(x * y, dtype=x.dtype, out=out)


def _dot(x: Tensor, y: Tensor, out: Any = None) -> Tensor:
    return _vdot(x.conj(), y, out)


def _trace(x: Tensor, out: Any = None) -> Tensor:
    if x.ndim != 2:
        raise RuntimeError("it needs a matrix")
    return rr.sum(x.diagonal(), out=out)


def _foreach_norm(tensors: list[Tensor], ord: float = 2, dtype: Any = None) -> list[Tensor]:
    return [_norm(x, ord, dtype=dtype) for x in tensors]


def _foreach_max(tensors: list[Tensor]) -> list[Tensor]:
    return [rr.max(x) for x in tensors]


def _loss(name: str) -> Serve:
    """The loss of each element, which is torch's or another group's, then our sum or mean."""
    unreduced = getattr(aten, name).default
    arguments = Operator(f"aten::{name}").arguments
    at = [argument.name for argument in arguments].index("reduction")
    defaults = [argument.default_value for argument in arguments]

    def loss(*written: Any) -> Any:
        args = [*written, *defaults[len(written) :]]
        if args[at] == NONE:
            return NotImplemented
        final, args[at] = rr.mean if args[at] == MEAN else rr.sum, NONE
        losses = with_serving(False, unreduced, *args)
        return final(losses) if isinstance(losses, Tensor) else (final(losses[0]), *losses[1:])

    return loss


def _total_weight(target: Tensor, kept: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return rr.count_nonzero(kept)
    return rr.sum(weight[target * kept], where=kept, dtype=accumulator(weight.dtype))


def _reduce_targets(
    losses: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """Ignored targets are left out, not added as zeros, so padding cannot move the bits."""
    target = target.long() if target.ndim == losses.ndim else target.long().squeeze()
    kept = target != ignore_index
    total = _total_weight(target, kept, weight)
    if weight is None:
        # Asking is free on the CPU, and saves packing the losses.
        asks = kept.is_cpu and not _private.transforms_active()
        where = None if asks and total.item() == kept.numel() else kept
        loss = (rr.sum if reduction == SUM else rr.mean)(losses, where=where)
    else:
        loss = rr.sum(losses, where=kept, dtype=accumulator(losses.dtype))
        loss = (loss if reduction == SUM else loss / total).to(losses.dtype)
    return loss, total.to(losses.dtype)


def _nll_loss(
    unreduced: Any, x: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int
) -> Any:
    if reduction == NONE:
        return NotImplemented
    losses, _ = unreduced(x, target, weight, NONE, ignore_index)
    return _reduce_targets(losses, target, weight, reduction, ignore_index)


def _nll_loss_backward(
    backward: Any,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total: Tensor,
) -> Tensor:
    """torch saves the total weight in the input's dtype, where 65,536 targets can be infinity."""
    dtype, wide = x.dtype, accumulator(x.dtype)
    if dtype != wide:
        total = _total_weight(target.long(), target != ignore_index, weight).to(wide)
        grad, x, weight = grad.to(wide), x.to(wide), None if weight is None else weight.to(wide)
    return backward(grad / total, x, target, weight, SUM, ignore_index, total).to(dtype)


def _fused_cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    """torch_musa sends `cross_entropy` of a matrix here."""
    if reduction == NONE:
        return NotImplemented
    unreduced = aten._fused_cross_entropy_loss_2d_forward
    losses = with_serving(False, unreduced, x, target, weight, NONE, ignore_index, label_smoothing)
    return _reduce_targets(losses, target, weight, reduction, ignore_index)[0]


def _only_in(rows: Tensor, x: Tensor) -> Tensor:
    """x, with a gradient of -0.0 outside these rows. Adding that changes no bit, as +0.0 would."""
    negated = -x
    return -torch.where(rows, negated, negated.detach())


def _ours_at_extremes(name: str, down: Serve, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch's formula divides by a power of the result. Rows where that is extreme get our own."""
    order, dims = (*args, None, None)[:2] if "norm" in name else (None, (*args, None)[0])
    order = 2 if order is None else order
    reverse = x.requires_grad and torch.is_grad_enabled() and (order != 2 or "std" in name)
    if (
        thread.serving
        or not ((reverse or _private.in_dual_level()) and x.is_floating_point() and x.numel())
        or not (type(x) in (Tensor, torch.nn.Parameter) or hasattr(x, "placements"))
        or order in (0, 1, math.inf, -math.inf)
    ):
        return down(x, *args, **kwargs)
    theirs = down(x, *args, **kwargs)
    exponent = 0.85 * math.frexp(torch.finfo(x.dtype).max)[1] / max(abs(order - 1), 1)
    limit = float(f"{2**exponent:.4g}")  # a C library's last digits are its own
    size = as_list(theirs)[0].detach()
    extreme = (size > limit) | ((size <= 1 / limit) & ((size > 0) | (order < 0)))
    if x.is_cpu and is_unwatched(x) and not extreme.any():  # a device is never waited for
        return theirs
    rows = extreme
    for dim in sorted(dim % x.ndim for dim in dims) if dims and 0 < rows.ndim < x.ndim else ():
        rows = rows.unsqueeze(dim)
    ours = with_serving(True, ROUTES[name].serve, _only_in(rows, x), *args, **kwargs)
    pairs = zip(as_list(ours), as_list(down(_only_in(~rows, x), *args, **kwargs)), strict=True)
    results = tuple(torch.where(extreme, a, b) for a, b in pairs)
    return results if results[1:] else results[0]


def with_plain_zeros(down: Serve, given: Any) -> Any:
    """On CUDA alone, torch's gradient is a product with a mask, and so -0.0 or NaN outside it."""
    tensors = as_list(given)
    if thread.serving or not any(x.is_cuda and x.requires_grad for x in tensors):
        return down(given)
    with torch.no_grad():
        pairs = zip(tensors, as_list(down(given)), strict=True)
        masks = [(x == y) | (x.isnan() & y.isnan()) for x, y in pairs]
    # Autograd runs later calls first, and must add a shared input's gradients in order.
    masked = [x.where(masks.pop(), x.detach()) for x in reversed(tensors)][::-1]
    return down(masked[0] if isinstance(given, Tensor) else masked)


#: The other losses call aten's sum or mean themselves.
_LOSSES = (
    *("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"),
    *("multi_margin_loss", "multilabel_margin_loss_forward"),
)
#: torch's rules for dims and shapes are ours too, so only a new dtype or rank needs its check.
_route = partial(Route, check=Check.DTYPE)


def _along(record: Reduce) -> Serve:
    """aten gives even a single dim as a list, and `apply` looks an int up sooner."""

    def serve(
        x: Tensor, dims: Any = None, keepdim: bool = False, *, dtype: Any = None, out: Any = None
    ) -> Tensor:
        dims = dims[0] if dims and len(dims) == 1 else dims
        return apply(record, (x,), dims, keepdim, dtype, (), out)[0]

    return serve


def _logsumexp(x: Tensor, dims: Any, keepdim: bool = False, *, out: Any = None) -> Tensor:
    """Of integers, torch's has the default dtype, and ours is always float32."""
    dtype = torch.get_default_dtype() if out is None and exact.integers(x) else None
    return rr.logsumexp(x, dims, keepdim, dtype=dtype, out=out)


def _reduction(name: str, function: Serve) -> Route:
    if name in ("linalg_vecdot", "nanmean"):  # torch builds these from parts, and rounds between
        return on_top(function)
    # torch's derivatives start from the rounded result, and prod's changes if any row holds a zero.
    if name in ("logsumexp", "prod"):
        return Route(_logsumexp if name == "logsumexp" else function, above_autograd=True)
    if name in ("std", "std_mean", "linalg_vector_norm", "norm"):
        return _route(function, around=partial(_ours_at_extremes, name))
    return _route(_along(REDUCTIONS[name]) if name in ("sum", "mean") else function)


ROUTES = {
    **{
        name: _reduction(name, getattr(rr, function))
        for function, record in REDUCTIONS.items()
        for name in record.interface.aten
    },
    **{name: _reduction(name, _norm) for name in ("linalg_vector_norm", "norm")},
    **{name: Route(_loss(name)) for name in _LOSSES},
    **{
        f"{name}_forward": Route(
            partial(_nll_loss, getattr(aten, f"{name}_forward").default), above_vmap=True
        )
        for name in ("nll_loss", "nll_loss2d")
    },
    **{
        f"{name}_backward": Route(
            partial(_nll_loss_backward, getattr(aten, f"{name}_backward").default),
            leaves=lambda *args, **outs: args[4] != MEAN,
        )
        for name in ("nll_loss", "nll_loss2d")
    },
    "_fused_cross_entropy_loss_2d_forward": Route(_fused_cross_entropy),
    "dot": Route(_dot, above_vmap=True),
    "vdot": Route(_vdot, above_vmap=True),
    "trace": _route(_trace),
    "_foreach_norm.Scalar": Route(_foreach_norm),
    "_foreach_max.default": Route(_foreach_max, around=with_plain_zeros),
    "max.default": _route(rr.max, around=with_plain_zeros),
    "min.default": _route(rr.min, around=with_plain_zeros),
}
