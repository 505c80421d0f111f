"""`where=`: the bits of the selected elements alone, with no help from any backend.

The selected elements are packed to the front of their row, and `selecting` leaves the positions
after them out of the tree.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from reduce_runtime._compiler.derived import selecting
from reduce_runtime._runtime.defaults.groups import Groups
from reduce_runtime._runtime.launch import Kernel, Launch, Tensors
from reduce_runtime._runtime.memory import as_bits, views

#: Elements packed at a time, which bounds the scratch.
_SLAB = 2**25


def packed(groups: Groups, prepare: Callable[[Launch], Kernel]) -> Kernel:
    """For a bool key: one launch, after moving the selected elements to the front of each row.

    Nothing here waits for the device.
    """
    launch = groups.launch
    shape, dims, original = launch.shape, launch.dims, launch.program
    kept = [1 if dim in dims else size for dim, size in enumerate(shape)]
    whole_rows = all(groups.key_strides[dim] == 0 or shape[dim] == 1 for dim in dims)
    if original.order_free or whole_rows or 0 in shape:
        in_place = replace(launch, program=selecting(original), input_strides=groups.input_strides)
        run = prepare(in_place)
        return lambda inputs, outputs, *params: run(
            views(inputs, shape, groups.input_strides),
            views(outputs, kept, launch.output_strides),
            *params,
        )

    program, prepare = selecting(original, original.uses_index), functools.cache(prepare)
    # Slabs are cut along the outermost kept dim.
    outer = max(range(len(shape)), key=lambda d: (kept[d] > 1, launch.input_strides[0][d]))
    step = max(1, _SLAB * shape[outer] // math.prod(shape)) if kept[outer] > 1 else shape[outer]
    first_index = launch.index_base if original.uses_index else None

    def kernel(inputs: Tensors, outputs: Tensors, *params: int) -> None:
        operands = views(inputs, shape, groups.input_strides)
        operands += views(outputs, kept, launch.output_strides)
        for slab in zip(*(x.split(step, outer) for x in operands), strict=True):
            *sources, mask = slab[: len(inputs)]
            moved, targets = pack(sources, mask, dims, first_index), slab[len(inputs) :]
            run = prepare(Launch.over(program, moved, targets, dims, params=launch.params))
            run(moved, targets, *params)

    return kernel


def pack(
    inputs: Tensors, mask: Tensor, dims: tuple[int, ...], first_index: int | None = None
) -> list[Tensor]:
    """The inputs with their selected elements first along `dims`, and then the mask of those.

    With a `first_index`, a last tensor holds each element's index before it moved. All have one
    shape. Where the mask repeats along a kept dim, places are found only once.
    """
    shape = mask.shape
    for dim in range(mask.dim()):
        if dim not in dims and mask.stride(dim) == 0:
            mask = mask.narrow(dim, 0, 1)

    # The reduced dims become one, in the place of the first.
    at, length = dims[0], math.prod(shape[dim] for dim in dims)
    together = tuple(range(at, at + len(dims)))

    def flat(tensor: Tensor) -> Tensor:
        return tensor.movedim(dims, together).flatten(at, together[-1])

    def restored(tensor: Tensor) -> Tensor:
        sizes = [shape[dim] for dim in dims]
        return tensor.unflatten(at, sizes).movedim(together, dims).expand(shape)

    mask = flat(mask)
    places = mask.to(torch.int64).cumsum_(at)  # counted from 1
    steps = torch.arange(length, device=mask.device).view(-1, *[1] * (mask.dim() - at - 1))
    front = steps < places.narrow(at, length - 1, 1)
    places.mul_(mask)  # place 0 takes all the rest

    def moved(x: Tensor) -> Tensor:
        scratch = as_bits(x).new_empty((*x.shape[:at], length + 1, *x.shape[at + 1 :]))
        scratch.scatter_(at, places.expand(x.shape), as_bits(x))
        return restored(scratch.narrow(at, 1, length).view(x.dtype))

    results = [moved(flat(x)) if any(map(x.stride, dims)) else x for x in inputs]
    indices = [] if first_index is None else [moved((steps + first_index).expand(mask.shape))]
    return [*results, restored(front), *indices]
