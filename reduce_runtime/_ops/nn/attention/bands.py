"""Which keys each query of an attention sees.

A *band* is some neighbouring queries whose keys can be packed to the front in one way: by a slice
that they share, by a window that moves one key with each query, or by a gather.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reduce_runtime._compiler.formula import over, position
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.matmul import kernel_of
from reduce_runtime._ops.nn.softmax import peak
from reduce_runtime._reduction import Reduction, accumulator
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.memory import unrepeated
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


def _hides(bias: Any, top: Any, floor: Any) -> Any:
    """For traced values or arrays. `top` is the largest bias among the query's keys.

    -9,984 is -1e4 in bfloat16, the mildest value that models write to hide a key. But softmax only
    counts differences, so such a key is hidden only 1,024 below the top, where its weight is 0.
    """
    return (bias <= floor) | ((bias <= -9984) & (bias + 1024 <= top))


def is_seen(mask: Scalar, limit: Scalar, floor: Scalar) -> Scalar:
    """In a formula along the keys. `is_causal` hides those from `limit` on."""
    allowed = position(Type.I32) < limit
    if not mask.type.is_float:
        return allowed & mask
    return allowed & ~_hides(mask, peak(mask, allowed & (mask > floor)), floor)


def _extent(mask: Scalar, limit: Scalar, floor: Scalar) -> list[Scalar]:
    at, seen = position(Type.I32), is_seen(mask, limit, floor)
    return over(_EXTENT, where(seen, at, _NONE), where(seen, at + 1, 0), seen.to(torch.int32))


_EXTENTS = Formula("attention", _extent, params=("floor",), listed=False)


def prepare_extents(
    mask: Tensor | None, shape: Sequence[int], causal: bool, backend: str | None
) -> Callable[[Any], np.ndarray]:
    """A function of a mask at any address, for weights of this shape. It waits for the device.

    It gives each query's first key, the end of its last and their count, along the first dim.
    Batch dims along which the mask repeats have size 1.
    """
    *batch, queries, keys = shape
    ends = np.arange(1, queries + 1).clip(max=keys) if causal else np.full(queries, keys)
    if mask is None:
        fixed = np.stack([0 * ends, ends, ends]).reshape(3, *[1] * len(batch), queries)
        return lambda _: fixed
    limits = torch.from_numpy(ends.astype(np.int32)[:, None]).to(mask.device)
    once = unrepeated(mask, len(batch))
    new = functools.partial(limits.new_empty, (3, *once.shape[:-1]))
    call = Call(_EXTENTS, (mask.ndim - 1,), False, None, (floor_of(mask),), backend)
    kernel = kernel_of(call, (once, limits), new().unbind())

    def extents(mask: Tensor) -> np.ndarray:
        found = new()
        kernel((mask, limits), found.unbind())
        return found.cpu().numpy()

    return extents


def has_gaps(extents: np.ndarray) -> bool:
    starts, stops, counts = extents
    return bool((counts < stops - starts).any())


def rows(x: Tensor, some: slice) -> Tensor:
    """`x[..., some, :]`, without the microseconds of a view if that is all of it."""
    return x if some.stop - some.start == x.shape[-2] else x[..., some, :]


class Band(NamedTuple):
    queries: slice
    #: All the keys that any of them sees lie in this range.
    keys: slice
    #: The most keys of one query.
    size: int
    #: Each query's number of keys, unless they all have `size`.
    counts: Tensor | None = None
    #: For a gather, distinct keys of each query, or of all. Those that it sees come first.
    order: Tensor | None = None

    @property
    def slides(self) -> bool:
        return self.order is None and self.keys.stop - self.keys.start > self.size

    def of_keys(self, x: Tensor) -> Tensor:
        """From (..., key, feature) to (..., query or 1, packed key, feature)."""
        if self.order is not None:
            return x.index_select(-2, self.order.flatten()).unflatten(-2, self.order.shape)
        x = rows(x, self.keys)
        return x.unfold(-2, self.size, 1).mT if self.slides else x.unsqueeze(-3)

    def of_pairs(self, x: Tensor) -> Tensor:
        """From (..., query, key) to (..., own query, packed key)."""
        x = rows(x, self.queries)
        if self.order is not None:
            return x.gather(-1, self.order.expand(*x.shape[:-1], -1))
        return self._window(x[..., self.keys])

    def spread(self, packed: Tensor, into: Tensor, query: int, key: int) -> None:
        """The inverse of `of_pairs`, for a tensor that starts at this query and key."""
        into = into.narrow(-2, self.queries.start - query, packed.shape[-2])
        if self.order is None:
            self._window(into[..., self.keys.start - key :]).copy_(packed)
        else:
            into.scatter_(-1, (self.order - key).expand(packed.shape), packed)

    def _window(self, x: Tensor) -> Tensor:
        *batch, down, across = x.stride()
        strides = (*batch, down + across * self.slides, across)
        return x.as_strided((*x.shape[:-1], self.size), strides)


def bands(
    spans: list[list[int]], mask: Any, device: torch.device, gathered: int, queries: range
) -> Iterator[Band]:
    """The bands of these queries, leaving out those with no key.

    `spans` holds every query's extents. The mask, of (query, key), is read only for a query with
    gaps among its keys. A band that gathers for each query has at most `gathered` packed keys.
    """

    def has_gap(query: int) -> bool:
        start, stop, count = spans[query]
        return count < stop - start

    def run(first: int, step: int) -> int:
        """Where the queries end whose first keys are `step` apart. Windows have one size."""
        start, _, size = spans[first]
        for query in range(first + 1, queries.stop):
            begin, stop, count = spans[query]
            alike = count == size if step else count > 0
            if not (alike and begin == start + step * (query - first) == stop - count):
                return query
        return queries.stop

    first = queries.start
    while first < queries.stop:
        if has_gap(first):
            end = next((k for k in range(first, queries.stop) if not has_gap(k)), queries.stop)
            yield from _gathers(spans[first:end], first, mask[first:end], gathered)
        elif spans[first][2]:
            end = max(run(first, 0), run(first, 1))
            yield _band(spans[first:end], first, device)
        else:
            end = first + 1
        first = end


def _band(spans: list[list[int]], first: int, device: torch.device) -> Band:
    starts, stops, counts = zip(*spans, strict=True)
    size, queries = max(counts), slice(first, first + len(spans))
    own = None if min(counts) == size else np.array(counts, np.int32)[:, None]
    on_device = None if own is None else torch.from_numpy(own).to(device)
    return Band(queries, slice(min(starts), max(stops)), size, on_device)


def _gathers(spans: list[list[int]], first: int, mask: Tensor, gathered: int) -> Iterator[Band]:
    whole = _band(spans, first, mask.device)
    _, stops, counts = np.array(spans).T
    dtype = accumulator(mask.dtype) if mask.is_floating_point() else torch.bool
    # A copy, since torch can no longer resize memory that NumPy has seen.
    own = mask[:, whole.keys].detach().to("cpu", dtype, copy=True).numpy()
    shown = np.arange(whole.keys.start, whole.keys.stop) < stops[:, None]
    if mask.is_floating_point():
        top = np.fmax.reduce(own, 1, keepdims=True, where=shown, initial=-np.inf)
        own = ~_hides(own, top, floor_of(mask))
    shown &= own
    order = np.argsort(~shown, axis=1, kind="stable")[:, : whole.size] + whole.keys.start
    longest = order[None, counts.argmax()]
    if ((order == longest) | (np.arange(whole.size) >= counts[:, None])).all():
        yield whole._replace(order=torch.from_numpy(longest).to(mask.device))
        return
    step, on_device = max(gathered // whole.size, 1), torch.from_numpy(order).to(mask.device)
    for at in range(0, len(spans), step):
        some = slice(at, at + step)
        yield whole._replace(
            queries=slice(first + at, first + min(at + step, len(spans))),
            counts=None if whole.counts is None else whole.counts[some],
            order=on_device[some],
        )
