"""Reducing the elements that a key puts together, and the definition of that in launches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from reduce_runtime._cache import memoized
from reduce_runtime._compiler.derived import mapping, selecting
from reduce_runtime._compiler.program import Program
from reduce_runtime._runtime.chain import Chain, Slices
from reduce_runtime._runtime.launch import Kernel, Launch, Tensors
from reduce_runtime._runtime.memory import as_bits, views
from reduce_runtime._runtime.planner import Plan, ceil_div, ceil_pow2, make_plan
from reduce_runtime.scalar._ir import Function
from reduce_runtime.scalar._trace import inline

#: The most elements of a group that one slice holds: a power of two.
_PIECE = 256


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


def piece_by_piece(
    groups: Groups, prepare: Callable[[Launch], Kernel], prepare_slices: Callable[[Chain], Kernel]
) -> Kernel:
    """For integer keys: once those are sorted, each group is a slice of their order.

    One group may hold most of the elements. So groups are cut into aligned pieces, whose states
    are the elements of the next round. No size depends on the keys, and nothing here waits.
    """
    launch, size, update = groups.launch, groups.size, groups.update
    (dim,), shape, length, device = launch.dims, launch.shape, launch.length, launch.device
    original, prepare, prepare_slices = launch.program, cache(prepare), cache(prepare_slices)
    first_program = selecting(original.emitting if update else original, original.uses_index)
    updating = update and _updating(original, update)
    arange = partial(torch.arange, device=device)

    # Rows with keys of their own have groups of their own. The other kept dims share them.
    own = [d for d in range(len(shape)) if d != dim and groups.key_strides[d] and shape[d] > 1]
    shared = [d for d in range(len(shape)) if d != dim and d not in own]
    order, rows = (*own, dim, *shared), math.prod(shape[d] for d in own)
    own_sizes, shared_sizes = [shape[d] for d in own], [shape[d] for d in shared]
    result_shape, ones = (*shape[:dim], size, *shape[dim + 1 :]), [1] * len(shared)

    def new(program: Program, *sizes: int) -> list[Tensor]:
        return [torch.empty(*sizes, *shared_sizes, dtype=d, device=device) for d in program.outputs]

    def kernel(inputs: Tensors, outputs: Tensors, *params: int) -> None:
        *sources, keys = (x.permute(order) for x in views(inputs, shape, groups.input_strides))
        targets = [y.permute(order) for y in views(outputs, result_shape, launch.output_strides)]
        keys = keys.as_strided((*own_sizes, length), keys.stride()[: len(own) + 1])
        keys = keys.reshape(rows, length).long()
        keys = keys + arange(0, rows * size, size)[:, None] if own else keys
        ascending, members = keys.flatten().sort(stable=True)
        edges = torch.searchsorted(ascending, arange(rows * size + 1))
        sources = [x.flatten(0, len(own)) for x in sources]
        if original.uses_index:
            sources.append((arange(rows * length) % length + launch.index_base).view(-1, *ones))

        def reduce(program: Program, starts: Tensor, counts: Tensor, into: Tensors) -> None:
            """An empty slice becomes the last element, which is not there or a state of nothing."""
            there, inputs, last = counts > 0, list(sources), len(sources[0]) - 1
            bounds = [starts.where(there, last), counts.clamp(1, _PIECE)]
            bounds = [
                x.view(*into[0].shape[: into[0].ndim - len(shared)], 1, *ones) for x in bounds
            ]
            if not program.consumes:
                inputs.insert(len(original.inputs), there.view(bounds[0].shape))
                bounds.append(members.view(-1, *ones))
            whole = (*bounds[0].shape[: -1 - len(shared)], last + 1, *shared_sizes)
            inputs, dims = [x.expand(whole) for x in inputs], [len(whole) - len(shared) - 1]
            strides = tuple([x.expand(whole).stride() for x in bounds])
            slices = Slices(strides, min(ceil_pow2(longest), _PIECE, last + 1))
            chain = Chain.of(Launch.over(program, inputs, into, dims, params=launch.params), slices)
            prepare_slices(chain)([*inputs, *bounds], into, *params)

        starts, counts = edges[:-1], edges.diff()
        program, longest, sizes = first_program, length, counts
        while longest > _PIECE:
            pieces = (counts + (_PIECE - 1)) // _PIECE
            ends, total = pieces.cumsum(0), len(sources[0])
            numbers = arange(total // _PIECE + min(len(counts), total) + 1)  # the last is empty
            group, firsts = torch.searchsorted(ends[:-1], numbers, right=True), ends - pieces
            skipped = (numbers - firsts[group]) * _PIECE
            states = new(program.emitting, len(numbers))
            reduce(program.emitting, starts[group] + skipped, counts[group] - skipped, states)
            program, sources, starts, counts = first_program.consuming, states, firsts, pieces
            longest = ceil_div(longest, _PIECE)
        if not updating:
            return reduce(program, starts, counts, targets)
        reduce(program, starts, counts, states := new(program, *own_sizes, size))
        sizes = sizes.view(*own_sizes, size, *ones)
        held = [*targets, *states, sizes.expand(targets[0].shape)]
        results = new(updating, *own_sizes, size)
        prepare(Launch.over(updating, held, results, (), params=launch.params))(
            held, results, *params
        )
        for target, result in zip(map(as_bits, targets), map(as_bits, results), strict=True):
            torch.where(sizes > 0, result, target, out=target)

    return kernel


@memoized
def _updating(program: Program, update: Function) -> Program:
    inputs = [*program.outputs, *(type.dtype for type in program.state), torch.int64]
    return mapping(program, inputs, program.outputs, partial(inline, update))
