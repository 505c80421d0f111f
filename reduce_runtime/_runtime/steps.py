"""Binding a schedule's steps to sizes and strides, and running them as chains."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from reduce_runtime._compiler.formula import Count, Dims
from reduce_runtime._compiler.schedule import Schedule, Step
from reduce_runtime._runtime import execute
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.chain import Chain, Link, Temporary
from reduce_runtime._runtime.defaults.groups import Groups
from reduce_runtime._runtime.launch import Kernel, Launch, Tensors
from reduce_runtime._runtime.sequences import prepare_groups

Strides = tuple[int, ...]


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], rank: int) -> Strides:
    """A tensor's strides within a call of this rank: 0 wherever it has one element."""
    own = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
    return (*[0] * (rank - len(shape)), *own)


def step_params(step: Step, call: Call, shape: Sequence[int]) -> tuple[int, ...]:
    """The encoded parameters of a step, in a call of this whole shape."""
    numbers = [
        math.prod(shape[d] for d in p.dims) if isinstance(p, Count) else call.params[p.number]
        for p in step.params
    ]
    return execute.encode_params(step.program, numbers)


class _Stage(NamedTuple):
    kernel: Kernel
    reads: Sequence[int]
    writes: Sequence[int]


def prepare_steps(
    schedule: Schedule,
    call: Call,
    device: torch.device,
    shape: tuple[int, ...],
    input_strides: Sequence[Strides],
    result_strides: Sequence[Strides],
) -> Kernel:
    """A kernel of the real operands, which give only addresses."""
    if not shape:  # so that a backend always has a dim to walk
        shape, input_strides, result_strides = (
            (1,),
            [(0,)] * len(input_strides),
            [(0,)] * len(result_strides),
        )
    rank, slots = len(shape), schedule.slots
    own = len(input_strides) + len(result_strides)

    def sizes(constant: Dims) -> tuple[int, ...]:
        return tuple([1 if dim - rank in constant else size for dim, size in enumerate(shape)])

    # What lies between the launches has the order in memory of the largest input.
    lead = max(
        input_strides, key=lambda s: math.prod(n for n, k in zip(shape, s, strict=True) if k)
    )
    order = sorted(range(rank), key=lambda dim: (lead[dim] or math.inf, -dim))
    strides = [*input_strides, *result_strides]
    for slot in slots[own:]:
        strides.append(_dense(sizes(slot.constant), range(rank)[::-1] if slot.positions else order))

    def launch(step: Step) -> Launch:
        dims = tuple(sorted(dim + rank for dim in step.dims))
        count = math.prod(shape[dim] for dim in dims)
        return Launch(
            step.program,
            device,
            sizes(step.constant),
            dims,
            tuple([strides[slot] for slot in step.reads]),
            tuple([strides[slot] for slot in step.writes]),
            0,
            count,
            count,
            params=step_params(step, call, shape),
        )

    def temporary(slot: int) -> Temporary:
        return Temporary(slots[slot].dtype, math.prod(sizes(slots[slot].constant)))

    def stage(run: list[tuple[Step, Launch]], later: set[int]) -> _Stage:
        step, only = run[0]
        if step.mask is not None:
            kernel = prepare_groups(Groups(only, strides[step.mask]), call.backend)
            return _Stage(kernel, (*step.reads, step.mask), step.writes)
        written = [slot for step, _ in run for slot in step.writes]
        reads = sorted({slot for step, _ in run for slot in step.reads} - set(written))
        writes = sorted(slot for slot in written if slot < own or slot in later)
        inner = [slot for slot in written if slot not in writes]
        at = [*reads, *writes, *inner].index
        links = [
            Link(x, tuple(map(at, step.reads)), tuple(map(at, step.writes))) for step, x in run
        ]
        whole = (shape, call.dims) if run[1:] else (only.shape, only.dims)
        chain = Chain(*whole, tuple(links), len(reads), len(writes), tuple(map(temporary, inner)))
        return _Stage(execute.prepare_chain(chain, call.backend), reads, writes)

    stages: list[_Stage] = []
    for run in reversed(_runs([(step, launch(step)) for step in schedule.steps], call, shape)):
        stages.insert(0, stage(run, {slot for after in stages for slot in after.reads}))
    if len(stages) == 1 and [*stages[0].reads, *stages[0].writes] == list(range(own)):
        return stages[0].kernel

    def maker(slot: int) -> Callable[[], torch.Tensor]:
        make = torch.arange if slots[slot].positions is not None else torch.empty
        dtype, elements = temporary(slot)
        return lambda: make(elements, dtype=dtype, device=device)

    between = sorted({k for _, reads, writes in stages for k in (*reads, *writes) if k >= own})
    makers, at = list(map(maker, between)), [*range(own), *between].index
    placed = [(run, list(map(at, reads)), list(map(at, writes))) for run, reads, writes in stages]

    def kernel(inputs: Tensors, results: Tensors) -> None:
        tensors = [*inputs, *results, *[make() for make in makers]]
        for run, reads, writes in placed:
            run(tuple([tensors[k] for k in reads]), tuple([tensors[k] for k in writes]))

    return kernel


def _dense(sizes: Sequence[int], innermost_first: Sequence[int]) -> Strides:
    strides, step = [0] * len(sizes), 1
    for dim in innermost_first:
        strides[dim], step = step * (sizes[dim] != 1), step * sizes[dim]
    return tuple(strides)


def _runs(
    steps: list[tuple[Step, Launch]], call: Call, shape: tuple[int, ...]
) -> list[list[tuple[Step, Launch]]]:
    """Neighbours that work on the call's rows run together, and every other step runs alone."""
    row_results = tuple([1 if dim in call.dims else size for dim, size in enumerate(shape)])
    read = {slot for step, _ in steps for slot in (*step.reads, step.mask)}

    def on_rows(step: Step, launch: Launch) -> bool:
        fits = (launch.shape, launch.dims) in ((shape, call.dims), (shape, ()), (row_results, ()))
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
