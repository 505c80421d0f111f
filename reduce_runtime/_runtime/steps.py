"""Binding a schedule's steps to sizes and strides, and running them as chains."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import get_num_threads

from reduce_runtime._cache import memoized
from reduce_runtime._compiler.formula import Count, Dims, Param
from reduce_runtime._compiler.program import Program
from reduce_runtime._compiler.schedule import Schedule, Slot, Step
from reduce_runtime._runtime import execute
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.chain import Chain, Link, Slices, Temporary
from reduce_runtime._runtime.defaults.groups import Groups
from reduce_runtime._runtime.launch import Kernel, Launch, Recipe, Tensors, spread
from reduce_runtime._runtime.replay import replayed
from reduce_runtime.scalar._ir import Type

Strides = tuple[int, ...]
#: A shape and its strides.
Layout = tuple[Sequence[int], Strides]


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], rank: int) -> Strides:
    """A tensor's strides within a call of this rank: 0 wherever it has one element."""
    own = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
    return (*[0] * (rank - len(shape)), *own)


def step_params(step: Step, params: Sequence[Any], shape: Sequence[int]) -> tuple[Any, ...]:
    """A step's parameters, from those of a call of this whole shape."""
    return tuple(
        [
            math.prod([shape[d] for d in p.dims]) if isinstance(p, Count) else params[p.number]
            for p in step.params
        ]
    )


def prepare_steps(
    schedule: Schedule, call: Call, inputs: Tensors, results: Tensors, slices: int = 0
) -> Kernel:
    """An operation's kernel for real operands, which give only addresses.

    The last `slices` inputs are those of `Slices`.
    """
    name, device, backend = call.operation.name, inputs[0].device, call.backend
    types = _param_types(schedule, len(call.params)) if call.params else ()
    layouts = tuple([(x.shape, x.stride()) for x in (*inputs, *results)])
    arguments = (len(inputs), slices, call.dims, call.keepdim)
    fixed = (schedule, *arguments, backend, device, get_num_threads())
    encoded = types and execute.encode_numbers(name, types, call.params)
    recipes, parts, scratch = replayed(_lay_out, *fixed)((layouts, encoded))
    kernels = [finish(*arguments) for finish, *arguments in recipes]
    if scratch is None and not types:
        return kernels[0]

    def on_same_tensors(inputs: Tensors, results: Tensors, *numbers: float) -> None:
        params = numbers and parts[0].params(execute.encode_numbers(name, types, numbers))
        kernels[0](inputs, results, *params)

    def kernel(inputs: Tensors, results: Tensors, *numbers: float) -> None:
        encoded = numbers and execute.encode_numbers(name, types, numbers)
        made = [make(elements, dtype=dtype, device=device) for make, dtype, elements in scratch]
        at = [*inputs, *results, *made].__getitem__
        for run, part in zip(kernels, parts, strict=True):
            params = encoded and part.params(encoded)
            run(tuple(map(at, part.reads)), tuple(map(at, part.writes)), *params)

    return on_same_tensors if scratch is None else kernel


@memoized
def _param_types(schedule: Schedule, count: int) -> tuple[Type | None, ...]:
    types = {
        source.number: type
        for step in schedule.steps
        for source, type in zip(step.params, step.program.params, strict=True)
        if isinstance(source, Param)
    }
    return tuple(map(types.get, range(count)))


class _Part(NamedTuple):
    """The slots of one kernel's tensors."""

    reads: tuple[int, ...]
    writes: tuple[int, ...]
    #: For each of its parameters, the call's that it is, or else its value.
    sources: tuple[Param | int, ...]

    def params(self, of_call: Sequence[int]) -> list[int]:
        return [of_call[x.number] if isinstance(x, Param) else x for x in self.sources]


def _lay_out(
    schedule: Schedule,
    inputs: int,
    slices: int,
    dims: tuple[int, ...],
    keepdim: bool,
    backend: str | None,
    device: torch.device,
    threads: int,
    numbers: tuple[Sequence[Layout], tuple[int, ...]],
) -> tuple[tuple[Recipe, ...], tuple[_Part, ...], list[Any] | None]:
    """Each kernel's recipe and slots, and how to make the tensors that follow the call's own.

    That is None if there is one kernel, and it takes the call's tensors as they are. A backend
    reads the thread count itself: `threads` only keeps the replays for each count apart.
    """
    layouts, params = numbers
    slots = _Slots(schedule.slots, layouts, inputs, () if keepdim else dims)
    steps = [(step, slots.launch(step, params, backend, device)) for step in schedule.steps]
    recipes: tuple[Recipe, ...] = ()
    parts: tuple[_Part, ...] = ()
    for run in reversed(_runs(steps, dims, slots.shape)):
        read_later = {slot for after in parts for slot in after.reads}
        work, part = slots.part(run, dims, read_later, range(inputs - slices, inputs))
        recipes, parts = (execute.recipe_for(work, backend), *recipes), (part, *parts)
    own = tuple(range(len(layouts)))
    if not parts[1:] and parts[0].reads + parts[0].writes == own:
        return recipes, parts, None
    between = sorted({slot for x in parts for slot in x.reads + x.writes}.difference(own))
    at = [*own, *between].index
    parts = tuple(_Part(tuple(map(at, a)), tuple(map(at, b)), sources) for a, b, sources in parts)
    return recipes, parts, [slots.scratch(slot) for slot in between]


class _Slots:
    """The sizes and strides of a schedule's slots, within one call."""

    def __init__(
        self,
        slots: Sequence[Slot],
        layouts: Sequence[Layout],
        inputs: int,
        dropped: tuple[int, ...],
    ) -> None:
        """`layouts` are those of the inputs, and of results that lack the `dropped` dims."""
        self.slots, self.own = slots, len(layouts)
        self.shape = shape = _whole_shape([sizes for sizes, _ in layouts[:inputs]])
        self.broadcasts = any(sizes != shape for sizes, _ in layouts[:inputs])
        #: The slots whose elements some launch loads, and does not compute as offsets.
        self.loaded: set[int] = set()
        rank = len(shape)
        self.strides = [broadcast_strides(*layout, rank) for layout in layouts[:inputs]]
        # What lies between the launches has the order in memory of the largest input.
        lead = max(self.strides, key=lambda strides: math.prod(itertools.compress(shape, strides)))
        for layout in layouts[inputs:]:
            self.strides.append(
                spread(broadcast_strides(*layout, rank - len(dropped)), rank, dropped)
            )
        for slot in slots[self.own :]:
            order = list(reversed(range(rank)))
            if not slot.positions:
                order.sort(key=lambda dim: lead[dim] or math.inf)
            self.strides.append(_dense(self.sizes(slot.constant), order))

    def sizes(self, constant: Dims) -> tuple[int, ...]:
        dims = enumerate(self.shape, -len(self.shape))
        return tuple([1 if dim in constant else size for dim, size in dims])

    def launch(
        self, step: Step, params: Sequence[int], backend: str | None, device: torch.device
    ) -> Launch:
        program, dims = step.program, tuple(sorted(dim + len(self.shape) for dim in step.dims))
        if not dims and step.mask is None:
            program = _with_offsets(step, self.slots, backend, device)
        self.loaded.update(x for k, x in enumerate(step.reads) if k not in program.offset_inputs)
        count = math.prod([self.shape[dim] for dim in dims])
        return Launch(
            program,
            device,
            self.sizes(step.constant),
            dims,
            input_strides=tuple([self.strides[slot] for slot in step.reads]),
            output_strides=tuple([self.strides[slot] for slot in step.writes]),
            start=0,
            stop=count,
            count=count,
            params=step_params(step, params, self.shape),
        )

    def part(
        self,
        run: list[tuple[Step, Launch]],
        dims: tuple[int, ...],
        read_later: set[int],
        bounds: range,
    ) -> tuple[Launch | Chain | Groups, _Part]:
        """`bounds` are the slots of the inputs of `Slices`, if there are any."""
        step, first = run[0]
        sources = tuple(
            source if isinstance(source, Param) else value
            for step, launch in run
            for source, value in zip(step.params, launch.params, strict=True)
        )
        if step.mask is not None:
            groups = Groups(first, self.strides[step.mask])
            return groups, _Part((*step.reads, step.mask), step.writes, sources)
        # A plain reduction's tensors have the launch's shape, so no backend needs views of them.
        if not (self.slots or self.broadcasts or bounds):
            return first, _Part(step.reads, step.writes, sources)
        written = [slot for step, _ in run for slot in step.writes]
        reads = tuple(sorted({slot for step, _ in run for slot in step.reads}.difference(written)))
        reads += tuple(bounds)
        writes = tuple(sorted(slot for slot in written if slot < self.own or slot in read_later))
        inner = [slot for slot in written if slot not in writes]
        at = [*reads, *writes, *inner].index
        links = tuple(Link(x, tuple(map(at, s.reads)), tuple(map(at, s.writes))) for s, x in run)
        rows = (self.shape, dims) if run[1:] or bounds else (first.shape, first.dims)
        strides = tuple([self.strides[slot] for slot in bounds])
        slices = Slices(strides, self.shape[dims[0]]) if bounds else None
        temporaries = tuple(map(self.temporary, inner))
        chain = Chain(*rows, links, len(reads), len(writes), temporaries, slices)
        return chain, _Part(reads, writes, sources)

    def temporary(self, slot: int) -> Temporary:
        return Temporary(self.slots[slot].dtype, math.prod(self.sizes(self.slots[slot].constant)))

    def scratch(self, slot: int) -> tuple[Callable[..., torch.Tensor], torch.dtype, int]:
        """The function that makes its tensor, and the dtype and size to give that."""
        dtype, elements = self.temporary(slot)
        if self.slots[slot].positions is None:
            return torch.empty, dtype, elements
        return (torch.arange, dtype, elements) if slot in self.loaded else (torch.empty, dtype, 1)


@memoized
def _with_offsets(
    step: Step, slots: Sequence[Slot], backend: str | None, device: torch.device
) -> Program:
    """A map's program, which computes the positions that it reads if its backend can."""
    wide = [k for k, slot in enumerate(slots) if slot.positions and slot.dtype == torch.int64]
    inputs = tuple([k for k, slot in enumerate(step.reads) if slot in wide])
    if inputs and execute.backend_for(backend, device, step.program).computes_offsets:
        return replace(step.program, offset_inputs=inputs)
    return step.program


def _whole_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """For shapes that broadcast. It has at least one dim, so that a backend has one to walk."""
    whole = [1] * max(1, *map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, -len(shape)):
            if size != 1:
                whole[dim] = size
    return tuple(whole)


def _dense(sizes: Sequence[int], innermost_first: Sequence[int]) -> Strides:
    strides, step = [0] * len(sizes), 1
    for dim in innermost_first:
        strides[dim], step = step * (sizes[dim] != 1), step * sizes[dim]
    return tuple(strides)


def _runs(
    steps: list[tuple[Step, Launch]], dims: tuple[int, ...], shape: tuple[int, ...]
) -> list[list[tuple[Step, Launch]]]:
    """Neighbours that work on the call's rows run together, and every other step runs alone."""
    row_results = tuple([1 if dim in dims else size for dim, size in enumerate(shape)])
    read = {slot for step, _ in steps for slot in (*step.reads, step.mask)}

    def on_rows(step: Step, launch: Launch) -> bool:
        fits = (launch.shape, launch.dims) in ((shape, dims), (shape, ()), (row_results, ()))
        return fits and step.mask is None

    def is_last(pair: tuple[Step, Launch]) -> bool:
        """Such as a weight's gradient, which should not cut the rows' chain in two."""
        return not on_rows(*pair) and read.isdisjoint(pair[0].writes)

    runs: list[list[tuple[Step, Launch]]] = []
    for pair in sorted(steps, key=is_last):
        if not (runs and on_rows(*pair) and on_rows(*runs[-1][-1])):
            runs.append([])
        runs[-1].append(pair)
    return runs
