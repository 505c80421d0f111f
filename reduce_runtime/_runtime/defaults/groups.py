"""Reducing the elements that a key puts together, and the definition of that in launches."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from reduce_runtime._cache import memoized
from reduce_runtime._compiler.derived import mapping, selecting
from reduce_runtime._compiler.program import Program
from reduce_runtime._runtime.launch import Kernel, Launch, Tensors
from reduce_runtime._runtime.memory import as_bits, views
from reduce_runtime._runtime.planner import Plan, make_plan
from reduce_runtime.scalar._ir import Function
from reduce_runtime.scalar._trace import inline


@dataclass(frozen=True)
class Groups:
    """A launch over its whole range, in which each element has a key: the kernel's last input.

    A bool key is a mask, and the elements where it is true are the one group. An int32 or int64
    key lies in `range(size)`. Then the launch has one dim, and the outputs step through the groups
    by their strides along it.

    The elements of a group form a tree of their own, in their order. Counts are of the group's
    elements, and lift sees an element's index in the input. An empty group finishes
    `unselected(program)` with a count of 0.
    """

    launch: Launch
    #: A stride in elements for each dim of the launch's shape.
    key_strides: tuple[int, ...]
    key_dtype: torch.dtype = torch.bool
    size: int = 1
    #: With integer keys, it may take the place of finish: `update(*outputs, *state, count,
    #: *params)` also reads what the outputs hold. An empty group's are then left as they are.
    update: Function | None = None

    @property
    def input_strides(self) -> tuple[tuple[int, ...], ...]:
        return (*self.launch.input_strides, self.key_strides)

    @property
    def params(self) -> tuple[int, ...]:
        return self.launch.params

    def with_params(self, params: Sequence[int]) -> Groups:
        return replace(self, launch=self.launch.with_params(params))

    @property
    def plan(self) -> Plan:
        """The launch's, with the key as the last input."""
        launch = self.launch
        return make_plan(launch.shape, launch.dims, self.input_strides, launch.output_strides)


def size_by_size(groups: Groups, prepare: Callable[[Launch], Kernel]) -> Kernel:
    """For integer keys: the groups whose sizes round up to one power of two are one launch.

    Their elements are gathered into rows of that length, so padding at most doubles the input.
    Learning the sizes waits for the device.
    """
    launch, size, update = groups.launch, groups.size, groups.update
    (dim,), shape, length, device = launch.dims, launch.shape, launch.length, launch.device
    original, prepare = launch.program, functools.lru_cache(maxsize=64)(prepare)
    program = selecting(original.emitting if update else original, original.uses_index)
    updating = update and _updating(original, update)

    # Rows with keys of their own have groups of their own. The other kept dims share them.
    own = [d for d in range(len(shape)) if d != dim and groups.key_strides[d] and shape[d] > 1]
    shared = [d for d in range(len(shape)) if d != dim and d not in own]
    order, rows = (*own, dim, *shared), math.prod(shape[d] for d in own)
    own_sizes, shared_sizes = [shape[d] for d in own], [shape[d] for d in shared]
    result_shape = (*shape[:dim], size, *shape[dim + 1 :])

    def run(program: Program, inputs: Tensors, dims: tuple[int, ...], *params: int) -> list[Tensor]:
        kept = (len(inputs[0]), *shared_sizes)
        outputs = [torch.empty(kept, dtype=dtype, device=device) for dtype in program.outputs]
        kernel = prepare(Launch.over(program, inputs, outputs, dims, params=launch.params))
        kernel(inputs, outputs, *params)
        return outputs

    def across(numbers: Tensor) -> Tensor:
        return numbers.view(*numbers.shape, *[1] * len(shared)).expand(
            *numbers.shape, *shared_sizes
        )

    def kernel(inputs: Tensors, outputs: Tensors, *params: int) -> None:
        *sources, keys = (x.permute(order) for x in views(inputs, shape, groups.input_strides))
        targets = [y.permute(order) for y in views(outputs, result_shape, launch.output_strides)]
        keys = keys.as_strided((*own_sizes, length), keys.stride()[: len(own) + 1])
        keys = keys.reshape(rows, length)
        numbers = (keys + torch.arange(rows, device=device)[:, None] * size).flatten()
        counts = torch.bincount(numbers, minlength=rows * size)
        starts, members = counts.cumsum(0) - counts, numbers.argsort(stable=True)
        for k in range(-1 if update is None else 0, (int(counts.max()) * 2 - 1).bit_length()):
            most, least = (1 << k, (1 << k) // 2 + 1) if k >= 0 else (0, 0)
            (chosen,) = ((counts >= least) & (counts <= most)).nonzero(as_tuple=True)
            if not len(chosen):
                continue
            steps = torch.arange(max(most, 1), device=device)
            there = across(steps < counts[chosen, None])
            if most:
                at = members[(starts[chosen, None] + steps).clamp(max=len(members) - 1)]
                places = torch.unravel_index(at, (*own_sizes, length))
                gathered = [as_bits(x)[places].view(x.dtype) for x in sources]
                index = across(places[-1] + launch.index_base)
            else:
                gathered = [x.new_empty(()).expand(there.shape) for x in sources]
                index = across(chosen[:, None])
            results = run(
                program, [*gathered, there, *[index] * original.uses_index], (1,), *params
            )
            places = torch.unravel_index(chosen, (*own_sizes, size))
            if updating:
                held = [as_bits(y)[places].view(y.dtype) for y in targets]
                results = run(updating, [*held, *results, across(counts[chosen])], (), *params)
            for target, result in zip(targets, results, strict=True):
                as_bits(target)[places] = as_bits(result)

    return kernel


@memoized
def _updating(program: Program, update: Function) -> Program:
    inputs = [*program.outputs, *(type.dtype for type in program.state), torch.int64]
    return mapping(program, inputs, program.outputs, functools.partial(inline, update))
