"""The definition of a chain whose rows have slices: gather those, and run each link."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from reduce_runtime._compiler.derived import padded
from reduce_runtime._runtime.chain import Chain
from reduce_runtime._runtime.launch import Kernel, Launch, Tensors
from reduce_runtime._runtime.memory import as_bits

#: The most elements of an operand that are gathered at a time, unless one launch reads as many.
_SLAB = 2**24


def gathering(chain: Chain, prepare: Callable[[Launch], Kernel]) -> Kernel:
    """Each slice is padded with its last element, so a map writes the same value there again."""
    assert chain.slices is not None
    (dim,), shape, device, (by_slice, longest) = chain.dims, chain.shape, chain.device, chain.slices
    prepare = functools.lru_cache(maxsize=64)(prepare)
    # Rows that differ only along the shared dims are gathered together.
    kept = [d for d in range(len(shape)) if d != dim]
    own = [d for d in kept if shape[d] > 1 and any(strides[d] for strides in by_slice)]
    shared = [d for d in kept if d not in own]
    own_sizes, shared_sizes = [shape[d] for d in own], [shape[d] for d in shared]
    loaded = [
        strides
        for launch, reads, _ in chain.links
        for slot, strides in zip(reads, launch.input_strides, strict=True)
        if slot < chain.inputs
    ]
    width = max([math.prod([shape[d] for d in shared if strides[d]]) for strides in loaded])
    largest, count = max([math.prod(compress(shape, s)) for s in loaded]), math.prod(own_sizes)

    def arranged(x: Tensor, strides: Sequence[int], dims: Sequence[int]) -> Tensor:
        sizes = [shape[d] if strides[d] else 1 for d in dims]
        return as_bits(x.detach().as_strided(sizes, [strides[d] for d in dims]))

    def slabs(lengths: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Some rows, and the length to pad them to. Learning the lengths waits for the device."""
        if count * longest * width <= largest:
            # A chain holds several tensors of that size at once.
            step = _SLAB // (longest * width) or 1 if chain.links[1:] else count
            yield from ((some, longest) for some in torch.arange(count, device=device).split(step))
            return
        levels = np.frexp(lengths.cpu().numpy() - 1)[1]
        for level in np.unique(levels).tolist():
            rows = torch.from_numpy(np.flatnonzero(levels == level)).to(device, non_blocking=True)
            yield from ((some, 1 << level) for some in rows.split(_SLAB // width >> level or 1))

    def run(
        slots: Tensors, at: Sequence[Tensor], there: Tensor, params: Sequence[int], zero: Tensor
    ) -> None:
        def index(x: Tensor) -> tuple[Tensor, ...]:
            return tuple([k if size > 1 else zero for k, size in zip(at, x.shape, strict=False)])

        @functools.cache
        def gathered(slot: int, strides: tuple[int, ...]) -> Tensor:
            x = arranged(slots[slot], strides, (*own, dim, *shared))
            return x[index(x)].view(slots[slot].dtype)

        written: dict[int, Tensor] = {}
        for (launch, reads, writes), mine in zip(chain.links, chain.param_slices(), strict=True):
            pairs, program = zip(reads, launch.input_strides, strict=True), launch.program
            inputs = [written[slot] if slot in written else gathered(slot, s) for slot, s in pairs]
            if launch.dims:
                program, inputs = padded(program), [*inputs, there]
            rows, length = len(there), there.shape[1] if launch.shape == shape else 1
            inputs = [x.expand(rows, length, *shared_sizes) for x in inputs]
            sizes = (rows, 1 if launch.dims else length, *shared_sizes)
            dims = (1,) if launch.dims else ()
            outputs = [there.new_empty(sizes, dtype=dtype) for dtype in program.outputs]
            kernel = prepare(Launch.over(program, inputs, outputs, dims, params=launch.params))
            kernel(inputs, outputs, *params[mine])
            for slot, strides, y in zip(writes, launch.output_strides, outputs, strict=True):
                written[slot] = y
                if slot < len(slots):
                    target = arranged(slots[slot], strides, (*own, dim, *shared))
                    target[index(target)] = as_bits(y if strides[dim] else y[:, :1])

    def kernel(inputs: Tensors, outputs: Tensors, *params: int) -> None:
        bounds = zip(inputs[chain.bounds.start :], by_slice, strict=True)
        starts, lengths, *order = (arranged(x, s, (*own, dim)) for x, s in bounds)
        starts, lengths = (x.expand(*own_sizes, 1).reshape(count, 1) for x in (starts, lengths))
        zero = starts.new_zeros(1, 1)
        for rows, length in slabs(lengths[:, 0]):
            at, rest = list[Tensor](), rows[:, None]
            for size in reversed(own_sizes[1:]):
                at, rest = [rest % size, *at], rest // size
            at = [rest, *at] if own else []
            steps, sizes = torch.arange(length, device=device), lengths[rows]
            places = starts[rows] + steps.minimum(sizes - 1)
            if order:
                places = order[0].expand(*own_sizes, -1)[(*at, places)]
            there = (steps < sizes).view(len(rows), length, *[1] * len(shared))
            run((*inputs, *outputs), (*at, places), there, params, zero)

    return kernel
