"""Assignments at indices that may repeat, in the group `scatter`. The last value stays.

Every repeat is given the last one's value, so torch's kernel may write them in any order.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._ops.nn.matmul import broadcast
from reduce_runtime._ops.sequences import scatter
from reduce_runtime._ops.sequences.groups import check_range
from reduce_runtime._override.audit import exact
from reduce_runtime._override.routes.route import Route, edited
from reduce_runtime._runtime.planner import contiguous_strides

aten = torch.ops.aten


def _last_equal(keys: Tensor) -> Tensor:
    """For each key, the position of the last one in its row that equals it."""
    keys = keys.contiguous()
    ordered, positions = keys.sort(stable=True)
    return positions.gather(-1, torch.searchsorted(ordered, keys, right=True) - 1)


def _index_put(
    x: Tensor, indices: Any, values: Tensor, adds: bool = False, *_: bool, out: Any = None
) -> Tensor:
    by_dim = exact.indices_by_dim(indices)
    try:
        broadcast("index_put", "indices of", *[index.shape for index in by_dim.values()])
    except RuntimeError as error:
        raise IndexError(error) from None
    if adds:
        return scatter.index_put(x, indices, values, out=out)
    keys = x.new_zeros((), dtype=torch.int64)
    for dim, index in by_dim.items():
        keys = keys * x.shape[dim] + index.to(x.device, torch.int64) % max(x.shape[dim], 1)
    # As in NumPy, indexed dims that are not neighbours go first.
    at = min(by_dim) if max(by_dim) - min(by_dim) < len(by_dim) else 0
    others = [n for dim, n in enumerate(x.shape) if dim not in by_dim]
    values = values.to(x.device).expand(*others[:at], *keys.shape, *others[at:])
    last = values.flatten(at, at + keys.ndim - 1).index_select(at, _last_equal(keys.flatten()))
    return edited(x, out, aten.index_put_, indices, last.view(values.shape))


def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor, out: Any = None) -> Tensor:
    last = source.index_select(dim, _last_equal(index))
    return edited(x, out, aten.index_copy_, dim, index, last)


def _put(x: Tensor, index: Tensor, source: Tensor, adds: bool = False, out: Any = None) -> Any:
    if source.numel() != index.numel():
        raise IndexError(f"put(): there are {source.numel()} values for {index.numel()} indices")
    if adds and out is x and not x.is_contiguous():  # flattening it would copy it
        check_range("index_put", index, -x.numel(), x.numel())
        steps = zip(contiguous_strides(x.shape), x.shape, strict=True)
        places = [index.flatten() // step % size for step, size in steps]
        return scatter.index_put(x, places, source.flatten(), out=x)
    if adds:
        flat = x.flatten()
        in_place = flat if out is x else None
        total = scatter.index_put(flat, [index.flatten()], source.flatten(), out=in_place)
        return x if out is x else edited(x, out, aten.copy_, total.view(x.shape))
    last = source.flatten()[_last_equal(index.flatten() % max(x.numel(), 1))]
    return edited(x, out, aten.put_, index, last)


def _scatter(
    x: Tensor, dim: int, index: Tensor, source: Any, reduce: str | None = None, out: Any = None
) -> Any:
    if reduce is None:
        last = source.gather(dim, _last_equal(index.movedim(dim, -1)).movedim(-1, dim))
        return edited(x, out, aten.scatter_, dim, index, last)
    if not isinstance(source, Tensor):
        source = x.new_full((), source).expand(index.shape)
    kind = {"add": "sum", "multiply": "prod"}[reduce]
    return scatter.scatter_reduce(x, dim, index, source, kind, out=out)


_assigning = partial(Route, indexed=True)

ROUTES = {
    "_index_put_impl": _assigning(_index_put, leaves=exact.SOMETIMES["_index_put_impl"]),
    "index_copy": _assigning(_index_copy, leaves=exact.SOMETIMES["index_copy"]),
    "put": _assigning(_put, leaves=exact.SOMETIMES["put"]),
    "scatter": _assigning(_scatter, leaves=exact.SOMETIMES["scatter"]),
}
