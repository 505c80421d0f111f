"""Reductions whose derivatives, by torch's formulas, lose a result that is in range."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._compiler.specialize import as_list
from reduce_runtime._override.ledger import thread, with_serving
from reduce_runtime._override.routes import reductions
from reduce_runtime._override.routes.route import Route
from reduce_runtime._runtime.modes import is_unwatched


def _ours_at_extremes(
    name: str, down: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """torch's formula divides by a power of the result. Rows where that is extreme get our own."""
    is_norm = "norm" in name
    order, dims = (*args, None, None)[:2] if is_norm else (None, (*args, None)[0])
    differentiated = (x.requires_grad and torch.is_grad_enabled()) or _private.in_dual_level()
    if (
        thread.serving
        or not (differentiated and x.is_floating_point() and x.numel())
        or type(x) not in (Tensor, torch.nn.Parameter)
        or (is_norm and order in (None, 0, 1, 2, math.inf, -math.inf))
    ):
        return down(x, *args, **kwargs)
    ours = partial(with_serving, True, reductions.ROUTES[name].serve, x, *args, **kwargs)
    can_ask = x.is_cpu and is_unwatched(x)  # a device is never waited for
    first = down(x, *args, **kwargs) if can_ask else ours()
    size, power = as_list(first)[0].detach(), max(abs(order - 1), 1) if order else 1
    limit = 2.0 ** int(0.85 * math.frexp(torch.finfo(x.dtype).max)[1] / power)
    extreme = (size > limit) | ((size <= 1 / limit) & (size > 0))
    if can_ask and not extreme.any():
        return first
    reduced = [dim % max(x.ndim, 1) for dim in dims] if dims else range(x.ndim)
    rows = extreme.reshape([1 if dim in reduced else n for dim, n in enumerate(x.shape)])
    theirs = down(torch.where(rows, x.detach(), x), *args, **kwargs)
    pairs = zip(as_list(ours() if can_ask else first), as_list(theirs), strict=True)
    results = tuple(torch.where(extreme, a, b) for a, b in pairs)
    return results if results[1:] else results[0]


ROUTES = {
    # torch's start from the rounded result, and that of prod changes if any row holds a zero.
    **{
        name: Route(reductions.ROUTES[name].serve, above_autograd=True)
        for name in ("logsumexp", "prod")
    },
    **{
        name: reductions.ROUTES[name]._replace(around=partial(_ours_at_extremes, name))
        for name in ("std", "std_mean", "linalg_vector_norm", "norm")
    },
}
