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
from reduce_runtime._override.audit.ledger import thread, with_serving
from reduce_runtime._override.routes import reductions
from reduce_runtime._override.routes.route import Route
from reduce_runtime._runtime.modes import is_unwatched


def _only_in(rows: Tensor, x: Tensor) -> Tensor:
    """x, with a gradient of -0.0 outside these rows. Adding that changes no bit, as +0.0 would."""
    negated = -x
    return -torch.where(rows, negated, negated.detach())


def _ours_at_extremes(
    name: str, down: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any
) -> Any:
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
    ours = with_serving(True, reductions.ROUTES[name].serve, _only_in(rows, x), *args, **kwargs)
    pairs = zip(as_list(ours), as_list(down(_only_in(~rows, x), *args, **kwargs)), strict=True)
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
