"""A reduced stretch of a stream, and how one more chunk extends it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from reduce_runtime import _execute
from reduce_runtime._accumulator.blocks import Block, extend, new_state
from reduce_runtime._accumulator.request import Form, Request, bind
from reduce_runtime._accumulator.stack import Stack
from reduce_runtime._backend import Backend, Tensors
from reduce_runtime._planner import aligned_blocks
from reduce_runtime._program import Program
from reduce_runtime._specialize import Source, specialize

CPU = torch.device("cpu")

#: States up to this size share a stack with spare rows, onto which a backend pushes a chunk in
#: one call. Larger ones are allocated one by one: launches cost little beside them, and rows a lot.
STACKED_BYTES = 1 << 20


class Stretch(NamedTuple):
    """Positions `start` to `stop` along the first reduced dim, as the states of aligned blocks."""

    start: int
    stop: int
    #: None until the first chunk.
    form: Form | None = None
    #: Where results go. The states are on the CPU instead if no backend serves it.
    device: torch.device = CPU
    #: The states are either `loose`, and never written again, or the first rows of `stack`.
    loose: Sequence[Block] = ()
    stack: Stack | None = None

    def blocks(self, device: torch.device, copy: bool = False) -> list[Block]:
        """The states. Without `copy`, the next update may overwrite them."""
        blocks = list(self.loose)
        if self.form and self.stack:
            spans = aligned_blocks(self.start * self.form.step, self.stop * self.form.step)
            rows = self.stack.states(len(spans))
            blocks = [Block(*span, row) for span, row in zip(spans, rows, strict=True)]
        return [block.to(device, copy) for block in blocks]


def home(form: Form, device: torch.device, backend: str | None) -> torch.device:
    """Where the states of data on `device` are computed and kept."""
    return CPU if _execute.select(backend, device, form.program.emitting)[1] else device


@functools.lru_cache(maxsize=256)
def _choose(
    form: Form, device: torch.device, conjugated: bool, negated: bool, backend: str | None
) -> tuple[Program, Backend, bool]:
    source = Source(form.dtype, conjugated, negated, form.call.dtype)
    program = specialize(form.call.reduction, (source,)).program.emitting
    return program, *_execute.select(backend, device, program)


class Step:
    """All the work of an update that depends on neither addresses, data nor position."""

    def __init__(
        self,
        request: Request,
        shape: torch.Size,
        strides: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        conjugated: bool,
        negated: bool,
        backend: str | None,
    ) -> None:
        self.form = form = bind(request, tuple(shape), dtype)
        self.device, self.backend, self.length = device, backend, shape[form.axis]
        program, runner, self.through_cpu = _choose(form, device, conjugated, negated, backend)
        self.reach = _execute.span(shape, strides)
        self.itemsize = dtype.itemsize
        self.as_is = not (dtype.is_complex or negated)
        self.stacked = form.outputs * program.state_bytes <= STACKED_BYTES
        views = (tuple(2 * s for s in strides),) * 2 if dtype.is_complex else (strides,)
        self.launch = _execute.fresh_launch(form.call, program, device, tuple(shape), views)
        if self.stacked and self.reach and not self.through_cpu:
            self.push = runner.prepare_push(self.launch)

    def inputs(self, chunk: torch.Tensor) -> Tensors:
        return (chunk,) if self.as_is else _execute.operands([chunk])

    def loosely(self, held: Stretch, chunk: torch.Tensor) -> Sequence[Block]:
        """The blocks of `held` and the chunk together."""
        pieces = self._pieces(self.inputs(chunk), held.stop * self.form.step)
        return extend(self.form, held.blocks(self.device, bool(held.stack)), pieces, self.backend)

    def _pieces(self, inputs: Tensors, position: int) -> Iterator[Block]:
        form, whole = self.form, self.launch
        base = position if whole.program.uses_index else 0  # so that launches repeat
        for start, size in aligned_blocks(position, position + whole.length):
            first = start - position
            launch = replace(whole, start=first, stop=first + size, index_base=base)
            state = new_state(form.program, form.outputs, self.device)
            _execute.prepare(launch, self.backend)(inputs, [f.view(form.kept) for f in state])
            yield Block(start, size, state)


step_for = functools.lru_cache(maxsize=1024)(Step)
