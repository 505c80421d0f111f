"""`where=`: the bits of the selected elements alone, with no help from any backend.

The selected elements are packed to the front of their row, and every other position lifts to the
identity. For the reductions that take a mask, identities after the last value change no bit.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from reduce_runtime import _definitions as defs
from reduce_runtime._ir import BITS_DTYPES
from reduce_runtime._reduction import Reduction
from reduce_runtime.scalar import where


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


def pack(x: Tensor, mask: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Move the selected elements to the front of the reduced dims, and give their new mask.

    Both have one shape. Where the mask repeats along a kept dim, positions are found only once.
    """
    if all(mask.stride(dim) == 0 or mask.shape[dim] == 1 for dim in dims) or not x.numel():
        return x, mask
    compact = mask
    for dim in range(mask.dim()):
        if dim not in dims and mask.stride(dim) == 0:
            compact = compact.narrow(dim, 0, 1)

    # The reduced dims become one, in the place of the first.
    at, length = dims[0], math.prod(x.shape[dim] for dim in dims)
    together = tuple(range(at, at + len(dims)))

    def flat(tensor: Tensor) -> Tensor:
        return tensor.movedim(dims, together).flatten(at, together[-1])

    def restored(tensor: Tensor) -> Tensor:
        return tensor.unflatten(at, [x.shape[dim] for dim in dims]).movedim(together, dims)

    compact = flat(compact)
    places = compact.cumsum(at)  # counted from 1
    steps = torch.arange(length, device=x.device).view(-1, *[1] * (compact.dim() - at - 1))
    front = steps < places.narrow(at, length - 1, 1)
    if x.is_cpu and torch.equal(front, compact):  # on a device, asking would stall its stream
        return x, mask

    # As integers, so that a device needs no kernel for the dtype and cannot touch a bit.
    bits = x.detach().resolve_conj().resolve_neg()
    bits = flat(bits.view(BITS_DTYPES.get(x.element_size(), x.dtype)))
    scratch = bits.new_empty((*bits.shape[:at], length + 1, *bits.shape[at + 1 :]))
    scratch.scatter_(at, places.mul_(compact).expand(bits.shape), bits)  # place 0 takes the rest
    return restored(scratch.narrow(at, 1, length).view(x.dtype)), restored(front).expand(x.shape)
