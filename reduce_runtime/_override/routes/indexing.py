"""The groups `scans` and `scatter`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime._ops import maps
from reduce_runtime._ops.nn.windows import flat_windows
from reduce_runtime._ops.sequences import scatter
from reduce_runtime._ops.sequences.groups import check_range
from reduce_runtime._override.audit import exact
from reduce_runtime._override.routes.route import Route, check_shape, from_parts
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.capture import table_on
from reduce_runtime._runtime.memory import as_bits

aten = torch.ops.aten

_SPARE_CANDIDATES = 24


def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    """Every NaN is larger than every number, and equal values keep their order."""
    in_order = partial(aten.sort.stable, stable=True, dim=dim, descending=descending)
    if exact.SOMETIMES["sort"](x, stable=True):
        return in_order(x)
    # A device may sort by bits, so the keys have only one NaN and one zero.
    indices = in_order(x.masked_fill(x.isnan(), math.nan).masked_fill_(x == 0, 0))[1]
    return x.gather(dim, indices), indices


def _sorts_as(x: Tensor, value: Tensor) -> Tensor:
    return (x == value) | (x.isnan() & value.isnan()) if value.isnan().any() else x == value


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    """Equal values keep their order, where each of torch's kernels has an order of its own."""
    if x.ndim == 0:
        return sort(x)
    if not (x.is_cpu and k < x.shape[dim]):  # only a CPU can be asked about ties for free
        return tuple(y.narrow(dim, 0, k).clone() for y in sort(x, dim, largest))
    # Narrow values often tie. In a long row, a few more candidates cost less than a second pass.
    spare = min(x.shape[dim] // 512, _SPARE_CANDIDATES) if x.itemsize < 4 else 0
    values, indices = torch.topk(x, min(k + 1 + spare, x.shape[dim]), dim, largest)
    first, second = values.narrow(dim, 0, k), values.narrow(dim, 1, k)
    if ((first < second) | (first > second)).all():
        return values.narrow_copy(dim, 0, k), indices.narrow_copy(dim, 0, k)
    last = values.narrow(dim, k - 1, 1)
    tied = _sorts_as(values, last)
    if tied.select(dim, -1).any():  # torch may have passed over earlier ones of the last value
        marks, counts = (_sorts_as(x, last), tied), torch.int32 if x.numel() < 2**31 else None
        seen, wanted = (y.movedim(dim, -1).cumsum(-1, dtype=counts) for y in marks)
        earliest = torch.searchsorted(seen, wanted).movedim(-1, dim)
        indices = earliest.where(tied, indices)
    indices = indices.sort(dim)[0]
    indices = indices.gather(dim, sort(x.gather(dim, indices), dim, largest)[1].narrow(dim, 0, k))
    return x.gather(dim, indices), indices


def _adds_no_floats(x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> bool:
    return exact.integers(x) or index.numel() == 0


def _bincount(index: Tensor, weights: Tensor, least: int = 0) -> Tensor:
    weights = weights if weights.dtype == torch.float32 else weights.double()
    totals = weights.new_zeros(index.bincount(minlength=least).shape)
    return scatter.index_add(totals, 0, index.long(), weights)


def _histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """Each step is exact as torch runs it."""
    if low == high and x.numel():
        low, high = map(float, x.aminmax())
    if low == high:
        low, high = low - 1, high + 1
    if not 0 < high - low < math.inf:
        raise RuntimeError(f"histc(): the range from {low} to {high} is empty or not finite")
    wide = x.to(accumulator(x.dtype))
    scaled = (wide[(wide >= low) & (wide <= high)] - low) * bins / wide.new_full((1,), high - low)
    return scaled.long().clamp(max=bins - 1).bincount(minlength=bins).to(x.dtype)


def _max_pool(name: str, x: Tensor, *window: Any) -> Any:
    return getattr(aten, name)(x.clone(memory_format=torch.contiguous_format), *window)


def _max_pool_backward(name: str, dims: int, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    *window, indices = rest
    if window:  # pooling no images gives the result's size
        pooled = getattr(aten, name)(x.new_empty(0, 1, *x.shape[-dims:]), *window)[0].shape[2:]
        check_shape(f"{name}_backward(): the gradient", grad, (*x.shape[:-dims], *pooled))
    check_shape(f"{name}_backward(): indices", indices, grad.shape)
    planes, indices = x.new_zeros(x.shape).flatten(-dims), indices.flatten(-dims)
    overlapping = window and window[1] and window[1] < window[0]  # the strides and the sizes
    # Only a CPU can be asked for free whether indices repeat.
    if x.is_cpu and grad.dtype is x.dtype and not overlapping:
        check_range("scatter", indices, 0, planes.shape[-1])
        chosen = torch.zeros_like(planes, dtype=torch.bool).scatter_(-1, indices, True)
        if chosen.count_nonzero() == indices.numel():
            sums = maps.map(lambda grad: grad + 0, grad.flatten(-dims))
            as_bits(planes).scatter_(-1, indices, as_bits(sums))  # torch changes a bfloat16 NaN
            return planes.view(x.shape)
    return scatter.scatter_add(planes, -1, indices, grad.flatten(-dims), out=planes).view(x.shape)


def _max_unpool(dims: int, x: Tensor, indices: Tensor, size: list[int], *window: Any) -> Tensor:
    check_range(f"max_unpool{dims}d", indices, 0, math.prod(size))
    planes = x.new_zeros(*x.shape[:-dims], math.prod(size))
    return planes.scatter_(-1, indices.flatten(-dims), x.flatten(-dims)).unflatten(-1, size)


def _fractional_max_pool(x: Tensor, kernel: list[int], size: list[int], samples: Tensor) -> Any:
    """Each step is exact as torch runs it. In two dims, the first sample places the columns."""
    dims, arange = len(size), partial(torch.arange, device=x.device)
    shifts = samples[: len(x) if x.ndim > dims + 1 else 1].to(accumulator(x.dtype))
    shifts = (shifts.flip(-1) if dims == 2 else shifts).reshape(*x.shape[:-dims], dims, 1)
    elements = []
    for old, new, taps, shift in zip(x.shape[-dims:], size, kernel, shifts.unbind(-2), strict=True):
        if new + taps - (dims == 2) > old:
            raise RuntimeError(f"fractional_max_pool(): {new} windows of {taps} do not fit {old}")
        step = (old - taps) / max(new - 1, 1)
        starts = ((arange(new).to(shift.dtype) + shift) * step).long() - (shift * step).long()
        starts[..., -1:] = old - taps
        elements.append(starts.clamp(0, old - taps)[..., None] + arange(taps))
    planes, places = x.flatten(-dims), flat_windows(elements, x.shape[-dims:])
    best = planes.gather(-1, places.flatten(-2)).view(places.shape).argmax(-1, keepdim=True)
    indices = places.gather(-1, best)[..., 0]
    return planes.gather(-1, indices).unflatten(-1, size), indices.unflatten(-1, size)


def _fractional_backward(grad: Tensor, x: Tensor, kernel: Any, size: Any, indices: Any) -> Tensor:
    check_shape("fractional_max_pool(): the gradient", grad, (*x.shape[: -len(size)], *size))
    return _max_pool_backward("fractional_max_pool", len(size), grad, x, indices)


def sent_back(grad: Tensor, shape: Sequence[int], dims: int, copy: Callable[..., Tensor]) -> Tensor:
    """The gradient of an operator that only copies within the last dims.

    Copying the positions, counted from 1, tells where each element came from. 0 is padding.
    """
    leading, plane = shape[: len(shape) - dims], shape[len(shape) - dims :]
    positions = torch.arange(1, math.prod(plane) + 1, dtype=torch.float64, device="cpu")
    origins = copy(positions.view(1, 1, *plane))[0, 0]
    check_shape("the gradient", grad, (*leading, *origins.shape))
    rows = grad.reshape(math.prod(leading), origins.numel())
    totals, keys = rows.new_zeros(len(rows), len(positions) + 1), origins.flatten().long()
    scatter.index_add(totals, 1, table_on(grad.device, keys), rows, out=totals)
    return totals[:, 1:].reshape(shape).clone()


def _pad_backward(name: str, grad: Tensor, x: Tensor, padding: list[int]) -> Tensor:
    return sent_back(grad, x.shape, len(padding) // 2, lambda y: getattr(aten, name)(y, padding))


def _unfold_backward(grad: Tensor, shape: list[int], *window: int) -> Tensor:
    return sent_back(grad, shape, len(shape), lambda y: y[0, 0].unfold(*window)[None, None])


def _fold(x: Tensor, size: list[int], kernel: list[int], *window: Any) -> Tensor:
    if min(kernel) < 1 or x.shape[-2] % math.prod(kernel):
        raise RuntimeError(f"fold(): {x.shape[-2]} rows are not whole windows of {kernel}")
    windows = x.unflatten(-2, (-1, math.prod(kernel)))
    shape = (*windows.shape[:-2], *size)
    return sent_back(windows, shape, 2, lambda y: aten.im2col(y, kernel, *window)[None])


_of_floats = partial(Route, leaves=exact.integers)

SCANS = {
    **{
        name: _of_floats(getattr(rr, name), above_autograd=True)
        for name in ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")
    },
    "sort": Route(sort, leaves=exact.SOMETIMES["sort"]),
    "topk": Route(topk),
}

SCATTER = {
    **{
        name: Route(getattr(scatter, name), leaves=_adds_no_floats, indexed=True)
        for name in ("index_add", "index_reduce", "scatter_add", "scatter_reduce")
    },
    "embedding_dense_backward": Route(scatter.embedding_dense_backward),
    "bincount": Route(_bincount, leaves=lambda index, weights=None, *rest, **out: weights is None),
    "histc": _of_floats(_histc),
    "unfold_backward": Route(_unfold_backward),
    "col2im": Route(_fold),
    **{
        name: Route(partial(_max_pool, name), leaves=exact.SOMETIMES[name])
        for name in ("max_pool2d_with_indices", "max_pool3d_with_indices")
    },
    **{
        f"{name.format(dims)}_backward": Route(partial(_max_pool_backward, name.format(dims), dims))
        for name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d")
        for dims in (2, 3)
    },
    **{f"max_unpool{dims}d": from_parts(partial(_max_unpool, dims)) for dims in (2, 3)},
    **{f"fractional_max_pool{dims}d": Route(_fractional_max_pool) for dims in (2, 3)},
    **{f"fractional_max_pool{dims}d_backward": Route(_fractional_backward) for dims in (2, 3)},
    **{
        f"{name}{dims}d_backward": Route(partial(_pad_backward, f"{name}{dims}d"))
        for name in ("reflection_pad", "replication_pad")
        for dims in (1, 2, 3)
    },
}
