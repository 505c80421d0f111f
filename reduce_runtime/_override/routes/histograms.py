"""`histogram` and `histogramdd`, also on devices, where torch has neither."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime._override.audit.ledger import with_serving
from reduce_runtime._override.routes.route import Check, Route, check_shape
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.capture import table_on


def _columns(x: Tensor, bins: list[int], *others: Tensor | None) -> Tensor:
    if not x.is_floating_point() or any(y is not None and y.dtype != x.dtype for y in others):
        raise RuntimeError("histogram(): the input, edges and weight need one floating dtype")
    if x.ndim < 2 or not 0 < len(bins) == x.shape[-1] or min(bins) < 1:
        raise RuntimeError(f"histogram(): each column of {tuple(x.shape)} needs bins, got {bins}")
    return x.reshape(-1, len(bins)).T.contiguous()


def _edges(x: Tensor, bins: list[int], range: Any = None, **unused: Any) -> list[Tensor]:
    """For each column, `linspace` over its range."""
    columns, edges = _columns(x, bins), []
    if range is not None and len(range) != 2 * len(bins):
        raise RuntimeError(f"histogram(): range needs two ends for each column, got {range}")
    for k, (column, count) in enumerate(zip(columns, bins, strict=True)):
        ends = range[2 * k : 2 * k + 2] if range else rr.aminmax(column) if x.numel() else (0, 1)
        low, high = map(float, ends)
        if not -math.inf < low <= high < math.inf:
            raise RuntimeError(
                f"histogram(): the range from {low} to {high} is empty or not finite"
            )
        low, high = (low - 0.5, high + 0.5) if low == high else (low, high)
        steps = with_serving(
            False, torch.linspace, low, high, count + 1, dtype=x.dtype, device="cpu"
        )
        edges.append(table_on(x.device, steps))
    return edges


def _counts(x: Tensor, edges: list[Tensor], weight: Any = None, density: bool = False) -> Tensor:
    """Only the last bin holds its right edge. A key past all bins takes what lies outside."""
    shape = [len(ends) - 1 if ends.ndim == 1 else 0 for ends in edges]
    columns = _columns(x, shape, weight, *edges)
    keys, inside = columns.new_zeros((), dtype=torch.int64), columns.new_ones((), dtype=torch.bool)
    for column, ends, count in zip(columns, edges, shape, strict=True):
        keys = keys * count + torch.searchsorted(ends[1:-1].contiguous(), column, right=True)
        inside = inside & (column >= ends[0]) & (column <= ends[-1])
    size, wide = math.prod(shape), accumulator(x.dtype)
    keys = keys.where(inside, size)
    if weight is None:
        totals = keys.bincount(minlength=size + 1).to(wide)
    else:
        check_shape("histogram(): weight", weight, x.shape[:-1])
        totals = rr.reduce_by("sum", weight.flatten(), keys, size + 1, dtype=wide)
    totals = totals[:size].view(shape)
    if density:
        totals = totals / rr.sum(totals).expand(shape)
        for dim, ends in enumerate(edges):
            totals = totals / ends.to(wide).diff().view(-1, *[1] * (len(shape) - 1 - dim))
    return totals.to(x.dtype, copy=True)


def _even_counts(x: Tensor, bins: list[int], range: Any = None, **options: Any) -> Tensor:
    return _counts(x, _edges(x, bins, range), **options)


def _histogram(x: Tensor, bins: Any = 100, range: Any = None, **options: Any) -> Any:
    if options.get("weight") is not None:
        check_shape("histogram(): weight", options["weight"], x.shape)
        options["weight"] = options["weight"].flatten()
    column = x.reshape(-1, 1)
    edges = bins.clone() if isinstance(bins, Tensor) else _edges(column, [bins], range)[0]
    return _counts(column, [edges], **options), edges


_route = partial(Route, check=Check.NONE)

ROUTES = {
    "histogram": _route(_histogram),
    "_histogramdd_bin_edges": _route(_edges),
    "_histogramdd_from_bin_cts": _route(_even_counts),
    "_histogramdd_from_bin_tensors": _route(_counts),
}
