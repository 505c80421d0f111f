"""Reductions of runs of rows, in the group `scatter`: `embedding_bag` and `segment_reduce`."""

from __future__ import annotations

import itertools
import math
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime import _private
from reduce_runtime._compiler.formula import total
from reduce_runtime._ops.core.arguments import check_dim, check_floating
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.windows import slab_size
from reduce_runtime._ops.sequences import scatter
from reduce_runtime._ops.sequences.groups import check_index, check_range
from reduce_runtime._override.routes.distances import renorm
from reduce_runtime._override.routes.route import Check, Route, check_shape, edited
from reduce_runtime._reduction import accumulator
from reduce_runtime.scalar import where

aten = torch.ops.aten

_SUM, _MEAN, _MAX = range(3)
_SEGMENT_REDUCTIONS = {"sum": "sum", "mean": "sum", "prod": "prod", "max": "amax", "min": "amin"}
_SLICE_SUMS = Formula(
    "embedding_bag",
    lambda rows, *weights: total(rows * weights[0] if weights else rows),
    result_dtype=lambda rows, *_: accumulator(rows),
    contiguous=True,
    slices=2,
    listed=False,
)
_ORDERED_SUMS = replace(_SLICE_SUMS, slices=3)


def _check_offsets(name: str, offsets: Tensor, size: int) -> None:
    rule = f"offsets must not fall, and must lie from 0 to {size}"
    check_range(name, torch.cat([offsets, offsets.diff()], -1), 0, size + 1, rule)


def _run_of_each(offsets: Tensor, size: int) -> Tensor:
    """For each of `size` positions, its run counted from 1. Those outside all runs get 0."""
    positions = torch.arange(size, device=offsets.device).repeat(*offsets.shape[:-1], 1)
    runs = torch.searchsorted(offsets.long().contiguous(), positions, right=True)
    return runs.masked_fill_(runs == offsets.shape[-1], 0)


def _lengthened(x: Tensor, length: int) -> Tensor:
    """Nothing reads or writes what is added."""
    if len(x) == length:
        return x
    longer = x.new_empty(length, *x.shape[1:])
    longer[: len(x)] = x
    return longer


def _wide_sums(table: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    """A CPU takes some bags at a time, as slices. A device's groups need no host.

    With the indices as the order of those slices, the table is read where it lies. An order also
    applies to weights, and is as long as the table, so otherwise the rows are gathered first.
    """
    wide, bags, (size, width) = accumulator(table.dtype), len(offsets) - 1, table.shape
    if not table.is_cpu:
        rows, keys = table.index_select(0, indices), _run_of_each(offsets, len(indices))
        terms = [rows] if weights is None else [weights.conj()[:, None].to(wide), rows.to(wide)]
        return rr.reduce_by("vecdot" if terms[1:] else "sum", terms, keys, bags + 1, dtype=wide)[1:]
    sums, offsets = table.new_empty(bags, width, dtype=wide), offsets.long().contiguous()
    step, lengths = slab_size(table) // max(width, 1) + 1, offsets.diff()
    ordered = weights is None and size <= 8 * len(indices)
    step = max(4 * step, size) if ordered else step
    marks = torch.arange(0, len(indices), step, device="cpu")
    cuts = sorted({*torch.searchsorted(offsets[:-1], marks).tolist(), bags})
    edges = offsets[cuts].tolist()
    if ordered:
        table = _lengthened(table, max([size, *map(operator.sub, edges[1:], edges)]))
    # A slice may not be empty, so an empty bag takes one row for now.
    sizes = lengths.clamp(min=1).view(-1, 1, 1)
    starts = offsets[1:].view(-1, 1, 1) - sizes
    for (first, low), (stop, high) in itertools.pairwise(zip(cuts, edges, strict=True)):
        if low == high:
            continue
        some, bounds = indices[low:high], ((starts[first:stop] - low).relu_(), sizes[first:stop])
        rows = (table if ordered else table.index_select(0, some)).expand(stop - first, -1, -1)
        inputs = [rows, *bounds] if weights is None else [rows, weights[low:high, None], *bounds]
        if ordered:
            inputs.append(_lengthened(some.long().contiguous(), len(table)).view(1, -1, 1))
        formula = _ORDERED_SUMS if ordered else _SLICE_SUMS
        apply(formula, tuple(inputs), 1, False, out=sums[first:stop])
    return sums if lengths.all() else sums.index_fill_(0, (lengths == 0).nonzero()[:, 0], 0)


def weighted_sums(
    table: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None, name: str = "mm"
) -> Tensor:
    """Row i is the sum of `weights[k] * table[indices[k]]` for `offsets[i] <= k < offsets[i + 1]`.

    It has the table's dtype and no derivative. It waits for a device, to check the integers.
    """
    check_range(name, indices, 0, len(table))
    _check_offsets(name, offsets, len(indices))
    return _wide_sums(table, indices, offsets, weights).to(table.dtype)


def _maxima(table: Tensor, indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each bag's first maximum, and its row of the table. As in torch, only a first NaN counts."""
    rows, keys = table.index_select(0, indices), _run_of_each(offsets, len(indices))
    later = torch.arange(len(keys), device=keys.device) != offsets[keys - 1]
    rows = rr.map(lambda x, later: where((x != x) & later, -math.inf, x), rows, later[:, None])
    values, places = (y[1:] for y in rr.reduce_by("max", rows, keys, len(offsets)))
    return values.masked_fill(places < 0, 0), torch.cat([indices, indices.new_zeros(1)])[places]


def _bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last: bool = False,
    padding: int = -1,
) -> tuple[Tensor, ...]:
    """Padding is left out, so it does not move a bag's bits. The last bag takes all the rest."""
    name, dtype = "embedding_bag", torch.promote_types(indices.dtype, offsets.dtype)
    indices, size = indices.flatten().to(dtype), indices.numel()
    if include_last and not len(offsets):
        raise RuntimeError(f"{name}(): include_last_offset needs at least one offset")
    ends = offsets.new_full((1,), size)
    edges = torch.cat([offsets[: len(offsets) - include_last], ends]).to(dtype)
    check_range(name, indices, 0, len(table))
    _check_offsets(name, torch.cat([offsets, ends]), size)
    if len(edges) > 1:
        check_range(name, edges[:1], 0, 1, "offsets[0] must be 0")
    bags = aten.repeat_interleave(edges.diff(), output_size=size) if len(edges) > 1 else ends[:0]
    if padding >= 0:
        is_padding = indices == padding
        order = is_padding.sort(stable=True).indices
        edges = edges - torch.constant_pad_nd(is_padding.cumsum(0, dtype=dtype), (1, 0))[edges]
        indices, weights = indices[order], None if weights is None else weights[order]
    sizes = edges.diff()
    if mode == _MAX:
        y, chosen = _maxima(table, indices, edges)
    else:
        y, chosen = _wide_sums(table, indices, edges, weights), torch.zeros_like(sizes)
        y = y / sizes.clamp(min=1).to(y.dtype)[:, None] if mode == _MEAN else y
    return y.to(table.dtype), bags, sizes, chosen


def _bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    sizes: Tensor,
    chosen: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    """That of `embedding`, where each index has its bag's gradient."""
    if mode == _MAX:
        zeros, grad = grad.new_zeros(rows, grad.shape[1]), grad.masked_fill(sizes[:, None] == 0, 0)
        return scatter.scatter_add(zeros, 0, chosen, grad, out=zeros)
    wide, indices = grad.to(accumulator(grad.dtype)), indices.flatten()
    wide = wide / sizes.clamp(min=1).to(wide.dtype)[:, None] if mode == _MEAN else wide
    terms = wide.index_select(0, _bags_of(indices, offsets[: len(grad)], bags))
    terms = terms if weights is None else terms.mul_(weights.to(wide.dtype)[: len(terms), None])
    options = (indices[: len(terms)], rows, padding, by_frequency)
    if sparse:
        return aten.embedding_sparse_backward(terms.to(grad.dtype), *options)
    return scatter.embedding_dense_backward(terms, *options).to(grad.dtype)


def _bags_of(indices: Tensor, starts: Tensor, bags: Tensor) -> Tensor:
    """torch's own forward pass may leave `bags` empty. With no bags at all, it stays so."""
    if len(bags) or not len(starts):
        return bags
    size = indices.numel()
    return _run_of_each(torch.constant_pad_nd(starts, (0, 1), size), size) - 1


def _weights_backward(
    grad: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, *rest: int
) -> Tensor:
    if not len(grad):
        return grad.new_zeros(indices.numel())
    indices, padding = indices.flatten(), rest[1] if rest[1:] else -1
    grads = grad.index_select(0, _bags_of(indices, offsets[: len(grad)], bags))
    return rr.vecdot(grads, table.index_select(0, indices)).masked_fill_(indices == padding, 0)


def _renorm(table: Tensor, indices: Tensor, limit: float, p: float, out: Any = None) -> Tensor:
    """An index that repeats writes the same row again."""
    check_range("embedding_renorm", indices, -len(table), len(table))
    scaled = renorm(table[indices.flatten()], p, 0, limit)
    return edited(table, out, aten.index_put_, [indices.flatten()], scaled)


def _segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Any = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    """`initial` joins each segment's tree at the end. The derivatives are those of `reduce_by`."""
    if _private.is_fake(data):  # it has no lengths to check
        return NotImplemented
    name, given = "segment_reduce", lengths if offsets is None else offsets
    kind = _SEGMENT_REDUCTIONS.get(reduce.replace("am", "m"))
    if kind is None or given is None or indices is not None:
        raise RuntimeError(f"{name}(): needs sum, mean, prod, max or min, and lengths or offsets")
    check_floating(name, data.dtype)
    check_index(name, given, NotImplementedError)
    axis = check_dim(name, axis, data.ndim)
    outer, size, rows = data.shape[:axis], data.shape[axis], data.to(accumulator(data.dtype))
    check_shape(f"{name}(): lengths or offsets", given, (*outer, *(given.shape[-1:] or [1])))
    if offsets is None:
        offsets = torch.constant_pad_nd(given.cumsum(-1), (1, 0))
        if not unsafe:
            check_range(name, offsets[..., -1], size, size + 1, f"lengths must add up to {size}")
    _check_offsets(name, offsets, size)
    firsts = torch.arange(math.prod(outer), device=data.device) * offsets.shape[-1]
    runs, ones = _run_of_each(offsets, size), [1] * (data.ndim - axis - 1)
    if kind != "sum":  # or what lies outside all segments could get NaN as its gradient
        rows = rows.masked_fill((runs == 0).view(*runs.shape, *ones), 1)
    keys = (runs + firsts.view(*outer, 1)).flatten()
    y = rr.reduce_by(kind, rows.flatten(0, axis), keys, offsets.numel())
    y = y.unflatten(0, offsets.shape).narrow(axis, 1, offsets.shape[-1] - 1)
    if initial is not None:
        start = data.new_full((1,), initial).to(y.dtype)
        if kind in ("amax", "amin"):
            y = start.where(y < start if kind == "amax" else y > start, y)
        else:
            y = y + start if kind == "sum" else y * start
    if reduce == "mean":
        counts = offsets.diff().clamp(min=int(initial is not None)).to(y.dtype)
        y = y / counts.view(*counts.shape, *ones)
    return y.to(data.dtype, memory_format=torch.contiguous_format, copy=True)


def _fit(call: dict[str, Any]) -> None:
    """With no bags, torch's kernel may write out of bounds."""
    call["offsets"].shape[0] = 3


ROUTES = {
    **dict.fromkeys(["_embedding_bag", "_embedding_bag_forward_only"], Route(_bag, fit=_fit)),
    "_embedding_bag_backward": Route(_bag_backward, check=Check.OWN),
    "_embedding_bag_per_sample_weights_backward": Route(_weights_backward, check=Check.OWN),
    "embedding_renorm": Route(_renorm),
    "segment_reduce": Route(_segment_reduce, above_autograd=True, check=Check.OWN),
}
