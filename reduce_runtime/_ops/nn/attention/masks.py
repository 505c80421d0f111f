"""Which keys each query of an attention sees."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from reduce_runtime._compiler.formula import over, position
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.matmul import kernel_of, launch
from reduce_runtime._ops.nn.softmax import peak
from reduce_runtime._reduction import Reduction
from reduce_runtime._runtime.call import Call
from reduce_runtime.scalar import Scalar, maximum, minimum, where
from reduce_runtime.scalar._ir import Type

_NONE = 2**31 - 1
_EXTENT = Reduction(
    name="extent",
    identity=(_NONE, 0, 0),
    lift=lambda start, stop, count: (start, stop, count),
    combine=lambda a, b: (minimum(a[0], b[0]), maximum(a[1], b[1]), a[2] + b[2]),
    dtype=torch.int32,
    order_free=True,
)


def floor_of(mask: Tensor) -> float:
    """A float mask's values up to this one hide a key, whatever else the row holds."""
    return torch.finfo(mask.dtype).min if mask.dtype == torch.float16 else -(2.0**24)


def _is_seen(mask: Scalar, limit: Scalar, floor: Scalar) -> Scalar:
    """In a formula along the keys. `is_causal` hides those from `limit` on.

    -9,984 is -1e4 in bfloat16, the mildest value that models write to hide a key. But softmax only
    counts differences, so such a key is hidden only 1,024 below the top, where its weight is 0.
    """
    allowed = position(Type.I32) < limit
    if not mask.type.is_float:
        return allowed & mask
    top = peak(mask, allowed & (mask > floor))
    return allowed & ~((mask <= floor) | ((mask <= -9984) & (mask + 1024 <= top)))


def _extent(mask: Scalar, limit: Scalar, floor: Scalar) -> list[Scalar]:
    at, seen = position(Type.I32), _is_seen(mask, limit, floor)
    return over(_EXTENT, where(seen, at, _NONE), where(seen, at + 1, 0), seen.to(torch.int32))


_EXTENTS = Formula("attention", _extent, params=("floor",), listed=False)
SEEN = Formula("scaled_dot_product_attention", _is_seen, "attention_seen", ("floor",))


def key_limits(first: int, queries: int, device: torch.device) -> Tensor:
    """For each query, the first key that `is_causal` hides, given that of the first query."""
    return torch.arange(first, first + queries, dtype=torch.int32, device=device)[:, None]


def prepare_extents(mask: Tensor, causal: bool, backend: str | None) -> Callable[[Tensor], Tensor]:
    """A function of a mask like this, of (..., query, key), of which it reads only the address.

    It gives each query's first key, the end of its last and their count, along the first dim.
    """
    queries, keys = mask.shape[-2:]
    limits = functools.partial(key_limits, 1 if causal else keys, queries, mask.device)
    new = functools.partial(torch.empty, 3, *mask.shape[:-1], dtype=torch.int32, device=mask.device)
    call = Call(_EXTENTS, (mask.ndim - 1,), False, None, (floor_of(mask),), backend)
    kernel = kernel_of(call, (mask, limits()), new().unbind())

    def extents(mask: Tensor) -> Tensor:
        kernel((mask, limits()), (found := new()).unbind())
        return found

    return extents


def seen_keys(mask: Tensor, first: int | None, backend: str | None) -> Tensor:
    """Where a mask of (..., query, key) shows a key. If causal, `first` is its first query."""
    if mask.dtype == torch.bool and first is None:
        return mask
    queries, keys = mask.shape[-2:]
    limits = key_limits(keys if first is None else first + 1, queries, mask.device)
    call = Call(SEEN, (mask.ndim - 1,), True, None, (floor_of(mask),), backend)
    launch(call, (mask, limits), (seen := mask.new_empty(mask.shape, dtype=torch.bool),))
    return seen


def slices_of(seen: Tensor) -> list[Tensor]:
    """The starts, lengths and order of slices that begin with each query's keys.

    Queries share a slice if they can, so that they share their loads of the values. With several
    queries, finding that out waits for the device.
    """
    if seen.shape[-2] > 1:
        union, counts = seen.any(-2, True), seen.sum(-1, True)
        seen = union if torch.equal(union & (union.cumsum(-1) <= counts), seen) else seen
    places = seen.cumsum(-1)
    lengths, keys = places[..., -1:].clamp(min=1), places.shape[-1]
    # Hidden keys all go to place 0. Without any key, a query's slice is key 0.
    order, steps = (
        places.new_zeros(*places.shape[:-1], keys + 2),
        torch.arange(keys, device=seen.device),
    )
    order.scatter_(-1, places.mul_(seen), steps.expand(places.shape))
    return [order[..., -1:], lengths, order[..., 1:-1]]
