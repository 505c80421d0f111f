"""Joining the states of aligned blocks. No function here changes a state that it is given."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from reduce_runtime._accumulator.request import Form
from reduce_runtime._backend import Tensors
from reduce_runtime._execute import operands, prepare
from reduce_runtime._ir import Function, Type
from reduce_runtime._launch import Launch
from reduce_runtime._program import Program
from reduce_runtime.scalar._trace import inline, trace
from reduce_runtime.scalar._value import Scalar


class Block(NamedTuple):
    """The state of `size` elements from `start` on: per field, a flat tensor of the outputs."""

    start: int
    size: int
    state: tuple[torch.Tensor, ...]

    def to(self, device: torch.device, copy: bool = False) -> Block:
        return self._replace(state=tuple(field.to(device, copy=copy) for field in self.state))


def new_state(program: Program, outputs: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    return tuple(torch.empty(outputs, dtype=field.dtype, device=device) for field in program.state)


def extend(
    form: Form, blocks: Iterable[Block], following: Iterable[Block], backend: str | None
) -> list[Block]:
    """The aligned blocks of two neighbouring stretches together."""
    held = list(blocks)
    for block in following:
        while held and held[-1].size == block.size and block.start & block.size:
            block = _join(form, held.pop(), block, backend)
        held.append(block)
    return held


def finish(form: Form, blocks: Sequence[Block], results: Tensors, backend: str | None) -> None:
    """Write the flat results of a stretch that is not empty."""
    held = list(blocks)
    while len(held) > 1:
        # Neighbours meet at the level of the tree that their boundary's lowest set bit names.
        at = min(range(1, len(held)), key=lambda k: held[k].start & -held[k].start)
        held[at - 1 : at + 1] = [_join(form, held[at - 1], held[at], backend)]
    _, count, state = held[0]
    _map(_finishing(form.program), state, operands(results), form.params, count, backend)


def _join(form: Form, left: Block, right: Block, backend: str | None) -> Block:
    program, first = form.program, left.state[0]
    counts = (left.size, right.size) if program.uses_counts else ()
    state = new_state(program, len(first), first.device)
    _map(_joining(program), left.state + right.state, state, form.params + counts, 1, backend)
    return Block(left.start, left.size + right.size, state)


def _map(
    program: Program,
    inputs: Tensors,
    outputs: Tensors,
    params: tuple[int, ...],
    count: int,
    backend: str | None,
) -> None:
    count = count if program.finish.uses(len(program.state)) else 1  # so that launches repeat
    launch = Launch.over(program, inputs, outputs, (), count=count, params=params)
    prepare(launch, backend)(inputs, outputs)


def _keep_left(state: Sequence[Type], params: Sequence[Type]) -> Function:
    """A combine that costs nothing to compile, for launches with one element per output."""
    return trace([*state, *state, Type.I64, Type.I64, *params], lambda *args: args[: len(state)])


@functools.lru_cache(maxsize=256)
def _finishing(program: Program) -> Program:
    consuming = program.consuming
    return replace(consuming, combine=_keep_left(consuming.state, program.params), consumes=False)


@functools.lru_cache(maxsize=256)
def _joining(program: Program) -> Program:
    """Combine, as the lift of two states.

    A consuming launch needs its states stacked in one tensor, and the larger on the left. This
    takes them where they lie, and their counts as two more parameters.
    """
    consuming = program.consuming.emitting
    state, own = consuming.state, len(program.params)
    params = program.params + (Type.I64, Type.I64) * program.uses_counts
    width = 2 * len(state)

    def lift(*args: Scalar) -> list[Scalar]:
        index, rest = args[width], args[width + 1 :]
        counts = rest[own:] or (index, index)  # never read, if combine does not count
        return inline(consuming.combine, *args[:width], *counts, *rest[:own])

    return replace(
        consuming,
        inputs=consuming.inputs * 2,
        params=params,
        lift=trace([*state, *state, Type.INDEX, *params], lift),
        combine=_keep_left(state, params),
        finish=trace([*state, Type.I64, *params], lambda *args: inline(consuming.finish, *args)),
        order_free=False,
        consumes=False,
    )
