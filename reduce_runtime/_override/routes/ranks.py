"""What follows from putting values in order: medians, modes and unique values.

As in `sort`, every NaN is larger than every number, and equal values keep their order.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._override.audit import exact
from reduce_runtime._override.routes.indexing import sort
from reduce_runtime._override.routes.reductions import with_plain_zeros
from reduce_runtime._override.routes.route import Check, Route
from reduce_runtime._reduction import accumulator


def _picked(
    pick: Callable[[Tensor], Tensor], x: Tensor, dim: int = -1, keepdim: bool = False
) -> tuple[Tensor, ...]:
    """The values and indices at the position that `pick` gives for each row."""
    rows = x.movedim(dim, -1) if x.ndim else x.view(1)
    at = pick(rows)
    results = rows.gather(-1, at), at
    return tuple((y.movedim(-1, dim) if keepdim and x.ndim else y[..., 0]).clone() for y in results)


def _at_rank(rows: Tensor, rank: Tensor, find: Callable[[], Tensor]) -> Tensor:
    """A CPU finds the value without sorting, and then counts along the elements that equal it."""
    if not rows.is_cpu:
        return sort(rows)[1].gather(-1, rank)
    value = find()
    equal, less = rows == value, rows < value
    if value.isnan().any():
        equal, less = equal | (rows.isnan() & value.isnan()), less | (value.isnan() & ~rows.isnan())
    seen = equal.contiguous().cumsum(-1)
    return torch.searchsorted(seen, (rank - less.sum(-1, True)).contiguous(), right=True)


def _kth(rows: Tensor, k: int) -> Tensor:
    if not 1 <= k <= rows.shape[-1]:
        raise RuntimeError(f"kthvalue(): k must be from 1 to {rows.shape[-1]}, got {k}")
    rank = rows.new_full((*rows.shape[:-1], 1), k - 1, dtype=torch.int64)
    return _at_rank(rows, rank, lambda: rows.kthvalue(k, -1, True)[0])


def _middle(name: str, rows: Tensor) -> Tensor:
    """The lower of two. Where the result is NaN, it is the row's first."""
    numbers = (rows == rows).sum(-1, True)
    is_nan = numbers < rows.shape[-1] if name == "median" else numbers == 0
    rank = numbers.where(is_nan, (numbers - 1) // 2)
    return _at_rank(rows, rank, lambda: getattr(rows, name)(-1, True)[0])


def _median(name: str, x: Tensor, *along: Any) -> Any:
    serve = partial(_picked, partial(_middle, name))
    return serve(x, *along) if along else serve(x.flatten())[0]


def _is_plain_median(x: Tensor, *along: Any, **outs: Any) -> bool:
    return not along and (exact.integers(x) or not x.numel())


def _mode(rows: Tensor) -> Tensor:
    """The last of the smallest among the commonest values."""
    values, order = sort(rows)
    places = torch.arange(rows.shape[-1], device=rows.device)
    starts = places.where(values != values.roll(1, -1), 0).cummax(-1)[0]
    return order.gather(-1, (places - starts).argmax(-1, True))


def _in_order(x: Tensor) -> Tensor:
    """Integers in the order of these floats, with one zero and one NaN."""
    wide = x.to(accumulator(x.dtype))
    sizes = wide.abs().view(torch.int64 if wide.itemsize == 8 else torch.int32)
    return sizes.where(x > 0, -sizes).masked_fill(x.isnan(), torch.iinfo(sizes.dtype).max)


def _runs(x: Tensor, dim: int | None, sorts: bool, inverts: bool, counts: bool) -> Any:
    """The first of each run of equal elements or slices. A NaN equals nothing, as in torch."""
    items = x.flatten() if dim is None else x.movedim(dim, 0)
    if sorts:
        keys = _in_order(items)
        keys = keys if keys.ndim == 1 else keys.unique(dim=0, return_inverse=True)[1]
        order = keys.sort(stable=True)[1]
        items = items.index_select(0, order)
    differs = (items[1:] != items[:-1]).reshape(len(items) - 1, items[0].numel()).any(1)
    is_first = torch.cat([differs.new_ones(1), differs])
    starts = is_first.nonzero()[:, 0]
    inverse, lengths = starts.new_empty(0), starts.new_empty(0)
    if inverts:
        inverse = is_first.cumsum(0) - 1
        inverse = torch.empty_like(inverse).scatter_(0, order, inverse) if sorts else inverse
        inverse = inverse.view(x.shape) if dim is None else inverse
    if counts:
        lengths = starts.diff(append=starts.new_full((1,), len(items)))
    return items.index_select(0, starts).movedim(0, dim or 0), inverse, lengths


def _unique(
    x: Tensor, dim: Any, _: bool = True, inverts: bool = False, counts: bool = False
) -> Any:
    return _runs(x, dim, True, inverts, counts)


def _consecutive(x: Tensor, inverts: bool = False, counts: bool = False, dim: Any = None) -> Any:
    return _runs(x, dim, False, inverts, counts)


#: The sizes of its results depend on the values, so they keep our strides.
_distinct = partial(
    Route, leaves=lambda x, *_, **__: exact.integers(x) or x.numel() < 2, check=Check.DTYPE
)

ROUTES = {
    **{
        name + overload: Route(partial(_median, name), leaves=_is_plain_median, around=around)
        for name in ("median", "nanmedian")
        for overload, around in (("", None), (".default", with_plain_zeros))
    },
    "kthvalue": Route(
        lambda x, k, *along: _picked(partial(_kth, k=k), x, *along),
        leaves=lambda x, *_, values=None, **__: values is x,  # torch raises its own error
    ),
    "mode": Route(partial(_picked, _mode)),
    "_unique": _distinct(lambda x, *options: _unique(x, None, *options)[:2]),
    "_unique2": _distinct(lambda x, *options: _unique(x, None, *options)),
    "unique_dim": _distinct(_unique),
    "unique_consecutive": _distinct(_consecutive),
    "unique_dim_consecutive": _distinct(
        lambda x, dim, inverts=False, counts=False: _consecutive(x, inverts, counts, dim)
    ),
}
