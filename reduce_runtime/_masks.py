"""`where=`: the bits of the selected elements alone, with no help from any backend.

The selected elements are packed to the front of their row, and every other position lifts to the
identity. For the reductions that take a mask, identities after the last value change no bit.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from reduce_runtime import _definitions as defs
from reduce_runtime._ir import BITS_DTYPES
from reduce_runtime._reduction import Reduction
from reduce_runtime.scalar import where

#: Elements packed at a time: on the CPU their scratch stays in cache, and elsewhere it is bounded.
_CPU_SLAB, _DEVICE_SLAB = 2**19, 2**25
#: Slabs of a dim with a smaller stride would each read every cache line.
_LEAST_STRIDE = 16


@functools.lru_cache(maxsize=256)
def masked(reduction: Reduction, dtype: torch.dtype) -> Reduction:
    """The reduction of two inputs, elements of `dtype` and their mask."""
    if reduction is defs.MEAN:
        return replace(
            defs.NANMEAN,
            name=reduction.name,
            lift=lambda x, mask: (where(mask != 0, x, 0), (mask != 0).to(torch.int64)),
        )
    # The element that lifts to the identity.
    absent = reduction.identity[0] if reduction is defs.LOGSUMEXP else reduction.identity
    if math.isinf(absent) and not (dtype.is_floating_point or dtype.is_complex):
        absent = _limit(dtype, upper=absent > 0)
        if dtype.itemsize < 8:  # an infinite identity would saturate to a wider integer's limit
            reduction = replace(reduction, identity=absent)
    lift = reduction.lift
    return replace(reduction, lift=lambda x, mask: lift(where(mask != 0, x, x.like(absent))))


def _limit(dtype: torch.dtype, upper: bool) -> int:
    """The least or greatest value of an exact dtype, as it is loaded."""
    if dtype in (torch.bool, torch.uint64):
        return 0 if not upper else 1 if dtype == torch.bool else -1
    return torch.iinfo(dtype).max if upper else torch.iinfo(dtype).min


def packed_slabs(
    x: Tensor, mask: Tensor, result: Tensor, dims: tuple[int, ...]
) -> Iterator[tuple[tuple[Tensor, Tensor], Tensor]]:
    """Packed inputs for one part of the result after another, cut along the outermost kept dim."""
    if not x.numel() or all(mask.stride(dim) == 0 or mask.shape[dim] == 1 for dim in dims):
        yield (x, mask), result
        return
    kept = [dim for dim in range(x.dim()) if dim not in dims]
    outer = [dim for dim in kept if x.shape[dim] > 1 and x.stride(dim) >= _LEAST_STRIDE]
    slab = _CPU_SLAB if x.is_cpu else _DEVICE_SLAB
    if x.numel() <= slab or not outer:
        yield _pack(x, mask, dims), result
        return
    dim = max(outer, key=x.stride)
    step = max(1, slab * x.shape[dim] // x.numel())
    parts = result.split(step, dim if result.dim() == x.dim() else kept.index(dim))
    for values, chosen, part in zip(x.split(step, dim), mask.split(step, dim), parts, strict=True):
        yield _pack(values, chosen, dims), part


def _pack(x: Tensor, mask: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Move the selected elements to the front of the reduced dims, and give their new mask.

    Both have one shape. Where the mask repeats along a kept dim, positions are found only once.
    """
    compact = mask
    for dim in range(mask.dim()):
        if dim not in dims and mask.stride(dim) == 0:
            compact = compact.narrow(dim, 0, 1)

    # The reduced dims become one, in the place of the first.
    at, length = dims[0], math.prod(x.shape[dim] for dim in dims)
    together = tuple(range(at, at + len(dims)))

    def flat(tensor: Tensor) -> Tensor:
        return tensor.movedim(dims, together).flatten(at, together[-1]) if dims[1:] else tensor

    def restored(tensor: Tensor) -> Tensor:
        if not dims[1:]:
            return tensor
        return tensor.unflatten(at, [x.shape[dim] for dim in dims]).movedim(together, dims)

    compact = flat(compact)
    # A mask that never turns on again is packed already. Asking a device would stall its stream.
    before, after = (compact.narrow(at, start, length - 1) for start in (0, 1))
    if x.is_cpu and not (after & ~before).view(torch.uint8).any():
        return x, mask
    places = compact.to(torch.int64).cumsum_(at)  # counted from 1
    steps = torch.arange(length, device=x.device).view(-1, *[1] * (compact.dim() - at - 1))
    front = steps < places.narrow(at, length - 1, 1)
    places.mul_(compact)  # place 0 takes all the rest

    # As integers, so that a device needs no kernel for the dtype and cannot touch a bit.
    bits = x.detach().resolve_conj().resolve_neg()
    bits = flat(bits.view(BITS_DTYPES.get(x.element_size(), x.dtype)))
    scratch = bits.new_empty((*bits.shape[:at], length + 1, *bits.shape[at + 1 :]))
    scratch.scatter_(at, places.expand(bits.shape), bits)
    return restored(scratch.narrow(at, 1, length).view(x.dtype)), restored(front).expand(x.shape)
