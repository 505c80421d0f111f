"""Binding a schedule's steps to sizes and strides, and running them as chains."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from reduce_runtime._cache import memoized
from reduce_runtime._compiler.formula import Count, Dims
from reduce_runtime._compiler.program import Program
from reduce_runtime._compiler.schedule import Schedule, Slot, Step
from reduce_runtime._runtime import execute
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.chain import Chain, Link, Temporary
from reduce_runtime._runtime.defaults.groups import Groups
from reduce_runtime._runtime.launch import Kernel, Launch, Tensors, spread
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


def prepare_steps(schedule: Schedule, call: Call, inputs: Tensors, results: Tensors) -> Kernel:
    """An operation's kernel for real operands, which give only addresses."""
    name, device = call.operation.name, inputs[0].device
    types = _param_types(schedule, len(call.params)) if call.params else ()
    layouts = [(x.shape, x.stride()) for x in (*inputs, *results)]
    lay_out = replayed(
        _lay_out, schedule, len(inputs), call.dims, call.keepdim, call.backend, device
    )
    encoded = execute.encode_numbers(name, types, call.params) if types else ()
    parts, scratch, counts, direct = lay_out((tuple(layouts), encoded))
    kernels = [(_PREPARE[type(work)](work, call.backend), *rest) for work, *rest in parts]
    if direct and not types:
        return kernels[0][0]

    def on_same_tensors(inputs: Tensors, results: Tensors, *numbers: float) -> None:
        run, _, _, params = kernels[0]
        if not numbers:
            return run(inputs, results)
        pool = execute.encode_numbers(name, types, numbers) + counts
        run(inputs, results, *map(pool.__getitem__, params))

    def kernel(inputs: Tensors, results: Tensors, *numbers: float) -> None:
        pool = numbers and execute.encode_numbers(name, types, numbers) + counts
        made = [make(elements, dtype=dtype, device=device) for make, dtype, elements in scratch]
        at = [*inputs, *results, *made].__getitem__
        for run, reads, writes, params in kernels:
            encoded = map(pool.__getitem__, params) if numbers else ()
            run(tuple(map(at, reads)), tuple(map(at, writes)), *encoded)

    return on_same_tensors if direct else kernel


_PREPARE: dict[type, Callable[..., Kernel]] = {
    Launch: execute.prepare_launch,
    Chain: execute.prepare_chain,
    Groups: execute.prepare_groups,
}


@memoized
def _param_types(schedule: Schedule, count: int) -> tuple[Type | None, ...]:
    types = {
        source.number: type
        for step in schedule.steps
        for source, type in zip(step.params, step.program.params, strict=True)
        if not isinstance(source, Count)
    }
    return tuple(map(types.get, range(count)))


class _Part(NamedTuple):
    """What one kernel does, and where its arguments are."""

    work: Launch | Chain | Groups
    #: Places among the call's tensors, which are followed by the scratch.
    reads: Sequence[int]
    writes: Sequence[int]
    #: Places among the call's parameters, which are followed by the counts.
    params: Sequence[int]


class _LaidOut(NamedTuple):
    parts: list[_Part]
    #: For each tensor between the parts, the function that makes it, its dtype and its elements.
    scratch: list[tuple[Callable[..., torch.Tensor], torch.dtype, int]]
    counts: tuple[int, ...]
    #: There is one part, and it takes the call's tensors as they are.
    direct: bool


def _lay_out(
    schedule: Schedule,
    inputs: int,
    dims: tuple[int, ...],
    keepdim: bool,
    backend: str | None,
    device: torch.device,
    numbers: tuple[Sequence[Layout], tuple[int, ...]],
) -> _LaidOut:
    """The arithmetic of `prepare_steps`, on the operands' layouts and the encoded parameters."""
    (layouts, params), slots = numbers, schedule.slots
    own, shape = len(layouts), _whole_shape([sizes for sizes, _ in layouts[:inputs]])
    rank = len(shape)
    strides = [broadcast_strides(*layout, rank) for layout in layouts[:inputs]]
    for layout in layouts[inputs:]:
        kept = rank if keepdim else rank - len(dims)
        strides.append(spread(broadcast_strides(*layout, kept), rank, () if keepdim else dims))

    def sizes(constant: Dims) -> tuple[int, ...]:
        return tuple([1 if dim - rank in constant else size for dim, size in enumerate(shape)])

    # What lies between the launches has the order in memory of the largest input.
    if slots[own:]:
        lead = max(strides[:inputs], key=lambda s: math.prod(itertools.compress(shape, s)))
        order = sorted(range(rank), key=lambda dim: (lead[dim] or math.inf, -dim))
    for slot in slots[own:]:
        strides.append(_dense(sizes(slot.constant), range(rank)[::-1] if slot.positions else order))

    def launch(step: Step) -> Launch:
        program, reduced = step.program, tuple(sorted(dim + rank for dim in step.dims))
        if not reduced and step.mask is None:
            program = _with_offsets(step, slots, backend, device)
        count = math.prod([shape[dim] for dim in reduced])
        operands = [tuple([strides[slot] for slot in side]) for side in (step.reads, step.writes)]
        numbers = step_params(step, params, shape)
        return Launch(
            program,
            device,
            sizes(step.constant),
            reduced,
            *operands,
            0,
            count,
            count,
            params=numbers,
        )

    def temporary(slot: int) -> Temporary:
        return Temporary(slots[slot].dtype, math.prod(sizes(slots[slot].constant)))

    counted = list(
        dict.fromkeys(p for s in schedule.steps for p in s.params if isinstance(p, Count))
    )

    def part(run: list[tuple[Step, Launch]], read_later: set[int]) -> _Part:
        step, only = run[0]
        sources = [p for step, _ in run for p in step.params]
        places = [
            len(params) + counted.index(p) if isinstance(p, Count) else p.number for p in sources
        ]
        if step.mask is not None:
            return _Part(
                Groups(only, strides[step.mask]), (*step.reads, step.mask), step.writes, places
            )
        # A plain reduction's tensors have the launch's shape, so no backend needs views of them.
        if not slots and all(sizes == shape for sizes, _ in layouts[:inputs]):
            return _Part(only, step.reads, step.writes, places)
        written = [slot for step, _ in run for slot in step.writes]
        reads = sorted({slot for step, _ in run for slot in step.reads} - set(written))
        writes = sorted(slot for slot in written if slot < own or slot in read_later)
        inner = [slot for slot in written if slot not in writes]
        at = [*reads, *writes, *inner].index
        links = [
            Link(x, tuple(map(at, step.reads)), tuple(map(at, step.writes))) for step, x in run
        ]
        whole = (shape, dims) if run[1:] else (only.shape, only.dims)
        chain = Chain(*whole, tuple(links), len(reads), len(writes), tuple(map(temporary, inner)))
        return _Part(chain, reads, writes, places)

    launches = [(step, launch(step)) for step in schedule.steps]
    parts: list[_Part] = []
    for run in reversed(_runs(launches, dims, shape)):
        parts.insert(0, part(run, {slot for after in parts for slot in after.reads}))

    loaded = {
        slot
        for step, x in launches
        for k, slot in enumerate(step.reads)
        if k not in x.program.offset_inputs
    }
    between = sorted({k for x in parts for k in (*x.reads, *x.writes) if k >= own})
    scratch: list[Any] = []
    for slot in between:
        dtype, elements = temporary(slot)
        if slots[slot].positions is None:
            scratch.append((torch.empty, dtype, elements))
        else:
            scratch.append(
                (torch.arange, dtype, elements) if slot in loaded else (torch.empty, dtype, 1)
            )
    at = [*range(own), *between].index
    parts = [
        _Part(x.work, tuple(map(at, x.reads)), tuple(map(at, x.writes)), tuple(x.params))
        for x in parts
    ]
    direct = not parts[1:] and (*parts[0].reads, *parts[0].writes) == tuple(range(own))
    counts = tuple([math.prod([shape[dim] for dim in count.dims]) for count in counted])
    return _LaidOut(parts, scratch, counts, direct)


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
